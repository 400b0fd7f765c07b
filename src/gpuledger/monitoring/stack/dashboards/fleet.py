"""The dashboard of the fleet and its capacity, which reads only recorded series."""

from gpuledger.monitoring.stack.dashboards.layout import (
    CLUSTER,
    IN_CLUSTER,
    LABELS_ONLY,
    NEEDS_AGENT,
    Dashboard,
    Kind,
    Panel,
    Variable,
    ahead,
    once,
    with_running_step,
)
from gpuledger.monitoring.stack.rules.promql import join_labels
from gpuledger.monitoring.stack.rules.verdicts import FAULT_LABELS, FAULTS, VERDICTS

_STEP = "$__interval"


def fleet_board() -> Dashboard:
    return Dashboard(
        "GPU fleet and capacity",
        "How much of the fleet is held, how busy it is, and which GPUs are stranded.",
        "now-7d",
        (CLUSTER, Variable("node", f"node:gpus:count{{{IN_CLUSTER}}}")),
        {"Now": _now(), "Health": _health(), "Capacity": _capacity(), "Where": _where()},
    )


def _total(name: str) -> str:
    return f"sum({once(f'{name}{{{IN_CLUSTER}}}')})"


def _mean(name: str, period: str, *labels: str) -> str:
    """Returns a total's mean over a period, or over each step of a chart, summed over clusters."""
    selector = f"{name}{{{IN_CLUSTER}}}"
    mean = ahead(selector, "avg") if period == _STEP else f"avg_over_time({selector}[{period}])"
    return f"sum by ({', '.join(labels)}) ({once(mean, *labels)})"


def _utilization(level: str, period: str, *labels: str) -> str:
    """Returns busy time over measured time. A mean of each series' mean would weigh a short pod like a long one."""
    busy, measured = (_mean(f"{level}:{name}", period, *labels) for name in ("gpus_busy:sum", "gpus_measured:count"))
    return f"100 * {busy} / {measured}"


def _now() -> list[Panel]:
    utilization = f"100 * {_total('fleet:gpus_busy:sum')} / {_total('fleet:gpus_measured:count')}"
    occupancy = {"{{cluster}}": once(f"fleet:gpu_occupancy:avg{{{IN_CLUSTER}}}")}
    hottest = f"max(fleet:gpu_temperature_celsius:max{{{IN_CLUSTER}}})"
    means = (("24 hours", "24h"), ("7 days", "7d"), ("30 days", "30d"))
    about = "Busy time over measured time, of held and free cards alike."
    return [
        Panel(Kind.STAT, "GPUs reporting", "none", _total("fleet:gpus:count"), width=4),
        Panel(Kind.STAT, "GPUs held", "none", _total("fleet:gpus_held:sum"), "A slice counts its share.", width=4),
        Panel(Kind.STAT, "Utilization", "percent", utilization, width=4),
        Panel(Kind.STAT, "SM occupancy", "percent", occupancy, width=4, if_empty="Needs its counter"),
        Panel(Kind.STAT, "Power", "watt", _total("fleet:gpu_power_watts:sum"), width=4),
        Panel(Kind.STAT, "Hottest GPU", "celsius", hottest, width=4),
        *(
            Panel(Kind.STAT, f"Utilization over {words}", "percent", _utilization("fleet", period), about, width=8)
            for words, period in means
        ),
    ]


def _health() -> list[Panel]:
    verdicts = f"{VERDICTS}{{{IN_CLUSTER}}}"

    def nodes(number: int) -> str:
        return f"sum({once(f'{verdicts} == bool {number}', 'node')})"

    counts = {
        "critical": nodes(2),
        "warning": nodes(1),
        "unknown": nodes(3),
        "checked": f"count({once(verdicts, 'node')})",
    }
    faults = once(f"{FAULTS}{{{IN_CLUSTER}}}", "node", *FAULT_LABELS)
    codes = once(f"gpu:xid:info{{{IN_CLUSTER}}}", "node", "gpu", "xid")
    stale = "This needs no agent. A card shows its last code long after it has recovered."
    about = "The nodes that have a check with each verdict. Only a critical one makes a node unfit for work."
    return [
        Panel(Kind.RANKING, "Nodes by verdict", "none", counts, about, width=6, if_empty=NEEDS_AGENT),
        Panel(Kind.TABLE, "Standing faults", LABELS_ONLY, faults, width=18, if_empty=f"None is known. {NEEDS_AGENT}"),
        Panel(Kind.TABLE, "Last XID", LABELS_ONLY, codes, stale, width=24, height=6, if_empty="No XID is reported"),
    ]


def _capacity() -> list[Panel]:
    def peak(name: str) -> str:
        return once(ahead(f"{name}{{{IN_CLUSTER}}}", "max"))

    utilization = {"Mean": _utilization("fleet", _STEP), "Peak {{cluster}}": peak("fleet:gpu_utilization:avg")}
    held = {
        "Reporting": _mean("fleet:gpus:count", _STEP),
        "Held": _mean("fleet:gpus_held:sum", _STEP),
        "Peak held {{cluster}}": peak("fleet:gpus_held:sum"),
    }
    by_model = {"{{gpu_model}}": _utilization("gpu_model", _STEP, "gpu_model")}
    held_by_model = {"{{gpu_model}}": _mean("gpu_model:gpus_held:sum", _STEP, "gpu_model")}
    return [
        Panel(Kind.LINES, "Utilization, mean and peak", "percent", utilization, step="1h"),
        Panel(
            Kind.LINES,
            "GPUs held, mean and peak",
            "none",
            held,
            "A peak that meets the top line is a ceiling.",
            step="1h",
        ),
        Panel(Kind.LINES, "Utilization by GPU model", "percent", by_model, step="1h"),
        Panel(Kind.STACKED, "GPUs held by GPU model", "none", held_by_model, step="1h"),
    ]


def _where() -> list[Panel]:
    chosen = f'{{{IN_CLUSTER}, node=~"$node"}}'
    past = once(f"gpu:card_utilization:avg1h{chosen} offset -1h", "node", "gpu")
    # The running hour has no recorded mean yet.
    running = once(f"avg_over_time(gpu:card_activity:ratio{chosen}[1h] @ end() offset -1h)", "node", "gpu")
    hours = with_running_step(past, f"100 * {running}", 3600)
    # Prometheus sorts series by their labels. Without one that comes first, all the GPUs 0 would be together.
    cards = {"{{cluster}} {{node}} GPU {{gpu}}": join_labels(hours, "card", " ", ("cluster", "node", "gpu"))}
    busy = once(ahead(f"tenant:gpu_utilization:avg{{{IN_CLUSTER}}}", "avg"), "namespace")
    tenants, nobody = {"{{cluster}} {{namespace}}": busy}, "No tenant has held a GPU"
    waits = once(ahead(f"fleet:scheduler_queue_time_p95:5m{{{IN_CLUSTER}}}", "max"), "priority_class")
    about = "An hour's mean. A dark row is a stranded GPU, a dark column a gap in the schedule, and a hole no reading."
    return [
        Panel(Kind.HEATMAP, "Utilization by GPU", "percent", cards, about, width=24, height=14, step="1h"),
        Panel(Kind.HEATMAP, "Utilization by tenant", "percent", tenants, step="1h", if_empty=nobody),
        Panel(
            Kind.LINES,
            "Queue time p95 by priority class",
            "s",
            {"{{cluster}} {{priority_class}}": waits},
            "The worst five minutes of each hour, with the pods that still waited.",
            step="1h",
            if_empty="No GPU pod has waited. Needs kube-state-metrics",
        ),
    ]
