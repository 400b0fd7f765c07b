"""Works out for how long each action that was really taken kept its subject's GPUs free."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from gpuledger.actions.savings.outcome import HeldPrices, Outcome
from gpuledger.billing.pricing.lookup.attributes import Attributes, WorkloadId
from gpuledger.billing.pricing.pricer import Biller
from gpuledger.core import times
from gpuledger.core.times import DAY_MS, FOREVER_MS, MINUTE_MS, Interval, parse_duration_ms
from gpuledger.ledger.query.jobs import JobFiles
from gpuledger.metering.runs.run_records import held_intervals, holding_during, uids
from gpuledger.model.cases import POD, SLURM_JOB, Case, Member, Subject
from gpuledger.model.settings.schema import Settings

# A member that still holds its GPUs this long after the action was not stopped, or came back under the same name.
_TIME_TO_STOP_MS = 15 * MINUTE_MS


class _Holding(NamedTuple):
    """A pod or a run."""

    member: Member
    start_ms: int
    end_ms: int
    work: tuple[str, str]
    """What it shares with the same work started again: a namespace and an owner, or a user and a job's name."""
    limit_ms: int = FOREVER_MS
    """When its time limit would have ended it."""


def hours_to_read(settings: Settings, during: Interval) -> Interval:
    """Returns the period with the time before it in which an action can still save, and a day for its price."""
    start_ms = during[0] - parse_duration_ms(settings.actions.saving_cap) - DAY_MS
    return times.hour_start_ms(start_ms, settings.zone), during[1]


def find_outcomes(biller: Biller, cases: Sequence[Case], during: Interval) -> Iterator[Outcome]:
    """Yields the outcome of each case that warned, acted or saved anything in the period."""
    snapshot, settings = biller.snapshot, biller.pricing.settings
    cap_ms, around = parse_duration_ms(settings.actions.saving_cap), hours_to_read(settings, during)
    cluster_ids = {name: cluster_id for cluster_id, name in snapshot.catalog.clusters().items()}

    def is_in(interval: Interval, at_ms: int | None) -> bool:
        return at_ms is not None and interval[0] <= at_ms < interval[1]

    def workloads_of(subject: Subject) -> list[WorkloadId]:
        return [(cluster_ids[subject.cluster], subject.namespace, one.name, one.uid) for one in subject.members]

    stops = {
        case.id: case
        for case in cases
        if case.when == "idle" and case.undone_ms is None and case.subject.cluster in cluster_ids
        if is_in((during[0] - cap_ms, during[1]), case.applied_ms)
    }
    holdings = _Holdings(biller, around, [case.subject for case in stops.values()])
    prices = HeldPrices(biller, around, {one for case in stops.values() for one in workloads_of(case.subject)})
    for case in cases:
        is_warned, is_acted_on = is_in(during, case.warned_ms), is_in(during, case.applied_ms)
        saved_ms, came_back, price = 0, False, None
        if case.id in stops and case.applied_ms is not None:
            freed, came_back = holdings.time_freed(case.subject, (case.applied_ms, case.applied_ms + cap_ms))
            counted = max(freed[0], during[0]), min(freed[1], during[1], biller.pricing.now_ms)
            saved_ms, price = holdings.watched_ms(case.subject, counted), prices.mean_of(workloads_of(case.subject))
        if is_warned or is_acted_on or saved_ms:
            yield Outcome(
                policy=case.policy,
                subject=case.subject,
                is_warned=is_warned,
                is_acted_on=is_acted_on,
                is_undone=is_acted_on and case.undone_ms is not None,
                came_back=is_acted_on and came_back,
                saved_ms=saved_ms if case.when == "idle" else None,
                price=price,
            )


class _Holdings:
    """The pods and runs that some subjects had, and those that may have taken their place."""

    def __init__(self, biller: Biller, during: Interval, subjects: Sequence[Subject]) -> None:
        self._snapshot, self._during = biller.snapshot, during
        self._max_gap_ms = biller.pricing.settings.telemetry.max_gap_ms
        self._by_member: dict[tuple[str, str, Member], list[_Holding]] = {}
        self._by_work: dict[tuple[str, tuple[str, str]], list[_Holding]] = {}
        self._data_until_ms: dict[str, int] = {}
        # The time between the last sample of one file and the first of the next is no gap in the data.
        bridged = times.union((start, end + self._max_gap_ms) for start, end in self._snapshot.catalog.ingested())
        self._ingested = [(start, end - self._max_gap_ms) for start, end in bridged]
        for cluster_id, cluster in self._snapshot.catalog.clusters().items():
            if own := [subject for subject in subjects if subject.cluster == cluster]:
                found = [*self._read_pods(cluster_id, own), *self._read_runs(cluster_id, own)]
                for namespace, holding in found:
                    self._by_member.setdefault((cluster, namespace, holding.member), []).append(holding)
                    self._by_work.setdefault((cluster, holding.work), []).append(holding)
                ends_ms = (end_ms for _, end_ms in self._snapshot.index(cluster_id).time_range())
                self._data_until_ms[cluster] = max(ends_ms, default=FOREVER_MS)

    def time_freed(self, subject: Subject, allowed: Interval) -> tuple[Interval, bool]:
        """Returns the part of `allowed` in which a stopped subject held nothing, and whether its return ended that.

        `allowed` starts at the action.
        """
        place, (acted_ms, cap_ms) = (subject.cluster, subject.namespace), allowed
        stopped = [
            holding
            for member in subject.members
            for holding in self._by_member.get((*place, member), ())
            if holding.start_ms < acted_ms
        ]
        if not stopped:
            return (acted_ms, acted_ms), False
        if (gone_ms := max(holding.end_ms for holding in stopped)) > acted_ms + _TIME_TO_STOP_MS:
            return (acted_ms, acted_ms), True
        alike = (one for work in {one.work for one in stopped} for one in self._by_work[subject.cluster, work])
        back_ms = min((one.start_ms for one in alike if one.start_ms >= acted_ms), default=FOREVER_MS)
        limit_ms = min(holding.limit_ms for holding in stopped)
        return (max(acted_ms, gone_ms), min(cap_ms, back_ms, limit_ms)), back_ms < cap_ms

    def watched_ms(self, subject: Subject, freed: Interval) -> int:
        """Returns how much of the time the ledger has data for. At other times the subject may have been back."""
        start_ms, end_ms = freed[0], min(freed[1], self._data_until_ms[subject.cluster])
        return sum(times.overlap_ms((start_ms, end_ms), piece) for piece in self._ingested) if start_ms < end_ms else 0

    def _read_pods(self, cluster_id: int, subjects: Sequence[Subject]) -> Iterator[tuple[str, _Holding]]:
        """Yields the pods of the subjects' namespaces, and the jobs that only labels name, with their namespaces."""
        attributes = Attributes(self._snapshot, self._during, self._max_gap_ms)
        namespaces = {subject.namespace for subject in subjects}
        for row in self._snapshot.index(cluster_id).workloads_in(namespaces, self._during):
            if row.start_ms is not None and row.end_ms is not None:
                work = row.namespace, attributes.owner(cluster_id, row) or f"{POD}/{row.workload}"
                yield row.namespace, _Holding(Member(row.workload, row.uid), row.start_ms, row.end_ms, work)

    def _read_runs(self, cluster_id: int, subjects: Sequence[Subject]) -> Iterator[tuple[str, _Holding]]:
        """Yields the runs of the users whose jobs are among the subjects."""
        jobs = [member.name for subject in subjects if subject.kind == SLURM_JOB for member in subject.members]
        if not jobs:
            return
        runs = JobFiles(self._snapshot, cluster_id).select(lambda own: holding_during(own, self._during), self._during)
        users = runs.filter(pc.is_in(runs["job"], pa.array(jobs)))["user"].unique()
        runs = runs.filter(pc.is_in(runs["user"], users))
        columns = uids(runs).to_pylist(), *(edges.tolist() for edges in held_intervals(runs))
        for run, uid, start_ms, end_ms in zip(runs.to_pylist(), *columns, strict=True):
            limit_ms = start_ms + run["time_limit_ms"] if run["time_limit_ms"] else FOREVER_MS
            yield (
                "",
                _Holding(Member(run["job"], uid), start_ms, end_ms, (run["user"], run["job_name"] or ""), limit_ms),
            )
