"""Makes the capacity report's findings: what the plan could not know, how to supply it, and who is over quota."""

from collections.abc import Iterator, Mapping, Sequence

from gpuledger.analysis.capacity.forecast import LEAST_DAYS
from gpuledger.analysis.capacity.groups import GpuGroup, GpuGroups
from gpuledger.analysis.capacity.reclaim import Balance
from gpuledger.analysis.waits.queue import fits_no_node
from gpuledger.core import times
from gpuledger.core.findings import Finding, some_of
from gpuledger.core.formatting import number, percent
from gpuledger.core.source_names import FIRST_INGEST
from gpuledger.core.times import HOUR_MS
from gpuledger.model.results.capacity import Plan, PlanRow, QuotaUse, name_of


def check_period(groups: GpuGroups, whole: Plan, now_ms: int) -> Iterator[Finding]:
    zone, (start_ms, end_ms) = groups.settings.zone, groups.hours.interval
    if not groups.chosen() and (
        present := [name_of(*key) for key, one in groups.by_key.items() if one.gpus["time"].any()]
    ):
        yield Finding("no_match", "warning", "where", "No GPUs match the filter.", f"There are: {some_of(present, 6)}.")
    elif whole.peak_held_gpus is None:
        data = groups.snapshot.catalog.all_data()
        yield Finding(
            "empty_period",
            "warning",
            "period",
            f"The ledger has no GPUs from {times.rfc3339(start_ms, zone)} to {times.rfc3339(end_ms, zone)}.",
            f"Its data runs from {times.rfc3339(data[0], zone)} to {times.rfc3339(data[1], zone)}; ask for that."
            if data
            else f"It is empty. {FIRST_INGEST}",
        )
        return
    for name in sorted({group.cluster.name for group in groups.chosen()}):
        gaps = times.without([(start_ms, min(end_ms, now_ms))], groups.clusters[name].ingested)
        if gaps := [gap for gap in gaps if gap[1] - gap[0] > HOUR_MS]:
            hours = sum(end - start for start, end in gaps) / HOUR_MS
            start, end = (times.rfc3339(edge, zone) for edge in max(gaps, key=lambda gap: gap[1] - gap[0]))
            yield Finding(
                "period_not_ingested",
                "warning",
                name,
                f"The ledger has neither readings nor records of {name} for {hours:,.0f} "
                f"hours of this period, the longest stretch from {start} to {end}. Demand then is not fully known.",
                f"If it ran then: gpuledger ingest SOURCE --from {start} --to {end}",
            )


def check_groups(groups: GpuGroups, balances: Mapping[GpuGroup, Balance]) -> Iterator[Finding]:
    def names(chosen: Sequence[GpuGroup]) -> str:
        return some_of(name_of(group.cluster.name, group.gpu_model) for group in chosen)

    used = [group for group in balances if group.gpus["held"].any()]
    sized = {
        group.cluster.name
        for group in groups.by_key.values()
        if (group.gpus["on_cards"] + group.gpus["declared"]).any()
    }
    if unsized := {group.cluster.name for group in used} - sized:
        message = f"Scheduler records alone do not say how many GPUs there are in {some_of(unsized)}."
        remedy = "Declare the nodes under [[inventory]] in the settings, or ingest their telemetry."
        yield Finding("capacity_unknown", "warning", "capacity", message, remedy)
    if silent := {group.cluster.name for group in used if not group.cluster.waits_known}:
        message = f"Waits are not known in {some_of(silent)}, so demand there is only what was held."
        remedy = "They need kube_pod_created, sacct's Eligible or Submit column, or a table's `submitted`."
        yield Finding("waiting_unknown", "warning", "demand", message, remedy)
    least = groups.settings.waste.min_coverage
    if unread := [group for group in used if group.gpus["measured"].sum() < least * group.gpus["held"].sum()]:
        message = (
            f"Under {percent(least)} of held time has a sound reading of the card on {names(unread)}. "
            "Missing, frozen or contradicted readings are not counted as idle, so there may be more to reclaim."
        )
        remedy = "Ingest the GPU exporter's telemetry. If it is there, `gpuledger waste` says what is wrong with it."
        yield Finding("idle_unmeasured", "warning", "reclaim", message, remedy)
    lost = [group for group in balances if balances[group].waiting and not group.gpus["time"].any()]
    if lost := [group for group in lost if group.cluster.name in sized]:
        message = (
            f"{number(sum(balances[group].waiting for group in lost))} GPU-hours of waiting, in "
            f"{some_of(group.cluster.name for group in lost)}, fit no one GPU model, and are "
            "set against no idle or free GPUs."
        )
        remedy = "A job has its node's model once it starts. [model_aliases] joins two names of one model."
        yield Finding("waiting_unmatched", "info", "reclaim", message, remedy)
    if unpriced := [group for group in balances if balances[group].idle_cost is None]:
        message = f"There is no price for {names(unpriced)}, so its idle time is given in GPU-hours only."
        yield Finding("idle_unpriced", "info", "reclaim", message, "Pass --rate, or add a [[rate]] to the settings.")


def check_demand(groups: GpuGroups, whole: Plan) -> Iterator[Finding]:
    clusters = {group.cluster.name: group.cluster for group in groups.chosen()}
    if whole.unsized_waiting_hours * HOUR_MS > groups.settings.telemetry.max_gap_ms:
        names = [name for name, own in clusters.items() if times.within(own.unsized_waiting, [groups.hours.interval])]
        yield Finding(
            "waiting_unsized",
            "warning",
            "demand",
            f"For {number(whole.unsized_waiting_hours)} hours, work waited in {some_of(names)} for an unknown number "
            "of GPUs. It is in no figure of demand.",
            "For Kueue, read its Workloads from the API server, or set metrics.enableClusterQueueResources.",
        )
    if oversized := [pods for cluster in clusters.values() for pods in cluster.oversized_pods]:
        yield fits_no_node(sum(count for count, _ in oversized), max(gpus for _, gpus in oversized))


def check_forecasts(rows: Sequence[PlanRow], history_days: Sequence[float]) -> Iterator[Finding]:
    declined = [
        (row, days) for row, days in zip(rows, history_days, strict=True) if row.peak_held_gpus and not row.forecast
    ]
    if declined:
        yield Finding(
            "forecast_declined",
            "info",
            "forecast",
            f"No forecast for {some_of(row.name for row, _ in declined)}. It takes {LEAST_DAYS} days of history, "
            f"with two weeks in a row nearly whole, and there are {number(min(days for _, days in declined))}.",
            "Ingest further back, such as with --last 8w.",
        )


def check_quotas(uses: Sequence[QuotaUse]) -> Iterator[Finding]:
    for use in uses:
        if use.hours_over_quota:
            yield Finding(
                "over_quota",
                "warning",
                use.team,
                f"{use.team} held more than its quota for {number(use.hours_over_quota)} hours, "
                f"by {number(use.over_quota_gpu_hours)} GPU-hours in all.",
                "Enforce the quota in the scheduler, or raise it under [[quota]].",
            )
