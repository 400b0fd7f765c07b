"""The header of sacct's parsable output, and how a row that its names have broken is fitted to it again.

sacct escapes nothing, so a name may hold the delimiter. The other columns have shapes, which show where it ends.
"""

import csv
import re
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from gpuledger.sources.slurm.fields import JOB_ID
from gpuledger.sources.slurm.jobs import COLUMNS, GPU_COLUMNS, NAME_COLUMNS

_KNOWN = {name.lower(): name for name in COLUMNS}
# These columns hold whatever users or administrators type.
_FREE_TEXT = frozenset(
    {"jobname", "comment", "admincomment", "systemcomment", "constraints", "container", "extra", "licenses"}
    | {"submitline", "workdir", "wckey", "stdin", "stdout", "stderr"}
)
_OTHER_USUAL = frozenset({"exitcode", "alloccpus", "ncpus", "nnodes", "reqmem", "maxrss", "cputime", "totalcpu"})
MOST_SURPLUS = 200
# With all of sacct's columns it has about 1,500 characters.
_LONGEST_HEADER = 8192

_BESIDE_JOB_ID = re.compile(
    r"(?<![a-z])jobid(?:raw)?([^a-z0-9]++)[a-z]|(?<![^a-z0-9])([^a-z0-9]++)jobid(?:raw)?(?![a-z])"
)
_ID = re.compile(rf"{JOB_ID}(?:\.[\w+-]+)?")
_TIME = re.compile(r"|\d{4}-\d\d-\d\d[T ][\d:.+Z-]+|\d{9,10}|0|Unknown|None|N/A", re.IGNORECASE)
_DURATION = re.compile(r"[\d:.-]*|UNLIMITED|Partition_Limit|INVALID", re.IGNORECASE)
_TRES = re.compile(r"(?:[^\s=,]+=[^\s=,]+(?:,(?!$)|$))*")
_NUMBER = re.compile(r"[\d.]*[KMG]?")
_WORD = re.compile(r"[^\n]*")
_SHAPES: dict[str, Callable[[str], object]] = {
    **dict.fromkeys(("jobid", "jobidraw"), _ID.fullmatch),
    **dict.fromkeys(("submit", "eligible", "start", "end"), _TIME.fullmatch),
    **dict.fromkeys(("elapsed", "elapsedraw", "suspended", "timelimit", "timelimitraw"), _DURATION.fullmatch),
    **dict.fromkeys(("alloccpus", "ncpus", "nnodes", "allocnodes", "priority", "uid", "gid"), _NUMBER.fullmatch),
    **dict.fromkeys(("alloctres", "reqtres"), lambda text: _TRES.fullmatch(text) and _no_name_twice(text)),
    **dict.fromkeys(("user", "partition", "cluster"), re.compile(r"\S*").fullmatch),
    "state": re.compile(r"[A-Z_]+\+?(?: by \S+)?", re.IGNORECASE).fullmatch,
    "exitcode": re.compile(r"(?:\d+:\d+)?").fullmatch,
    "nodelist": re.compile(r"None assigned|(?:(?:[\w.-]|\[[\d,-]+\])+(?:,(?!$)|$))*").fullmatch,
}
_DISTINCTIVE = frozenset({"jobid", "jobidraw", "submit", "eligible", "start", "end", "alloctres", "reqtres"})
# These hold commas, which matters where the comma is the delimiter too.
_LISTS = frozenset({"alloctres", "reqtres", "allocgres", "nodelist", "partition", "flags", "jobid"})

# This function returns the values that whole rows have, by column.
KnownValues = Callable[[], Mapping[str, Container[str]]]


class _Fit(NamedTuple):
    """One way to divide a row's text among the columns."""

    familiar: int
    """How many of its values other rows have too."""
    values: tuple[str, ...]
    is_ambiguous: bool
    names: tuple[tuple[str, str], ...] = ()
    """The columns of free text that are read, with their values. Fits that differ only here count as the same."""


@dataclass(frozen=True)
class Layout:
    """The delimiter and the columns that a header gives."""

    delimiter: str
    names: tuple[str, ...]
    """The columns' names in lower case. The last is "" where the rows end with the delimiter."""
    quoted: bool

    @classmethod
    def of(cls, line: str) -> "Layout | None":
        """Returns the layout that a line gives, or None unless the line is a header of sacct's."""
        if len(line) > _LONGEST_HEADER:
            return None
        plain = line.lstrip("\ufeff").replace('"', "").strip(" \r\n").lower()
        beside = _BESIDE_JOB_ID.search(plain)
        if not beside:
            return None
        between = beside[1] or beside[2]
        delimiter = between.strip(" ") or " "
        names = tuple(name.strip() for name in plain.split(delimiter))
        if not all(re.fullmatch(r"[a-z][\w ]*|", name) for name in names) or "gpus" in names:
            return None
        layout = cls(delimiter, names, '"' in line)
        return layout if layout._is_sacct() else None

    def _is_sacct(self) -> bool:
        """Returns whether the columns are sacct's, and not those of a job table that has a JobID and a Start too."""
        usual = [name in _KNOWN or name in _FREE_TEXT or name in _OTHER_USUAL for name in self.names if name]
        has_gpus = any(name in self.positions for name in GPU_COLUMNS)
        plausible = has_gpus or all(usual) or ("|" in self.delimiter and "team" not in self.names)
        return "JobID" in self.positions and sum(usual) > 1 and plausible

    @cached_property
    def positions(self) -> dict[str, int]:
        """The position of each column that is read. Of a repeated column, the first counts."""
        found = {_KNOWN[name]: self.names.index(name) for name in self.names if name in _KNOWN}
        return {"JobID": found["JobIDRaw"], **found} if "JobIDRaw" in found else found

    @cached_property
    def may_be_quoted(self) -> bool:
        """sacct never quotes, but a spreadsheet that saves its output does."""
        return self.quoted or self.delimiter in (",", ";", "\t")

    @cached_property
    def has_text_at_an_edge(self) -> bool:
        return self.names[0] in _FREE_TEXT or self.names[-1] in _FREE_TEXT

    @cached_property
    def has_text(self) -> bool:
        return not _FREE_TEXT.isdisjoint(self.names)

    @cached_property
    def has_text_before_the_end(self) -> bool:
        return self.has_text and self.names[-1] not in _FREE_TEXT

    def may_break_off(self, line: str) -> bool:
        """Returns whether a row could begin with this line and go on below, for which it must reach free text."""
        if self.may_be_quoted and '"' in line:
            return self.has_text
        return self.has_text and line.count(self.delimiter) >= self._first_text

    @cached_property
    def _first_text(self) -> int:
        return next(at for at, name in enumerate(self.names) if name in _FREE_TEXT)

    def begins_row(self, line: str) -> bool:
        """Returns whether the line's whole fields have the first columns' shapes, and one is unlike any name."""
        whole = list(zip(self.names, line.split(self.delimiter)[:-1], strict=False))
        shaped = all(name not in _SHAPES or _SHAPES[name](value) for name, value in whole)
        return shaped and any(value and name in _DISTINCTIVE for name, value in whole)

    def resembles_row(self, line: str) -> bool:
        """Returns whether the line is a damaged row, and not the rest of a name."""
        parts, at = line.split(self.delimiter), self.positions["JobID"]
        has_id = len(parts) > at + 1 and _ID.fullmatch(parts[at])
        has_time = len(parts) > len(self.names) // 2 and any(len(part) > 8 and _TIME.fullmatch(part) for part in parts)
        return bool(has_id or has_time or self.begins_row(line))

    def fit(self, text: str, known_values: KnownValues) -> list[str] | None:
        """Returns the text's values at `positions`, or None if it does not fit.

        It raises ValueError if the text fits in two ways, and the values of other rows favour neither.
        """
        if self.may_be_quoted and '"' in text and (parts := self._unquoted(text)):
            return [parts[at].strip() for at in self.positions.values()]
        parts = text.split(self.delimiter)
        if not 0 <= len(parts) - len(self.names) <= MOST_SURPLUS:
            return None
        best = self._best_fit(parts, {})
        if best and best.is_ambiguous:
            best = self._best_fit(parts, known_values())
        if best and best.is_ambiguous:
            raise ValueError(
                f"a name holds {self.delimiter!r}, and the row reads in two ways (save it with another --delimiter)"
            )
        if best is None:
            return None
        shaped = sorted({at for name, at in self.positions.items() if name not in NAME_COLUMNS})
        values = dict(zip(shaped, best.values, strict=True)) | {self.positions[name]: own for name, own in best.names}
        return [values[at] for at in self.positions.values()]

    def _unquoted(self, text: str) -> list[str] | None:
        try:
            rows = list(csv.reader([text], delimiter=self.delimiter[0], strict=True))
        except csv.Error:
            return None
        return rows[0] if len(rows[0]) == len(self.names) else None

    def _best_fit(self, parts: list[str], known_values: Mapping[str, Container[str]]) -> _Fit | None:
        """Goes column by column, keeping the best fit for each number of surplus delimiters used so far."""
        surplus = len(parts) - len(self.names)
        read = {at: name for name, at in self.positions.items()}
        fits = {0: _Fit(0, (), False)}
        for at, name in enumerate(self.names):
            free = name in _FREE_TEXT
            may_hold_delimiter = free or (self.delimiter == "," and (name in _LISTS or name.startswith("tresusage")))
            shape = _SHAPES.get(name, _WORD.fullmatch)
            following: dict[int, _Fit] = {}
            for used, fit in fits.items():
                for total in range(used, surplus + 1 if may_hold_delimiter else used + 1):
                    value = "" if free else self.delimiter.join(parts[at + used : at + total + 1]).strip(" ")
                    if not (free or shape(value)) or (value and not name):
                        continue
                    longer = fit
                    if at in read and free:
                        text = self.delimiter.join(parts[at + used : at + total + 1]).strip(" ")
                        longer = fit._replace(names=(*fit.names, (read[at], text)))
                    elif at in read:
                        familiar = fit.familiar + (value in known_values.get(read[at], ()))
                        longer = _Fit(familiar, (*fit.values, value), fit.is_ambiguous, fit.names)
                    following[total] = _better(following.get(total), longer)
            fits = following
        return fits.get(surplus)


def _better(known: _Fit | None, new: _Fit) -> _Fit:
    if known is None or new.familiar > known.familiar:
        return new
    if new.familiar == known.familiar and (new.is_ambiguous or new.values != known.values):
        return known._replace(is_ambiguous=True)
    # A delimiter is far likelier to be in a job's name or comment than in its key, which may decide its price.
    if new.familiar == known.familiar and _wckey_length(new) < _wckey_length(known):
        return known._replace(names=new.names)
    return known


def _wckey_length(fit: _Fit) -> int:
    return sum(len(text) for name, text in fit.names if name == "WCKey")


def _no_name_twice(tres: str) -> bool:
    names = [entry.partition("=")[0] for entry in tres.split(",")]
    return len(names) == len(set(names))
