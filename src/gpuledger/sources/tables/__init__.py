"""Tables of jobs or outages, CSV or xlsx, as people save them.

No row is dropped in silence, and no ambiguous value is guessed.
"""

import shlex
from collections.abc import Iterator
from itertools import chain, islice
from typing import IO

import pyarrow as pa

from gpuledger.core.errors import SourceError
from gpuledger.model.evidence import DEFAULT_CLUSTER
from gpuledger.model.readings import Batch
from gpuledger.model.runs import RUN_SCHEMA
from gpuledger.sources.formats.detect import whole
from gpuledger.sources.run_options import Notes, RecordOptions
from gpuledger.sources.tables import delimited, outages, workbook
from gpuledger.sources.tables.cells import Grid
from gpuledger.sources.tables.header import HEADER_WITHIN_ROWS, REQUIRED_COLUMNS, STANDARD_COLUMNS, Header, HeaderFinder
from gpuledger.sources.tables.jobs import covered_by, read_jobs
from gpuledger.sources.tables.rows import job_columns

__all__ = ["STANDARD_COLUMNS", "read", "recognises"]

MAX_BYTES = 2**28


def recognises(head: bytes, options: RecordOptions) -> bool:
    """Returns whether a file is a table of jobs or outages, or nearly one, for which `read` has a clear error."""
    if workbook.is_workbook(head) or outages.is_asked_for(options):
        return True
    if delimited.looks_like_table(head, HeaderFinder(options.columns)):
        return True
    return outages.may_be_meant(delimited.header_in(head, outages.make_finder(options.columns)))


def read(stream: IO[bytes], options: RecordOptions, notes: Notes) -> Iterator[Batch]:
    """Yields each cluster's runs as one batch, so that all rows of a job come together, or each cluster's outages."""
    if (data := whole(stream, MAX_BYTES)) is None:
        raise SourceError(f"{notes.where} is a job table of over {MAX_BYTES // 2**20} MiB. Split it, by month say.")
    finder, grid = _open_table(data, options, notes)
    del data
    if finder.layout is outages.OUTAGE_TABLE:
        yield from outages.read(grid, finder, options, notes)
        return
    columns = job_columns(grid, finder, notes)
    del grid
    by_cluster = read_jobs(columns, options, notes)
    del columns
    if not by_cluster and not notes.bad_rows:
        raise SourceError(f"{notes.where} has a header and no jobs. Save it again, with its rows.")
    by_cluster = by_cluster or {options.cluster or DEFAULT_CLUSTER: RUN_SCHEMA.empty_table()}
    covered = covered_by(pa.concat_tables(by_cluster.values()), options.zone)
    yield from (Batch(cluster, runs=runs, covered=covered) for cluster, runs in by_cluster.items())


def _open_table(data: bytes, options: RecordOptions, notes: Notes) -> tuple[HeaderFinder, Grid]:
    """Opens a table as one of jobs, unless it lacks their columns and has those of outages."""
    of_outages = outages.make_finder(options.columns)
    if outages.is_asked_for(options):
        return of_outages, _open_grid(data, of_outages, options, notes)[1]
    of_jobs = HeaderFinder(options.columns)
    header, grid = _open_grid(data, of_jobs, options, notes)
    if header is None or (header.missing and "job" not in header.candidates):
        header, other_grid = _open_grid(data, of_outages, options, Notes(notes.where))
        if header and outages.may_be_meant(header):
            if not outages.has_titles_of_jobs(header):
                return of_outages, other_grid
            raise SourceError(
                f"{notes.where} could be a table of jobs or one of outages. For jobs, map the columns "
                f"{', '.join(REQUIRED_COLUMNS)} with --column job=NAME and so on. For outages, pass "
                f"--column {shlex.quote('node=' + header.title('node'))}."
            )
    return of_jobs, grid


def _open_grid(data: bytes, finder: HeaderFinder, options: RecordOptions, notes: Notes) -> tuple[Header | None, Grid]:
    """Returns the row that is most like a header, and all rows."""
    if workbook.is_workbook(data[: 2**16]):
        grid = workbook.open_grid(data, finder, options.sheet, notes)
    else:
        grid = delimited.open_grid(data, finder, notes)
    top = list(islice(grid.rows, HEADER_WITHIN_ROWS))
    return finder.best(top), Grid(chain(top, grid.rows), grid.delimiter)
