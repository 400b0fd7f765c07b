"""The series from which the ledger learns of hardware faults."""

from typing import NamedTuple

from gpuledger.model.health import Action, Check, Status
from gpuledger.model.metrics import HEALTH_SERIES, XID_METRICS


class FaultGauge(NamedTuple):
    """A metric of dcgm-exporter that is not zero while a card has some fault."""

    check: Check
    code: str
    status: Status
    action: Action
    bits: int = -1
    """For a metric that is a mask, the bits that mean the fault."""


_REMAP_FAILED = FaultGauge(Check.REMAPPED_ROWS, "remap_failed", Status.CRITICAL, Action.REPLACE)
# These bits are the slowdowns that the hardware itself imposes: in general, for heat, and by the power brake.
_SLOWDOWN = FaultGauge(Check.SLOWDOWN, "hardware_slowdown", Status.WARNING, Action.INSPECT, 0x8 | 0x40 | 0x80)
FAULT_GAUGES = {
    "DCGM_FI_DEV_ECC_DBE_VOL_TOTAL": FaultGauge(Check.ECC, "uncorrected_errors", Status.CRITICAL, Action.RESET_GPU),
    "DCGM_FI_DEV_ROW_REMAP_FAILURE": _REMAP_FAILED,
    "DCGM_FI_DEV_ROW_REMAP_FAILED": _REMAP_FAILED,
    "DCGM_FI_DEV_ROW_REMAP_PENDING": FaultGauge(
        Check.REMAPPED_ROWS, "remap_pending", Status.CRITICAL, Action.RESET_GPU
    ),
    "DCGM_FI_DEV_RETIRED_PENDING": FaultGauge(
        Check.RETIRED_PAGES, "retirement_pending", Status.CRITICAL, Action.RESET_GPU
    ),
    "DCGM_FI_DEV_CLOCKS_EVENT_REASONS": _SLOWDOWN,
    "DCGM_FI_DEV_CLOCK_THROTTLE_REASONS": _SLOWDOWN,
}
VERDICT_METRICS = frozenset(series.name for series in HEALTH_SERIES)
HEALTH_METRICS = (*FAULT_GAUGES, *sorted(VERDICT_METRICS))
FAULT_METRICS = (*XID_METRICS, *HEALTH_METRICS)
