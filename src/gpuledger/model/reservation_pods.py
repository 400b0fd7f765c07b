"""The pods with which fractional schedulers, such as KAI and Run:ai, hold a card on behalf of its tenants."""

from fnmatch import fnmatchcase

_RESERVATION_NAMES = ("runai-reservation*", "kai-resource-reservation", "gpu-reservation-*")
SHOW_TENANTS = (
    "Read the API server, or give kube-state-metrics "
    "--metric-annotations-allowlist=pods=[gpu-fraction,gpu-memory,gpu-fraction-num-devices] and "
    "--metric-labels-allowlist=pods=[runai-gpu-group]."
)


def is_reservation_name(name: str | None) -> bool:
    """Tells whether a namespace or a pod is named as fractional schedulers name their reservations."""
    return any(fnmatchcase(name or "", glob) for glob in _RESERVATION_NAMES)
