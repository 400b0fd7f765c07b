"""Tells who a request is from: a token's bearer, a signed-in browser, or a user that a trusted proxy vouches for."""

import threading
import time
from collections import deque
from collections.abc import Set
from dataclasses import dataclass
from typing import Literal

from cachetools import LRUCache
from starlette.datastructures import Headers

from gpuledger.core.globs import globs_in
from gpuledger.model.departments import Reach
from gpuledger.model.results.service import Role, Token
from gpuledger.model.settings.sections.service import EVERYONE, Groups, Proxy
from gpuledger.web import limits
from gpuledger.web.errors import Forbidden, TooMany

Via = Literal["open", "token", "cookie", "proxy"]
SESSION_COOKIE, VISITOR_COOKIE = "gpuledger_session", "gpuledger_visitor"
NO_ACCESS = "{user} is in no group that has access. Ask an administrator to map one to your team."
ONLY_OWN_WORKLOADS = "Your sign-in shows only your own workloads, with their usage, waits and waste."
_MOST_ADDRESSES = 10_000


@dataclass(frozen=True)
class Caller:
    name: str
    role: Role
    teams: tuple[str, ...]
    via: Via
    departments: tuple[str, ...] = ()
    user: str | None = None
    """The name under which the caller's own workloads run, if the caller is a person."""

    @property
    def reach(self) -> Reach | None:
        """What a user, or a caller with departments, may see. Any other caller sees whole teams."""
        if self.role == "user":
            return Reach(frozenset(), user=self.user)
        return Reach(frozenset(self.departments), frozenset(self.teams)) if self.departments else None

    @property
    def sees_fleet(self) -> bool:
        return self.role in ("admin", "finance")

    @property
    def may_change(self) -> bool:
        """A change goes on record under a name, so it needs a sign-in."""
        return self.role == "admin" and self.via != "open"


ANYONE = Caller("anyone on this machine", "admin", (), "open")


def caller_of_token(token: Token, via: Via) -> Caller:
    name = f"{token.name} (token {token.id})" if token.name else f"token {token.id}"
    return Caller(name, token.role, tuple(token.teams), via, tuple(token.departments), token.user)


def caller_from_proxy(proxy: Proxy, headers: Headers) -> Caller | None:
    """Returns the user that the proxy's headers name, if any. Call it only for a request from the proxy's address."""
    users = [_decode_header(value).strip() for value in headers.getlist(proxy.user_header)]
    if not proxy.signs_in or not any(users):
        return None
    if len(users) > 1:
        raise Forbidden(f"The proxy sent {proxy.user_header} twice. It must replace the header that a client sends.")
    lists = (_decode_header(value).split(proxy.groups_separator) for value in headers.getlist(proxy.groups_header))
    groups = {group.strip() for listed in lists for group in listed}
    if caller := caller_of_person(users[0], groups, proxy, "proxy"):
        return caller
    raise Forbidden(NO_ACCESS.format(user=users[0]))


def caller_of_person(user: str, groups: Set[str], mapped: Groups, via: Via) -> Caller | None:
    """Returns a person with the widest role that their groups give, or None if those give none."""
    teams = sorted({team for group in groups for team in mapped.teams_of(group)})
    departments = sorted({name for group in groups for name in globs_in(mapped.department_groups.get(group, []))})
    if groups & {*mapped.admin_groups}:
        return Caller(user, "admin", (), via, user=user)
    if groups & {*mapped.finance_groups}:
        return Caller(user, "finance", (), via, user=user)
    if teams or departments:
        return Caller(user, "team", tuple(teams), via, tuple(departments), user)
    if {*groups, EVERYONE} & {*mapped.user_groups}:
        return Caller(user, "user", (), via, user=user)
    return None


def _decode_header(value: str) -> str:
    """Headers are decoded as Latin-1, and proxies send names as UTF-8."""
    return value.encode("latin-1").decode(errors="backslashreplace")


class FailedSignIns:
    """Counts wrong tokens by address.

    A right token always passes, so that nobody can lock out those who share an address.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._times: LRUCache[str, deque[float]] = LRUCache(_MOST_ADDRESSES)

    def note(self, address: str) -> None:
        """Counts one failure, and raises `TooMany` if the address is over its limit."""
        now = time.monotonic()
        with self._lock:
            recent = self._times.setdefault(address, deque(maxlen=limits.FAILED_SIGN_INS))
            if len(recent) == recent.maxlen and now - recent[0] < limits.FAILED_SIGN_IN_SECONDS:
                minutes = limits.FAILED_SIGN_IN_SECONDS // 60
                raise TooMany(f"{len(recent)} wrong tokens have come from your address within {minutes} minutes.")
            recent.append(now)
