"""Reads a CSV of budgets. A row with a limit is a budget, and a row with a `top_up` adds to one."""

import re
from collections.abc import Iterator, Sequence
from datetime import date
from decimal import Decimal
from typing import Any, NamedTuple

from msgspec.structs import replace

from gpuledger.core.formatting import money
from gpuledger.core.money import minor_digits
from gpuledger.model.settings.schema import BUDGET_MATCH_KEYS
from gpuledger.model.settings.sections.budgets import LIMIT_KEYS, Budget, TopUp
from gpuledger.sources.tables.cells import BadCell, decimal_marks, has_no_value, number_in, quoted, reads_either_way
from gpuledger.sources.tables.dates import DateOrder
from gpuledger.sources.tables.settings_table import (
    Problem,
    Record,
    Remark,
    SettingsTable,
    Titles,
    check_names,
    find_lists,
    find_near_duplicates,
    read_dates,
    read_records,
)

# In a table of budgets, a column with one of these titles usually says who answers for a budget, or how it stands.
_MATCH_COLUMNS = tuple(key for key in BUDGET_MATCH_KEYS if key not in ("team", "department", "owner", "state"))
_NUMBER_COLUMNS = (*LIMIT_KEYS, "top_up")
_OTHER_COLUMNS = ("name", "team", "department", "per", "carry_over", "from", "until", *_NUMBER_COLUMNS)
# By their titles without case, spaces or punctuation.
_COLUMNS = {
    **{
        key.replace("_", "") + ending: key for key in (*_MATCH_COLUMNS, "team", "department") for ending in ("", "name")
    },
    **{key.replace("_", ""): key for key in ("name", "per", "carry_over", *_NUMBER_COLUMNS)},
    **dict.fromkeys(("su", "sus"), "service_units"),
    "budgetname": "name",
    "costcenter": "cost_centre",
    "dept": "department",
    "rollover": "carry_over",
}
_WORDS: dict[str, dict[str, Any]] = {
    "per": {"month": "month", "monthly": "month", "period": "period"},
    "carry_over": dict.fromkeys(("yes", "y", "true", "1"), True) | dict.fromkeys(("no", "n", "false", "0"), False),
}
_TOTAL = re.compile(r"(?i)(grand |sub-?)?totals?:?")
_HIGHEST = 10**12


class BudgetLine(NamedTuple):
    line: int
    budget: Budget


def read_budget_table(
    data: bytes, where: str, entry: Budget, says_per: bool, currency: str
) -> SettingsTable[BudgetLine]:
    """Returns a table's budgets. What a row leaves out comes from `entry`, which names the table in the settings.

    It raises SourceError if the text cannot be split into rows.
    """
    table = SettingsTable[BudgetLine]()
    needs = "a column amount, gpu_hours or service_units, and one such as team, department or account"
    records, order = read_records(data, where, Titles(_COLUMNS, _is_complete, needs), table)
    reader = _RowReader(table, replace(entry, csv=None), says_per, currency, order, [record for _, record in records])
    top_ups: list[BudgetLine] = []
    for line, record in records:
        if any(_TOTAL.fullmatch(cell) for cell in record.values()):
            table.assumptions.append(Remark(line, "The row is taken for a total, and is not read.", "Remove it."))
        elif read := reader.read(line, record):
            (top_ups if read.budget.top_up else table.rows).append(read)
    for noun in ("team", "department"):
        names = ((getattr(row.budget, noun), row.line) for row in (*table.rows, *top_ups))
        table.errors += find_near_duplicates(noun, ((name, line) for name, line in names if name))
    table.errors += _find_repeats(table.rows)
    if not table.errors:
        table.errors += _add_top_ups(table.rows, top_ups, minor_digits(currency))
    return table


def _is_complete(columns: Sequence[str | None]) -> bool:
    names_a_holder = any(column and column not in _OTHER_COLUMNS[3:] for column in columns)
    return names_a_holder and any(column in LIMIT_KEYS for column in columns)


class _RowReader:
    """Turns rows into budgets. A top-up's row becomes a budget that has nothing but that top-up and whom it is for."""

    def __init__(
        self,
        table: SettingsTable[BudgetLine],
        entry: Budget,
        says_per: bool,
        currency: str,
        order: DateOrder,
        records: list[Record],
    ) -> None:
        self._table, self._entry, self._says_per, self._order = table, entry, says_per, order
        self._currency = currency
        symbol = money(Decimal(), currency).strip("0 ")
        self._currency_sign = re.compile(rf"\s*(?:{re.escape(symbol)}|{currency})\s*")
        cells = (record[key] for record in records for key in _NUMBER_COLUMNS if key in record)
        marks = decimal_marks(self._currency_sign.sub("", cell) for cell in cells)
        self._decimal_mark = marks.pop() if len(marks) == 1 else None

    def read(self, line: int, record: Record) -> BudgetLine | None:
        start, until, problems = read_dates(record, self._order)
        values = self._read_values(record, problems)
        match = {key: cell for key, cell in record.items() if key not in _OTHER_COLUMNS}
        names = {key: record[key] for key in ("name", "team", "department") if key in record}
        problems += check_names(line, names | match, self._table)
        problems += find_lists({key: cell for key, cell in record.items() if key in ("team", *_MATCH_COLUMNS)})
        if not names and not match:
            problems.append(("The row does not say whose budget it is.", "Fill it in, or remove the row."))
        if both := match.keys() & self._entry.match.keys():
            problems.append((f"{min(both)} is also in the `match` of the settings.", "Keep one of them."))
        added = values.pop("top_up", None)
        budget = replace(self._entry, **names, **values, match={**self._entry.match, **match})
        if budget.team and budget.department:
            # Beside a team, the department says where the team belongs.
            budget = replace(budget, department=None)
        if added is None:
            budget = replace(budget, start=start or budget.start, until=until or budget.until)
            if not names:
                budget = replace(budget, name=" ".join(filter(None, [budget.name, *match.values()])))
            problems += [] if problems else self._check_budget(budget, "per" in values)
        elif start and not until:
            budget = replace(budget, top_up=(TopUp(on=start, add=added),))
        elif not problems:
            problems.append(("A top-up has one day.", "Put its day in `from`, and leave `until` empty."))
        self._table.errors += [Remark(line, *problem) for problem in problems]
        return None if problems else BudgetLine(line, budget)

    def _read_values(self, record: Record, problems: list[Problem]) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for key, words in _WORDS.items():
            if (cell := record.get(key, "")).lower() in words:
                values[key] = words[cell.lower()]
            elif not has_no_value(cell):
                choices = "month or period" if key == "per" else "yes or no"
                problems.append((f"{key} cannot be {quoted(cell)}.", f"Write {choices}."))
        given = [key for key in _NUMBER_COLUMNS if not has_no_value(record.get(key, ""))]
        if len(given) != 1:
            problem = f"The row has {' and '.join(given) or 'no limit'}."
            problems.append((problem, f"Give each row one of {', '.join(_NUMBER_COLUMNS)}."))
        for key in given:
            try:
                number = self._number(record[key], may_be_money=key in ("amount", "top_up"))
            except BadCell as error:
                problems.append((f"{key} {quoted(record[key])} {error}.", "Write it as 1500 or 1500.00."))
            else:
                values[key] = number if key in ("amount", "top_up") else float(number)
        return values

    def _number(self, cell: str, may_be_money: bool) -> Decimal:
        text = self._currency_sign.sub("", cell) if may_be_money else cell
        if reads_either_way(text) and not self._decimal_mark:
            raise BadCell("could have a thousands separator or decimals, and no other number settles it")
        if not 0 < (number := number_in(text, self._decimal_mark)) <= _HIGHEST:
            raise BadCell("is not over 0 and at most 10^12")
        return Decimal(int(number) if number.is_integer() else repr(number))

    def _check_budget(self, budget: Budget, row_says_per: bool) -> Iterator[Problem]:
        if not (row_says_per or self._says_per):
            # A year's allocation that was taken for a month's would be twelve times too high.
            yield "The limit could be for each month or for the whole period.", "Give `per`, here or in the settings."
        elif budget.per == "period" and not (budget.start and budget.until):
            yield "The period has no start or no end.", "Give both `from` and `until`."
        elif budget.carry_over and not budget.start:
            yield "The budget carries over, and has no first month.", "Give `from`."
        elif (budget.until or date.max) <= (budget.start or date.min):
            yield "The row is never in force.", "Check its dates against those in the settings."
        if budget.amount and budget.amount != round(budget.amount, minor_digits(self._currency)):
            yield f"amount {budget.amount:f} has more decimals than {self._currency} has.", "Round it."


def _find_repeats(rows: list[BudgetLine]) -> Iterator[Remark]:
    """Yields an error for each row that gives the same budget as another for some of the same days."""
    reaching_furthest: dict[object, BudgetLine] = {}
    for row in sorted(rows, key=lambda one: one.budget.start or date.min):
        budget = row.budget
        other = reaching_furthest.setdefault(key := (budget.name, budget.scope, budget.per), row)
        if other is not row and (budget.start or date.min) < (other.budget.until or date.max):
            remedy = "End one of them, give them different names, or make one a top_up."
            yield Remark(row.line, f"Line {other.line} gives the same budget for some of the same days.", remedy)
        if (budget.until or date.max) > (other.budget.until or date.max):
            reaching_furthest[key] = row


def _add_top_ups(rows: list[BudgetLine], top_ups: list[BudgetLine], digits: int) -> Iterator[Remark]:
    """Adds each top-up to the one row that it is for, and yields an error for each that fits none or several."""
    by_field: dict[tuple[str, str | None], list[int]] = {}
    for position, (_, budget) in enumerate(rows):
        for key in (("name", budget.name), ("holders", budget.holders), ("match", repr(budget.match))):
            by_field.setdefault(key, []).append(position)
    for line, wanted in top_ups:
        (top_up,) = wanted.top_up
        key = ("holders", wanted.holders) if wanted.holders else ("match", repr(wanted.match))
        likely = by_field.get(("name", wanted.name) if wanted.name else key, [])
        # A top-up for one team may be of a budget that is for a glob of teams.
        fitting = [at for at in likely if _tops_up(wanted, rows[at].budget)]
        fitting = fitting or [at for at, row in enumerate(rows) if _tops_up(wanted, row.budget)]
        if len(fitting) != 1:
            lines = " and ".join(str(rows[at].line) for at in fitting[:2])
            problem = f"fits the budgets on lines {lines}" if fitting else f"fits no budget in force on {top_up.on}"
            yield Remark(line, f"The top-up {problem}.", "Give it the name and the team of one budget.")
            continue
        row = rows[fitting[0]]
        if row.budget.unit == "money" and top_up.add != round(top_up.add, digits):
            yield Remark(line, f"top_up {top_up.add:f} has more decimals than the currency has.", "Round it.")
        top_up = replace(top_up, to=None if wanted.holders == row.budget.holders else wanted.holders)
        rows[fitting[0]] = row._replace(budget=replace(row.budget, top_up=(*row.budget.top_up, top_up)))


def _tops_up(wanted: Budget, budget: Budget) -> bool:
    """Tells whether all that a top-up's row says is true of a budget. Without a name, it must say all of its scope."""
    if wanted.holders:
        holder_fits = bool(wanted.team) == bool(budget.team) and budget.is_for(wanted.holders)
    else:
        holder_fits = bool(wanted.name) or not budget.holders
    if wanted.name:
        rest_fits = wanted.name == budget.name and all(budget.match.get(k) == v for k, v in wanted.match.items())
    else:
        rest_fits = wanted.match == budget.match
    return holder_fits and rest_fits and budget.in_force(wanted.top_up[0].on)
