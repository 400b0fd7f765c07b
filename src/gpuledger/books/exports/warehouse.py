"""Loads statements into PostgreSQL, in one transaction that replaces whole months.

Rows are deleted and copied, never truncated, so that readers see the old months until the new ones are whole.
"""

import hashlib
from collections.abc import Sequence
from typing import Any

import psycopg
from psycopg import sql

from gpuledger.books.exports.views import WAREHOUSE_VIEWS, ColumnType
from gpuledger.core.errors import InputError, SourceError
from gpuledger.core.progress import Progress
from gpuledger.ledger.catalog.postgres_url import cause_of, name_of, parameters_of
from gpuledger.model.results.statements import Statement

_TYPES: dict[ColumnType, str] = {
    "text": "text",
    "date": "date",
    "time": "timestamptz",
    "hours": "double precision",
    "ratio": "double precision",
    "rate": "numeric",
    "money": "numeric",
}
_LOCK_WAIT = "5min"
Cursor = psycopg.Cursor[tuple[Any, ...]]


class Warehouse:
    def __init__(self, url: str, schema: str) -> None:
        self._parameters = parameters_of(url, "warehouse")
        self._schema = schema

    @property
    def name(self) -> str:
        """The warehouse's name for messages, which holds no password."""
        return f"{name_of(self._parameters)} (schema {self._schema})"

    def load(self, statements: Sequence[Statement], *, every_month: bool, progress: Progress) -> int:
        """Replaces the statements' months, and returns the number of rows written.

        With `every_month`, it also removes the open months that the ledger no longer has.
        """
        outcome = "Its tables are as they were."
        parameters: dict[str, Any] = self._parameters
        try:
            with psycopg.connect(**parameters) as connection:
                # The lock is waited for inside the transaction, which must then see what its holder wrote.
                connection.isolation_level = psycopg.IsolationLevel.READ_COMMITTED
                cursor = connection.cursor()
                progress("Waiting for the warehouse", 0)
                self._lock(cursor)
                self._create_tables(cursor)
                self._remove_months(cursor, statements, every_month)
                count = 0
                for done, statement in enumerate(statements):
                    progress(f"Loading {statement.month}", done / len(statements))
                    count += self._copy(cursor, statement)
                outcome = "It holds either all of this export or none of it."
        except (psycopg.Error, UnicodeError) as error:
            raise SourceError(
                f"Cannot export to {self.name}: {cause_of(error)}. {outcome} "
                "Check the server, the URL and the user's rights, then export again."
            ) from None
        return count

    def _table(self, name: str) -> sql.Identifier:
        return sql.Identifier(self._schema, name)

    def _lock(self, cursor: Cursor) -> None:
        key = int.from_bytes(hashlib.sha256(f"gpuledger {self._schema}".encode()).digest()[:8], signed=True)
        cursor.execute(
            "SELECT set_config('lock_timeout', %s, true) WHERE current_setting('lock_timeout') = '0'", [_LOCK_WAIT]
        )
        cursor.execute("SELECT pg_advisory_xact_lock(%s)", [key])

    def _create_tables(self, cursor: Cursor) -> None:
        # IF NOT EXISTS would ask for the right to create even what is there.
        found = cursor.execute(
            "SELECT relname FROM pg_namespace n LEFT JOIN pg_class ON relnamespace = n.oid WHERE nspname = %s",
            [self._schema],
        ).fetchall()
        if not found:
            cursor.execute(sql.SQL("CREATE SCHEMA {}").format(sql.Identifier(self._schema)))
        for view in WAREHOUSE_VIEWS:
            if (view.table,) in found:
                continue
            table = self._table(view.table)
            columns = (sql.Identifier(name) + sql.SQL(f" {_TYPES[kind]}") for name, kind in view.columns.items())
            cursor.execute(sql.SQL("CREATE TABLE {} ({})").format(table, sql.SQL(", ").join(columns)))
            unique = sql.SQL("UNIQUE" if view.table == "months" else "")
            cursor.execute(sql.SQL("CREATE {} INDEX ON {} (month)").format(unique, table))

    def _remove_months(self, cursor: Cursor, statements: Sequence[Statement], every_month: bool) -> None:
        query = sql.SQL("SELECT month, status, checksum FROM {}").format(self._table("months"))
        stored = cursor.execute(query).fetchall()
        checksums = {statement.month: statement.checksum for statement in statements}
        for month, status, checksum in stored:
            if status == "closed" and checksums.get(month, checksum) != checksum:
                raise InputError(
                    f"{self.name} holds a closed {month} that is not this ledger's, so nothing was exported. "
                    "Give each ledger its own export.warehouse_schema. To replace that month on purpose, first run: "
                    f"DELETE FROM {self._schema}.months WHERE month = '{month}'"
                )
        months = [*checksums, *(month for month, status, _ in stored if every_month and status == "open")]
        for view in WAREHOUSE_VIEWS:
            cursor.execute(sql.SQL("DELETE FROM {} WHERE month = ANY(%s)").format(self._table(view.table)), [months])

    def _copy(self, cursor: Cursor, statement: Statement) -> int:
        count = 0
        for view in WAREHOUSE_VIEWS:
            columns = sql.SQL(", ").join(map(sql.Identifier, view.columns))
            with cursor.copy(sql.SQL("COPY {} ({}) FROM STDIN").format(self._table(view.table), columns)) as copy:
                for row in view.rows([statement]):
                    copy.write_row(row)
                    count += 1
        return count
