"""Measures how much of the ledger's usage each entry of the settings matches."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import date
from fnmatch import fnmatchcase
from functools import cache, cached_property

from gpuledger.billing.pricing.capacity.node_lives import read_node_lives
from gpuledger.billing.pricing.capacity.unused import read_unused_usage
from gpuledger.billing.pricing.priced_usage import PricedUsage
from gpuledger.billing.pricing.reader import Pricing, UsageReader
from gpuledger.billing.rules.rules import matches, model_matches
from gpuledger.billing.rules.supplies import Supply, monthly_entries
from gpuledger.core import times
from gpuledger.core.globs import is_literal
from gpuledger.core.hostlist import expand, short_name
from gpuledger.core.progress import Progress
from gpuledger.core.times import Interval
from gpuledger.ledger.catalog.files import FileKind
from gpuledger.ledger.query.usage import UsageFiles, UsageQuery
from gpuledger.ledger.store import Snapshot, Store
from gpuledger.model.evidence import Kind
from gpuledger.model.settings.schema import Reservation, Settings
from gpuledger.model.settings.sections.costs import Asset
from gpuledger.model.settings.types import Dated
from gpuledger.model.usage import Status

NO_MODEL = "(no model)"
# A section, and a position in it from 0.
Entry = tuple[str, int]


def all_hours(store: Store, settings: Settings) -> list[Interval]:
    """Returns the whole hours from the first that was ingested to the last: one interval, or none."""
    with store.read() as snapshot:
        if not (data := snapshot.catalog.all_data()):
            return []
    return [(times.hour_start_ms(data[0], settings.zone), times.hour_end_ms(data[1] - 1, settings.zone))]


def read_held_usage(
    snapshot: Snapshot, pricing: Pricing, during: Interval, keys: Sequence[str]
) -> Iterator[PricedUsage]:
    return (usage for usage in UsageReader(snapshot, pricing, during, keys).read() if usage.status == Status.HELD)


def model_of(usage: PricedUsage) -> str:
    return usage.gpu_model or NO_MODEL


class RuleUsage:
    """The usage that each entry matches, in microseconds of one card.

    `taken` has each entry's time by GPU model or by team. An entry that matched nothing has no key there.
    """

    def __init__(self, snapshot: Snapshot, pricing: Pricing, during: Interval, progress: Progress) -> None:
        self._snapshot, self._pricing, self._during = snapshot, pricing, during
        self._settings = settings = pricing.settings
        self.taken: defaultdict[Entry, Counter[str]] = defaultdict(Counter)
        self.teams: Counter[str] = Counter()
        self.models: Counter[str] = Counter()
        self.unpriced: Counter[str] = Counter()
        self.without_rule: Counter[tuple[str, str]] = Counter()
        """The time that no team rule matches, by the result of `default_team_key`."""
        self.without_cost_centre: Counter[str] = Counter()
        self.empty_pool_months: defaultdict[Entry, list[str]] = defaultdict(list)
        self.without_department: Counter[str] = Counter()
        self.supplies: set[Supply] = set()
        self._positions = {id(rule): n for own in (settings.team, settings.rate) for n, rule in enumerate(own)}
        self._budgets_of = _ByTeam([entry.team or "*" for entry in settings.budget])
        budget_keys = (key for budget in settings.budget for key in budget.conditions)
        keys = sorted({"gpu_model", *budget_keys, *pricing.cost_centres.keys})
        months = list(times.months_over(*during, settings.zone))
        for done, month in enumerate(months):
            progress("Matching the rules", done / len(months))
            part = max(month[0], during[0]), min(month[1], during[1])
            usages = list(read_held_usage(snapshot, pricing, part, keys))
            unused = list(read_unused_usage(snapshot, pricing, part))
            self._add_month(times.local_date(month[0], settings.zone), usages, unused)
        self._add_outranked_rates()
        for month in months:
            self._add_idle_cloud_nodes(month)
        for position, rule in enumerate(settings.reservation):
            if ("reservation", position) not in self.taken and self._reserves_something(rule):
                self.taken["reservation", position] = Counter()

    def _add_month(self, first_day: date, usages: list[PricedUsage], unused: list[PricedUsage]) -> None:
        by_team: defaultdict[str, list[PricedUsage]] = defaultdict(list)
        for usage in (*usages, *unused):
            team = usage.team or ""
            by_team[team].append(usage)
            if usage.rate_rule:
                self.taken["rate", self._positions[id(usage.rate_rule)]][model_of(usage)] += _time_us(usage)
            if place := usage.reservation:
                self.taken[_entry_at(place)][team] += _time_us(usage)
                continue
            self.models[model_of(usage)] += _time_us(usage)
            if usage.team_rule:
                self.taken["team", self._positions[id(usage.team_rule)]][team] += _time_us(usage)
            elif usage.in_books:
                self.without_rule[default_team_key(usage)] += _time_us(usage)
        for team, own in by_team.items():
            self._add_team(team, first_day, own)
        if times.first_day(times.month_after(times.month_name(first_day))) > (self._settings.books_start or date.min):
            self._add_pools(times.month_name(first_day), [usage for usage in (*usages, *unused) if usage.in_books])

    def _add_team(self, team: str, first_day: date, usages: list[PricedUsage]) -> None:
        time_us = sum(map(_time_us, usages))
        self.teams[team] += time_us
        for usage in usages:
            if usage.in_books and not usage.booking.department_path:
                self.without_department[team] += _time_us(usage)
            if (position := self._pricing.cost_centres.position_of(team, usage.day, usage.values.get)) is not None:
                self.taken["cost_centre", position][team] += _time_us(usage)
            elif usage.in_books and not (usage.team_rule and usage.team_rule.spread):
                self.without_cost_centre[team] += _time_us(usage)
        for position in self._budgets_of.positions(team):
            budget = self._settings.budget[position]
            if _in_force_in_month(budget, first_day):
                for usage in (
                    usage for usage in usages if matches(budget.conditions, (usage.values | {"team": team}).get)
                ):
                    self.taken["budget", position][team] += _time_us(usage)

    def _add_pools(self, month: str, usages: list[PricedUsage]) -> None:
        kinds: Counter[tuple[Supply, str, bool]] = Counter()
        for usage in usages:
            kinds[usage.supply, model_of(usage), usage.lacks_rate] += _time_us(usage)
        entries = dict(monthly_entries(self._settings, month))
        unpooled = {place for place, entry in entries.items() if isinstance(entry, Asset) and not entry.pooled}
        weighted = {pool for supply, _, lacks_rate in kinds if not lacks_rate for pool in supply.pools}
        for (supply, model, lacks_rate), time_us in kinds.items():
            self.supplies.add(supply)
            for pool in supply.pools:
                self.taken[_entry_at(pool.place)][model] += time_us
                entries.pop(pool.place, None)
            # Where some of a pool's usage has a rate, the rest needs one to be weighed by.
            if lacks_rate and all(pool in weighted or pool.place in unpooled for pool in supply.pools):
                self.unpriced[model] += time_us
        for place in entries:
            self.empty_pool_months[_entry_at(place)].append(month)

    def _add_idle_cloud_nodes(self, month: Interval) -> None:
        """Lists, with no time, the prices of cloud nodes that existed and on which nothing was held."""
        if any(("cloud_node", position) not in self.taken for position in range(len(self._settings.cloud_node))):
            for pool, life in read_node_lives(self._snapshot, self._pricing.supplies, month).items():
                self.taken[_entry_at(pool.place)][life.gpu_model or NO_MODEL] += 0

    def _add_outranked_rates(self) -> None:
        """Lists each model that a rate's glob fits, with no time if another rate wins for that model."""
        fitting = cache(lambda glob: [name for name in self.models if name != NO_MODEL and model_matches(glob, name)])
        for position, rate in enumerate(self._settings.rate):
            for name in fitting(rate.gpu_model) if rate.gpu_model else ():
                self.taken["rate", position][name] += 0

    def _reserves_something(self, rule: Reservation) -> bool:
        """Returns whether a reservation names anything that exists, even nodes that are never free."""
        inventory = [one for one in self._settings.inventory if _fits(one.cluster or rule.cluster, rule.cluster)]
        if rule.owner:
            return any(one.owner and fnmatchcase(one.owner, rule.owner) for one in inventory)
        clusters = [own for own, name in self._snapshot.catalog.clusters().items() if _fits(name, rule.cluster)]
        if rule.name:
            subjects = (one for own in clusters for one in self._snapshot.index(own).facts_of_kind(Kind.RESERVATION))
            return any(fnmatchcase(subject.name, rule.name) for subject in subjects)
        known = {node for own, node in self._nodes if own in clusters}
        known |= {short_name(node) for one in inventory for node in expand(one.nodes)}
        return not known.isdisjoint(map(short_name, expand(rule.nodes or "")))

    @cached_property
    def _nodes(self) -> set[tuple[int, str]]:
        files = UsageFiles(self._snapshot, self._snapshot.catalog.files(FileKind.USAGE, self._during), self._during)
        groups = files.groups(UsageQuery(self._during, ["cluster_id", "node"], ["time_us"]))
        return {(group["cluster_id"], short_name(group["node"])) for group in groups if group["node"]}


class _ByTeam:
    """Finds the globs that fit a team, without trying those that are another team's plain name."""

    def __init__(self, globs: Iterable[str]) -> None:
        self._named: defaultdict[str, list[int]] = defaultdict(list)
        for position, glob in enumerate(globs):
            self._named[glob].append(position)
        self._wild = [glob for glob in self._named if not is_literal(glob)]

    def positions(self, team: str) -> list[int]:
        fitting = {team, *(glob for glob in self._wild if fnmatchcase(team, glob))}
        return sorted(position for glob in fitting for position in self._named.get(glob, ()))


def default_team_key(usage: PricedUsage) -> tuple[str, str]:
    """Returns the key and value that name the team where no rule does. Both are "" if nothing names it."""
    columns = {"namespace": "namespace", "team": "table_team", "account": "account"}
    return next(((key, usage.column(column)) for key, column in columns.items() if usage.column(column)), ("", ""))


def _time_us(usage: PricedUsage) -> int:
    return usage.billed_us if usage.reservation else usage.time_us


def _entry_at(place: str) -> Entry:
    """Returns the section and the position of an entry with a name such as `pool[2]`."""
    section, _, number = place.partition("[")
    return section, int(number.rstrip("]")) - 1


def _fits(name: str | None, glob: str | None) -> bool:
    return name == glob or fnmatchcase(name or "", glob or "*")


def _in_force_in_month(entry: Dated, first_day: date) -> bool:
    return entry.in_force(first_day) or bool(entry.start and entry.start.replace(day=1) == first_day)
