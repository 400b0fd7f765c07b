"""The series that the demo ingests. It leaves out what changes nothing on its pages, and would only make it slower."""

from collections.abc import Iterable, Iterator

import numpy as np

from gpuledger.core.times import MINUTE_MS, SECOND_MS
from gpuledger.model.health import STATUS_NUMBERS, Action, Check, Status
from gpuledger.model.metrics import FAULT_LAST, FAULT_START, HEALTH_STATUS
from gpuledger.simulator.scrape import Series

# These say the same for as long as their object lives, so one sample of each is enough.
_UNCHANGING = (
    *("kube_pod_owner", "kube_job_owner", "kube_replicaset_owner", "kube_pod_labels"),
    *("kube_pod_created", "kube_pod_status_scheduled_time", "kube_pod_completion_time"),
    *("kube_pod_info", "kube_pod_container_resource_requests"),
)
METRICS = (
    *_UNCHANGING,
    *("kube_pod_status_phase", "kube_node_status_capacity", "kube_node_status_allocatable"),
    *("DCGM_FI_DEV_GPU_UTIL", "DCGM_FI_PROF_SM_OCCUPANCY", "DCGM_FI_DEV_POWER_USAGE", "DCGM_FI_DEV_FB_USED"),
    *("vllm:prompt_tokens_total", "vllm:prompt_tokens_cached_total", "vllm:generation_tokens_total"),
    *("sglang:prompt_tokens_total", "sglang:cached_tokens_total", "sglang:generation_tokens_total"),
    *("litellm_input_tokens_metric_total", "litellm_output_tokens_metric_total"),
    *("sglang:num_running_reqs", "process_start_time_seconds"),
)
_CHECKED_MINUTES = 10


def trimmed(series: Iterable[Series]) -> Iterator[Series]:
    """Leaves out the samples of Kubernetes that repeat themselves, or that are not about GPUs."""
    for one in series:
        name = one.labels["__name__"]
        is_other_phase = name == "kube_pod_status_phase" and not one.values.any()
        if not is_other_phase and one.labels.get("resource") not in ("cpu", "memory"):
            yield Series(one.labels, one.times_ms[:1], one.values[:1]) if name in _UNCHANGING else one


def checked_series(cluster: str, node: str, now_ms: int, has_warning: bool) -> Iterator[Series]:
    """Yields the last minutes of a node's health checks. The warning is of a card whose PCIe link is too narrow."""
    times_ms = now_ms - np.arange(_CHECKED_MINUTES, 0, -1) * MINUTE_MS
    host, each_time = {"cluster": cluster, "Hostname": node}, np.ones(len(times_ms))
    for check in (Check.GPU_COUNT, Check.XID, Check.ECC, Check.PCIE):
        status = Status.WARNING if has_warning and check == Check.PCIE else Status.OK
        labels = host | {"__name__": HEALTH_STATUS.name, "check": check.value}
        yield Series(labels, times_ms, each_time * STATUS_NUMBERS[status])
        if status != Status.OK:
            fault = labels | {"status": status.value, "cause": "narrow_link", "action": Action.INSPECT.value}
            yield Series(fault | {"__name__": FAULT_START.name}, times_ms, each_time * times_ms[0] / SECOND_MS)
            yield Series(fault | {"__name__": FAULT_LAST.name}, times_ms, times_ms / SECOND_MS)
