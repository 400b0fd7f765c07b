"""Sums outages and losses into availability, MTBF, MTTR and cost: by node, by group of nodes, by cause and by team."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple, TypeVar

from gpuledger.analysis.reliability.evidence import NodeEvidence, read_evidence
from gpuledger.analysis.reliability.faults import FoundFault, find_faults
from gpuledger.analysis.reliability.health import hidden_xid_findings
from gpuledger.analysis.reliability.holders import Holder
from gpuledger.analysis.reliability.lemons import TrackRecord, find_lemons
from gpuledger.analysis.reliability.losses import Losses
from gpuledger.analysis.reliability.members import Member, find_members
from gpuledger.analysis.reliability.outages import Downtime, Outage, find_downtime
from gpuledger.analysis.reliability.victims import Incident
from gpuledger.billing.pricing import costs, measures
from gpuledger.billing.pricing.keys import Filter
from gpuledger.billing.pricing.priced_usage import PricedUsage
from gpuledger.billing.pricing.pricer import Biller
from gpuledger.billing.rules.apportion import as_money
from gpuledger.core import times
from gpuledger.core.findings import Finding, counted, some_of
from gpuledger.core.formatting import percent
from gpuledger.core.hostlist import expand
from gpuledger.core.money import minor_digits
from gpuledger.core.times import HOUR_MS, MINUTE_MS, Interval
from gpuledger.model.measures import as_hours
from gpuledger.model.results.reliability import FailureCause, HurtTeam, Reliability, ReliabilityReport

K = TypeVar("K")
T = TypeVar("T")
# A scheduler notices that a node is gone some minutes before or after it ends the node's jobs.
_SAME_FAILURE_MS = 10 * MINUTE_MS
# The report warns if more of the nodes' time than this was not watched.
_MOST_UNWATCHED_RATIO = 0.05


class _PricedOutage(NamedTuple):
    member: Member
    outage: Outage
    cost: int | None


@dataclass
class _Harm:
    """What one incident cost one team in one month. It is rounded as the credit for it is."""

    incident: Incident
    member: Member | None
    cause: str
    team: str
    usages: list[PricedUsage] = field(default_factory=list)
    failed_jobs: set[Holder] = field(default_factory=set)


def build_report(biller: Biller, period: Interval | None, all_data: Interval, where: Filter) -> ReliabilityReport:
    """Returns the report for a period of whole hours, or with None for `all_data` and all outages in tables."""
    settings, now_ms = biller.pricing.settings, biller.pricing.now_ms
    nodes = read_evidence(biller.snapshot, settings, now_ms)
    period = period or _with_tables(all_data, nodes, biller)
    faults = find_faults(biller.snapshot, nodes, settings, now_ms)
    return _Report(biller, period, nodes, faults).build(where)


def _with_tables(all_data: Interval, nodes: Sequence[NodeEvidence], biller: Biller) -> Interval:
    """Widens a period to the whole days that have an outage in a table."""
    zone = biller.pricing.settings.zone
    starts_ms = [int(span.get("since_ms")) for node in nodes for span in node.spans("outage")]
    first_ms = times.midnight_ms(times.local_date(min(starts_ms), zone), zone) if starts_ms else all_data[0]
    return min(first_ms, all_data[0]), all_data[1]


class _Report:
    def __init__(
        self, biller: Biller, period: Interval, nodes: list[NodeEvidence], faults: Sequence[FoundFault]
    ) -> None:
        self._biller, self._period, self._settings = biller, period, biller.pricing.settings
        self._digits, self._clusters = minor_digits(self._settings.currency), biller.snapshot.catalog.clusters()
        members = list(find_members(biller.snapshot, self._settings, nodes, period))
        self._members = {(one.node.cluster_id, one.node.name): one for one in members}
        # An outage with no end lasts until the last thing that the ledger knows, and not until the day of asking.
        ends_ms = [one.watched[-1][1] for one in members if one.watched]
        ends_ms.append((biller.snapshot.catalog.all_data() or period)[1])
        self._known = period[0], min(period[1], biller.pricing.now_ms, max(ends_ms))
        of_node = _grouped(faults, lambda fault: (fault.node.cluster_id, fault.node.name))
        self._downtime: dict[Member, Downtime] = {
            member: find_downtime(member, of_node.get(key, []), self._known, self._settings.telemetry.max_gap_ms)
            for key, member in self._members.items()
        }
        self._harms = self._find_harms(Losses(biller, nodes, faults, period))

    def build(self, where: Filter) -> ReliabilityReport:
        chosen = [member for member in self._downtime if where.admits(member.keys)]
        harms = [harm for harm in self._harms if where.admits(self._keys_of(harm))]
        outages = [self._price(member, outage) for member in chosen for outage in self._downtime[member].outages]
        own_outages, own_harms = _grouped(outages, lambda one: one.member), _grouped(harms, lambda one: one.member)
        members = [one for one in chosen if self._downtime[one].up_ms or one in own_outages or one in own_harms]

        def sum_by(*keys: str) -> list[Reliability]:
            rows = [
                self._sum(
                    group,
                    [outage for member in group for outage in own_outages.get(member, ())],
                    [harm for member in group for harm in own_harms.get(member, ())],
                    keys,
                )
                for group in _grouped(members, lambda member: tuple(member.keys[key] for key in keys)).values()
            ]
            return sorted(rows, key=lambda row: (row.availability is None, row.availability, -row.outages))

        records = [self._track_record(member, own_harms.get(member, [])) for member in members]
        return ReliabilityReport(
            start=times.to_datetime(self._period[0]),
            end=times.to_datetime(self._period[1]),
            currency=self._settings.currency,
            totals=self._sum(members, outages, harms, ()),
            gpu_models=sum_by("gpu_model"),
            racks=sum_by("rack"),
            nodes=sum_by("cluster", "node", "gpu_model", "rack"),
            causes=self._causes(outages, harms),
            lemons=list(find_lemons(records, self._period)),
            teams=self._teams(harms),
            findings=list(self._findings(chosen, outages)),
        )

    def _find_harms(self, losses: Losses) -> list[_Harm]:
        harms: dict[tuple[Incident, str | None, str | None], _Harm] = {}
        for loss in losses:
            incident, team = loss.incident, loss.usage.team
            lost = losses.lost_work.get(loss.holder) if loss.ground == "lost_work" else None
            if (key := (incident, team, loss.usage.values["month"])) not in harms:
                harms[key] = _Harm(incident, *self._blame(incident, lost.life.nodes if lost else ""), team or "")
            harms[key].usages.append(loss.usage)
            # A job counts in the period in which it ended.
            if lost and self._period[0] < lost.life.end_ms <= self._period[1]:
                harms[key].failed_jobs.add(loss.holder)
        return list(harms.values())

    def _blame(self, incident: Incident, hostlist: str) -> tuple[Member | None, str]:
        """Returns an incident's node and cause. For NODE_FAIL, they are those of an outage that began just then."""
        if incident.fault:
            return self._members.get((incident.cluster_id, incident.fault.node.name)), incident.cause
        suspects = filter(None, (self._members.get((incident.cluster_id, name)) for name in expand(hostlist)))
        for member in suspects:
            for outage in self._downtime[member].outages:
                if abs(outage.during[0] - incident.during[0]) <= _SAME_FAILURE_MS:
                    return member, outage.cause
        return self._members.get((incident.cluster_id, incident.node or "")), incident.cause

    def _keys_of(self, harm: _Harm) -> dict[str, str | None]:
        if harm.member:
            return harm.member.keys
        cluster, model = self._clusters[harm.incident.cluster_id], harm.usages[0].gpu_model
        return {"cluster": cluster, "node": None, "gpu_model": model, "rack": None}

    def _price(self, member: Member, outage: Outage) -> _PricedOutage:
        price = self._biller.hardware_price(outage.during[0], member.node.cluster, member.gpu_model)
        if price is None or outage.gpu_ms is None:
            return _PricedOutage(member, outage, None)
        return _PricedOutage(member, outage, round(price * Fraction(outage.gpu_ms * 10**self._digits, HOUR_MS)))

    def _sum(
        self, members: list[Member], outages: list[_PricedOutage], harms: list[_Harm], keys: Sequence[str]
    ) -> Reliability:
        up_ms, down_ms = sum(self._downtime[one].up_ms for one in members), _down_ms(outages)
        gpu_ms = _sum_known(one.outage.gpu_ms for one in outages)
        repairs_ms = [one.outage.repair_ms for one in outages if one.outage.repair_ms is not None]
        # An outage that runs on into time which nothing watched would make that time look all down.
        is_known = any(times.within(one.watched, [self._known]) for one in members)
        return Reliability(
            **{key: members[0].keys[key] for key in keys},
            nodes=len(members),
            up_hours=_hours(up_ms),
            down_hours=_hours(down_ms),
            planned_hours=_hours(sum(self._downtime[one].planned_ms for one in members)),
            outages=len(outages),
            availability=up_ms / (up_ms + down_ms) if is_known and up_ms + down_ms else None,
            mtbf_hours=_hours(up_ms // len(outages)) if is_known and outages else None,
            mttr_hours=_hours(sum(repairs_ms) // len(repairs_ms)) if repairs_ms else None,
            down_gpu_hours=None if gpu_ms is None else _hours(gpu_ms),
            down_cost=self._money(one.cost for one in outages),
            failed_jobs=len(_failed_jobs(harms)),
            refund_gpu_hours=_refund_hours(harms),
            refund_cost=self._refund_cost(harms),
        )

    def _money(self, amounts: Iterable[int | None]) -> Decimal | None:
        return None if (total := _sum_known(amounts)) is None else as_money(total, self._digits)

    def _refund_cost(self, harms: list[_Harm]) -> Decimal | None:
        is_priced = [any(usage.unit_price is not None for usage in harm.usages) for harm in harms]
        return self._money(
            costs.rounded_cost(one.usages) if has else None for one, has in zip(harms, is_priced, strict=True)
        )

    def _causes(self, outages: list[_PricedOutage], harms: list[_Harm]) -> list[FailureCause]:
        """Returns the causes, with the most frequent first. People type them, so letter case makes no difference."""
        own_outages = _grouped(outages, lambda one: one.outage.cause.casefold())
        own_harms = _grouped(harms, lambda one: one.cause.casefold())
        rows = []
        for key in sorted({*own_outages, *own_harms}):
            down, hurt = own_outages.get(key, []), own_harms.get(key, [])
            rows.append(
                FailureCause(
                    cause=min([*(one.outage.cause for one in down), *(one.cause for one in hurt)]),
                    outages=len(down),
                    nodes=len({*(one.member for one in down), *(one.member for one in hurt)} - {None}),
                    down_hours=_hours(_down_ms(down)),
                    down_cost=self._money(one.cost for one in down),
                    failed_jobs=len(_failed_jobs(hurt)),
                    refund_cost=self._refund_cost(hurt),
                )
            )
        return sorted(rows, key=lambda row: (-row.outages, -row.failed_jobs))

    def _teams(self, harms: list[_Harm]) -> list[HurtTeam]:
        rows = [
            HurtTeam(
                team=team,
                failed_jobs=len(_failed_jobs(own)),
                refund_gpu_hours=_refund_hours(own),
                refund_cost=self._refund_cost(own),
            )
            for team, own in _grouped(harms, lambda harm: harm.team).items()
        ]
        return sorted(rows, key=lambda row: (-row.refund_gpu_hours, row.team))

    def _track_record(self, member: Member, harms: list[_Harm]) -> TrackRecord:
        """Returns a node's failures: its outages, and the times at which it ended jobs without one."""
        downtime = self._downtime[member]
        failures = [(outage.during, outage.cause) for outage in downtime.outages]
        for harm in sorted((one for one in harms if one.failed_jobs), key=lambda one: one.incident.during):
            at_ms = harm.incident.during[0]
            if not any(start - _SAME_FAILURE_MS <= at_ms <= end + _SAME_FAILURE_MS for (start, end), _ in failures):
                failures.append(((at_ms, at_ms), harm.cause))
        known_ms = downtime.up_ms or max(0, self._known[1] - self._known[0])
        return TrackRecord(member.node, known_ms, failures, [job.name for job in _failed_jobs(harms)])

    def _findings(self, members: list[Member], outages: list[_PricedOutage]) -> Iterator[Finding]:
        if not members:
            message = "The ledger knows of no such GPU node in this period."
            yield Finding("no_nodes", "info", "nodes", message, "Check the period and --where, or ingest some data.")
            return
        during = self._period[0], min(self._period[1], self._biller.pricing.now_ms)
        existed_ms = sum(times.overlap_ms(one, during) for member in members for one in member.existed)
        known_ms = _down_ms(outages) + sum(
            self._downtime[one].up_ms + self._downtime[one].planned_ms for one in members
        )
        if existed_ms and (unwatched := 1 - known_ms / existed_ms) > _MOST_UNWATCHED_RATIO:
            yield Finding(
                "outages_not_watched",
                "warning",
                "availability",
                f"For {percent(unwatched)} of the nodes' time, no source would have shown an outage. That time counts "
                "as neither up nor down.",
                "Ingest `sacct` itself, the nodes' telemetry, or a table of outages with the period that it covers.",
            )
        if only_in_table := [member.node.name for member in members if member.is_only_in_table]:
            yield Finding(
                "nodes_only_in_outages",
                "warning",
                "availability",
                f"Only a table of outages names {counted(len(only_in_table), 'node')} ({some_of(only_in_table)}). If "
                "nodes that never failed are missing from the ledger, availability and MTBF are too low.",
                "Declare all nodes under [[inventory]], which also gives their GPUs and racks. If they are there, "
                "check the table's spelling, or retract it and ingest it with --cluster.",
            )
        if 0 < (unpriced := sum(one.cost is None for one in outages)) < len(outages):
            message = f"The cost leaves out {counted(unpriced, 'outage')} of nodes with no rate or of unknown size."
            yield Finding("outages_not_priced", "info", "down_cost", message, "Add a [[rate]], or an [[inventory]].")
        yield from hidden_xid_findings((member.node for member in members), self._period)


def _grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def _sum_known(amounts: Iterable[int | None]) -> int | None:
    """Returns the sum of the amounts that are known, or None if there are some and none is."""
    given = list(amounts)
    known = [amount for amount in given if amount is not None]
    return sum(known) if known or not given else None


def _hours(time_ms: int) -> float:
    return as_hours(time_ms * 1000)


def _down_ms(outages: list[_PricedOutage]) -> int:
    return sum(one.outage.during[1] - one.outage.during[0] for one in outages)


def _failed_jobs(harms: list[_Harm]) -> set[Holder]:
    return {job for harm in harms for job in harm.failed_jobs}


def _refund_hours(harms: list[_Harm]) -> float:
    return as_hours(sum(measures.total(harm.usages, "time_us") for harm in harms))
