"""Delimited text: its encoding, its delimiter and its rows."""

import csv
import itertools
import re
from collections.abc import Iterator
from contextlib import suppress

from gpuledger.core.documents.text import decode_head, encoding_of, refuse_damaged_text
from gpuledger.core.errors import SourceError
from gpuledger.core.findings import Finding
from gpuledger.sources.run_options import Notes
from gpuledger.sources.tables.cells import Grid, Row, tidy
from gpuledger.sources.tables.header import HEADER_WITHIN_ROWS, Header, HeaderFinder

DELIMITERS = ",;\t|"
MAX_LINES, MAX_LINE_CHARACTERS = 5_000_000, 2**20
_HEAD_CHARACTERS = 2**16
_DECLARATION = re.compile(r'"?sep=([^\r\n"])"?[,;\t ]*(?=[\r\n])', re.IGNORECASE)
_LINE = re.compile(r"[^\r\n]*(?:\r\r\n|\r\n?|\n)|[^\r\n]+")


def header_in(head: bytes, finder: HeaderFinder) -> Header | None:
    text = decode_head(head)
    return finder.best(top_rows(text, _choose_delimiter(text, finder)))


def looks_like_table(head: bytes, finder: HeaderFinder) -> bool:
    text = decode_head(head)
    if text.lstrip().startswith(("<", "{", "[{")):
        return False
    top = top_rows(text, _choose_delimiter(text, finder))
    return finder.is_near(finder.best(top), top)


def open_grid(data: bytes, finder: HeaderFinder, notes: Notes) -> Grid:
    # DOS ends a file with Ctrl-Z.
    text = decoded(data, notes).rstrip("\x1a\0")
    delimiter = _choose_delimiter(text, finder)
    return Grid(rows_in(text, delimiter, notes.where), delimiter)


def decoded(data: bytes, notes: Notes) -> str:
    """Decodes a table, and adds a finding if it was not Unicode."""
    encoding = encoding_of(data)
    text = data.decode(encoding)
    refuse_damaged_text(text, notes.where)
    if not encoding.startswith("utf"):
        message = "Some bytes are not UTF-8, so the file was read as Windows-1252."
        remedy = "If names look wrong, save the table as UTF-8 and ingest it with --replace."
        notes.findings.append(Finding("table_encoding", "info", notes.where, message, remedy))
    return text


def _choose_delimiter(text: str, finder: HeaderFinder) -> str:
    """Returns the delimiter that gives the best header. A `sep=` line is only tried first, as it may be out of date."""
    declared = _DECLARATION.match(text)
    fits = {}
    for delimiter in (declared[1] if declared else "") + DELIMITERS:
        if header := finder.best(top_rows(text, delimiter)):
            if not header.missing:
                return delimiter
            fits[delimiter] = header.fit
    return max(fits, key=fits.__getitem__, default=",")


def top_rows(text: str, delimiter: str) -> list[Row]:
    top: list[Row] = []
    # The head may end inside quotes. A real fault there is met again when the whole file is read.
    with suppress(SourceError):
        for row in itertools.islice(rows_in(text[:_HEAD_CHARACTERS], delimiter, ""), HEADER_WITHIN_ROWS):
            top.append(row)
    return top


def rows_in(text: str, delimiter: str, where: str) -> Iterator[Row]:
    """Yields the rows that are not empty, each with the number of its first line."""
    # Before the split, since a line of two bytes takes sixty in a list.
    if max(text.count("\n"), text.count("\r") - text.count("\r\r\n")) > MAX_LINES:
        raise SourceError(f"{where} has over {MAX_LINES:,} lines. Split it, by month say.")
    lines = _LINE.findall(text)
    if max(map(len, lines), default=0) > MAX_LINE_CHARACTERS:
        raise SourceError(f"{where} has a line of over {MAX_LINE_CHARACTERS >> 20} MiB. Check its line ends.")
    del text
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    done = 0
    try:
        for fields in reader:
            is_plain = lines[done].isascii() and '="' not in lines[done]
            if reader.line_num > done + 1:
                # A stray quote would swallow the jobs below it. Only strict parsing tells it from a cell of two lines.
                next(csv.reader(lines[done : reader.line_num], reader.dialect, strict=True))
                is_plain = False
            cells = list(map(str.strip if is_plain else tidy, fields))
            if any(cells):
                yield done + 1, cells
            done = reader.line_num
    except csv.Error:
        raise SourceError(
            f"{where}, line {done + 1}: a quote is not closed, or a cell has over {csv.field_size_limit():,} "
            "characters, so the rows below cannot be told apart. Correct that line."
        ) from None
