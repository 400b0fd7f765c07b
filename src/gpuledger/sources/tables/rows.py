"""Tells the rows of jobs from titles, repeated headers, totals and footers, and gathers them by column."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from operator import itemgetter

from gpuledger.core.errors import SourceError
from gpuledger.core.findings import Finding, counted
from gpuledger.sources.run_options import Notes
from gpuledger.sources.tables.cells import Cell, Grid, Row, is_number, quoted, text_of
from gpuledger.sources.tables.header import HEADER_WITHIN_ROWS, REQUIRED_COLUMNS, Header, HeaderFinder

MAX_ROWS = 1_100_000

_ROWS_NAMED = 5
_ROWS_GATHERED_AT_ONCE = 1000
_LONGEST_LABEL = 500
_TOTAL = re.compile(
    r"(.* )?((sub-?)?totals?|totaal|totale|totalt|sum|summe|summa|somme|gesamt\w*|zwischensumme|average|mean|\u03a3)"
    r"( ?[:(].*| .*)?",
    re.IGNORECASE,
)
RULE = re.compile(r"[-=_:+ ]*")


@dataclass
class Columns:
    """The cells of each job's row, by standard column. A column that the table lacks has no entry."""

    header: Header
    delimiter: str | None
    cells: dict[str, list[Cell]]
    numbers: list[int] = field(default_factory=list)
    fingerprints: list[int] = field(default_factory=list)
    """A hash of each row's titled cells. Rows that differ in a column that is not read are still not repeats."""

    def location(self, index: int) -> str:
        return self.location_of(self.numbers[index])

    def location_of(self, number: int) -> str:
        return _location(number, self.delimiter)


def job_columns(grid: Grid, finder: HeaderFinder, notes: Notes) -> Columns:
    top = list(itertools.islice(grid.rows, HEADER_WITHIN_ROWS))
    header = finder.best(top)
    if header is None:
        raise SourceError(
            f"{notes.where} has no header in its first {HEADER_WITHIN_ROWS} rows. A job table has the columns "
            f"{', '.join(REQUIRED_COLUMNS)}."
        )
    finder.check(header, _location(header.number, grid.delimiter), notes)
    classifier = _RowClassifier(header, grid.delimiter, finder, notes)
    for count, row in enumerate(itertools.chain(top, grid.rows)):
        if count > MAX_ROWS:
            raise SourceError(f"{notes.where} is a job table of over {MAX_ROWS:,} rows. Split it, by month say.")
        if row[0] < header.number:
            classifier.add_title(row)
        elif row[0] > header.number:
            classifier.add(row)
    return classifier.finish()


def _location(number: int, delimiter: str | None) -> str:
    return f"{'line' if delimiter else 'row'} {number}"


def _words(cells: Sequence[Cell]) -> str:
    return " ".join(text_of(cell) for cell in cells if cell != "")


def says_total(text: str) -> bool:
    return len(text) <= _LONGEST_LABEL and bool(_TOTAL.fullmatch(text))


def has_digit(cell: Cell) -> bool:
    return not isinstance(cell, str) or any(map(str.isdigit, cell))


class _RowClassifier:
    def __init__(self, header: Header, delimiter: str | None, finder: HeaderFinder, notes: Notes) -> None:
        self._columns = Columns(header, delimiter, {column: [] for column in header.candidates})
        self._finder = finder
        self._notes = notes
        self._is_count = lru_cache(maxsize=4096)(is_number)
        self._job_rows: list[Sequence[Cell]] = []
        self._left_out: list[Row] = []
        # Each of these rows is a footer if no job follows it, and a broken row if one does.
        self._remarks: list[Row] = []
        self._use_header(header)

    def _use_header(self, header: Header) -> None:
        self._gather()
        self._titles = header.titles
        self._positions = header.positions
        required = [self._positions[column] for column in REQUIRED_COLUMNS]
        self._required_cells, self._least_width = itemgetter(*required), max(required) + 1
        self._titled = sorted((at for at, title in enumerate(header.titles) if title), key=header.titles.__getitem__)

    def add_title(self, row: Row) -> None:
        """Rejects a row above the header if it looks like a job, as in a sheet that was sorted."""
        cells = row[1]
        if len(cells) >= self._least_width:
            job, _, gpus, start, _ = self._required_cells(cells)
            if job != "" and is_number(gpus) and has_digit(start):
                self._reject(row, "it looks like a job, but is above the header")

    def add(self, row: Row) -> None:
        width, given = len(self._titles), len(row[1])
        cells = row[1] if given >= width else [*row[1], *[""] * (width - given)]
        job, team, gpus, start, end = self._required_cells(cells)
        ordinary = job != "" and team != "" and start != "" and self._is_count(gpus)
        if not ordinary and self._handle_non_job(row, job, team, gpus, (start, end)):
            return
        for remark in self._remarks:
            self._reject(remark, f"{quoted(_words(remark[1]))} is not a job")
        self._remarks.clear()
        if given < self._least_width:
            self._reject(row, f"it has {counted(given, 'cell')} where the header has {width}")
        elif given > width and any(cells[width:]):
            self._reject(row, f"it has {given} cells where the header has {width}; quote a cell that holds a delimiter")
        else:
            self._columns.numbers.append(row[0])
            self._job_rows.append(cells)
            if len(self._job_rows) == _ROWS_GATHERED_AT_ONCE:
                self._gather()

    def _gather(self) -> None:
        """Moves the cells of the latest jobs' rows to their columns."""
        if not self._job_rows:
            return
        by_position = list(zip(*self._job_rows, strict=False))
        self._columns.fingerprints += map(hash, zip(*(by_position[at] for at in self._titled), strict=True))
        for column, position in self._positions.items():
            self._columns.cells[column] += by_position[position]
        self._job_rows.clear()

    def _handle_non_job(self, row: Row, job: Cell, team: Cell, gpus: Cell, times: tuple[Cell, Cell]) -> bool:
        """Deals with a row that is no job, and says whether it did."""
        filled = [text_of(cell) for cell in row[1] if cell != ""]
        timed = any(map(has_digit, times))
        if all(map(RULE.fullmatch, filled)):
            return True
        if not timed and not is_number(gpus) and len(filled) >= len(REQUIRED_COLUMNS) and self._is_header(row):
            return True
        labelled = says_total(text_of(job)) or (job == "" and any(map(says_total, filled[:2])))
        if (labelled and not (timed and job != "" and team != "")) or (filled[0][0] == "#" and not is_number(gpus)):
            self._left_out.append(row)
            return True
        bare_sums = job == team == "" and all(is_number(text.rstrip("% ")) for text in filled)
        if not timed and (bare_sums or (len(filled) <= 2 and not is_number(gpus))):
            self._remarks.append(row)
            return True
        return False

    def _is_header(self, row: Row) -> bool:
        """Returns whether a row is a repeated header, as joined exports have, and then follows its order of columns."""
        if tuple(row[1]) != self._titles:
            header, first = self._finder.as_header(row), self._columns.header
            if header.missing:
                return False
            columns = {*header.positions, *first.positions}
            if any(header.title(column).lower() != first.title(column).lower() for column in columns):
                raise SourceError(
                    f"{self._notes.where}, {_location(row[0], self._columns.delimiter)}: a second table starts here, "
                    "with other columns. Save each table in a file of its own."
                )
            self._use_header(header)
        self._left_out += self._remarks
        self._remarks.clear()
        return True

    def _reject(self, row: Row, cause: str) -> None:
        self._notes.reject(_location(row[0], self._columns.delimiter), cause)

    def finish(self) -> Columns:
        self._gather()
        if rows := sorted(self._left_out + self._remarks, key=lambda row: row[0]):
            named = [
                f"{_location(at, self._columns.delimiter)} ({quoted(_words(cells))})"
                for at, cells in rows[:_ROWS_NAMED]
            ]
            more = f" and {len(rows) - _ROWS_NAMED:,} more" if len(rows) > _ROWS_NAMED else ""
            message = f"Took {', '.join(named)}{more} for totals or remarks, which are not billed."
            remedy = "If one is a job, give it an id, a team, its GPUs and its times."
            self._notes.findings.append(Finding("table_rows_not_jobs", "info", self._notes.where, message, remedy))
        return self._columns
