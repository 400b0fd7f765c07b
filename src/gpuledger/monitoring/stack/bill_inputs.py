"""The series that a bill is made from, which no filter on their way to the ledger may drop."""

import re

from gpuledger.model.fault_gauges import FAULT_METRICS
from gpuledger.model.fractions import FACT_GAUGES, POD_METRICS
from gpuledger.model.metrics import AGENT_METRICS, AMD_METRICS, AMD_PREFIXES, DCGM_METRICS, KUBE_METRICS
from gpuledger.model.queue_gauges import QUEUE_GAUGES
from gpuledger.model.settings.schema import Telemetry
from gpuledger.monitoring.stack.options import RECORDED_PREFIXES
from gpuledger.sources.inference.dialects import PROCESS_START, vocabulary_for


def bill_inputs(telemetry: Telemetry) -> tuple[str, ...]:
    """Returns the names of the GPUs' metrics and of the records that an ingest asks a server for."""
    amd = {prefix + name for prefix in (*AMD_PREFIXES, *telemetry.amd_prefixes) for name in AMD_METRICS}
    own = {metric.name for metric in telemetry.metric}
    return tuple(
        sorted({*DCGM_METRICS, *amd, *AGENT_METRICS, *KUBE_METRICS, *FAULT_METRICS, *FACT_GAUGES, *POD_METRICS, *own})
    )


def keep_pattern(telemetry: Telemetry, *more: str) -> str:
    """Returns a pattern for `__name__` that keeps all that an ingest reads, the recorded series, and `more`."""
    recorded = [f"{prefix}.*" for prefix in RECORDED_PREFIXES]
    # The starts of processes show the resets of their token counters.
    tokens = [*token_patterns(telemetry), PROCESS_START]
    return "|".join([*map(re.escape, bill_inputs(telemetry)), *QUEUE_GAUGES, *tokens, *recorded, *more])


def token_patterns(telemetry: Telemetry) -> list[str]:
    """Returns patterns for the names of the token counters."""
    names = sorted(vocabulary_for(telemetry.inference).usual_names)
    # Some collectors turn a colon into an underscore, and Ray and KServe put their own name before vLLM's.
    patterns = (re.escape(name).replace(":", "[:_]") for name in names)
    return [f"(?:ray_|kserve_)?{pattern}" if pattern.startswith("vllm") else pattern for pattern in patterns]
