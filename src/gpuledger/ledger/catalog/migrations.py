"""The numbered steps that lead from the catalog of format 1 to today's. A new catalog takes the same steps.

To change the catalog, append a statement to the newest format, or begin the next format if that one has been released.
A statement is written once, in the dialect of `schema.py`, and must mean the same to SQLite and PostgreSQL.
"""

import sqlite3
from contextlib import closing

from gpuledger.core.errors import LedgerError
from gpuledger.ledger.catalog.protocol import Session, Sql
from gpuledger.ledger.catalog.schema import FORMAT_1_TABLES

MIGRATIONS: dict[int, list[str]] = {
    2: [
        # The version of the accounting rules that a month was closed under. Format 1 had only version 2.
        "ALTER TABLE closings ADD COLUMN rules_version INTEGER NOT NULL DEFAULT 2",
        # The conditions on the usage that a credit refunds, as JSON.
        "ALTER TABLE credits ADD COLUMN usage TEXT NOT NULL DEFAULT '{}'",
        # One marker for the whole index has taken the place of these entries.
        "DELETE FROM state WHERE kind = 'bridged-gap-ms'",
    ],
}
FORMAT_VERSION = max(MIGRATIONS)


def steps_between(old_format: int, new_format: int = FORMAT_VERSION) -> list[str]:
    return [step for number in range(old_format + 1, new_format + 1) for step in MIGRATIONS[number]]


def tables_of(format_version: int = FORMAT_VERSION) -> str:
    """Returns the script that makes an empty catalog of that format."""
    return ";\n".join([FORMAT_1_TABLES, *steps_between(1, format_version)])


def columns_by_table(format_version: int = FORMAT_VERSION) -> dict[str, list[str]]:
    """Returns each table's columns. A table comes after the tables that it refers to."""
    with closing(sqlite3.connect(":memory:")) as empty:
        empty.executescript(tables_of(format_version))
        tables = empty.execute("SELECT name FROM sqlite_master WHERE type = 'table' ORDER BY rowid").fetchall()
        return {table: [row[1] for row in empty.execute(f"PRAGMA table_info({table})")] for (table,) in tables}


def copy_table(source: Session, destination: Sql, table: str, columns: list[str]) -> None:
    names, placeholders = ", ".join(f'"{column}"' for column in columns), ", ".join("?" * len(columns))
    for rows in source.batches(f"SELECT {names} FROM {table}"):
        destination.executemany(f"INSERT INTO {table} ({names}) VALUES ({placeholders})", rows)


def require_known(format_version: int, ledger: str) -> None:
    if format_version > FORMAT_VERSION:
        raise LedgerError(
            f"The ledger in {ledger} has format {format_version}, and this gpuledger knows up to "
            f"{FORMAT_VERSION}. Upgrade gpuledger; the ledger was not touched."
        )
