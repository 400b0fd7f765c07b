"""The columns that tables of usage share."""

from gpuledger.model.keys import PAGE_CHOICES, TIME_KEYS, is_prefixed
from gpuledger.model.measures import utilization_of_row
from gpuledger.web.tables.columns import Column

_HELD = Column("held_gpu_hours", "Held h", "number")
_UTILIZATION = Column("utilization", "Utilization", "percent", value=utilization_of_row, bar="busy")
_COST = (
    Column("billed_gpu_hours", kind="number"),
    Column("estimated_gpu_hours", kind="number"),
    Column("cost", "Cost", "money", missing="no rate", strong=True),
)
MEASURES = (
    _HELD,
    Column("busy_gpu_hours", "Busy h", "number", spare=True),
    _UTILIZATION,
    Column("coverage", "Measured", "percent", spare=True),
    *_COST,
)
FEW_MEASURES = (
    _HELD,
    Column("busy_gpu_hours", kind="number"),
    _UTILIZATION,
    Column("coverage", kind="percent"),
    *_COST,
)
_NOUNS = {"gpu": "card", "qos": "QOS", "uid": "UID"} | {key: choice.noun for key, choice in PAGE_CHOICES.items()}


def noun_of(key: str) -> str:
    """Returns what a sentence calls a key of usage."""
    return key if is_prefixed(key) else _NOUNS.get(key, key.replace("_", " "))


def key_column(key: str, *, spare: bool = False) -> Column:
    """Returns the column of a key of usage, whose names are links."""
    noun = noun_of(key)
    title = noun if is_prefixed(key) else noun[0].upper() + noun[1:]
    if key in TIME_KEYS:
        return Column(key, title, "time" if key == "hour" else "text")
    return Column(key, title, "name", missing=f"no {noun} named", spare=spare)


WORKLOAD_COLUMNS = (key_column("workload"), Column("namespace"), Column("cluster"), *MEASURES)
FINDING_COLUMNS = (
    Column("message", "Finding"),
    *map(Column, ("remedy", "id", "code", "cluster", "namespace", "owner", "workload", "user")),
    Column("team", "Team", "name", spare=True),
    Column("start", "From", "time", spare=True),
    Column("end", kind="time"),
    Column("gpu_hours", "GPU-hours", "number"),
    Column("cost", "Cost", "money", missing="", strong=True),
)
