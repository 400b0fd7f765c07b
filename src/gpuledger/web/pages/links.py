"""Makes the links between pages.

Names travel in the query, where a slash or a dot means nothing. Every link carries the *scope*, which is the period,
the team and the filters, so that the reader stays in it from page to page.
"""

from collections.abc import Mapping
from typing import Any
from urllib.parse import urlencode

from fastapi import Request

from gpuledger.web.tables.columns import field_of

PERIOD_KEYS = ("month", "last", "from", "to")
# These filters are parameters of their own. Any other key is given as `where.KEY`.
PLAIN_FILTERS = ("team", "cluster", "gpu_model")
FILTER_PREFIX = "where."
# These say something about one request, and no link repeats them.
_PASSING = ("wait", "download", "first_day", "last_day")


def parameter_of(key: str) -> str:
    """Returns the parameter that filters on a key of usage."""
    return key if key in PLAIN_FILTERS else FILTER_PREFIX + key


class Links:
    def __init__(self, request: Request) -> None:
        self.prefix: str = getattr(request.state, "prefix", "")
        self.path: str = getattr(request.state, "path", "/")
        views = getattr(request.state, "views", None)
        self._is_personal = bool(views and views.caller.role == "user")
        """Whether the page shows only the reader's own workloads. A name then leads to the reader's own under it."""
        self.asked = dict(request.query_params)
        self.query = {key: value for key, value in self.asked.items() if value and key not in _PASSING}
        self.period = {key: value for key, value in self.query.items() if key in PERIOD_KEYS}
        self.filters = {
            key.removeprefix(FILTER_PREFIX): value
            for key, value in self.query.items()
            if key == parameter_of(key.removeprefix(FILTER_PREFIX))
        }
        """The name that each key of usage is filtered on, the team among them."""
        self.scope = self.period | {parameter_of(key): name for key, name in self.filters.items()}

    def plain(self, path: str, /, **query: object) -> str:
        """Returns an address without the scope, which is right only for what is not a page."""
        given = {key: value for key, value in query.items() if value is not None}
        return self.prefix + path + (f"?{urlencode(given, errors='replace')}" if given else "")

    def to(self, path: str, /, **query: object) -> str:
        """Returns the address of another page, in the same scope.

        A period in `query` replaces the scope's, and None takes a parameter out.
        """
        scope: dict[str, object] = dict(self.scope)
        if any(key in query for key in PERIOD_KEYS):
            scope |= dict.fromkeys(PERIOD_KEYS)
        return self.plain(path, **scope | query)

    def here(self, **changes: object) -> str:
        """Returns this page's address with some parameters changed, and with its tables at their first rows."""
        return self.plain(self.path, **self.without() | changes)

    def in_table(self, name: str, **changes: object) -> str:
        """Returns the address that changes one table's `sort` or `page`, and that scrolls to the table."""
        own = {f"{name}.page": None} | {f"{name}.{key}": value for key, value in changes.items()}
        return f"{self.plain(self.path, **self.query | own)}#{name}-table"

    def whole(self) -> str:
        """Returns the address of this same page, in the form that waits for all its sections."""
        return self.plain(self.path, **self.asked | {"wait": 1})

    def during(self, period: Mapping[str, str]) -> str:
        return self.here(**dict.fromkeys(PERIOD_KEYS) | dict(period))

    def without(self, *keys: str) -> dict[str, str]:
        """Returns this page's parameters, but for these and for the pages of its tables."""
        return {key: value for key, value in self.query.items() if key not in keys and not key.endswith(".page")}

    def team(self, name: str, **period: object) -> str:
        return self.to("/me" if self._is_personal else "/team", team=name, **period)

    def node(self, name: str, cluster: str | None, **period: object) -> str:
        """The node's own cluster is given as `in`, since `cluster` would become a filter on every later page."""
        if self._is_personal:
            return self.to("/me", **{parameter_of("node"): name}, **period)
        return self.to("/node", **{"name": name, "in": cluster}, **period)

    def workload(self, name: str, namespace: str | None, cluster: str | None, **period: object) -> str:
        return self.to("/workload", **{"name": name, "namespace": namespace, "in": cluster}, **period)

    def job(self, name: str, **period: object) -> str:
        """Returns the search for a job as a statement names it, which can stand for many workloads."""
        return self.to("/search", q=(name.rpartition("/")[2] or name)[:100], **period)

    def name(self, key: str, name: str, row: Any = None, **period: object) -> str:
        """Returns where a name leads: to its own page if it has one, and else to the workloads under it.

        `key` is a key of usage. The row gives a node or a workload its cluster and its namespace.
        """
        if key == "team":
            return self.team(name, **period)
        if key == "node":
            return self.node(name, field_of(row, "cluster"), **period)
        if key in ("workload", "owner"):
            return self.workload(name, field_of(row, "namespace"), field_of(row, "cluster"), **period)
        if self._is_personal:
            return self.to("/me", **{parameter_of(key): name}, **period)
        return self.to("/usage", by="workload", **{parameter_of(key): name}, **period)
