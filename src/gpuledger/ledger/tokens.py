"""Tokens for the service. Only hashes are kept, and none is ever removed, so a ledger that had one stays protected."""

import hashlib
import secrets
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from gpuledger.core.actor import user_name
from gpuledger.core.errors import InputError
from gpuledger.core.times import SECOND_MS, to_datetime
from gpuledger.ledger.store import Snapshot, Store, Transaction
from gpuledger.model.results.service import Role, Token

_KIND, _PREFIX = "token", "gpl_"


class _Stored(Struct, frozen=True, kw_only=True):
    """A token as it is stored, under the hash of its secret."""

    id: str
    name: str | None
    role: Role
    teams: list[str]
    departments: list[str] = []
    user: str | None = None
    created_ms: int
    created_by: str
    expires_ms: int | None = None
    revoked_ms: int | None = None


def digest(secret: str) -> str:
    """Returns the hash of a secret. A secret has 256 random bits, so a slow hash would add nothing."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def create(
    store: Store,
    role: Role,
    teams: Sequence[str],
    name: str | None,
    expires_ms: int | None,
    now_ms: int,
    departments: Sequence[str] = (),
    user: str | None = None,
) -> tuple[Token, str]:
    """Stores a new token, and returns it with its secret, which cannot be had again."""
    public = secrets.token_hex(6)
    secret = f"{_PREFIX}{public}_{secrets.token_hex(32)}"
    stored = _Stored(
        id=public,
        name=name,
        role=role,
        teams=sorted({*teams}),
        departments=sorted({*departments}),
        user=user,
        created_ms=now_ms,
        created_by=user_name(),
        expires_ms=expires_ms,
    )
    with store.write() as transaction:
        transaction.state.put(_KIND, digest(secret), stored)
        _log(transaction, stored, "made", now_ms)
    return _token(stored, now_ms), secret


def listed(snapshot: Snapshot, now_ms: int) -> list[Token]:
    stored = snapshot.state.all(_KIND, _Stored).values()
    return [_token(one, now_ms) for one in sorted(stored, key=lambda one: one.created_ms)]


def any_made(snapshot: Snapshot) -> bool:
    return snapshot.state.has_any(_KIND)


def active(snapshot: Snapshot, hashed: str, now_ms: int) -> Token | None:
    """Returns the token whose secret has this hash, unless it is revoked or has expired."""
    stored = snapshot.state.get(_KIND, hashed, _Stored)
    return token if stored and (token := _token(stored, now_ms)).status == "active" else None


def revoke(store: Store, given: str, now_ms: int) -> Token:
    """Revokes the token that is given by its id, its name or its secret."""
    with store.read() as snapshot:
        known = snapshot.state.all(_KIND, _Stored)
    found = [key for key, one in known.items() if given == one.id or key == digest(given)]
    found = found or [key for key, one in known.items() if given == one.name and not one.revoked_ms]
    if not found:
        # What was given may be a mistyped secret, so it is not repeated.
        raise InputError("No token has that id, and none in use has that name. `gpuledger token list` shows them.")
    if len(found) > 1:
        raise InputError(f"Several tokens have that name. Give an id: {', '.join(known[key].id for key in found)}.")
    revoked = replace(known[found[0]], revoked_ms=known[found[0]].revoked_ms or now_ms)
    with store.write() as transaction:
        transaction.state.put(_KIND, found[0], revoked)
        if not known[found[0]].revoked_ms:
            _log(transaction, revoked, "revoked", now_ms)
    return _token(revoked, now_ms)


def revoke_all(transaction: Transaction, now_ms: int) -> None:
    for key, stored in transaction.state.all(_KIND, _Stored).items():
        if not stored.revoked_ms:
            transaction.state.put(_KIND, key, replace(stored, revoked_ms=now_ms))


def _log(transaction: Transaction, stored: _Stored, what: str, now_ms: int) -> None:
    named = f" {stored.name!r}" if stored.name else ""
    detail = f"{what} the token{named} for {_token(stored, now_ms).holder}"
    transaction.records.add_to_log(now_ms, user_name(), "token", stored.id, detail)


def _token(stored: _Stored, now_ms: int) -> Token:
    expires_at, revoked_at = (
        None if at_ms is None else to_datetime(at_ms - at_ms % SECOND_MS)
        for at_ms in (stored.expires_ms, stored.revoked_ms)
    )
    has_expired = stored.expires_ms is not None and stored.expires_ms <= now_ms
    return Token(
        id=stored.id,
        name=stored.name,
        role=stored.role,
        teams=stored.teams,
        departments=stored.departments,
        user=stored.user,
        status="revoked" if revoked_at else "expired" if has_expired else "active",
        created_at=to_datetime(stored.created_ms - stored.created_ms % SECOND_MS),
        created_by=stored.created_by,
        expires_at=expires_at,
        revoked_at=revoked_at,
    )
