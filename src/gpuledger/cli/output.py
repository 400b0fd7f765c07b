"""Prints results: data to stdout, progress and messages to stderr. Names from a cluster stay plain text everywhere."""

import csv
import io
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from gpuledger.cli.findings import print_findings
from gpuledger.cli.options import Format
from gpuledger.core.formatting import printable, spreadsheet_text
from gpuledger.core.progress import Progress

if TYPE_CHECKING:
    from rich.console import Console

    from gpuledger.core.findings import Finding

Row = Mapping[str, Any]
_LOGGED_PROGRESS_SECONDS = 10
_WIDTH_OF_A_PIPE = 120


@dataclass(frozen=True)
class View:
    """One result in all formats.

    `document` is for JSON, `columns` and `rows` are for CSV, and `table` is for people.
    """

    document: object
    columns: Sequence[str]
    rows: Sequence[Row]
    table: Callable[["Console"], None]
    findings: Sequence["Finding"] = ()


def show(view: View, output: Format, all_findings: bool = True) -> None:
    """Prints a result and its findings. Unless `all_findings` is true, only the most serious findings are printed."""
    if output == Format.JSON:
        import msgspec

        sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(view.document)) + b"\n")
    elif output == Format.CSV:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8", errors="replace")
        writer = csv.writer(sys.stdout, lineterminator="\n")
        writer.writerow(map(_csv_cell, view.columns))
        columns = zip(*([row[column] for column in view.columns] for row in view.rows), strict=True)
        writer.writerows(zip(*map(_csv_column, columns), strict=True))
        print_findings(console(stderr=True), view.findings, all_findings)
    else:
        terminal = console()
        view.table(terminal)
        print_findings(terminal, view.findings, all_findings)
    sys.stdout.flush()


def _csv_column(values: Sequence[object]) -> Sequence[object]:
    # Most columns of a large result are numbers, which need no look at each cell.
    has_text = any(issubclass(kind, str) for kind in set(map(type, values)))
    return list(map(_csv_cell, values)) if has_text else values


def _csv_cell(value: object) -> object:
    """Makes text safe, so that a name from a cluster can neither steer a terminal nor run as a formula."""
    return spreadsheet_text(printable(value)) if isinstance(value, str) else value


def console(stderr: bool = False) -> "Console":
    from rich.console import Console

    stream = sys.stderr if stderr else sys.stdout
    if hasattr(stream, "reconfigure"):
        stream.reconfigure(errors="replace")
    width = None if stream.isatty() else _WIDTH_OF_A_PIPE
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, width=width)


@contextmanager
def progress_bar() -> Iterator[Progress]:
    """Gives a progress callback, which draws a bar on a terminal and otherwise logs a line now and then."""
    if not sys.stderr.isatty():
        yield _logged_progress()
        return
    from rich import progress

    columns = progress.TextColumn("{task.description}", markup=False), progress.BarColumn()
    timing = progress.TaskProgressColumn(), progress.TimeElapsedColumn()
    with progress.Progress(*columns, *timing, console=console(stderr=True), transient=True) as bar:
        task = bar.add_task("Working", total=None)
        yield lambda doing, finished: bar.update(task, description=printable(doing), completed=finished, total=1)


def _logged_progress() -> Progress:
    last_logged = time.monotonic()

    def log(doing: str, finished: float) -> None:
        nonlocal last_logged
        if time.monotonic() - last_logged > _LOGGED_PROGRESS_SECONDS:
            last_logged = time.monotonic()
            print(f"{printable(doing)}: {finished:.0%}", file=sys.stderr)

    return log
