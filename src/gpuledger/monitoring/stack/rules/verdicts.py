"""Records the verdicts of the agent's health checks, and alerts on them."""

from gpuledger.model.health import Status
from gpuledger.model.metrics import FAULT_LAST, HEALTH_STATUS
from gpuledger.monitoring.stack.rules.dialects import NODE, Dialects
from gpuledger.monitoring.stack.rules.promql import Alert, Record, on

VERDICTS = "node:gpu_health:status"
FAULTS = "node:gpu_fault:info"
FAULT_LABELS = ("check", "status", "cause", "action", "UUID", "part")
_CHECK = (*NODE, "check")
_ADVICE = "The check {{ $labels.check }} found it{{ with or $labels.UUID $labels.part }} on {{ . }}{{ end }}. "
_ADVICE += "The recommended action is {{ $labels.action }}."


def verdict_rules(dialects: Dialects) -> list[Record | Alert]:
    # The agent's samples carry their own time and never go stale. So a fault stands only if the last check reported it.
    reported = dialects.of_gpus("max", (*NODE, *FAULT_LABELS), f"timestamp({FAULT_LAST.name})")
    checked = dialects.of_gpus("max", _CHECK, f"timestamp({HEALTH_STATUS.name})")
    return [
        Record(VERDICTS, dialects.of_gpus("max", _CHECK, HEALTH_STATUS.name)),
        Record(FAULTS, f"({reported} >= {on(_CHECK, ())} {checked}) ^ 0"),
        Alert(
            "GPUNodeUnhealthy",
            "critical",
            f'{FAULTS}{{status="{Status.CRITICAL}"}}',
            "",
            "{{ $labels.node }} is unfit for work: {{ $labels.cause }}",
            _ADVICE,
        ),
        Alert(
            "GPUNodeDegraded",
            "warning",
            f'{FAULTS}{{status="{Status.WARNING}"}}',
            "10m",
            "{{ $labels.node }} needs a look: {{ $labels.cause }}",
            _ADVICE,
        ),
    ]
