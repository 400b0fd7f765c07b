"""Results as Markdown."""

from collections.abc import Sequence
from statistics import median
from typing import NamedTuple


class Row(NamedTuple):
    measure: str
    value: str
    target: str = ""
    met: bool | None = None


def seconds(values: Sequence[float]) -> str:
    return _spread(values, "s") if median(values) >= 1 else _spread([value * 1000 for value in values], "ms", 0)


def megabytes(values: Sequence[float]) -> str:
    return _spread([value / 1e6 for value in values], "MB", 0)


def ratio(values: Sequence[float], baseline: Sequence[float]) -> float:
    return median(values) / median(baseline)


def at_most(measure: str, value: float, limit: float) -> Row:
    return Row(measure, f"{value:.2f}x", f"at most {limit:g}x", value <= limit)


def markdown(title: str, rows: Sequence[Row]) -> str:
    verdicts = {True: "met", False: "missed", None: ""}
    lines = [f"| {row.measure} | {row.value} | {row.target} | {verdicts[row.met]} |" for row in rows]
    return "\n".join([f"### {title}", "", "| Measure | Value | Target | Result |", "|---|--:|---|---|", *lines, ""])


def _spread(values: Sequence[float], unit: str, decimals: int = 1) -> str:
    middle, least, most = (f"{value:,.{decimals}f}" for value in (median(values), min(values), max(values)))
    return f"{middle} {unit}" if least == most else f"{middle} {unit} ({least} to {most})"
