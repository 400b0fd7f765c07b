"""Alerts on the hardware, and on the path by which its readings reach the ledger."""

from gpuledger.model.health import ADVICE
from gpuledger.model.xids import XIDS, XidClass, xids_of
from gpuledger.monitoring.stack.options import Options
from gpuledger.monitoring.stack.rules.dialects import CARD, NODE, Dialects
from gpuledger.monitoring.stack.rules.hosts import FABRIC_MANAGER, PORT, PORT_ACTIVE, PORT_STATE
from gpuledger.monitoring.stack.rules.promql import (
    Alert,
    Record,
    by,
    first_of,
    literal,
    number,
    on,
    quoted,
    without_tenants_series,
)
from gpuledger.monitoring.stack.rules.readings import agent_name
from gpuledger.monitoring.stack.rules.usage_alerts import ON_A_CARD, minutes

_APPLICATION_XIDS = "|".join(map(str, xids_of(XidClass.APPLICATION)))
_NO_FAULT_XIDS = "|".join([_APPLICATION_XIDS, *map(str, xids_of(XidClass.HARMLESS))])
_XID_HOLDERS = "gpu:xid_holder:info"
# A card can have several holders and several codes, which PromQL cannot join. So the alert's text asks for the holders.
_ITS_HOLDERS = without_tenants_series(f"last_over_time({_XID_HOLDERS}{{UUID=%q}}[16m])")
_NAME_THE_HOLDERS = (
    f'{{{{ range printf `{_ITS_HOLDERS}` $labels.UUID | query | sortByLabel "workload" }}}}'
    ", under {{ .Labels.namespace }}/{{ .Labels.workload }}{{ end }}"
)
_EXPLAIN_THE_CODE = "".join(
    f'{{{{ if eq $labels.xid "{code}" }}}} The code means: {xid.meaning}. {ADVICE[xid.action]}{{{{ end }}}}'
    for code, xid in sorted(XIDS.items())
    if xid.kind is XidClass.FATAL
)
_PORT_ERRORS_ALLOWED = 30
_ON_A_PORT = "{{ $labels.device }} port {{ $labels.port }} of {{ $labels.node }}"
# This matches a GPU exporter's job that its operator or NVIDIA's chart named.
_EXPORTER_JOBS = ".*dcgm.*|.*device-metrics-exporter.*"
REMOTE_WRITE_SENT = "prometheus_remote_storage_queue_highest_sent_timestamp_seconds"


def xid_holder_record(options: Options) -> Record:
    """Records who held a card when it first showed a code. It looks back, as the fault may have ended the job."""
    lately = f"{max(120, 2 * options.evaluation_interval_seconds)}s"
    holders = by("group", (*CARD, "namespace", "workload"), f"last_over_time(gpu:holder:share[{lately}])")
    new = f"gpu:xid:info unless {on((*CARD, 'xid'))} last_over_time(gpu:xid:info[1h] offset 1s)"
    return Record(_XID_HOLDERS, f"{holders} and {on(CARD)} ({new})")


def card_alerts(options: Options) -> list[Alert]:
    hot_for, rows = minutes(options.waste.hot_for), "gpu:uncorrectable_remapped_rows:count"
    return [
        Alert(
            "GPUXidError",
            "critical",
            _new_xid(f'xid!~"{_NO_FAULT_XIDS}"'),
            "",
            f"XID {{{{ $labels.xid }}}} on {ON_A_CARD}{_NAME_THE_HOLDERS}",
            "The driver reported a fault of {{ $labels.UUID }} in the last 15 minutes." + _EXPLAIN_THE_CODE,
        ),
        Alert(
            "GPUXidFromApplication",
            "info",
            _new_xid(f'xid=~"{_APPLICATION_XIDS}"'),
            "",
            f"XID {{{{ $labels.xid }}}} on {ON_A_CARD}{_NAME_THE_HOLDERS}",
            "A program faulted on {{ $labels.UUID }} in the last 15 minutes.",
        ),
        Alert(
            "GPUUncorrectableECC",
            "critical",
            f"gpu:uncorrected_ecc_errors:count > 0 or {rows} - min_over_time({rows}[1h]) > 0",
            "",
            f"Uncorrectable memory errors on {ON_A_CARD}",
            "{{ $labels.UUID }} has had {{ $value }}. Work that ran on it may be corrupt.",
        ),
        Alert(
            "GPURowRemapFailed",
            "critical",
            "gpu:row_remap_failed:bool > 0",
            "",
            f"{ON_A_CARD} cannot repair its memory",
            "{{ $labels.UUID }} failed to remap a row.",
        ),
        Alert(
            "GPUHot",
            "warning",
            f"gpu:temperature:celsius >= {number(options.waste.hot_celsius)}",
            hot_for,
            f"{ON_A_CARD} is hot",
            f"It is at {{{{ $value }}}} C, and has been at {number(options.waste.hot_celsius)} or more for {hot_for}.",
        ),
    ]


def node_alerts(dialects: Dialects) -> list[Alert]:
    unit, state = FABRIC_MANAGER, PORT_STATE
    errors = first_of(
        "increase(node_infiniband_link_downed_total[15m]) > 0",
        f"increase(node_infiniband_symbol_error_total[15m]) > {_PORT_ERRORS_ALLOWED}",
        f"increase(node_infiniband_port_errors_received_total[15m]) > {_PORT_ERRORS_ALLOWED}",
    )
    lost = by("count", NODE, dialects.of_gpus("max", (*CARD, "node"), agent_name("up")) + " == 0")
    # Only a unit or port that was recently up counts as down, since many nodes have some that they never use.
    stopped = f"{unit.replace('active', 'failed')} == 1 or ({unit} == 0 and max_over_time({unit}[1d]) == 1)"
    down = f"{state} < {PORT_ACTIVE} and max_over_time({state}[1d]) >= {PORT_ACTIVE}"
    return [
        Alert(
            "GPUMissing",
            "critical",
            f"max_over_time(node:gpus:count[6h]) - node:gpus:count > 0 or {lost}",
            "10m",
            "{{ $labels.node }} has lost GPUs",
            "{{ $value }} of its GPUs no longer report.",
        ),
        Alert(
            "GPUFabricManagerDown",
            "critical",
            dialects.of_gpus("group", NODE, stopped),
            "5m",
            "The fabric manager of {{ $labels.node }} is down",
            "CUDA programs cannot start on a node with NVSwitches without it.",
        ),
        Alert(
            "InfiniBandLinkDown",
            "critical",
            dialects.of_gpus("group", PORT, down),
            "5m",
            f"{_ON_A_PORT} is down",
            "It was active within the last day.",
        ),
        Alert(
            "InfiniBandLinkErrors",
            "warning",
            dialects.of_gpus("max", PORT, errors),
            "5m",
            f"{_ON_A_PORT} is unreliable",
            f"In 15 minutes it went down, or had over {_PORT_ERRORS_ALLOWED} symbol or receive errors.",
        ),
    ]


def pipeline_alerts(dialects: Dialects, options: Options) -> list[Alert]:
    jobs = quoted("|".join([literal(options.jobs.dcgm), literal(options.jobs.agent), _EXPORTER_JOBS]))
    behind = f"timestamp({REMOTE_WRITE_SENT}) - {REMOTE_WRITE_SENT}"
    return [
        Alert(
            "GPUExporterDown",
            "critical",
            dialects.of_gpus("max", (*NODE, "job"), f"up{{job=~{jobs}}}") + " == 0",
            "5m",
            "{{ $labels.job }} on {{ $labels.node }} cannot be scraped",
            "The use of its GPUs is not being measured.",
        ),
        Alert(
            "GPUMetricsAbsent",
            "critical",
            "absent(gpu:card:info)",
            "15m",
            "Prometheus sees no GPU",
            "No exporter is being scraped, or a filter drops their series.",
        ),
        Alert(
            "GPURemoteWriteBacklog",
            "warning",
            by("max", ("cluster", "instance", "remote_name"), behind) + " > 300",
            "10m",
            "Remote write {{ $labels.remote_name }} is behind",
            "{{ $labels.instance }} has sent nothing newer than {{ $value | humanizeDuration }} ago.",
        ),
        Alert(
            "GPULedgerTaskFailing",
            "warning",
            "max by (task, kind) (gpuledger_task_up) == 0",
            "1h",
            "gpuledger's task {{ $labels.task }} is failing",
            "No run has succeeded for an hour.",
        ),
    ]


def _new_xid(codes: str) -> str:
    """Returns the XIDs that are new on a card.

    DCGM's gauge keeps the last code for ever, so an old code must not count.
    """
    earlier = "last_over_time(gpu:xid:info[1h] offset 15m)"
    return f"last_over_time(gpu:xid:info{{{codes}}}[15m]) unless {on((*CARD, 'xid'))} {earlier}"
