"""The dashboard of a node's GPUs: what NVIDIA's dashboard 12239 shows, and occupancy, bandwidth, links and faults."""

from gpuledger.monitoring.stack.dashboards.layout import (
    CLUSTER,
    IN_CLUSTER,
    LABELS_ONLY,
    NEEDS_AGENT,
    Dashboard,
    Kind,
    Panel,
    Variable,
    if_empty,
    once,
)
from gpuledger.monitoring.stack.options import Options
from gpuledger.monitoring.stack.rules.verdicts import FAULT_LABELS, FAULTS, VERDICTS

_ON_NODE = f'{IN_CLUSTER}, node=~"$node"'
_LEGEND = "{{node}} GPU {{gpu}} {{GPU_I_PROFILE}} {{GPU_I_ID}}"
_NEEDS_COUNTER = "Needs its counter, from the stack's counters.csv with counters = full"
_VERDICTS = {0: ("ok", "green"), 1: ("warning", "orange"), 2: ("critical", "red"), 3: ("unknown", "text")}
_UP_OR_DOWN = {0: ("down", "red"), 1: ("up", "green")}


def _each(name: str, *labels: str) -> str:
    return once(f'gpu:{name}{{{_ON_NODE}, gpu=~"$gpu"}}', "node", "gpu", "GPU_I_PROFILE", "GPU_I_ID", *labels)


def _lines(title: str, unit: str, name: str, width: int = 12) -> Panel:
    return Panel(Kind.LINES, title, unit, {_LEGEND: _each(name)}, width=width, if_empty=_NEEDS_COUNTER)


def _link(title: str, link: str) -> Panel:
    ways = {"sent": "transmit", "received": "receive"}
    queries = {f"{_LEGEND} {word}": _each(f"{link}_{way}:bytes_per_second") for word, way in ways.items()}
    return Panel(Kind.LINES, title, "Bps", queries, if_empty=_NEEDS_COUNTER)


def node_board(options: Options) -> Dashboard:
    temperature, hot = f"avg({_each('temperature:celsius')})", options.waste.hot_celsius
    holders = _each("holder:share", "namespace", "workload")
    faults = {
        f"{_LEGEND} uncorrected ECC errors": _each("uncorrected_ecc_errors:count"),
        f"{_LEGEND} uncorrectable remapped rows": _each("uncorrectable_remapped_rows:count"),
    }
    codes = _each("xid:info", "xid")
    rows = {
        "Work": [
            _lines("GPU utilization", "percentunit", "activity:ratio"),
            Panel(
                Kind.TABLE,
                "Holders",
                LABELS_ONLY,
                holders,
                "As the exporter's labels name them.",
                if_empty="Nobody holds these GPUs",
            ),
            _lines("SM activity", "percentunit", "sm_activity:ratio", 8),
            _lines("SM occupancy", "percentunit", "occupancy:ratio", 8),
            _lines("Tensor core utilization", "percentunit", "tensor_activity:ratio", 8),
        ],
        "Memory and links": [
            _lines("Framebuffer memory used", "bytes", "memory_used:bytes", 8),
            _lines("Memory bandwidth", "percentunit", "memory_bandwidth:ratio", 8),
            _lines("Time reading or writing memory", "percentunit", "memory_copy:ratio", 8),
            _link("PCIe traffic", "pcie"),
            _link("NVLink traffic", "nvlink"),
        ],
        "Heat, power and clocks": [
            _lines("GPU temperature", "celsius", "temperature:celsius", 18),
            Panel(Kind.GAUGE, "Mean temperature", "celsius", temperature, width=6, warn_above=hot),
            _lines("GPU power", "watt", "power:watts", 18),
            Panel(
                Kind.STAT,
                "Total power",
                "watt",
                f"sum({_each('power:watts')})",
                "Each card counts once.",
                width=6,
                height=8,
            ),
            _lines("SM clock", "hertz", "sm_clock:hertz"),
            _lines("Memory clock", "hertz", "memory_clock:hertz"),
        ],
        "Faults": [
            *_verdicts(),
            Panel(Kind.LINES, "Memory faults", "none", faults, is_failure=True, decimals=0, if_empty=_NEEDS_COUNTER),
            Panel(
                Kind.TABLE,
                "Last XID",
                LABELS_ONLY,
                codes,
                "A card shows its last code long after it has recovered.",
                if_empty="No XID is reported",
            ),
        ],
        "Fabrics": _fabrics(),
    }
    variables = (
        CLUSTER,
        Variable("node", f"node:gpus:count{{{IN_CLUSTER}}}", starts_with_all=False),
        Variable("gpu", f"gpu:card:info{{{_ON_NODE}}}"),
    )
    return Dashboard("GPU nodes", "Each GPU and slice of the chosen nodes.", "now-6h", variables, rows)


def _of_node(name: str, *labels: str) -> str:
    return once(f"{name}{{{_ON_NODE}}}", "node", *labels)


def _verdicts() -> list[Panel]:
    verdicts, faults = {"Verdict": f"sort_desc({_of_node(VERDICTS, 'check')})"}, _of_node(FAULTS, *FAULT_LABELS)
    return [
        Panel(Kind.TABLE, "Health checks", "none", verdicts, width=8, states=_VERDICTS, if_empty=NEEDS_AGENT),
        Panel(Kind.TABLE, "Standing faults", LABELS_ONLY, faults, width=16, if_empty=f"None is known. {NEEDS_AGENT}"),
    ]


def _fabrics() -> list[Panel]:
    def of_ports(**names: str) -> dict[str, str]:
        port = "{{node}} {{device}}/{{port}}"
        return {f"{port} {word}": _of_node(f"node:infiniband_{name}", "device", "port") for word, name in names.items()}

    traffic = of_ports(sent="transmit:bytes_per_second", received="receive:bytes_per_second")
    errors = of_ports(symbol="symbol_errors:rate5m", receive="receive_errors:rate5m")
    ports = {"State": f"sort({_of_node('node:infiniband_active:bool', 'device', 'port')})"}
    manager = {"State": _of_node("node:fabric_manager_active:bool")}
    no_manager = "Needs nvidia-fabricmanager as a unit, and node-exporter's systemd collector"
    return if_empty(
        "Needs InfiniBand ports, and node-exporter's infiniband collector",
        Panel(Kind.LINES, "InfiniBand traffic", "Bps", traffic),
        Panel(Kind.LINES, "InfiniBand errors", "cps", errors, is_failure=True),
        Panel(Kind.TABLE, "InfiniBand ports", "none", ports, states=_UP_OR_DOWN),
        Panel(Kind.TABLE, "Fabric manager", "none", manager, states=_UP_OR_DOWN, if_empty=no_manager),
    )
