"""sacct's parsable output, cut into columns a block at a time. Python sees only the lines that are out of shape."""

import re
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpuledger.core.errors import SourceError
from gpuledger.model.readings import Ints, Mask
from gpuledger.sources.run_options import Notes
from gpuledger.sources.slurm.fields import JOB_ID
from gpuledger.sources.slurm.instants import as_mask
from gpuledger.sources.slurm.jobs import NAME_COLUMNS, Records
from gpuledger.sources.slurm.layout import MOST_SURPLUS, KnownValues, Layout

MAX_ROW_BYTES = 2**20
SAVE_COMMAND = (
    "sacct --allusers --allocations --duplicates --parsable2 --starttime=... --format=JobID,JobIDRaw,Cluster,User,"
    "Account,Partition,QOS,Reservation,State,Submit,Eligible,Start,End,ElapsedRaw,TimelimitRaw,NodeList,ReqTRES,"
    "AllocTRES"
)
_MOST_LINES_IN_A_ROW = 2000
_MOST_LINES_ABOVE_THE_HEADER = 50
# These limit the failed tries to join a line to a row: so many in all, and so many more for each line of the file.
_SPARE_TRIES, _SPARE_TRIES_A_LINE = 50_000, 20
_FIXED_WIDTH = re.compile(r"^.*\bJobID.*\r?\n *-{3,}( +-{3,})+ *\r?$", re.IGNORECASE | re.MULTILINE)
_STEP = rf"^{JOB_ID}\.[^.\]]"
_STATES = "BOOT_FAIL|CANCELLED|COMPLETED|DEADLINE|FAILED|NODE_FAIL|OUT_OF_MEMORY|PENDING|PREEMPTED|REQUEUED|RESIZING"
_STATE = rf"(?:{_STATES}|REVOKED|RUNNING|SUSPENDED|TIMEOUT)(?: by \S+)?"
_WHOLE_TIME = r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d|\d{10}"
_SHAPES_IN_A_ROW = (re.compile(JOB_ID), re.compile(_WHOLE_TIME), re.compile(rf"{_STATE}|(?:billing|cpu)=\d.*"))
# The values that show by their shape that nothing is missing at their end, by column.
_VISIBLY_WHOLE = {
    **dict.fromkeys(("submit", "eligible", "start", "end"), f"{_WHOLE_TIME}|Unknown|None"),
    **dict.fromkeys(("elapsed", "suspended", "timelimit"), r"(?:\d+-)?\d\d:\d\d:\d\d|UNLIMITED|Partition_Limit"),
    # Another resource follows the last count of GPUs.
    **dict.fromkeys(("alloctres", "reqtres"), r".*gres/[^,]*(?:,(?!gres/)[^,=]+=[^,]+)+"),
    "state": _STATE,
    "nodelist": "None assigned",
}
# This byte stands in for a delimiter of several bytes. Valid UTF-8 never has it.
_PLACEHOLDER = b"\xff"


def looks_parsable(beginning: str) -> bool:
    lines = re.split(r"[\r\n]+", beginning, maxsplit=_MOST_LINES_ABOVE_THE_HEADER)[:_MOST_LINES_ABOVE_THE_HEADER]
    return any(map(Layout.of, lines)) or _is_fixed_width(beginning)


def looks_headless(beginning: str) -> bool:
    """Tells whether the first line is a row of sacct's, with an id, a time, and a state or a list of resources."""
    values = beginning.lstrip()[:8192].partition("\n")[0].strip().split("|")
    return all(any(map(shape.fullmatch, values)) for shape in _SHAPES_IN_A_ROW)


def _is_fixed_width(beginning: str) -> bool:
    return "---" in beginning and bool(_FIXED_WIDTH.search(beginning[:8192]))


class _Lines:
    """Where the lines and delimiters of a text are. The text is valid UTF-8 and ends with a newline."""

    def __init__(self, text: bytes, layout: Layout) -> None:
        self._delimiter = layout.delimiter.encode()
        self._text = text.replace(self._delimiter, _PLACEHOLDER) if len(self._delimiter) > 1 else text
        data = np.frombuffer(self._text, np.uint8)
        self._ends = np.flatnonzero(data == ord("\n"))
        self._starts = np.append(0, self._ends[:-1] + 1)
        self._cuts = np.flatnonzero(data == (_PLACEHOLDER if len(self._delimiter) > 1 else self._delimiter)[0])
        self._first_cuts = np.searchsorted(self._cuts, self._starts)
        self._last = len(layout.names) - 1
        self.longest_bytes = int((self._ends - self._starts).max())
        counts = np.diff(self._first_cuts, append=len(self._cuts))
        self.regular: Mask = (counts == self._last) & (self._ends - self._starts > counts)
        if not layout.names[-1]:
            self.regular[self.regular] = self._cuts[self._first_cuts[self.regular] + self._last - 1] == (
                self._ends[self.regular] - 1
            )
        if layout.may_be_quoted:
            self.regular[np.searchsorted(self._ends, np.flatnonzero(data == ord('"')))] = False

    def __len__(self) -> int:
        return len(self._ends)

    def __getitem__(self, index: int) -> str:
        return self._text[self._starts[index] : self._ends[index]].replace(_PLACEHOLDER, self._delimiter).decode()

    def rest(self, index: int) -> bytes:
        return self._text[self._starts[index] :].replace(_PLACEHOLDER, self._delimiter) if index < len(self) else b""

    def column(self, position: int, rows: Ints) -> pa.Array:
        """Returns one column of some rows without a loop, by viewing the text as alternating gaps and values."""
        cuts = self._first_cuts[rows] + position
        edges = np.zeros(2 * len(rows) + 1, np.int32)
        edges[1::2] = self._cuts[cuts - 1] + 1 if position else self._starts[rows]
        edges[2::2] = self._cuts[cuts] if position < self._last else self._ends[rows]
        pieces = pa.Array.from_buffers(
            pa.binary(), 2 * len(rows), [None, pa.py_buffer(edges), pa.py_buffer(self._text)]
        )
        return pc.ascii_trim_whitespace(pieces.take(np.arange(1, 2 * len(rows), 2)).view(pa.string()))


@dataclass
class _RepairedRows:
    """Rows that were put together from irregular lines, each with the index of its first line."""

    indices: list[int] = field(default_factory=list)
    values: list[list[str]] = field(default_factory=list)


class ParsableReader:
    def __init__(self, notes: Notes) -> None:
        self._notes = notes
        self._layout: Layout | None = None
        self._lines_before = 0
        self._failed_tries = 0

    def read(self, blocks: Iterable[bytes]) -> Iterator[Records]:
        """Yields the records in blocks of valid UTF-8 with bare newlines. A block may end inside a line."""
        rest = b""
        for block in blocks:
            if self._layout is None and _is_fixed_width(block[:8192].decode(errors="ignore")):
                raise SourceError(
                    f"{self._notes.where} is sacct's fixed-width output, which cuts values short. "
                    f"Save it again with --parsable2: {SAVE_COMMAND}"
                )
            text, newline, unfinished = (rest + block).rpartition(b"\n")
            rest = (yield from self._read_sections(text + newline)) + unfinished
            if len(rest) > MAX_ROW_BYTES:
                raise self._too_long()
        if rest and not rest.endswith(b"\n"):
            rest = yield from self._read_sections(self._check_last_line(rest))
        yield from self._read_rows(rest, more_follows=False)
        if self._layout is None:
            raise self._no_header()

    def _read_sections(self, text: bytes) -> Generator[Records, None, bytes]:
        """Yields the records under each header. Returns the lines of a row that may go on in the next block."""
        done = 0
        for start, end, layout in _headers(text):
            yield from self._read_rows(text[done:start], more_follows=False, header_follows=True)
            self._use_layout(layout)
            done = end
        return (yield from self._read_rows(text[done:], more_follows=True))

    def _use_layout(self, layout: Layout) -> None:
        has = layout.positions.keys()
        needs = [("Start",), ("End", "Elapsed", "ElapsedRaw"), ("End", "State")]
        if missing := next((names for names in needs if not has & set(names)), None):
            raise SourceError(
                f"{self._notes.where} has no column {' or '.join(missing)} in its header on line "
                f"{self._lines_before + 1}. Save it again: {SAVE_COMMAND}"
            )
        self._layout = layout
        self._lines_before += 1

    def _read_rows(
        self, text: bytes, *, more_follows: bool, header_follows: bool = False
    ) -> Generator[Records, None, bytes]:
        layout = self._layout
        if layout is None or not text:
            self._lines_before += text.count(b"\n")
            if layout is None and self._lines_before > 2 * _MOST_LINES_ABOVE_THE_HEADER:
                raise self._no_header()
            return b""
        lines = _Lines(text, layout)
        if lines.longest_bytes > MAX_ROW_BYTES:
            raise self._too_long()
        repaired, stop = self._repair_rows(lines, layout, more_follows, header_follows)
        rows = np.flatnonzero(lines.regular[:stop])
        yield self._records(lines, layout, rows, repaired)
        self._lines_before += stop
        return lines.rest(stop)

    def _records(self, lines: _Lines, layout: Layout, rows: Ints, repaired: _RepairedRows) -> Records:
        ids = lines.column(layout.positions["JobID"], rows)
        steps = as_mask(pc.match_substring_regex(ids, _STEP))
        columns = {name: lines.column(position, rows[~steps]) for name, position in layout.positions.items()}
        step_ids, rows = ids.filter(steps), rows[~steps]
        if repaired.indices:
            more = dict(zip(layout.positions, map(pa.array, zip(*repaired.values, strict=True)), strict=True))
            steps = as_mask(pc.match_substring_regex(more["JobID"], _STEP))
            step_ids = pa.concat_arrays([step_ids, more["JobID"].filter(steps)])
            rows = np.append(rows, np.array(repaired.indices)[~steps])
            order = np.argsort(rows)
            rows = rows[order]
            columns = {name: pa.concat_arrays([columns[name], more[name].filter(~steps)]).take(order) for name in more}
        return Records(columns, "line", rows + self._lines_before + 1, step_ids)

    def _repair_rows(
        self, lines: _Lines, layout: Layout, more_follows: bool, header_follows: bool
    ) -> tuple[_RepairedRows, int]:
        """Puts together the rows that a name has broken, and returns them with the number of lines dealt with.

        A line that looked regular, and turns out to be part of a name, is no longer counted as regular.
        """
        repaired, done = _RepairedRows(), 0
        whole = lines.regular.copy()
        if layout.has_text:
            ids = lines.column(layout.positions["JobID"], np.flatnonzero(whole))
            lines.regular[whole] = as_mask(pc.match_substring_regex(ids, r"^[0-9]"))
        regular = np.flatnonzero(lines.regular)

        @cache
        def known_values() -> dict[str, set[str]]:
            return {name: set(lines.column(at, regular).unique().to_pylist()) for name, at in layout.positions.items()}

        for index in np.flatnonzero(~lines.regular).tolist():
            if index < done or not (line := lines[index]).replace(layout.delimiter, "").strip(' \t"\ufeff'):
                continue
            # A name's delimiters can make the first line of its row look whole.
            above = index - 1 if index > done and lines.regular[index - 1] else index
            try:
                first, (values, after) = index, _join_lines(lines, layout, index, index, known_values)
                if not values and above < index and _goes_on(lines[above], line, layout, known_values):
                    first, (values, after) = above, _join_lines(lines, layout, above, index, known_values)
            except ValueError as error:
                self._notes.reject(f"line {self._lines_before + index + 1}", str(error))
                continue
            if not values:
                self._count_failed_tries(after - index, self._lines_before + index + 1)
            if values:
                repaired.indices.append(first)
                repaired.values.append(values)
                lines.regular[first:after] = False
                done = after
            elif more_follows and after == len(lines):
                return repaired, above
            elif whole[index] and (layout.resembles_row(line) or not layout.has_text_at_an_edge):
                # Its columns will tell what is wrong with it.
                lines.regular[index] = True
            else:
                self._check_stray_line(line, index, layout, header_follows and index + 1 == len(lines))
        return repaired, len(lines) - bool(more_follows and lines.regular[-1])

    def _count_failed_tries(self, tries: int, number: int) -> None:
        """Refuses a file with too many stray lines, as trying each with all below it takes quadratic time."""
        self._failed_tries += tries
        if self._failed_tries > _SPARE_TRIES + _SPARE_TRIES_A_LINE * number:
            raise SourceError(
                f"{self._notes.where} has too many lines that belong to no row, about line {number}. "
                f"Save it again without columns of free text: {SAVE_COMMAND}"
            )

    def _check_stray_line(self, line: str, index: int, layout: Layout, above_a_header: bool) -> None:
        """Rejects a line that belongs to no row, unless it can be a prompt or the rest of a name at a row's edge."""
        location = f"line {self._lines_before + index + 1}"
        if re.match(r"sacct: (error|fatal)", line):
            self._notes.reject(location, f"sacct failed, so jobs may be missing: {line[:120]!r}")
        elif layout.resembles_row(line) or not (
            above_a_header or layout.has_text_at_an_edge or line.startswith("sacct: ")
        ):
            found = line.count(layout.delimiter) + 1
            fault = "is cut short: it has" if found < len(layout.names) else "does not fit the header: it has"
            self._notes.reject(location, f"the row {fault} {found} fields, and the header {len(layout.names)}")

    def _check_last_line(self, rest: bytes) -> bytes:
        """Adds the missing line end to the last row, or rejects the row if it may have been cut short."""
        above, newline, last = rest.rpartition(b"\n")
        layout, line = self._layout, last.decode()
        if layout is None or not line.strip() or Layout.of(line):
            return rest + b"\n"
        number = self._lines_before + rest.count(b"\n") + 1
        value = line.rpartition(layout.delimiter)[2]
        # A row that lacks delimiters is noticed like any other, unless it could pass for the rest of a name.
        lone = layout.has_text_at_an_edge and not layout.resembles_row(line)
        last_is_read = len(layout.names) - 1 in (at for own, at in layout.positions.items() if own not in NAME_COLUMNS)
        shape = _VISIBLY_WHOLE.get(layout.names[-1])
        is_closed = layout.may_be_quoted and line.endswith('"') and line.count('"') % 2 == 0
        if lone or (last_is_read and not is_closed and not (shape and re.fullmatch(shape, value.strip()))):
            self._notes.reject(
                f"line {number}",
                f"the row is cut short: the file ends at {value[-60:]!r}, with no line end (add one if it is whole)",
            )
            return above + newline
        return rest + b"\n"

    def _too_long(self) -> SourceError:
        return SourceError(
            f"{self._notes.where} has a row of over 1 MiB, on or after line {self._lines_before + 1}. "
            f"Save it again: {SAVE_COMMAND}"
        )

    def _no_header(self) -> SourceError:
        return SourceError(
            f"{self._notes.where} has no header with JobID, so its columns are not known. "
            f"Save it again without --noheader: {SAVE_COMMAND}"
        )


def _join_lines(
    lines: _Lines, layout: Layout, first: int, last: int, known_values: KnownValues
) -> tuple[list[str] | None, int]:
    """Adds lines to `first` through `last` until they fit the header. Also returns the index after those tried."""
    text = "\n".join(lines[index] for index in range(first, last + 1))
    may_go_on = layout.may_break_off(lines[first])
    while (values := layout.fit(text, known_values)) is None and may_go_on and last + 1 < len(lines):
        line, surplus = lines[last + 1], text.count(layout.delimiter) - len(layout.names)
        too_long = last - first > _MOST_LINES_IN_A_ROW or len(text) > MAX_ROW_BYTES or surplus > MOST_SURPLUS
        if too_long or layout.begins_row(line) or layout.fit(line, known_values):
            break
        last += 1
        text += "\n" + line
    return values, last + 1


def _goes_on(above: str, line: str, layout: Layout, known_values: KnownValues) -> bool:
    """Returns whether a line continues the one above. A row that is whole by itself never swallows a damaged row."""
    return layout.has_text_before_the_end and not (layout.resembles_row(line) and layout.fit(above, known_values))


def _headers(text: bytes) -> Iterator[tuple[int, int, Layout]]:
    lowered, end = text.lower(), 0
    while (found := lowered.find(b"jobid", end)) >= 0:
        start, end = text.rfind(b"\n", 0, found) + 1, text.index(b"\n", found) + 1
        if layout := Layout.of(text[start:end].decode()):
            yield start, end, layout
