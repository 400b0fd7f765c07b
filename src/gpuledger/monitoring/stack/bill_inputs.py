"""The series that a bill is made from, which no filter on their way to the ledger may drop."""

import re

from gpuledger.model.fractions import FACT_GAUGES, POD_METRICS
from gpuledger.model.metrics import AGENT_METRICS, AMD_METRICS, AMD_PREFIXES, DCGM_METRICS, KUBE_METRICS, XID_METRICS
from gpuledger.model.queue_gauges import QUEUE_GAUGES
from gpuledger.model.settings.schema import Telemetry
from gpuledger.monitoring.stack.options import RECORDED_PREFIXES


def bill_inputs(telemetry: Telemetry) -> tuple[str, ...]:
    """Returns every metric name that an ingest asks a server for."""
    amd = {prefix + name for prefix in (*AMD_PREFIXES, *telemetry.amd_prefixes) for name in AMD_METRICS}
    own = {metric.name for metric in telemetry.metric}
    return tuple(
        sorted({*DCGM_METRICS, *amd, *AGENT_METRICS, *KUBE_METRICS, *XID_METRICS, *FACT_GAUGES, *POD_METRICS, *own})
    )


def keep_pattern(telemetry: Telemetry, *more: str) -> str:
    """Returns a pattern for `__name__` that keeps the bill's inputs, queues' gauges, recorded series, and `more`."""
    recorded = [f"{prefix}.*" for prefix in RECORDED_PREFIXES]
    return "|".join([*map(re.escape, bill_inputs(telemetry)), *QUEUE_GAUGES, *recorded, *more])
