"""Lays statements out as flat tables. CSV, Parquet, xlsx and the warehouse all use these views."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from typing import Any, BinaryIO, Literal

from msgspec import UNSET
from msgspec.structs import asdict

from gpuledger.books.exports.files import csv_cell, write_csv
from gpuledger.core.formatting import printable
from gpuledger.model.results.statements import LineDay, Statement
from gpuledger.model.results.workload_costs import WorkloadCosts

ColumnType = Literal["text", "date", "time", "hours", "count", "ratio", "rate", "money"]
Record = Mapping[str, Any]
# An hour's billionth is far below what is measured, and leaves out the noise of adding floats.
HOUR_DECIMALS = 9


@dataclass(frozen=True)
class TableView:
    table: str
    """The view's table name in the warehouse."""
    columns: Mapping[str, ColumnType]
    records: Callable[[Statement], Iterable[Record]]

    def rows(self, statements: Iterable[Statement]) -> Iterator[list[Any]]:
        for statement in statements:
            shared = {"month": statement.month, "status": statement.status, "currency": statement.currency}
            for own in self.records(statement):
                record = {**shared, **own}
                yield [tidy(record[name]) for name in self.columns]


def tidy(value: object) -> object:
    """Returns a value as every file has it: text that can be printed, and no noise at the end of a float."""
    if isinstance(value, str):
        return printable(value)
    return round(value, HOUR_DECIMALS) if isinstance(value, float) else value


def statement_numbers(statement: Statement) -> dict[str, str | None]:
    return {summary.team: summary.number for summary in statement.teams}


def known_sum(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) if known else None


def mean_coverage(parts: Iterable[tuple[float, float | None]]) -> float | None:
    """Returns the mean over pairs of held hours and coverage. Hours of unknown coverage count as not measured."""
    pairs = list(parts)
    held = sum(hours for hours, _ in pairs)
    measured = known_sum(None if coverage is None else hours * coverage for hours, coverage in pairs)
    return measured / held if held and measured is not None else None


def _months(statement: Statement) -> Iterator[Record]:
    yield asdict(statement) | {"starts_at": statement.start, "ends_at": statement.end, "billing_model": statement.model}


def _teams(statement: Statement) -> Iterator[Record]:
    for summary in statement.teams:
        yield asdict(summary) | {"statement": summary.number}


def _lines(statement: Statement) -> Iterator[Record]:
    numbers = statement_numbers(statement)
    for line in statement.lines:
        fields = {name: None if value is UNSET else value for name, value in asdict(line).items()}
        yield fields | {"statement": numbers[line.team], "line": line.id}


def _days(statement: Statement) -> Iterator[Record]:
    lines = {line.id: line for line in statement.lines}
    groups: dict[tuple[date, str, str, str, str], list[LineDay]] = defaultdict(list)
    for day in statement.days:
        line = lines[day.line]
        groups[day.day, line.team, line.cluster or "", line.gpu_model or "", line.charge or ""].append(day)
    for key in sorted(groups):
        days = groups[key]
        yield {
            **{name: part or None for name, part in zip(_DAY_KEYS, key, strict=True)},
            "held_gpu_hours": sum(day.held_gpu_hours for day in days),
            "billed_gpu_hours": sum(day.billed_gpu_hours for day in days),
            "effective_gpu_hours": known_sum(day.effective_gpu_hours for day in days),
            "coverage": mean_coverage((day.held_gpu_hours, day.coverage) for day in days),
            "amount": sum(day.amount for day in days),
        }


def _columns(*groups: tuple[ColumnType, str]) -> dict[str, ColumnType]:
    return {name: kind for kind, names in groups for name in names.split()}


_DAY_KEYS = ("day", "team", "cluster", "gpu_model", "charge")
VIEWS = {
    "months": TableView(
        "months",
        _columns(
            ("text", "month status"),
            ("money", "total"),
            ("text", "currency billing_model timezone issuer"),
            ("time", "starts_at ends_at closed_at"),
            ("text", "closed_by forced_reason checksum"),
        ),
        _months,
    ),
    "teams": TableView(
        "statements",
        _columns(
            ("text", "month status statement team"),
            ("money", "total"),
            ("text", "currency"),
            ("hours", "held_gpu_hours busy_gpu_hours effective_gpu_hours billed_gpu_hours"),
            ("hours", "estimated_gpu_hours unpriced_gpu_hours"),
            ("ratio", "coverage"),
        ),
        _teams,
    ),
    "lines": TableView(
        "statement_lines",
        _columns(
            ("text", "month status statement line kind charge team cost_centre cluster gpu_model description"),
            ("hours", "held_gpu_hours billed_gpu_hours"),
            ("rate", "rate"),
            ("money", "amount"),
            ("text", "currency corrects cause department_path rate_name"),
            ("hours", "service_units"),
            ("rate", "service_unit_rate"),
            ("text", "served_model"),
            ("count", "input_tokens output_tokens"),
        ),
        _lines,
    ),
    "days": TableView(
        "daily_usage",
        _columns(
            ("text", "month status"),
            ("date", "day"),
            ("text", "team cluster gpu_model charge"),
            ("hours", "held_gpu_hours billed_gpu_hours effective_gpu_hours"),
            ("ratio", "coverage"),
            ("money", "amount"),
            ("text", "currency"),
        ),
        _days,
    ),
}


# The warehouse keeps the columns that its tables were made with, since its user may have no right to alter them.
_NOT_IN_THE_WAREHOUSE = (
    *("department_path", "rate_name", "service_units", "service_unit_rate"),
    *("served_model", "input_tokens", "output_tokens"),
)
WAREHOUSE_VIEWS = [
    replace(view, columns={name: kind for name, kind in view.columns.items() if name not in _NOT_IN_THE_WAREHOUSE})
    for view in VIEWS.values()
]
VIEW_NAMES = (*VIEWS, "workloads")
_WORKLOAD_COLUMNS = _columns(
    ("text", "month status statement team department_path cost_centre cluster namespace"),
    ("text", "workload job_name owner user account gpu_model"),
    ("hours", "held_gpu_hours busy_gpu_hours billed_gpu_hours billed_service_units"),
    ("money", "cost"),
    ("text", "currency note"),
)


def workloads_view(workloads: Sequence[WorkloadCosts]) -> TableView:
    """Returns the view of these months' workloads. They are no part of a statement, and the warehouse lacks them."""
    by_month = {one.month: one.rows for one in workloads}

    def records(statement: Statement) -> Iterator[Record]:
        numbers = statement_numbers(statement)
        for row in by_month[statement.month]:
            if row.team in numbers:
                yield asdict(row) | {"statement": numbers[row.team]}

    return TableView("workloads", _WORKLOAD_COLUMNS, records)


def write_view_csv(file: BinaryIO, statements: Sequence[Statement], view: TableView) -> int:
    return write_csv(file, list(view.columns), ([*map(csv_cell, row)] for row in view.rows(statements)))
