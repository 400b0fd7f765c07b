"""The findings that a reader of a bill has to know about: what was not measured, not priced, or not charged.

It also holds the part of rule 15 that refuses a bill for which there is no measurement at all.
"""

from collections.abc import Iterable, Iterator, Sequence

from gpuledger.billing.pricing.measures import total, with_status
from gpuledger.billing.pricing.priced_usage import PricedUsage
from gpuledger.billing.rules import models
from gpuledger.core.errors import InputError
from gpuledger.core.findings import Finding, Severity, some_of
from gpuledger.core.times import HOUR_US
from gpuledger.ledger.store import Snapshot
from gpuledger.model.evidence import RECORDS, is_watched
from gpuledger.model.metrics import Signal, counter_for
from gpuledger.model.reservation_pods import SHOW_TENANTS, is_reservation_name
from gpuledger.model.usage import Status

_SIGNAL_NAMES = {Signal.OCCUPANCY: "SM occupancy", Signal.SM_ACTIVITY: "SM activity", Signal.UTILIZATION: "activity"}
# Scrapes and scheduler times never quite line up. That explains up to this part of the time, which gets no finding.
_NOTABLE_PART = 0.005


def missing_signal(signal: Signal, gpu_models: set[str | None]) -> Finding:
    counters = " or ".join(sorted({counter_for(signal, model) for model in gpu_models}))
    return Finding(
        f"no_{signal.value}",
        "info",
        _format_models(gpu_models),
        f"Effective hours need {_SIGNAL_NAMES[signal]}, which {_format_models(gpu_models)} did not report.",
        f"Enable {counters} in the exporter's counters.",
    )


def reservation_pods(pods: Iterable[tuple[str | None, str]]) -> Iterator[Finding]:
    """Yields a warning if any of these pods, each a namespace and a name, holds GPUs on behalf of others."""
    hiding = {
        f"{namespace}/{name}".strip("/")
        for namespace, name in pods
        if is_reservation_name(namespace) or is_reservation_name(name)
    }
    if hiding:
        yield Finding(
            "reservation_pod",
            "warning",
            some_of(hiding),
            f"{some_of(hiding)} reserves GPUs for fractional sharing, and hides the tenants who use them.",
            f"Its hours are billed to its own namespace. {SHOW_TENANTS}",
        )


def require_signal(held: Sequence[PricedUsage]) -> None:
    """Raises if some usage is billed by a signal that its GPU model has never given (rule 15).

    With no measurement at all, there is nothing to estimate from.
    """
    if lacking := [line for line in held if not line.has_signal]:
        terms, gpu_models = lacking[0].terms, {line.gpu_model for line in lacking}
        signal = models.billed_signal(terms)
        other = "" if signal == Signal.UTILIZATION else ' set billing.signal = "activity" in the settings, or'
        raise InputError(
            f"Cannot bill by {terms.model} hours: the ledger has no {_SIGNAL_NAMES[signal]} for "
            f"{_format_models(gpu_models)}. {missing_signal(signal, gpu_models).remedy} Until then,{other} "
            "bill by held hours: --model held, or a [[billing.change]] for that month."
        )


def holder_findings(held: Sequence[PricedUsage]) -> Iterator[Finding]:
    """Yields the findings about held usage alone, which also fit a report that is filtered by holder."""
    held_us = total(held, "time_us")
    if not held_us:
        return
    yield from unpriced_usage(held)
    # A total that leaves some jobs out could mislead, and one that is null cannot.
    severity: Severity = "warning" if any(line.service_unit_known_us for line in held) else "info"
    yield from unknown_service_units([line for line in held if not line.lacks_service_units], severity)
    if early_us := total((line for line in held if not line.in_books), "time_us"):
        message = f"{hours_text(early_us)} were held before books_start, and are not billed."
        yield Finding("before_books_start", "info", "books_start", message, "To bill them, move books_start back.")
    if (unmeasured_us := held_us - total(held, "activity_measured_us")) > held_us * (1 - held[0].terms.min_coverage):
        yield Finding(
            "low_coverage",
            "warning" if unmeasured_us < held_us else "info",
            "coverage",
            f"{hours_text(unmeasured_us)} of {hours_text(held_us)} held have no activity reading.",
            "That needs an exporter's samples for those nodes and times; `--by node` shows where they lack.",
        )
    measured = {line.gpu_model for line in held if line.effective_measured_us}
    if lacking := {line.gpu_model for line in held if line.activity_measured_us} - measured:
        yield missing_signal(models.effective_signal(held[0].terms), lacking)
    if estimated_us := total(held, "estimated_us"):
        yield Finding(
            "estimated_hours",
            "info",
            "estimated_gpu_hours",
            f"{hours_text(estimated_us)} are billed on an estimate, where a workload's own use was not measured.",
            "Gaps are filled with the workload's mean for the month, or else the fleet's for that GPU model. "
            "Workloads that share a card, with no readings of their own, each get their share of its readings.",
        )
    if (pooled_us := total(held, "pooled_us")) > held_us * _NOTABLE_PART:
        yield Finding(
            "estimated_split",
            "info",
            "placement",
            f"For {hours_text(pooled_us)} no label said who had which card, so their readings are an estimate, "
            "split by share. That does not change held hours.",
            "Turn on the exporter's job labels; `gpuledger slurm-hooks` writes the scripts for that."
            if any(line.scheduler for line in held if line.pooled_us)
            else "Turn on the exporter's pod labels, with DCGM_EXPORTER_KUBERNETES=true.",
        )
    if (shared_us := total(held, "shared_us") - pooled_us) > held_us * _NOTABLE_PART:
        yield Finding(
            "shared_gpus",
            "info",
            "sharing",
            f"{hours_text(shared_us)} were on shared GPUs. Without per-process readings, each holder's use is its "
            "share of the card's.",
            "Nothing to do. dcgm-exporter gives per-process readings from 4.8.2, with KUBERNETES_VIRTUAL_GPUS=true, "
            "and so do the node monitors of HAMi and Volcano.",
        )
    yield from reservation_pods({(line.namespace, "") for line in held})


def find_watched_clusters(snapshot: Snapshot) -> dict[int, str]:
    """Returns the names of the clusters whose API server has been read, by id.

    It gives all of a node's labels, so the nodes that it lists need no exporter to say what their GPUs are.
    """
    clusters = snapshot.catalog.clusters().items()
    return {own: name for own, name in clusters if any(map(is_watched, snapshot.index(own).spans(RECORDS)))}


def fleet_findings(snapshot: Snapshot, lines: Sequence[PricedUsage], declared: bool) -> Iterator[Finding]:
    """Yields the findings about the fleet's capacity. `declared` says that the settings have an inventory."""
    notable_us = total(lines, "time_us") * _NOTABLE_PART
    unheld = [line for line in lines if line.status != Status.HELD]
    if (unknown_us := total(with_status(lines, Status.UNKNOWN), "time_us")) > notable_us:
        yield Finding(
            "unknown_time",
            "warning",
            "unknown_gpu_hours",
            f"For {hours_text(unknown_us)}, cards had no reading and no known holder. That is neither free nor billed.",
            "Check the exporter's uptime, that all periods were ingested, and that telemetry.max_gap fits the scrapes.",
        )
    if (disowned_us := total(unheld, "disowned_us")) > notable_us:
        yield Finding(
            "label_outside_record",
            "warning",
            "free_gpu_hours",
            f"For {hours_text(disowned_us)}, labels named a workload where or when its scheduler did not have it. "
            "Nobody is billed for that.",
            "Restart an exporter whose labels are stale. If the work did run, ingest its records for that time.",
        )
    cardless = [line for line in with_status(lines, Status.HELD) if not line.on_card]
    if not declared and total((line for line in cardless if line.scheduler), "time_us") > notable_us:
        yield Finding(
            "capacity_not_declared",
            "info",
            "capacity_gpu_hours",
            "Some jobs ran on nodes with no telemetry, so the size and the free time of the fleet are not fully known.",
            "Declare the nodes under [[inventory]] in the settings; `gpuledger inventory` drafts that from sinfo.",
        )
    of_pods = [line for line in cardless if not line.scheduler]
    watched = set(find_watched_clusters(snapshot).values()) if total(of_pods, "listed_us") else set()
    described_us = total((line for line in of_pods if line.cluster in watched), "listed_us")
    if (cardless_us := total(of_pods, "time_us") - described_us) > notable_us:
        yield Finding(
            "held_without_card",
            "warning",
            "capacity_gpu_hours",
            f"{hours_text(cardless_us)} were held on cards that no exporter had shown at the time. They are billed as "
            "requested.",
            "Check that the exporter covers every GPU node. If those nodes are time-sliced, add "
            "nvidia.com/gpu.replicas to kube-state-metrics' --metric-labels-allowlist.",
        )


def unpriced_usage(held: Sequence[PricedUsage]) -> Iterator[Finding]:
    yield from unknown_service_units([line for line in held if line.lacks_rate and line.lacks_service_units], "warning")
    if unpriced := [line for line in held if line.lacks_rate and not line.lacks_service_units]:
        gpu_models = _format_models({line.gpu_model for line in unpriced})
        yield Finding(
            "unpriced_usage",
            "warning",
            gpu_models,
            f"{hours_text(total(unpriced, 'billed_us'))} on {gpu_models} have no rate, and are in no cost.",
            "Pass --rate 3.50 for one price, or add a [[rate]] to the settings.",
        )


def unknown_service_units(held: Sequence[PricedUsage], severity: Severity) -> Iterator[Finding]:
    """Yields what keeps the service units of Slurm's jobs from being known, if the ledger counts service units."""
    counted = (line for line in held if line.has_column("has_billing") and line.scheduler == "slurm")
    unknown = [line for line in counted if not line.service_unit_known_us]
    outcome = "no cost" if any(line.lacks_service_units for line in unknown) else "no service units"
    if no_factor := [line for line in unknown if line.column("has_billing")]:
        names = some_of(line.column("qos") or "(none)" for line in no_factor)
        yield Finding(
            "usage_factor_unknown",
            severity,
            names,
            f"{hours_text(total(no_factor, 'time_us'))} have {outcome}: the usage factor of QOS {names} is not known.",
            "Add a [[usage_factor]] to the settings. `sacctmgr show qos format=Name,UsageFactor` lists today's.",
        )
    if no_billing := [line for line in unknown if not line.column("has_billing")]:
        yield Finding(
            "billing_unknown",
            severity,
            some_of(line.cluster for line in no_billing),
            f"{hours_text(total(no_billing, 'time_us'))} have {outcome}: their records have no billing count.",
            "Ingest that time again, from sacct or from a file with the whole of AllocTRES.",
        )


def _format_models(gpu_models: set[str | None]) -> str:
    return some_of(model or "GPUs of unknown model" for model in gpu_models)


def hours_text(microseconds: int) -> str:
    gpu_hours = microseconds / HOUR_US
    return f"{gpu_hours:,.1f} GPU-hours" if gpu_hours >= 1 else f"{gpu_hours:.2g} GPU-hours"
