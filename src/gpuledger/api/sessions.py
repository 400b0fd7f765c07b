"""The sessions of those who are signed in to the service.

Replicas know the same sessions, and a single process forgets them when it ends.
"""

import hmac
import secrets
from collections.abc import Sequence
from time import time_ns

from msgspec import Struct, json

from gpuledger.api.base import LedgerBase
from gpuledger.ledger.catalog import sessions
from gpuledger.ledger.tokens import digest


class Person(Struct, frozen=True):
    """Someone whom an OpenID provider vouched for. What the groups allow is decided afresh for each request."""

    issuer: str
    user: str
    groups: tuple[str, ...]


class Sessions:
    """Begins, finds and ends sessions. Only the hash of a session's secret is stored."""

    def __init__(self, ledger: LedgerBase, seconds: int, most_a_holder: int) -> None:
        self._store, self._seconds, self._most_a_holder = ledger._store, seconds, most_a_holder
        self._key = sessions.csrf_key(self._store)

    def begin(self, holder: str | Person, seconds: int | None = None) -> str:
        """Begins a session for the hash of a token, or for a person, and returns its secret."""
        value = holder if isinstance(holder, str) else json.encode(holder).decode()
        session, now_us = secrets.token_urlsafe(32), time_ns() // 1000
        sessions.add(self._store, digest(session), value, now_us + (seconds or self._seconds) * 10**6)
        sessions.prune(self._store, value, self._most_a_holder, now_us)
        return session

    def holder(self, session: str) -> str | Person | None:
        """Returns the hash of the token or the person that began a session, or None if the session has ended."""
        value = sessions.holder(self._store, digest(session), time_ns() // 1000) if session else None
        return json.decode(value, type=Person) if value and value.startswith("{") else value

    def end(self, session: str) -> None:
        if session:
            sessions.remove(self._store, digest(session))

    def csrf_token(self, bound_to: Sequence[str]) -> str:
        return hmac.new(self._key, repr(list(bound_to)).encode(errors="replace"), "sha256").hexdigest()
