"""The dashboard of what one tenant holds, waits for and serves."""

from gpuledger.monitoring.stack import haproxy_logs
from gpuledger.monitoring.stack.dashboards.cost import HELD_TIME, estimate_cost, held_hours
from gpuledger.monitoring.stack.dashboards.layout import (
    CLUSTER,
    IN_CLUSTER,
    Dashboard,
    Kind,
    Panel,
    Variable,
    ahead,
    if_empty,
    once,
)
from gpuledger.monitoring.stack.options import Options

_OWN = f'{IN_CLUSTER}, namespace="$namespace"'
_HOLDS_NONE = "No GPU held"
# This is the longest interval that the rules can have, so each step has a sample.
_STEP = "2m"


def tenant_board(options: Options) -> Dashboard:
    rows = {
        "In the period": if_empty(_HOLDS_NONE, *_totals(options)),
        "Now": if_empty(_HOLDS_NONE, *_now()),
        "Over time": if_empty(_HOLDS_NONE, *_over_time(options)),
        "The pods that hold GPUs": if_empty("No GPU pod ran. Needs the kubelet's cAdvisor metrics", *_pods()),
    }
    if options.has_loki:
        rows["Requests"] = if_empty("No requests. Needs HAProxy's log in Loki, as in APPLY.md", *_requests())
    # A tenant that has only waited holds nothing.
    known = f'{{__name__=~"tenant:gpus_held:sum|tenant:pods_waiting:count", {IN_CLUSTER}}}'
    variables = (CLUSTER, Variable("namespace", known, several=False))
    return Dashboard("GPU tenant", "One tenant's GPUs, waits and hours, month to date.", "now/M", variables, rows)


def _own(name: str, *labels: str) -> str:
    return once(f"{name}{{{_OWN}}}", *labels)


def _each_step(name: str, *labels: str, operation: str = "last") -> str:
    return once(ahead(f"{name}{{{_OWN}}}", operation), *labels)


def _totals(options: Options) -> list[Panel]:
    hours = held_hours(_OWN)
    estimate = estimate_cost(options, Kind.STAT, "Estimated cost", hours, 8)
    width = 4 if estimate else 6
    held, waiting = f"sum({_own('tenant:gpus_held:sum', 'gpu_model')})", f"sum({_own('tenant:pods_waiting:count')})"
    wait, objective = f"max({_own('tenant:scheduler_queue_time_p95:5m')})", options.queue_objective_seconds
    waited = "Of the pods that wait, or started in the last five minutes. Needs kube-state-metrics."
    return [
        Panel(Kind.STAT, "GPU-hours", "locale", hours, HELD_TIME, width=width, decimals=1),
        *estimate,
        Panel(Kind.STAT, "GPUs held now", "locale", held, width=width, decimals=2),
        *if_empty(
            "No wait seen now",
            Panel(Kind.STAT, "Pods waiting now", "locale", waiting, "Needs kube-state-metrics.", width=width),
            Panel(Kind.STAT, "Queue time p95 now", "s", wait, waited, width=width, warn_above=objective),
        ),
    ]


def _now() -> list[Panel]:
    device = ("UUID", "GPU_I_ID")
    holders = _own("gpu:holder:share", *device, "workload")
    activity = once(f"gpu:activity:ratio{{{IN_CLUSTER}}}", *device, "node", "gpu")
    by_gpu = f"100 * {holders} ^ 0 * on (cluster, UUID, GPU_I_ID) group_left (node, gpu) {activity}"
    return [
        Panel(Kind.GAUGE, "GPU utilization", "percent", {"{{cluster}}": _own("tenant:gpu_utilization:avg")}, width=6),
        Panel(Kind.TABLE, "Utilization of each GPU", "percent", {"Utilization": f"sort({by_gpu})"}, width=18),
    ]


def _over_time(options: Options) -> list[Panel]:
    held = {"{{gpu_model}}": f"sum by (gpu_model) ({_each_step('tenant:gpus_held:sum', 'gpu_model')})"}
    busy = {
        "Utilization {{cluster}}": _each_step("tenant:gpu_utilization:avg", operation="avg"),
        "SM occupancy {{cluster}}": _each_step("tenant:gpu_occupancy:avg", operation="avg"),
    }
    memory = f"sum({_each_step('tenant:gpu_memory_used_bytes:sum')})"
    hottest = f"max({_each_step('tenant:gpu_temperature_celsius:max', operation='max')})"
    waits = {
        "p95": f"max({_each_step('tenant:scheduler_queue_time_p95:5m', operation='max')})",
        "Objective": f"vector({options.queue_objective_seconds})",
    }
    return [
        Panel(Kind.STACKED, "GPUs held", "none", held, step=_STEP),
        Panel(Kind.LINES, "Utilization and SM occupancy", "percent", busy, step=_STEP),
        Panel(Kind.LINES, "GPU memory", "bytes", memory, width=8, step=_STEP),
        Panel(Kind.LINES, "Hottest GPU", "celsius", hottest, width=8, step=_STEP),
        Panel(Kind.LINES, "Queue time p95", "s", waits, "Needs kube-state-metrics.", width=8, step=_STEP),
    ]


def _pods() -> list[Panel]:
    def chart(title: str, unit: str, names: dict[str, str]) -> Panel:
        queries = {f"{{{{pod}}}} {way}".strip(): _each_step(f"gpu:pod_{name}", "pod") for way, name in names.items()}
        return Panel(Kind.LINES, title, unit, queries, step=_STEP, since="24h")

    rate = "bytes_per_second"
    return [
        chart("CPU cores", "none", {"": "cpu:cores"}),
        chart("Memory", "bytes", {"": "memory:bytes"}),
        chart("Network", "Bps", {"sent": f"network_transmit:{rate}", "received": f"network_receive:{rate}"}),
        chart("Disk", "Bps", {"read": f"disk_reads:{rate}", "written": f"disk_writes:{rate}"}),
    ]


def _requests() -> list[Panel]:
    def chart(kind: Kind, title: str, unit: str, queries: dict[str, str], is_failure: bool = False) -> Panel:
        # By default, Loki refuses a query over a whole month of 31 days.
        return Panel(
            kind, title, unit, queries, width=8, step=_STEP, since="24h", from_logs=True, is_failure=is_failure
        )

    lines = f'{{job="{haproxy_logs.JOB}", {_OWN}}} | {haproxy_logs.FIELDS}'
    served = f"sum by (backend) (rate({lines} [$__interval]))"
    failed = f'sum by (status) (rate({lines} | status=~"5..|-1" [$__interval]))'
    slow = f'quantile_over_time(0.95, {lines} | unwrap milliseconds | __error__="" [$__interval]) by (backend)'
    return [
        chart(Kind.STACKED, "Requests by backend", "reqps", {"{{backend}}": served}),
        *if_empty(
            "None failed, or the log is not in Loki",
            chart(Kind.STACKED, "Failed requests", "reqps", {"{{status}}": failed}, True),
        ),
        chart(Kind.LINES, "Response time p95", "ms", {"{{backend}}": slow}),
    ]
