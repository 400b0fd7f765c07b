"""Reads the lines of a log that someone saved, or copied from a terminal."""

import re
from collections.abc import Iterator
from io import BufferedReader, TextIOWrapper

LONGEST_LINE_CHARACTERS = 16_384
_COLOUR = re.compile(r"\x1b\[[\d;]*m")


def read_lines(file: BufferedReader) -> Iterator[str]:
    """Yields each line that is not blank, such that no text inside a line can pass for a line of its own.

    So the rest of a very long line is skipped, and a carriage return ends a line only in a file that has no newlines.
    """
    # A prolog seldom reads a saved log, and so need not wait for this import.
    from gpuledger.core.documents.text import unicode_encoding_of

    head = file.peek()
    line_end = "\r" if b"\r" in head and b"\n" not in head else "\n"
    text = TextIOWrapper(file, unicode_encoding_of(head), "replace", newline=line_end)
    at_start = True
    while piece := text.readline(LONGEST_LINE_CHARACTERS):
        if at_start and piece.strip():
            # A crash leaves nulls where syslog's last lines should be, and the next boot's first line follows them.
            yield _COLOUR.sub("", piece.lstrip("\0")).replace("\N{NO-BREAK SPACE}", " ").rstrip()
        at_start = piece.endswith(line_end)
