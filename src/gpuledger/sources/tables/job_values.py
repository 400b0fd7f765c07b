"""Reads each cell of a job table by itself, into an array for each standard column."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from gpuledger.model.readings import Floats, Ints
from gpuledger.sources.run_options import MAX_GPUS, Notes, RecordOptions
from gpuledger.sources.tables import conventions
from gpuledger.sources.tables.cells import (
    BadCell,
    Cell,
    has_control_character,
    has_no_value,
    is_error,
    number_in,
    quoted,
    text_of,
)
from gpuledger.sources.tables.dates import moment_in
from gpuledger.sources.tables.distinct import read_column
from gpuledger.sources.tables.header import STANDARD_COLUMNS, TIME_COLUMNS
from gpuledger.sources.tables.rows import Columns
from gpuledger.sources.tables.time_columns import read_moments

_RATIO_STEPS = 10_000
_STATE_SYNONYMS = {"CANCELED": "CANCELLED", "COMPLETE": "COMPLETED", "QUEUED": "PENDING"}
_NUMBER_COLUMNS = ("gpus", "utilization")


@dataclass(frozen=True)
class JobValues:
    """A table's standard columns. A cell that is empty or bad is "" in a name, NaN in a number and 0 in a time."""

    job: pa.Array
    team: pa.Array
    gpus: Floats
    start: Ints
    """Each time is a pair of instants, as a `Moment` is."""
    end: Ints
    user: pa.Array
    gpu_model: pa.Array
    submitted: Ints
    utilization: Floats
    partition: pa.Array
    qos: pa.Array
    account: pa.Array
    state: pa.Array
    cluster: pa.Array


def read_values(columns: Columns, options: RecordOptions, notes: Notes) -> tuple[JobValues, dict[int, str]]:
    """Returns the values, and for the index of each row that has a bad cell, what is wrong with its first."""
    header, order = columns.header, options.date_order or conventions.date_order(columns, notes)
    readers: dict[str, Callable[[Cell], Any]] = {
        "job": partial(_job_id, conventions.id_formatting(columns)),
        "gpus": partial(_gpus, decimal_mark=conventions.decimal_mark(columns, notes)),
        "utilization": partial(_utilization, in_percent=header.says_percent("utilization")),
        "state": _state,
        # A given name takes the column's place, so no cell of it can be bad.
        "cluster": text_of if options.cluster else _name,
    }
    arrays: dict[str, Any] = {}
    faults: dict[int, str] = {}
    for name in STANDARD_COLUMNS:
        cells = columns.cells.get(name) or [""] * len(columns.numbers)
        if name in TIME_COLUMNS:
            read = partial(moment_in, UTC if header.says_utc(name) else options.zone, order)
            arrays[name], causes = read_moments(cells, read, is_text=columns.delimiter is not None)
        elif name in _NUMBER_COLUMNS:
            values, codes, causes = read_column(cells, readers[name], None)
            arrays[name] = np.array(values, float)[codes]
        else:
            values, codes, causes = read_column(cells, readers.get(name, _name), "")
            arrays[name] = pa.array(values, pa.string()).take(codes)
        faults = {index: f"{name} {quoted(text_of(cells[index]))} {why}" for index, why in causes.items()} | faults
    return JobValues(**arrays), faults


def _name(cell: Cell) -> str:
    text = text_of(cell)
    if is_error(text):
        raise BadCell("is a spreadsheet's error")
    if has_control_character(text):
        raise BadCell("has a control character")
    return text


def _job_id(formatting: re.Pattern[str] | None, cell: Cell) -> str:
    text = _name(cell)
    if "E+" in text and re.fullmatch(r"\d([.,]\d+)?E\+\d+", text):
        raise BadCell("was rounded by a spreadsheet; format the column as text")
    return formatting.sub("", text) if formatting else text


def _gpus(cell: Cell, decimal_mark: str | None) -> float | None:
    if has_no_value(cell):
        return None
    gpus = number_in(cell, decimal_mark)
    if not 0 <= gpus <= MAX_GPUS:
        raise BadCell(f"is not between 0 and {MAX_GPUS:,}")
    return gpus


def _utilization(cell: Cell, in_percent: bool) -> int | None:
    if has_no_value(cell):
        return None
    if isinstance(cell, str) and cell.endswith("%"):
        cell, in_percent = cell[:-1].rstrip(), True
    number = number_in(cell)
    ratio = number / 100 if in_percent else number
    if not in_percent and 1.00005 < number <= 100:
        raise BadCell(f"is over 1; write {number / 100:g} or {number:g}%, or call the column 'utilization %'")
    if not 0 <= ratio <= 1.00005:
        raise BadCell("is not between 0 and 100%")
    return min(round(ratio * _RATIO_STEPS), _RATIO_STEPS)


def _state(cell: Cell) -> str:
    state = "_".join(re.findall(r"\w+", _name(cell).upper().partition(" BY ")[0]))
    return _STATE_SYNONYMS.get(state, state)
