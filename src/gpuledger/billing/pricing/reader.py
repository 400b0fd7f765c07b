"""Reads usage, and gives it a team and an exact, unrounded price (rules 13 to 15).

The rows are grouped just finely enough for the keys that were asked for and the keys that the rules use.
"""

from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from dataclasses import replace as replace_fields
from datetime import date
from decimal import Decimal
from fractions import Fraction
from functools import cache, cached_property, lru_cache, partial
from itertools import chain, repeat
from operator import itemgetter
from typing import Any

import pyarrow as pa
from msgspec.structs import replace

from gpuledger.billing.pricing.capacity.declared_capacity import DeclaredCapacity
from gpuledger.billing.pricing.costliest import pick_costliest
from gpuledger.billing.pricing.lookup.alike_nodes import AlikeNodes
from gpuledger.billing.pricing.lookup.alike_workloads import Classify, pick_alike
from gpuledger.billing.pricing.lookup.attributes import WorkloadId
from gpuledger.billing.pricing.lookup.key_lookup import Group, KeyLookup, format_time_key
from gpuledger.billing.pricing.lookup.reassigned import ReassignedWorkloads
from gpuledger.billing.pricing.parts import PartReader
from gpuledger.billing.pricing.payers import Payers
from gpuledger.billing.pricing.priced_usage import PricedUsage, Reassigned, Ruling
from gpuledger.billing.pricing.service_units import SERVICE_UNIT_SUMS, ServiceUnits
from gpuledger.billing.pricing.splits import split_by_cost_centre
from gpuledger.billing.rules import models
from gpuledger.billing.rules.cost_centres import CostCentres
from gpuledger.billing.rules.rules import Rules, classify_values
from gpuledger.billing.rules.supplies import Supplies, Supply, reads_node
from gpuledger.core import times
from gpuledger.core.money import minor_digits
from gpuledger.core.times import BEGINNING_MS, EARLIEST_MS, Interval
from gpuledger.ledger.catalog.files import FileKind
from gpuledger.ledger.query.planner import HOLDER_COLUMNS, PARTS, RowFilter
from gpuledger.ledger.query.usage import BUCKET, UsageFiles, UsageQuery
from gpuledger.ledger.reassignments import reassignments_in_force
from gpuledger.ledger.store import Snapshot
from gpuledger.model.keys import BOOKING_KEYS, NODE_LABEL_PREFIX, TIME_KEYS
from gpuledger.model.measures import HOLDER_SUMS
from gpuledger.model.readings import Ints
from gpuledger.model.results.reassignments import Reassignment
from gpuledger.model.settings.schema import Billing, BillingModel, Rate, Settings, TeamRule
from gpuledger.model.usage import KEY_COLUMNS, Status, Weighting

# These are worked out under the billing terms. Every other sum is a stored column.
_WORKED_OUT = ("billed_us", "estimated_us", "effective_us", "effective_measured_us", *SERVICE_UNIT_SUMS)
# Every query reads the sums of a holder's measures, and those that the findings about a report need.
_SUMS = (
    *(name for name in HOLDER_SUMS if name not in _WORKED_OUT),
    "pooled_us",
    "shared_us",
    "disowned_us",
    "listed_us",
)
_HELD = Status.HELD.value
_FREE_OF_CHARGE = Fraction()
NO_SUMS = dict.fromkeys((*_SUMS, *_WORKED_OUT), 0)


_NOBODY = Ruling()
PriceUsage = Callable[[Iterable[PricedUsage]], Iterable[PricedUsage]]


@dataclass(frozen=True)
class Pricing:
    """What prices usage: the settings, the billing model and rate that the user gave in their place, and the time."""

    settings: Settings
    model: BillingModel | None
    rate: Decimal | None
    now_ms: int
    reassignments: tuple[Reassignment, ...] | None = None
    """The reassignments to apply, in place of those that are in force."""

    @cached_property
    def rules(self) -> Rules:
        """The settings' rules. A `rate` replaces all of the settings' rates."""
        return Rules(self._with_given_rate)

    @cached_property
    def supplies(self) -> Supplies:
        """The settings' pools, assets and cloud nodes. A `rate` replaces them all."""
        settings = self._with_given_rate
        return Supplies(
            settings if self.rate is None else replace(settings, pool=(), asset=(), cloud_node=()), self.rules
        )

    @property
    def _with_given_rate(self) -> Settings:
        return self.settings if self.rate is None else replace(self.settings, rate=(Rate(per_gpu_hour=self.rate),))

    @cached_property
    def cost_centres(self) -> CostCentres:
        return CostCentres(self.settings)

    @cached_property
    def alike_nodes(self) -> Callable[[Snapshot], AlikeNodes]:
        """A statement reads one month several times, and each reading needs the same labels and stand-ins."""
        return lru_cache(maxsize=1)(partial(AlikeNodes, supplies=self.supplies))

    @cached_property
    def key_lookup(self) -> Callable[[Snapshot, Interval], KeyLookup]:
        """Those readings also need the same records of workloads, with a reading of the month before between them."""
        settings, alike_nodes = self.settings, self.alike_nodes
        return lru_cache(maxsize=2)(lambda own, during: KeyLookup(own, settings, during, alike_nodes(own).labels))

    def payers(self, snapshot: Snapshot) -> Payers:
        return Payers(snapshot, self.settings, self.rules, self.cost_centres)


class UsageReader:
    """Reads one period's usage by some keys, at the rates. `Biller` then applies the pools.

    Held usage is further split into `PricedUsage.parts` by `part_keys`.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        pricing: Pricing,
        during: Interval,
        keys: Sequence[str],
        row_filter: RowFilter | None = None,
        part_keys: Sequence[str] = (),
    ) -> None:
        self._snapshot, self._pricing, self._during, self._row_filter = snapshot, pricing, during, row_filter
        self._keys = list(dict.fromkeys(keys))
        self._settings = settings = pricing.settings
        self._clusters = snapshot.catalog.clusters()
        self._rules, self._alike_nodes = pricing.rules, pricing.alike_nodes(snapshot)
        self._lookup = pricing.key_lookup(snapshot, during)
        given = pricing.reassignments
        self._reassigned = ReassignedWorkloads(
            reassignments_in_force(snapshot) if given is None else given, during, self._lookup.attributes
        )
        self._payers = pricing.payers(snapshot)
        self._service_units = ServiceUnits(snapshot, settings)
        self._part_keys = part_keys
        self._parts = PartReader(part_keys, self._lookup, self._service_units, settings.zone) if part_keys else None
        self._needed = {*self._keys, *self._payers.keys, *pricing.supplies.keys}
        self._booking_keys = [key for key in self._keys if key in BOOKING_KEYS]
        if "department" in self._booking_keys:
            # A condition on the department is tried on every level of the path.
            self._booking_keys.append("department_path")
        self._minor_units = 10 ** minor_digits(settings.currency)
        looked_up = (key for key in self._keys if key not in ("team", *BOOKING_KEYS, *TIME_KEYS))
        self._value_getters = [(key, self._lookup.getter(key)) for key in looked_up]
        # A large report has tens of thousands of groups, but few different moments and few cases for the rules.
        self._local_date = cache(lambda instant_ms: times.local_date(instant_ms, settings.zone))
        self._moment = cache(self._moment_at)
        self._rulings: dict[object, Ruling] = {}
        self._getter = cache(self._lookup.getter)
        self._classify = cache(partial(classify_values, settings))
        self._hardware = cache(self._look_up_hardware)
        self._supply_needs_node = bool(pricing.supplies.node_keys)
        # A case is all that the rules can ask about a group: these columns, and the values of their other keys.
        columns = ["cluster_id", "gpu_model", "scheduler", *HOLDER_COLUMNS]
        columns += sorted(self._payers.keys & {*KEY_COLUMNS} - {"user"})
        self._case_columns = itemgetter(*columns)
        looked_up_keys = self._payers.keys - {*columns, "team", "cluster"}
        self._case_getters = [self._case_getter(key) for key in looked_up_keys if not key.startswith(NODE_LABEL_PREFIX)]

    def read(
        self,
        more_sums: Sequence[str] = (),
        workloads: Sequence[WorkloadId] | None = None,
        nodes: Sequence[str] | None = None,
    ) -> Iterator[PricedUsage]:
        """Yields the priced usage of the stored rows. `workloads` and `nodes` limit the rows as in `UsageQuery`."""
        for terms, files, query in self._monthly_queries(more_sums, workloads, nodes):
            effective, means = models.effective(terms), query.fleet_means
            calibration = Fraction(repr(terms.calibration)) if terms.calibration != 1 else None
            needs_signal = models.weighting_of(terms) is not None
            reassigned = self._reassigned.names_during(query.during)
            for group in self._service_units.groups(files, query):
                group.setdefault(BUCKET, query.during[0])
                group["cluster"] = self._clusters[group["cluster_id"]]
                signal_us = group[effective.column]
                group["effective_us"] = signal_us / calibration if calibration else signal_us
                group["effective_measured_us"] = group[effective.measured_column]
                if not means:
                    group["billed_us"], group["estimated_us"] = group["time_us"], 0
                parts = group.pop(PARTS, None)
                line = self._price_group(group, terms, not needs_signal or group["gpu_model"] in means)
                if self._parts and line.team is not None:
                    line.parts = self._parts.read(parts, line, calibration)
                if query.pick_alike and line.workload not in reassigned:
                    # The group has the usage of several workloads, under the name of one.
                    del line.workload, line.uid
                if query.stand_ins:
                    # The group has the usage of several nodes, under the name of one.
                    del line.node
                if "cost_centre" in self._booking_keys and len(line.booking.centres) > 1:
                    yield from split_by_cost_centre(line)
                else:
                    yield line

    def costliest_workloads(self, count: int, apply_pools: PriceUsage) -> RowFilter:
        """Returns a filter that passes at least each team's `count` costliest workloads of a month.

        If the rules price service units, any workload could be the costliest, and the filter passes all.
        """
        if any(rate.per_service_unit is not None for rate in self._settings.rate):
            return {}
        names: set[str] = set()
        for terms, files, query in self._monthly_queries():
            reassigned = frozenset(self._reassigned.names_during(query.during))
            by = [key for key in query.by if query.pick_alike or key not in ("workload", "uid")]
            # A reassigned workload may take a place among the leaders of a team that does not pay for it.
            groups = files.leading_workloads(replace_fields(query, by=by, named=()), count + len(reassigned))
            held = {"status": _HELD, "workload": "", "uid": "", BUCKET: query.during[0]}
            for group in groups:
                group |= NO_SUMS | held | {"cluster": self._clusters[group["cluster_id"]]} | group
            has_signal = [not models.weighting_of(terms) or one["gpu_model"] in query.fleet_means for one in groups]
            priced = apply_pools(map(self._price_group, groups, repeat(terms), has_signal))
            names |= pick_costliest(priced, count, reassigned)
        return {"workload": names}

    def _monthly_queries(
        self,
        more_sums: Sequence[str] = (),
        workloads: Sequence[WorkloadId] | None = None,
        nodes: Sequence[str] | None = None,
    ) -> Iterator[tuple[Billing, UsageFiles, UsageQuery]]:
        """Yields a query for each month with data, because billing terms and the means that fill gaps go by month."""
        by = ["cluster_id", "namespace", "scheduler", "account", "table_team", "gpu_model"]
        by += sorted(self._lookup.columns(self._needed) - {*by})
        stored = self._snapshot.catalog.files(FileKind.USAGE, self._during)
        with_data = times.within([self._during], [(entry.start_ms, entry.end_ms) for entry in stored])
        for month in sorted({m for interval in with_data for m in times.months_over(*interval, self._settings.zone)}):
            during = max(month[0], self._during[0]), min(month[1], self._during[1])
            terms = models.terms_on(self._settings.billing, self._local_date(month[0]), self._pricing.model)
            weighting, effective = models.weighting_of(terms), models.effective(terms)
            files = self._files(month if weighting else during)
            means = self._fleet_means(files, month, weighting) if weighting else {}
            buckets = self._buckets(during)
            named = () if "workload" in by else sorted(self._reassigned.names_during(during))
            own_by = [*by, "workload", "uid"] if named else by
            sums = list(dict.fromkeys([*_SUMS, effective.column, effective.measured_column, *more_sums]))
            if not means:
                weighting = None
            query = UsageQuery(
                during,
                by=[*own_by, BUCKET] if buckets else own_by,
                named=named,
                sums=sums,
                buckets=buckets,
                weighting=weighting,
                fleet_means=means,
                workloads=workloads,
                nodes=nodes,
                stand_ins=self._stand_ins(during) if "node" in by else {},
                pick_alike=self._alike_workloads(during),
            )
            yield terms, files, self._parts.add_to(query, terms) if self._parts else query

    def _alike_workloads(self, during: Interval) -> Callable[[pa.Table], Ints] | None:
        """Returns what picks the workloads to sum as one, if only their labels, owners and the like are asked about."""
        keys = {key for key in self._needed if self._is_of_workloads(key)}
        if not keys or keys & {"workload", "uid"}:
            return None
        classes: dict[str, Classify] = {key: _as_it_is if key in self._keys else self._classify(key) for key in keys}
        return partial(pick_alike, self._lookup, classes, self._reassigned.names_during(during), {BUCKET: during[0]})

    def _case_getter(self, key: str) -> Callable[[Group], Hashable]:
        """Returns what gives as much of a key's value as the rules ask about: a glob makes one class of many names."""
        value_of = self._getter(key)
        if not self._is_of_workloads(key):
            return value_of
        classify = self._classify(key)
        return lambda group: classify(value_of(group))

    def _is_of_workloads(self, key: str) -> bool:
        return "workload" in self._lookup.columns([key])

    def _stand_ins(self, during: Interval) -> dict[tuple[int, str], str]:
        """Returns a stand-in for each node that neither the rules nor the keys tell from another."""
        if any(reads_node(key) and not key.startswith(NODE_LABEL_PREFIX) for key in self._keys):
            return {}
        labels = tuple(sorted(key for key in self._needed if key.startswith(NODE_LABEL_PREFIX)))
        return self._alike_nodes.stand_ins(during, labels)

    def read_declared(self, until_ms: int) -> Iterator[PricedUsage]:
        """Yields the capacity in the inventory that no usage accounts for."""
        if not self._settings.inventory:
            return
        capacity = DeclaredCapacity(self._snapshot, self._settings)
        start_ms, end_ms = max(self._during[0], EARLIEST_MS), min(self._during[1], until_ms)
        for month in times.months_over(start_ms, end_ms, self._settings.zone):
            during = max(month[0], self._during[0]), min(month[1], end_ms)
            for group in capacity.groups(self._files(during), during, self._buckets(during)):
                yield self._price_group(
                    NO_SUMS | group | {"on_card": False, "shared": False}, self._settings.billing, True
                )

    def price_unstored(self, group: dict[str, Any]) -> PricedUsage:
        """Applies the team rules and the rates to a group that has the keys of a usage row, but is not stored."""
        return self._price_group(NO_SUMS | group, self._settings.billing, True)

    def _files(self, interval: Interval) -> UsageFiles:
        entries = self._snapshot.catalog.files(FileKind.USAGE, interval)
        return UsageFiles(self._snapshot, entries, interval, self._row_filter)

    def _fleet_means(self, files: UsageFiles, month: Interval, weighting: Weighting) -> dict[str | None, float]:
        """Returns the mean signal of each GPU model, at which unmeasured time is billed (rule 15).

        The mean is the month's, or else that of all earlier time, or else that of the first later month that has one.
        So new usage does not keep changing it.
        """
        means, end_ms = files.means(weighting), (self._snapshot.catalog.all_data() or month)[1]
        for other in chain([(BEGINNING_MS, month[0])], times.months_over(month[1], end_ms, self._settings.zone)):
            if None not in means.values():
                break
            found = self._files(other).means(weighting)
            means = {model: found.get(model) if mean is None else mean for model, mean in means.items()}
        return {model: mean for model, mean in means.items() if mean is not None}

    def _buckets(self, during: Interval) -> dict[int, int]:
        """Maps each hour to the start of its bucket, an interval in which no key, rule or label changes.

        The map is empty if one bucket will do.
        """
        zone = self._settings.zone
        changes = {times.midnight_ms(day, zone) for day in self._payers.dates} | self._reassigned.changes_ms()
        changes |= self._lookup.changes_ms({*self._needed, *self._part_keys})
        ordered = sorted(change for change in changes if during[0] < change < during[1])
        if not ordered and not self._needed & {"hour", "day"}:
            return {}
        first_hours: dict[object, int] = {}
        buckets = {}
        for hour_ms in times.hour_starts(*during, zone):
            unit = hour_ms if "hour" in self._needed else self._local_date(hour_ms) if "day" in self._needed else None
            buckets[hour_ms] = first_hours.setdefault((unit, bisect_right(ordered, hour_ms)), hour_ms)
        return buckets

    def _price_group(self, group: dict[str, Any], terms: Billing, has_signal: bool) -> PricedUsage:
        """Returns a group of usage rows with its values of the keys, its team and its rate."""
        day, in_books, pricing_period, values = self._moment(group[BUCKET])
        values, ruling = values.copy(), _NOBODY
        reassigned, node = None, group["node"] if self._supply_needs_node else None
        supply, node_labels = self._hardware(group["cluster"], group["gpu_model"], node, group[BUCKET])
        for key, value_of in self._value_getters:
            values[key] = value_of(group)
        if group["status"] != _HELD:
            has_signal = True
        else:
            case: object = self._case_columns(group), pricing_period, node_labels
            if self._case_getters:
                case = case, *[value_of(group) for value_of in self._case_getters]
            ruling = self._rulings.get(case) or self._rulings.setdefault(case, self._ask_rules(group, day, in_books))
            if self._reassigned and (covering := self._reassigned.covering(group)):
                reassigned = Reassigned.under(covering, ruling)
                team = reassigned.team or ""
                rule = ruling.team_rule if team == ruling.team else self._rules.rule_naming(team, day)
                ruling = self._ask_rates(group, day, in_books, team, rule, reassigned.grant)
            if not (has_signal and in_books):
                group["billed_us"] = group["estimated_us"] = 0
        if "team" in values:
            values["team"] = ruling.team or group.get("table_team") or None
        if self._booking_keys:
            booked = ruling.booking.key_values()
            values |= {key: booked[key] for key in self._booking_keys}
        usage = PricedUsage(group, values, day, terms, self._minor_units, ruling, has_signal or not in_books, in_books)
        usage.supply = supply
        if reassigned:
            usage.reassigned = reassigned
            if reassigned.refund:
                usage.waive_price()
        return usage

    def _look_up_hardware(
        self, cluster: str, gpu_model: str | None, node: str | None, at_ms: int
    ) -> tuple[Supply, tuple[str | None, ...]]:
        """Returns some hardware's supply at an instant, and those of its node's labels that any rule asks about."""
        supplies, hardware = self._pricing.supplies, {"cluster": cluster, "gpu_model": gpu_model, "node": node}
        keys = (key for key in supplies.node_keys if key.startswith(NODE_LABEL_PREFIX))
        labels = {key: self._lookup.node_labels.value(cluster, node, key, at_ms) for key in keys}
        return supplies.of(self._local_date(at_ms), (hardware | labels).get), tuple(labels.values())

    def _moment_at(self, at_ms: int) -> tuple[date, bool, int, dict[str, str | None]]:
        """Returns an instant's day, whether the day is in the books, its pricing period, and the time keys' values.

        A pricing period is a numbered run of days on which the same rules are in force.
        """
        day = self._local_date(at_ms)
        values = {
            key: format_time_key(key, at_ms, self._settings.zone) if key in TIME_KEYS else None for key in self._keys
        }
        return day, day >= (self._settings.books_start or day), bisect_right(self._payers.dates, day), values

    def _ask_rules(self, group: dict[str, Any], day: date, in_books: bool) -> Ruling:
        team, rule = self._rules.team(day, lambda key: self._getter(key)(group))
        return self._ask_rates(group, day, in_books, team, rule)

    def _ask_rates(
        self,
        group: dict[str, Any],
        day: date,
        in_books: bool,
        team: str,
        rule: TeamRule | None,
        grant: str | None = None,
    ) -> Ruling:
        is_slurm_run = group["scheduler"] == "slurm"
        ruling = self._payers.rule(team, rule, day, lambda key: self._getter(key)(group), is_slurm_run, grant)
        return ruling if in_books else Ruling(team, rule, price=_FREE_OF_CHARGE, booking=ruling.booking)


def _as_it_is(value: str | None) -> str | None:
    return value
