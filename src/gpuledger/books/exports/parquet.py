"""Writes one view of the statements as Parquet, with money in decimal columns."""

from collections.abc import Sequence
from typing import BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from gpuledger.books.exports.views import TableView
from gpuledger.core.money import minor_digits
from gpuledger.model.results.statements import Statement

_RATE_DECIMALS = 12


def write_parquet(file: BinaryIO, statements: Sequence[Statement], view: TableView) -> int:
    # Types follow the currency, not the values, so that files of different months can be read together.
    # Only a rate that would lose digits widens its column.
    lines = (line for statement in statements for line in statement.lines)
    rates = {rate for line in lines for rate in (line.rate, line.service_unit_rate) if rate}
    rate_decimals = max([_RATE_DECIMALS, *(len(f"{rate:f}".partition(".")[2].rstrip("0")) for rate in rates)])
    types = {
        "text": pa.string(),
        "date": pa.date32(),
        "time": pa.timestamp("us", "UTC"),
        "hours": pa.float64(),
        "count": pa.int64(),
        "ratio": pa.float64(),
        "rate": pa.decimal128(38, rate_decimals),
        "money": pa.decimal128(38, max(minor_digits(statement.currency) for statement in statements)),
    }
    schema = pa.schema([(name, types[kind]) for name, kind in view.columns.items()])
    count = 0
    with pq.ParquetWriter(file, schema) as writer:
        for statement in statements:
            if rows := list(view.rows([statement])):
                writer.write_table(pa.table([list(column) for column in zip(*rows, strict=True)], schema=schema))
                count += len(rows)
    return count
