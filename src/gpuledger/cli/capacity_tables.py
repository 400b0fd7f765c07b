"""The columns and sparklines of the capacity report on the terminal."""

from collections.abc import Callable, Sequence
from typing import Any

from gpuledger.cli.output import Row
from gpuledger.cli.tables import Column, number_column
from gpuledger.core.formatting import UNKNOWN, number, percent

_BLOCKS = "▁▂▃▄▅▆▇█"
_SPARK_WIDTH = 24


def sparkline(values: Sequence[float | None], top: float, width: int = _SPARK_WIDTH) -> str:
    """Draws the values as blocks from 0 to `top`. Each block is the mean of a few values, and a space is unknown."""
    count = min(width, len(values))
    blocks = []
    for index in range(count):
        known = [
            one for one in values[index * len(values) // count : (index + 1) * len(values) // count] if one is not None
        ]
        height = sum(known) / len(known) / top if known and top else 0
        blocks.append(_BLOCKS[min(int(height * len(_BLOCKS)), len(_BLOCKS) - 1)] if known else " ")
    return "".join(blocks)


def _draw_held(row: Row) -> str:
    return sparkline(row["held"], row["capacity_gpus"] or row["peak_held_gpus"], 12)


def _forecast_column(
    title: str, name: str, drop_rank: int = 0, format_value: Callable[[Any], str] = "{:,}".format
) -> Column:
    def cell(row: Row) -> str:
        value = getattr(row["forecast"], name, None)
        return UNKNOWN if value is None else format_value(value)

    return Column(title, cell, drop_rank=drop_rank)


_VERDICT = Column("verdict", lambda row: row["verdict"].action, numeric=False, style="bold")
SUMMARY_COLUMNS = [
    number_column("GPUs", "capacity_gpus", decimals=0),
    number_column("mean held", "mean_held_gpus", drop_rank=2),
    number_column("peak", "peak_held_gpus", drop_rank=3),
    number_column("GPU-h waited", "waiting_gpu_hours"),
    number_column("GPU-h idle", "idle_gpu_hours", drop_rank=1),
    _forecast_column("to add", "gpus_to_add", drop_rank=1),
    _VERDICT,
]
HELD_COLUMNS = [
    number_column("GPUs", "capacity_gpus", decimals=0),
    number_column("mean held", "mean_held_gpus"),
    number_column("p95", "p95_held_gpus", drop_rank=1),
    number_column("peak", "peak_held_gpus"),
    number_column("a week", "peak_trend_gpus_per_week", drop_rank=4),
    Column("held", lambda row: percent(row["allocation_ratio"]), drop_rank=3),
    number_column("h full", "hours_at_ceiling", drop_rank=2),
    Column("", _draw_held, numeric=False, drop_rank=5, style="green"),
]
WAITING_COLUMNS = [
    number_column("GPU-h waited", "waiting_gpu_hours"),
    number_column("idle", "idle_gpu_hours", drop_rank=1),
    number_column("reclaimable", "reclaimable_gpu_hours"),
    number_column("beside free", "beside_free_gpu_hours", drop_rank=3),
    number_column("beside unavailable", "beside_unavailable_gpu_hours", drop_rank=4),
    number_column("stranded", "stranded_gpu_hours", drop_rank=4),
    number_column("short", "short_gpu_hours", drop_rank=2),
    _VERDICT,
]
FORECAST_COLUMNS = [
    _forecast_column("growth a week", "growth_gpus_per_week", 2, number),
    _forecast_column("full on", "meets_capacity_on", format_value=str),
    _forecast_column("GPUs needed", "gpus_needed"),
    _forecast_column("to add", "gpus_to_add"),
    _forecast_column("at least", "gpus_to_add_at_least"),
    _forecast_column("error", "backtest_error_gpus", 1, number),
    _forecast_column("as last week", "last_week_error_gpus", 3, number),
]
QUEUE_COLUMNS = [
    number_column("quota", "quota_gpus"),
    number_column("limit", "limit_gpus", drop_rank=3),
    number_column("mean used", "mean_used_gpus", drop_rank=1),
    number_column("peak", "peak_used_gpus", drop_rank=2),
    Column("used", lambda row: percent(row["use_ratio"])),
    number_column("GPU-h borrowed", "borrowed_gpu_hours"),
    number_column("GPU-h unused", "unused_gpu_hours", drop_rank=4),
]
