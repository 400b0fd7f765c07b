"""Finds a table's header among the rows at its top, and says which column is which."""

import difflib
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gpuledger.core.errors import InputError, SourceError, did_you_mean
from gpuledger.core.findings import Finding
from gpuledger.sources.run_options import Notes
from gpuledger.sources.tables.cells import Cell, Row, is_number, quoted, text_of, tidy


class Layout(NamedTuple):
    """The columns of one kind of table."""

    rows: str
    """What its rows are, in the plural."""
    synonyms: Mapping[str, str]
    """Each column's other usual names, without case, spaces or punctuation."""
    required: tuple[str, ...]


# Names with a second meaning are left out.
_SYNONYMS = {
    "job": "jobid",
    "team": "teamname",
    "gpus": "gpucount gpunum gpunumber numgpu numgpus ngpu ngpus numberofgpus",
    "start": "starttime started startedat startdate",
    "end": "endtime ended endedat enddate finished finishedat finishtime",
    "user": "username",
    "gpu_model": "gputype",
    "submitted": "submit submittime submittedat",
    "utilization": "utilisation util gpuutilization gpuutilisation gpuutil",
    "partition": "",
    "qos": "",
    "account": "",
    "state": "status",
    "cluster": "clustername",
}
STANDARD_COLUMNS = tuple(_SYNONYMS)
REQUIRED_COLUMNS = STANDARD_COLUMNS[:5]
JOB_TABLE = Layout("jobs", _SYNONYMS, REQUIRED_COLUMNS)
TIME_COLUMNS = ("submitted", "start", "end")
HEADER_WITHIN_ROWS = 100
MAX_COLUMNS = 1000

_REMARK = re.compile(r"\s*[(\[]([^)\]]*)[)\]]$")
_UTC = re.compile(r"(?<![a-z])(utc|gmt)[)\]]?$", re.IGNORECASE)
_PERCENT = re.compile(r"(\bin )?(%|(?<![a-z])(percent|pct)\b)", re.IGNORECASE)
_DATE = re.compile(r"\d{1,4}[-/. ](\d{1,2}|[A-Za-z]{3,9})[-/. ]\d{2,4}")


@dataclass(frozen=True)
class Header:
    number: int
    titles: tuple[str, ...]
    candidates: Mapping[str, list[int]]
    """The positions that fit each standard column best. Several are a fault."""
    layout: Layout = JOB_TABLE

    @property
    def missing(self) -> list[str]:
        return [column for column in self.layout.required if column not in self.candidates]

    @property
    def fit(self) -> tuple[int, int, int]:
        """A key by which the row that is most like a header sorts highest."""
        return -len(self.missing), len(self.candidates), sum(map(bool, self.titles))

    @property
    def positions(self) -> dict[str, int]:
        return {column: positions[0] for column, positions in self.candidates.items()}

    def title(self, column: str) -> str:
        return self.titles[self.candidates[column][0]] if column in self.candidates else ""

    def says_utc(self, column: str) -> bool:
        return bool(_UTC.search(self.title(column)))

    def says_percent(self, column: str) -> bool:
        return bool(_PERCENT.search(self.title(column)))


def title_key(title: str) -> str:
    """Returns a column's title without case, spaces or punctuation."""
    return re.sub(r"[\W_]+", "", title.casefold()) or title


def _score_title(title: str, column: str, own_name: str | None, synonyms: str) -> int:
    """Returns how well a title names a column, or 0 if it does not."""
    if own_name is not None and title_key(title) == title_key(own_name):
        return 5 if title == own_name else 4
    if title_key(title) == title_key(column):
        return 3
    if column in TIME_COLUMNS:
        # Any other remark may name a zone, which must not be lost.
        remark = _REMARK.search(title)
        bare = title[: remark.start()] if remark and re.match("(?i)local|yy|dd|mm", remark[1]) else _UTC.sub("", title)
    else:
        bare = _PERCENT.sub("", _REMARK.sub("", title))
    return 2 if title_key(bare) == title_key(column) else int(title_key(bare) in synonyms.split())


class HeaderFinder:
    def __init__(self, own_names: Mapping[str, str], layout: Layout = JOB_TABLE) -> None:
        self.layout = layout
        for column in own_names:
            if column not in layout.synonyms:
                raise InputError(
                    f"A job table has no standard column {column!r}.{did_you_mean(column, STANDARD_COLUMNS)} Write "
                    f"--column STANDARD=YOURS, where STANDARD is one of {', '.join(STANDARD_COLUMNS)}."
                )
        self._own_names = {column: tidy(name) for column, name in own_names.items()}

    def as_header(self, row: Row) -> Header:
        titles = tuple(text_of(cell) for cell in row[1])
        # Spreadsheets may save thousands of empty cells after the last title.
        titles = titles if any(titles[MAX_COLUMNS:]) else titles[:MAX_COLUMNS]
        short = [(position, title) for position, title in enumerate(titles[:MAX_COLUMNS]) if 0 < len(title) <= 200]
        taken = {title_key(name) for name in self._own_names.values()}
        candidates = {}
        for column, synonyms in self.layout.synonyms.items():
            own = self._own_names.get(column)
            fits = {
                position: _score_title(title, column, own, synonyms)
                for position, title in short
                if title_key(title) not in taken or (own is not None and title_key(title) == title_key(own))
            }
            if best := max(fits.values(), default=0):
                candidates[column] = [position for position, fit in fits.items() if fit == best]
        return Header(row[0], titles, candidates, self.layout)

    def best(self, top: Iterable[Row]) -> Header | None:
        """Returns the first complete header, or else the row that comes closest."""
        headers = []
        for row in top:
            if sum(isinstance(cell, str) and cell != "" and not is_number(cell) for cell in row[1]) >= 2:
                headers.append(self.as_header(row))
                if not headers[-1].missing:
                    break
        return max(headers, key=lambda header: header.fit, default=None)

    def is_near(self, header: Header | None, top: Sequence[Row]) -> bool:
        """Returns whether the file is meant as a job table, if only because its rows have two dates."""
        if header is None:
            return False
        if len(header.missing) <= 3 or len(header.candidates.keys() - {"cluster"}) >= 3:
            return True
        return header.fit[2] >= 4 and any(number > header.number and _dates_in(cells) >= 2 for number, cells in top)

    def check(self, header: Header, location: str, notes: Notes) -> None:
        if len(header.titles) > MAX_COLUMNS:
            rows = self.layout.rows
            raise SourceError(f"{notes.where}, {location}, has over {MAX_COLUMNS:,} columns. Keep those of the {rows}.")
        for column, positions in header.candidates.items():
            if len(positions) > 1:
                rivals = " and ".join(quoted(header.titles[position]) for position in positions)
                raise SourceError(
                    f"{notes.where}, {location}: {rivals} could each be the column {column}. "
                    f"Rename or remove all but one, or choose with --column {column}=NAME."
                )
        used = header.positions.values()
        spare = [title for position, title in enumerate(header.titles) if title and position not in used]
        if missing := header.missing:
            if "gpus" in missing and "AllocTRES" in header.titles:
                raise SourceError(
                    f"{notes.where} has sacct's columns, which are read only as text. Ingest the file that sacct "
                    "wrote, or save this one as CSV."
                )
            names = ", ".join(self._describe(column) for column in missing)
            flags = " ".join(f"--column {column}=NAME" for column in missing)
            titles = [quoted(title) for title in header.titles if title]
            noun = "columns" if len(missing) > 1 else "column"
            more = " and more" if len(titles) > 30 else ""
            raise SourceError(
                f"{notes.where} lacks the {noun} {names}: its header, on {location}, has "
                f"{', '.join(titles[:30])}{more}. Add what is missing, or map your own "
                f"names with {flags}."
            )
        for column in self.layout.synonyms:
            if column not in header.candidates:
                self._note_absence(column, spare, notes)

    def _describe(self, column: str) -> str:
        return column + (f" (mapped to {self._own_names[column]!r})" if column in self._own_names else "")

    def _note_absence(self, column: str, spare: list[str], notes: Notes) -> None:
        close = difflib.get_close_matches(column, [title.lower() for title in spare], n=1, cutoff=0.85)
        if close or column in self._own_names:
            message = f"There is no column {self._describe(column)}"
            message += f", and {quoted(close[0])} was not read." if close else "."
            remedy = f"Map it with --column {column}=NAME, and ingest again with --replace."
            notes.findings.append(Finding("table_column_absent", "warning", notes.where, message, remedy))


def _dates_in(cells: Sequence[Cell]) -> int:
    return sum(bool(_DATE.match(text_of(cell))) for cell in cells)
