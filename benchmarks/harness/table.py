"""Results as Markdown."""

from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

_VERDICTS = {True: "met", False: "**missed**", None: ""}


class Row(NamedTuple):
    measure: str
    value: str
    target: str = ""
    met: bool | None = None


class Comparison(NamedTuple):
    """Some work, timed against a baseline in the same run."""

    work: str
    seconds: Sequence[float]
    baseline: str
    baseline_seconds: Sequence[float]
    most_ratio: float | None = None
    peak_bytes: int | None = None
    most_bytes: int | None = None

    @property
    def ratio(self) -> float:
        return ratio(self.seconds, self.baseline_seconds)

    @property
    def met(self) -> bool | None:
        if self.most_ratio is None:
            return None
        return self.ratio <= self.most_ratio and (not self.most_bytes or (self.peak_bytes or 0) < self.most_bytes)


def seconds(values: Sequence[float]) -> str:
    return _spread(values, "s") if median(values) >= 1 else _spread([value * 1000 for value in values], "ms", 0)


def megabytes(values: Sequence[float]) -> str:
    return _spread([value / 1e6 for value in values], "MB", 0)


def ratio(values: Sequence[float], baseline: Sequence[float]) -> float:
    return median(values) / median(baseline)


def at_most(measure: str, value: float, limit: float) -> Row:
    return Row(measure, f"{value:.2f}x", f"at most {limit:g}x", value <= limit)


def markdown(title: str, results: Sequence[Row | Comparison]) -> str:
    """Returns a table of the comparisons, and one of the other figures."""
    lines = [f"### {title}", ""]
    if comparisons := [_comparison_cells(one) for one in results if isinstance(one, Comparison)]:
        lines += _table(
            "Work | Takes | Memory | Baseline | Ratio | Target | Result", "---|--:|--:|---|--:|--:|---", comparisons
        )
    if rows := [(*one[:3], _VERDICTS[one.met]) for one in results if isinstance(one, Row)]:
        lines += _table("Measure | Value | Target | Result", "---|--:|---|---", rows)
    return "\n".join(lines)


def _table(header: str, alignment: str, rows: Sequence[Sequence[str]]) -> list[str]:
    return [f"| {header} |", f"|{alignment}|", *(f"| {' | '.join(cells)} |" for cells in rows), ""]


def _comparison_cells(one: Comparison) -> tuple[str, ...]:
    targets = [_times(one.most_ratio)] if one.most_ratio else []
    targets += [f"under {megabytes([one.most_bytes])}"] if one.most_bytes else []
    return (
        one.work,
        seconds([median(one.seconds)]),
        megabytes([one.peak_bytes]) if one.peak_bytes else "",
        f"{one.baseline}: {seconds([median(one.baseline_seconds)])}",
        _times(one.ratio),
        ", ".join(targets),
        _VERDICTS[one.met],
    )


def _times(value: float) -> str:
    return f"1/{1 / value:.0f}" if value < 0.1 else f"{round(value, 2 if value < 10 else 0):g}x"


def _spread(values: Sequence[float], unit: str, decimals: int = 1) -> str:
    middle, least, most = (f"{value:,.{decimals}f}" for value in (median(values), min(values), max(values)))
    return f"{middle} {unit}" if least == most else f"{middle} {unit} ({least} to {most})"
