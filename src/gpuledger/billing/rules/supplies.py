"""Says how some hardware is paid for: which pools it is in, and what its own rate is (rule 16)."""

from bisect import bisect_right
from collections.abc import Hashable, Iterator
from datetime import date
from decimal import Decimal
from fnmatch import fnmatchcase
from typing import NamedTuple

from msgspec import Struct

from gpuledger.billing.rules.rules import Rules, ValueOf, matches, model_matches
from gpuledger.core import times
from gpuledger.core.hostlist import expand, short_name
from gpuledger.model.keys import key_named
from gpuledger.model.object_metadata import keys_named_in
from gpuledger.model.settings.rate_order import cloud_order
from gpuledger.model.settings.schema import Settings
from gpuledger.model.settings.sections.costs import Asset, CloudNode, NodeCost, Pool

# A statement calls an entry this if it has no name. A plain pool goes unnamed.
_USUAL_NAMES = {Asset: "owned", CloudNode: "cloud"}


class PoolId(NamedTuple):
    """Names one of a month's pools. Each cloud node is a pool of its own."""

    place: str
    """The entry's place in the settings, such as `asset[2]`."""
    cluster: str | None = None
    node: str | None = None


class Supply(Struct, frozen=True, cache_hash=True):
    """How some hardware is paid for on one day, whoever holds it."""

    pools: tuple[PoolId, ...] = ()
    hardware_rate: Decimal | None = None
    """The rate of a holder that no rate's `match` picks out."""
    name: str = ""
    """What a statement calls the entries that are named or that pick out nodes."""
    places: str = ""
    """The places of those entries. Usage with other places goes on another line."""

    @property
    def is_cloud(self) -> bool:
        return any(pool.node for pool in self.pools)


def reads_node(key: str) -> bool:
    """Tells whether a key's value depends on the node."""
    return "node" in key_named(key).columns


def name_of(entry: NodeCost) -> str:
    return entry.name or _USUAL_NAMES.get(type(entry), "")


def monthly_entries(settings: Settings, month: str) -> Iterator[tuple[str, Pool | Asset]]:
    """Yields the assets and the pools that are in force in a month, each with its place in the settings."""
    first_day = times.first_day(month)
    for number, asset in enumerate(settings.asset, 1):
        if asset.in_force(first_day):
            yield f"asset[{number}]", asset
    for number, pool in enumerate(settings.pool, 1):
        if pool.month in (None, month) and pool.in_force(first_day):
            yield f"pool[{number}]", pool


class Supplies:
    """The settings' pools, assets and prices of cloud nodes, indexed to be asked many times."""

    def __init__(self, settings: Settings, rules: Rules) -> None:
        self.settings, self._rules = settings, rules
        entries: list[NodeCost] = [*settings.pool, *settings.asset, *settings.cloud_node]
        self.cloud = {f"cloud_node[{one + 1}]": settings.cloud_node[one] for one in cloud_order(settings.cloud_node)}
        """The prices of cloud nodes by their places, in the order in which they are tried."""
        self.keys = {key for entry in entries for key in entry.match}
        """The keys that the entries ask about."""
        if settings.cloud_node or any(entry.nodes for entry in entries):
            self.keys.add("node")
        named = keys_named_in((settings.team, settings.rate, settings.cost_centre))
        self.node_keys = sorted(filter(reads_node, {*self.keys, *named}))
        """The keys by which these entries and the rules tell nodes apart."""
        self._host_lists: dict[str, set[str]] = {}
        for nodes in {entry.nodes for entry in entries if entry.nodes}:
            for node in expand(nodes):
                self._host_lists.setdefault(short_name(node), set()).add(nodes)
        every_match = [
            one.match for own in (entries, settings.team, settings.rate, settings.cost_centre) for one in own
        ]
        self._name_matches = [{"node": match["node"]} for match in every_match if "node" in match]
        self._names_teams = any(rule.name_from == "node" for rule in settings.team)
        self._edges = sorted(rules.dates)
        self._found: dict[object, Supply] = {}

    def of(self, day: date, value_of: ValueOf) -> Supply:
        """Returns the supply of the hardware that has these values of `cluster`, `gpu_model` and the `node_keys`."""
        known = {key: value_of(key) for key in ("cluster", "gpu_model", *self.node_keys)}
        case = day.year, day.month, bisect_right(self._edges, day), *known.values()
        if case not in self._found:
            self._found[case] = self._find(day, known.get)
        return self._found[case]

    def cloud_place(self, day: date | None, value_of: ValueOf) -> str | None:
        """Returns the place of a node's price on a day, or on any day if that is None. Other nodes have none."""
        in_force = (place for place, entry in self.cloud.items() if day is None or entry.in_force(day))
        return next((place for place in in_force if value_of("node") and self._fits(self.cloud[place], value_of)), None)

    def likeness_of_name(self, node: str) -> Hashable:
        """Returns a value that two nodes share if no setting tells them apart by name."""
        if self._names_teams:
            return node
        fitting = tuple(matches(match, {"node": node}.get) for match in self._name_matches)
        return frozenset(self._host_lists.get(short_name(node), ())), fitting

    def _find(self, day: date, value_of: ValueOf) -> Supply:
        found: list[tuple[PoolId, NodeCost]] = [
            (PoolId(place), entry)
            for place, entry in monthly_entries(self.settings, times.month_name(day))
            if self._fits(entry, value_of) and model_matches(entry.gpu_model, value_of("gpu_model"))
        ]
        if place := self.cloud_place(day, value_of):
            found.insert(0, (PoolId(place, value_of("cluster"), value_of("node")), self.cloud[place]))
        shown = [(pool.place, name_of(entry)) for pool, entry in found if name_of(entry) or entry.picks_nodes]
        rate = self._rules.rate(day, value_of)
        return Supply(
            pools=tuple(pool for pool, _ in found),
            hardware_rate=rate.per_gpu_hour if rate else None,
            name=", ".join(dict.fromkeys(name for _, name in shown if name)),
            places=" ".join(place for place, _ in shown),
        )

    def _fits(self, entry: NodeCost, value_of: ValueOf) -> bool:
        if entry.nodes and entry.nodes not in self._host_lists.get(short_name(value_of("node") or ""), ()):
            return False
        return fnmatchcase(value_of("cluster") or "", entry.cluster or "*") and matches(entry.match, value_of)
