"""The metric catalog: every name that gpuledger reads, what it measures, and in which unit."""

import fnmatch
import re
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum


class Signal(StrEnum):
    """What a reading measures. These values are stored in evidence files, so they never change."""

    UTILIZATION = "utilization"
    ENGINE_ACTIVITY = "engine_activity"
    SM_ACTIVITY = "sm_activity"
    OCCUPANCY = "occupancy"
    MEMORY_BANDWIDTH = "memory_bandwidth"
    MEMORY_COPY = "memory_copy"
    MEMORY_USED = "memory_used"
    POWER = "power"
    TEMPERATURE = "temperature"


@dataclass(frozen=True)
class Unit:
    """The unit of a signal, and how its values are stored."""

    name: str
    steps: int
    """Values are stored as integers, with this many steps to one unit."""
    highest: float
    """Anything above this, or below zero, is impossible."""


RATIO = Unit("ratio", 10_000, 1.0)
UNITS: dict[Signal, Unit] = dict.fromkeys(Signal, RATIO) | {
    Signal.MEMORY_USED: Unit("MiB", 1, 2_000_000.0),
    Signal.POWER: Unit("W", 10, 5_000.0),
    Signal.TEMPERATURE: Unit("C", 10, 150.0),
}
# DCGM says "no value" with one of these plus 0 to 3.
DCGM_BLANKS = (2147483632, 140737488355328, 9223372036854775792)


@dataclass(frozen=True)
class Metric:
    """What a metric measures."""

    signal: Signal
    scale: float = 1.0
    """The factor that converts a sample to the signal's unit."""


_PERCENT = 0.01
_BYTES = 1 / 2**20

DCGM_METRICS = {
    "DCGM_FI_DEV_GPU_UTIL": Metric(Signal.UTILIZATION, _PERCENT),
    "DCGM_FI_PROF_GR_ENGINE_ACTIVE": Metric(Signal.ENGINE_ACTIVITY),
    "DCGM_FI_PROF_SM_ACTIVE": Metric(Signal.SM_ACTIVITY),
    "DCGM_FI_PROF_SM_OCCUPANCY": Metric(Signal.OCCUPANCY),
    "DCGM_FI_PROF_DRAM_ACTIVE": Metric(Signal.MEMORY_BANDWIDTH),
    "DCGM_FI_DEV_MEM_COPY_UTIL": Metric(Signal.MEMORY_COPY, _PERCENT),
    "DCGM_FI_DEV_FB_USED": Metric(Signal.MEMORY_USED),
    "DCGM_FI_DEV_POWER_USAGE": Metric(Signal.POWER),
    "DCGM_FI_DEV_GPU_TEMP": Metric(Signal.TEMPERATURE),
    # The exporter has these names from version 4.9 on.
    "DCGM_FI_DEV_GPU_UTIL_RATIO": Metric(Signal.UTILIZATION),
    "DCGM_FI_PROF_GR_ENGINE_UTIL_RATIO": Metric(Signal.ENGINE_ACTIVITY),
    "DCGM_FI_PROF_SM_UTIL_RATIO": Metric(Signal.SM_ACTIVITY),
    "DCGM_FI_PROF_SM_OCCUPANCY_RATIO": Metric(Signal.OCCUPANCY),
    "DCGM_FI_PROF_DRAM_UTIL_RATIO": Metric(Signal.MEMORY_BANDWIDTH),
    "DCGM_FI_DEV_MEMORY_UTIL_RATIO": Metric(Signal.MEMORY_COPY),
    "DCGM_FI_DEV_FB_USED_BYTES": Metric(Signal.MEMORY_USED, _BYTES),
    "DCGM_FI_DEV_BOARD_POWER_WATTS": Metric(Signal.POWER),
    "DCGM_FI_DEV_GPU_TEMP_CELSIUS": Metric(Signal.TEMPERATURE),
    # Version 1 of the exporter had these names.
    "dcgm_gpu_utilization": Metric(Signal.UTILIZATION, _PERCENT),
    "dcgm_mem_copy_utilization": Metric(Signal.MEMORY_COPY, _PERCENT),
    "dcgm_fb_used": Metric(Signal.MEMORY_USED),
    "dcgm_power_usage": Metric(Signal.POWER),
    "dcgm_gpu_temp": Metric(Signal.TEMPERATURE),
}
# DCGM before 4.7 gives this name to the field that counts in percent.
RATIO_OR_PERCENT = "DCGM_FI_DEV_GPU_UTIL_RATIO"

# AMD's exporter puts a prefix of the site's choice before each of these.
AMD_METRICS = {
    "gpu_gfx_activity": Metric(Signal.UTILIZATION, _PERCENT),
    "gpu_gfx_busy_instantaneous": Metric(Signal.ENGINE_ACTIVITY, _PERCENT),
    "gpu_prof_sm_active": Metric(Signal.SM_ACTIVITY, _PERCENT),
    "gpu_prof_occupancy_percent": Metric(Signal.OCCUPANCY, _PERCENT),
    "gpu_umc_activity": Metric(Signal.MEMORY_BANDWIDTH, _PERCENT),
    "gpu_used_vram": Metric(Signal.MEMORY_USED),
    "gpu_power_usage": Metric(Signal.POWER),
    "gpu_package_power": Metric(Signal.POWER),
    "gpu_edge_temperature": Metric(Signal.TEMPERATURE),
    "gpu_junction_temperature": Metric(Signal.TEMPERATURE),
}
AMD_PREFIXES = ("", "amd_")

# These come from kube-state-metrics.
KUBE_REQUESTS = ("kube_pod_container_resource_requests", "kube_pod_init_container_resource_requests")
KUBE_CLAIMS = "kube_pod_resourceclaim_info"
KUBE_INIT_CONTAINERS = "kube_pod_init_container_info"
KUBE_RESTARTS = "kube_pod_container_status_restarts_total"
KUBE_PHASE = "kube_pod_status_phase"
KUBE_DISRUPTION = "kube_pod_status_disruption_reason"
KUBE_POD_TIMES = {
    "kube_pod_created": "created",
    "kube_pod_status_scheduled_time": "scheduled",
    "kube_pod_start_time": "started",
    "kube_pod_completion_time": "completed",
}
KUBE_POD_ANNOTATIONS = "kube_pod_annotations"
KUBE_POD_DETAILS = (
    "kube_pod_info",
    "kube_pod_owner",
    "kube_pod_labels",
    KUBE_POD_ANNOTATIONS,
    KUBE_RESTARTS,
    KUBE_DISRUPTION,
    *KUBE_POD_TIMES,
)
KUBE_OWNERS = {"kube_replicaset_owner": ("ReplicaSet", "replicaset"), "kube_job_owner": ("Job", "job_name")}
KUBE_JOB_TIMES = {"kube_job_created": "created", "kube_job_status_start_time": "started"}
KUBE_NODE_UNITS = ("kube_node_status_capacity", "kube_node_status_allocatable")
KUBE_NODE_CONDITION = "kube_node_status_condition"
KUBE_NODE_DETAILS = ("kube_node_labels", "kube_node_spec_unschedulable")
KUBE_NAMESPACE_LABELS = "kube_namespace_labels"
KUBE_NAMESPACE_ANNOTATIONS = "kube_namespace_annotations"
KUBE_METRICS = frozenset(
    (
        *KUBE_REQUESTS,
        KUBE_CLAIMS,
        KUBE_INIT_CONTAINERS,
        KUBE_PHASE,
        *KUBE_POD_DETAILS,
        *KUBE_OWNERS,
        *KUBE_JOB_TIMES,
        *KUBE_NODE_UNITS,
        KUBE_NODE_CONDITION,
        *KUBE_NODE_DETAILS,
        KUBE_NAMESPACE_LABELS,
        KUBE_NAMESPACE_ANNOTATIONS,
    )
)


class Scope(StrEnum):
    """Which labels a series of the node agent has."""

    HOST = "host"
    DEVICE = "device"
    HOLDER = "holder"
    """The labels of the device and of its holder. As with dcgm-exporter, a shared device has a copy for each holder."""
    FAULT = "fault"
    """The labels of the host, and those that tell one of its health faults from another."""


@dataclass(frozen=True)
class AgentSeries:
    """A field of the node agent's records that is also a series. Its time is the start of what it describes."""

    field: str
    help: str
    scope: Scope = Scope.DEVICE
    metric: Metric | None = None
    """What the ledger reads the series as, or None if the ledger does not read it."""
    counter: bool = False
    by: str = ""
    """If the field is a map or a list, its keys or items become the values of this label."""

    @property
    def name(self) -> str:
        return f"gpuledger_agent_{self.field}{'_total' if self.counter else ''}"


def _holder_series(field: str, help: str, signal: Signal | None = None, scale: float = 1.0) -> AgentSeries:
    """Returns a series that has its holder's labels."""
    return AgentSeries(field, help, Scope.HOLDER, Metric(signal, scale) if signal else None)


_AGENT_MEANS = (
    _holder_series("utilization_ratio", "Time in which a kernel ran", Signal.UTILIZATION),
    _holder_series("engine_activity_ratio", "Graphics engine activity", Signal.ENGINE_ACTIVITY),
    _holder_series("sm_activity_ratio", "SM activity", Signal.SM_ACTIVITY),
    _holder_series("occupancy_ratio", "SM occupancy", Signal.OCCUPANCY),
    _holder_series("tensor_activity_ratio", "Tensor core activity"),
    _holder_series("memory_bandwidth_ratio", "Memory bandwidth in use", Signal.MEMORY_BANDWIDTH),
    _holder_series("memory_copy_ratio", "Time in which memory was read or written", Signal.MEMORY_COPY),
    _holder_series("memory_used_bytes", "Memory in use", Signal.MEMORY_USED, _BYTES),
    _holder_series("power_watts", "Power draw", Signal.POWER),
    _holder_series("temperature_celsius", "Temperature", Signal.TEMPERATURE),
    AgentSeries("sm_clock_hertz", "SM clock"),
    AgentSeries("memory_clock_hertz", "Memory clock"),
    AgentSeries("pcie_transmit_bytes_per_second", "PCIe traffic from the GPU"),
    AgentSeries("pcie_receive_bytes_per_second", "PCIe traffic to the GPU"),
    AgentSeries("nvlink_transmit_bytes_per_second", "NVLink traffic from the GPU"),
    AgentSeries("nvlink_receive_bytes_per_second", "NVLink traffic to the GPU"),
)
_AGENT_PER_HOLDER = (
    _holder_series("holder_utilization_ratio", "The holder's own part of the utilization", Signal.UTILIZATION),
    _holder_series("holder_memory_used_bytes", "The holder's own part of the memory", Signal.MEMORY_USED, _BYTES),
)
AGENT_SERIES = (
    *_AGENT_MEANS,
    *_AGENT_PER_HOLDER,
    *(AgentSeries(f"{mean.field}_max", f"{mean.help}, at its highest") for mean in _AGENT_MEANS),
    AgentSeries("up", "1 if the device answered, and 0 if it is lost or hangs"),
    AgentSeries("memory_total_bytes", "Memory"),
    AgentSeries("power_limit_watts", "The enforced power limit"),
    AgentSeries("energy_joules", "Energy since the driver was loaded", counter=True),
    AgentSeries("throttled_ratio", "Time in which clocks were held down", by="reason"),
    AgentSeries("ecc_corrected_errors", "Corrected ECC errors since the driver was loaded", counter=True),
    AgentSeries("ecc_uncorrected_errors", "Uncorrected ECC errors since the driver was loaded", counter=True),
    AgentSeries("retired_pages_count_single_bit", "Pages retired for single-bit errors"),
    AgentSeries("retired_pages_count_double_bit", "Pages retired for a double-bit error"),
    AgentSeries("remapped_rows_correctable", "Rows remapped for correctable errors"),
    AgentSeries("remapped_rows_uncorrectable", "Rows remapped for uncorrectable errors"),
    AgentSeries("remapped_rows_pending", "1 if a remapping waits for a reset"),
    AgentSeries("remapped_rows_failed", "1 if a remapping has ever failed"),
    AgentSeries("xid_events", "XID errors in the window", by="xid"),
    AgentSeries("faults", "1 for each fault of the device in the window", by="fault"),
    AgentSeries("host_faults", "1 for each fault of the agent in the window", Scope.HOST, by="fault"),
    AgentSeries("host_utilization_min_ratio", "The mean utilization of the least busy card", Scope.HOST),
    AgentSeries("host_utilization_max_ratio", "The mean utilization of the busiest card", Scope.HOST),
    AgentSeries("host_utilization_mean_ratio", "The mean utilization of all cards", Scope.HOST),
    AgentSeries("host_memory_used_ratio", "RAM in use", Scope.HOST),
    AgentSeries("dropped_windows", "Windows that a sink refused, or had no room to keep", Scope.HOST, counter=True),
)
AGENT_METRICS = {series.name: series.metric for series in AGENT_SERIES if series.metric}
AGENT_XID_EVENTS = "gpuledger_agent_xid_events"
XID_METRICS = ("DCGM_FI_DEV_XID_ERRORS", "DCGM_FI_DEV_XID_ERROR", AGENT_XID_EVENTS)
# These read one holder's processes, and never the device.
PER_HOLDER_METRICS = frozenset(series.name for series in _AGENT_PER_HOLDER)
# A record of the kind "health" gives the first three, and one of the kind "health_fault" the last two. Their samples
# have the time at which the checks ran, and their times are in Unix seconds.
HEALTH_STATUS = AgentSeries("health_status", "0 ok, 1 warning, 2 critical, 3 unknown", Scope.HOST, by="check")
BOOT_TIME = AgentSeries("boot_time_seconds", "When the node booted", Scope.HOST)
REPAIR_TIME = AgentSeries("repair_time_seconds", "When the last repair that the node knows of was made", Scope.HOST)
FAULT_START = AgentSeries("health_fault_start_seconds", "When a standing fault began", Scope.FAULT)
FAULT_LAST = AgentSeries("health_fault_last_seconds", "When a standing fault was last seen", Scope.FAULT)
HEALTH_SERIES = (HEALTH_STATUS, BOOT_TIME, REPAIR_TIME, FAULT_START, FAULT_LAST)
HEALTH_RECORD_SCOPES = {"health": Scope.HOST, "health_fault": Scope.FAULT}
# This series is always 1, with a holder's labels. It alone has no timestamp, so it goes stale when the holder leaves.
AGENT_INFO = "gpuledger_agent_info"
AGENT_PORT = 9410
# Each of the agent's records starts with this key, whose value is the version of the format.
AGENT_FORMAT = ("gpuledger_agent", 1)

# These map a record's fields to labels. Where dcgm-exporter has such a label, the name is the same.
_HOST_LABELS = {"cluster": "cluster", "hostname": "Hostname"}
_DEVICE_LABELS = _HOST_LABELS | {
    "gpu_uuid": "UUID",
    "gpu_id": "gpu",
    "gpu_model": "modelName",
    "slice_id": "GPU_I_ID",
    "slice_profile": "GPU_I_PROFILE",
}
_HOLDER_LABELS = {"job_id": "hpc_job", "replica": "vgpu"} | {
    name: name
    for name in (
        *("job_user", "job_account", "job_account_source", "job_partition", "job_qos"),
        *("namespace", "pod", "container", "pod_uid"),
    )
}
_FAULT_LABELS = {"gpu_uuid": "UUID"} | {name: name for name in ("check", "status", "cause", "action", "part")}
AGENT_LABELS = {
    Scope.HOST: _HOST_LABELS,
    Scope.DEVICE: _DEVICE_LABELS,
    Scope.HOLDER: _DEVICE_LABELS | _HOLDER_LABELS,
    Scope.FAULT: _HOST_LABELS | _FAULT_LABELS,
}
# GCM's `job_id` for a GPU that has no job.
NO_JOB = -1


def agent_labels(record: Mapping[str, object], scope: Scope) -> dict[str, str]:
    """Returns the labels of the series that one of the node agent's records gives."""
    named = ((label, record.get(field)) for field, label in AGENT_LABELS[scope].items())
    return {label: str(value) for label, value in named if value not in (None, "", NO_JOB)}


def counter_for(signal: Signal, gpu_model: str | None = None) -> str:
    """Returns the name of the counter that a site has to enable to get a signal."""
    amd = gpu_model is not None and any(word in gpu_model.lower() for word in ("amd", "instinct", "radeon"))
    return next(name for name, metric in (AMD_METRICS if amd else DCGM_METRICS).items() if metric.signal == signal)


# The rendered stack has the Prometheus Operator put this label on all that a tenant's monitor or rule makes. Its value
# is that object's namespace, and the tenant can neither change nor remove it. Some exporters copy a pod's labels onto
# their series, so the name starts with an underscore, which no label in Kubernetes can.
TENANT_MONITOR_LABEL = "_gpuledger_tenant"
HOW_TO_TRUST = (
    "If only admins can write in such a namespace, add it to kubernetes.trusted_namespaces in the fleet's description, "
    "follow the new APPLY.md, and ingest that time again. Otherwise, scrape the same pods from a trusted namespace."
)
NODE_LABELS = ("node", "kubernetes_node", "node_name", "nodename", "k8s_node_name", "Hostname", "hostname")
# On a clash of names Prometheus moves the exporter's label to `exported_`. A second server finds that name taken, and
# so what it moves to `exported_exported_` is the first server's own label, which names the exporter.
TENANT_PODS = ("exported_pod", "exported_pod_name", "pod_name")
TENANT_NAMESPACES = ("exported_namespace", "pod_namespace", "namespace")
EXPORTER_PODS = (
    "*dcgm-exporter*",
    "*device-metrics-exporter*",
    "*amdgpu-metrics-exporter*",
    "*gpu-operator-metrics-exporter*",
    "default-metrics-exporter-*",
    "*gpuledger-agent*",
)
_EXPORTER_POD = re.compile("|".join(map(fnmatch.translate, EXPORTER_PODS)))


def is_named_like_exporter(pod: str) -> bool:
    return bool(_EXPORTER_POD.match(pod))
