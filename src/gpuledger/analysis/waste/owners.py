"""Joins the findings about the pods of one owner, since it is the owner that a user can stop or change."""

from collections.abc import Sequence
from fractions import Fraction

from msgspec import Struct
from msgspec.structs import replace

from gpuledger.billing.pricing.lookup.attributes import Attributes
from gpuledger.billing.pricing.lookup.pod_keys import PodKeys
from gpuledger.core.times import BEGINNING_MS, FOREVER_MS, HOUR_US, to_ms
from gpuledger.ledger.store import Snapshot
from gpuledger.model.results.waste import WasteFinding
from gpuledger.model.settings.schema import Settings
from gpuledger.model.usage import WorkloadRow

_LISTS = ("nodes", "gpus", "gpu_models")


class RankedFinding(Struct, frozen=True):
    """One team's part of a detection, with what is needed to rank and price it."""

    finding: WasteFinding
    """The finding has no cost yet, since its rounded cost depends on the other findings in the report."""
    exact_cost: Fraction | None
    """The cost in the currency's minor unit, or None if the time has no price."""
    wasted_us: int
    is_held: bool


def join_by_owner(snapshot: Snapshot, settings: Settings, ranked: Sequence[RankedFinding]) -> list[RankedFinding]:
    """Returns one finding for each check, team and owner. `ranked` must have the costliest first."""
    findings = _add_owners_and_users(snapshot, settings, [entry.finding for entry in ranked])
    alike: dict[object, list[RankedFinding]] = {}
    for position, (entry, one) in enumerate(zip(ranked, findings, strict=True)):
        # Pods that would fit different hardware need different advice.
        key = one.code, one.team, one.cluster, one.namespace, one.owner, one.evidence.get("fits")
        alike.setdefault(key if one.owner else position, []).append(replace(entry, finding=one))
    return [own[0] if len(own) == 1 else _join(own) for own in alike.values()]


def _add_owners_and_users(
    snapshot: Snapshot, settings: Settings, findings: Sequence[WasteFinding]
) -> list[WasteFinding]:
    """Returns the findings with the owner and the user of each one's pod. Only those pods' records are read."""
    attributes = Attributes(snapshot, (BEGINNING_MS, FOREVER_MS), settings.telemetry.max_gap_ms)
    pod_keys = PodKeys(attributes, settings.telemetry)
    ids = {name: cluster_id for cluster_id, name in snapshot.catalog.clusters().items()}
    records: dict[tuple[str | None, str | None, str | None], list[WorkloadRow]] = {}
    for cluster, cluster_id in ids.items():
        names = {one.workload for one in findings if one.cluster == cluster and one.namespace and one.workload}
        for row in snapshot.index(cluster_id).workloads_named(names):
            records.setdefault((cluster, row.namespace, row.workload), []).append(row)

    def complete(one: WasteFinding) -> WasteFinding:
        if not (one.cluster and one.namespace and one.end):
            return one
        cluster_id, end_ms = ids[one.cluster], to_ms(one.end)
        # Names are reused, so the pod is the last of its name that had started by the finding's end.
        rows = records.get((one.cluster, one.namespace, one.workload), ())
        started = [row for row in rows if row.start_ms and row.start_ms < end_ms]
        row = max(started, key=lambda row: (row.basis, row.start_ms, row.from_ms), default=None)
        own = sorted(
            (each for each in rows if row and each.uid == row.uid), key=lambda each: (each.from_ms, each.basis)
        )
        user = pod_keys.user(cluster_id, one.namespace, own, end_ms - 1)
        return replace(one, owner=attributes.owner(cluster_id, row) if row else None, user=user)

    return [complete(one) for one in findings]


def _join(entries: Sequence[RankedFinding]) -> RankedFinding:
    findings = [entry.finding for entry in entries]
    worst, wasted_us = findings[0], sum(entry.wasted_us for entry in entries)
    costs = [entry.exact_cost for entry in entries if entry.exact_cost is not None]
    subject, evidence = (
        f"{worst.namespace}/{worst.owner}",
        worst.evidence | {"pods": [one.workload for one in findings]},
    )
    for name in evidence.keys() & _LISTS:
        evidence[name] = sorted({value for one in findings for value in one.evidence[name]})
    if "affected_gpu_hours" in evidence:
        evidence["affected_gpu_hours"] = sum(one.evidence["affected_gpu_hours"] for one in findings)
    joined = replace(
        worst,
        subject=subject,
        user=worst.user if all(one.user == worst.user for one in findings) else None,
        message=f"{subject} has {len(findings):,} pods like this one: {worst.message}",
        gpu_hours=wasted_us / HOUR_US,
        start=min(one.start for one in findings if one.start),
        end=max(one.end for one in findings if one.end),
        evidence=evidence,
    )
    return RankedFinding(joined, sum(costs, Fraction()) if costs else None, wasted_us, entries[0].is_held)
