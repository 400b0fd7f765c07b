"""A record says that a workload still holds its GPUs, but the labels have stopped naming it.

The record wins (rule 7), so the time is billed. It is too much if the workload's end was lost or came late, or if the
two sources' clocks differ.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from gpuledger.books.reconciliation.doubts import WORKLOAD_COLUMNS, Cause, Doubt, workload_in
from gpuledger.books.reconciliation.minutes import MINUTE_US, interval_of, mask_of
from gpuledger.books.reconciliation.scope import Scope
from gpuledger.books.reconciliation.spread_runs import NodeHour
from gpuledger.core.times import BEGINNING_MS, FOREVER_MS, HOUR_US, MINUTE_MS
from gpuledger.ledger.query.scans import one_of
from gpuledger.metering.pods.records import LABEL_FACTS
from gpuledger.metering.spans import end_of
from gpuledger.model.evidence import Kind, Span, Subject
from gpuledger.model.usage import Status, Workload

_HAPPENED = "the scheduler's records had workloads holding GPUs after the exporter had stopped naming them"
_CLOCKS = "Check that the sources' clocks and time zones agree. If the workloads did hold the GPUs, accept this break."
_ON_KUBERNETES = Cause(
    "doubtful_source",
    "record_outlives_label",
    _HAPPENED,
    "Look for pods that were listed after they ended, as when kube-state-metrics is stuck or its kube_pod_status_phase "
    f"is filtered out. {_CLOCKS}",
)
_ON_SLURM = Cause(
    "doubtful_source",
    "record_outlives_label",
    _HAPPENED,
    f"Look for runaway jobs with `sacctmgr show runawayjobs`, and ingest sacct again. {_CLOCKS}",
)
# A row is of a handover, and of no interest here, if its holder went unnamed for less than about a minute.
_IS_UNNAMED = "unlabelled_us * bit_count(minutes) >= time_us AND minutes > 0"
# A label that a record overrules also shows that the exporter has not lost its labels.
_NAMES_SOMEBODY = f"(activity_measured_us > 0 AND NOT ({_IS_UNNAMED})) OR disowned_us * bit_count(minutes) > time_us"
_LEAST_ON_A_NODE_US = MINUTE_US // 2
_HANDOVER_MINUTES = 5


@dataclass
class _Minutes:
    """The minutes of one hour on one node in which labels named somebody, and those in which unnamed holders worked."""

    named: int = 0
    unnamed_work: int = 0

    def add(self, row: dict[str, Any], named_until_ms: int) -> None:
        own_named_minutes = row["minutes"] & ~_minutes_after(row["hour_ms"], named_until_ms)
        self.named |= row["others_named_minutes"] | own_named_minutes
        # A workload's last reading can still show work.
        self.unnamed_work |= row["working_minutes"] & _minutes_after(row["hour_ms"], named_until_ms + MINUTE_MS)

    @property
    def lost_labels(self) -> bool:
        """Whether the exporter seems to have lost all of its labels, as work goes on while nobody is named."""
        return (self.unnamed_work & ~self.named).bit_count() > _HANDOVER_MINUTES


def check(scope: Scope) -> Iterator[Doubt]:
    for cluster_id in scope.clusters:
        if nodes := _find_suspect_nodes(scope, cluster_id):
            yield from _check_nodes(scope, cluster_id, nodes)


def _find_suspect_nodes(scope: Scope, cluster_id: int) -> set[str]:
    """Returns the nodes with held time that no label names, if the cluster has labels at all."""
    unnamed = {
        row["node"]
        for row in scope.node_sums
        if row["cluster_id"] == cluster_id and row["node"] and row["unlabelled_us"] > _LEAST_ON_A_NODE_US
    }
    held = (row for row in scope.holder_sums if row["cluster_id"] == cluster_id and row["status"] == Status.HELD)
    return unnamed if unnamed and any(row["activity_measured_us"] > row["unlabelled_us"] for row in held) else set()


def _check_nodes(scope: Scope, cluster_id: int, nodes: set[str]) -> Iterator[Doubt]:
    rows_of = _read_unnamed_rows(scope, cluster_id, nodes)
    facts = scope.snapshot.index(cluster_id).facts_about({one for holder in rows_of for one in _subjects_of(holder)})
    named_until_ms: dict[Workload, int | None] = {}
    node_hours: dict[NodeHour, _Minutes] = defaultdict(_Minutes)
    for holder, rows in rows_of.items():
        spans = [span for subject in _subjects_of(holder) for span in facts.get(subject, ())]
        held_until_ms = max(interval_of(row["hour_ms"], row["minutes"])[1] for row in rows)
        named_until_ms[holder] = _find_last_naming(scope, holder, spans, held_until_ms)
        for row in rows:
            node_hours[row["node"], row["hour_ms"]].add(row, named_until_ms[holder] or BEGINNING_MS)
    # A pod's label can be displaced by that of another pod on the same time-sliced card.
    shared = {row["gpu"] for holder, rows in rows_of.items() for row in rows if row["shared_us"] and holder.namespace}
    one_name = scope.witnesses(cluster_id).find_cards_without_replica_labels(shared)
    cards = {row["gpu"] for holder, rows in rows_of.items() if named_until_ms[holder] for row in rows if row["gpu"]}
    slow_ms = scope.witnesses(cluster_id).find_slow_intervals(cards)
    for holder, until_ms in named_until_ms.items():
        if until_ms:
            rows = [row for row in rows_of[holder] if not node_hours[row["node"], row["hour_ms"]].lost_labels]
            rows = [row for row in rows if not (row["shared_us"] and row["gpu"] in one_name)]
            # Where scrapes are slow, the last label lasts for one interval, and the record's end is late by another.
            lag_ms = 2 * max((slow_ms.get(row["gpu"], 0) for row in rows), default=0)
            yield from _find_doubts(scope, cluster_id, holder, until_ms, lag_ms, rows)


def _read_unnamed_rows(scope: Scope, cluster_id: int, nodes: set[str]) -> dict[Workload, list[dict[str, Any]]]:
    """Returns each holder's rows that no label names.

    For speed, it skips hours in which a node has work and no label.
    """
    rows_of: dict[Workload, list[dict[str, Any]]] = defaultdict(list)
    held = f"SELECT * FROM usage WHERE status = 'held' AND {one_of('node', nodes)}"
    for row in scope.usage_of_days_with(cluster_id, nodes, "unlabelled_us > 0").rows(
        f"""
        WITH unnamed AS ({held} AND unlabelled_us > 0 AND {_IS_UNNAMED}),
        own AS (SELECT * FROM ({held}) SEMI JOIN unnamed USING (node, hour_ms)),
        node_hours AS (
            SELECT node, hour_ms,
                   bit_or(if({_NAMES_SOMEBODY}, minutes, 0)) AS others_named_minutes
            FROM own GROUP BY ALL
            HAVING bool_or(activity_measured_us > unlabelled_us OR disowned_us > 0) OR sum(active_us) < {HOUR_US // 2}
        )
        SELECT node, gpu, gpu_model, shared_us, {", ".join(WORKLOAD_COLUMNS)}, hour_ms, time_us, unlabelled_us, minutes,
               greatest(activity_measured_us, power_measured_us, unlabelled_us) AS seen_us,
               working_minutes, others_named_minutes
        FROM (FROM unnamed UNION ALL FROM own WHERE gpu IS NULL AND minutes > 0) JOIN node_hours USING (node, hour_ms)
        """
    ):
        if holder := workload_in(row):
            rows_of[holder].append(row)
    return rows_of


def _find_last_naming(scope: Scope, holder: Workload, spans: Sequence[Span], held_until_ms: int) -> int | None:
    """Returns when labels last named a workload, or None if they never did."""
    # A later pod or run can have the same name, and so can an earlier one.
    namings = (span for span in spans if span.fact == "named" and span.first_ms < held_until_ms)
    named_until_ms = max((end_of(span, scope.settings.telemetry.max_gap_ms) for span in namings), default=0)
    if holder.scheduler:
        start_ms = int(holder.uid.rpartition("@")[2]) * 1000
    else:
        records = (span for span in spans if span.fact not in LABEL_FACTS and span.get("uid") == holder.uid)
        start_ms = min((span.first_ms for span in records), default=FOREVER_MS)
    return named_until_ms if start_ms < named_until_ms else None


def _subjects_of(holder: Workload) -> set[Subject]:
    if not holder.scheduler:
        return {Subject(Kind.POD, f"{holder.namespace}/{holder.name}")}
    # A run's uid is its raw id and its start, and a label may have the raw id or the one that users know.
    return {Subject(Kind.JOB, holder.name), Subject(Kind.JOB, holder.uid.rpartition("@")[0])}


def _find_doubts(
    scope: Scope, cluster_id: int, holder: Workload, named_until_ms: int, lag_ms: int, rows: Sequence[dict[str, Any]]
) -> Iterator[Doubt]:
    cause = _ON_SLURM if holder.scheduler else _ON_KUBERNETES
    doubts = []
    seen_unnamed_us = 0
    # The holder is placed on whichever cards are free, so its GPUs are counted over all of its rows.
    held_minutes: dict[int, int] = defaultdict(int)
    for row in rows:
        hour_ms, minutes = row["hour_ms"], row["minutes"]
        after = minutes & _minutes_after(hour_ms, named_until_ms)
        if after and (during := scope.clip(*interval_of(hour_ms, after))):
            time_us = row["time_us"] * after.bit_count() // minutes.bit_count()
            place = scope.clusters[cluster_id], row["node"], during
            doubts.append(Doubt(cause, *place, time_us, holder, row["gpu_model"] or "", is_billed=True))
            held_minutes[hour_ms] |= after
            # A label is not missed while the exporter is silent, nor before the first label.
            seen_unnamed_us += max(0, min(row["unlabelled_us"], time_us - (row["time_us"] - row["seen_us"])))
    held_ms = sum(minutes.bit_count() for minutes in held_minutes.values()) * MINUTE_MS
    held_us = sum(doubt.time_us for doubt in doubts)
    if held_us and held_ms * seen_unnamed_us / held_us > scope.settings.telemetry.max_gap_ms + lag_ms:
        yield from doubts


def _minutes_after(hour_ms: int, instant_ms: int) -> int:
    return mask_of(hour_ms, (instant_ms, FOREVER_MS))
