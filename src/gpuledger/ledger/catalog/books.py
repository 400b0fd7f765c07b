"""The tables of what people decided: settings, closed months, credits and the log. Rows are only ever added."""

import hashlib
import zlib
from collections.abc import Mapping
from typing import NamedTuple, TypeVar

import msgspec
from msgspec.structs import replace

from gpuledger.core import times
from gpuledger.core.errors import LedgerError
from gpuledger.core.times import SECOND_MS, to_datetime
from gpuledger.ledger.catalog.protocol import Sql, insert_numbered
from gpuledger.model.results.statements import Credit, LogEntry, Statement, StatementLine
from gpuledger.model.settings.schema import Settings

T = TypeVar("T")
_CREDIT_COLUMNS = Credit.__struct_fields__


class ClosedMonth(NamedTuple):
    month: str
    settings_id: int
    settled: dict[str, int]
    """The months whose bills this close brought up to date, itself included, each with its unpriced microseconds."""
    rules_version: int
    """The version of the accounting rules that the month was closed under."""


class _Lines(msgspec.Struct):
    lines: list[StatementLine]


class Records:
    """Reads and adds to the books within one transaction."""

    def __init__(self, connection: Sql) -> None:
        self._sql = connection.execute

    def settings_id(self) -> int | None:
        """Returns the id of the ledger's own settings, which are the last that were applied."""
        latest: int | None = self._sql("SELECT max(id) FROM settings").fetchone()[0]
        return latest

    def settings(self, settings_id: int | None) -> Settings:
        return msgspec.json.decode(self._document(settings_id), type=Settings) if settings_id else Settings()

    def current_settings(self) -> Settings:
        return self.settings(self.settings_id())

    def add_settings(self, settings: Settings) -> int:
        document = msgspec.json.encode(without_secrets(settings)).decode()
        return insert_numbered(self._sql, "settings", document=document)

    def closed(self) -> dict[str, ClosedMonth]:
        """Returns the closed months, in the order in which they were closed."""
        rows = self._sql("SELECT month, settings_id, settled, rules_version FROM closings ORDER BY id")
        return {
            month: ClosedMonth(month, settings_id, msgspec.json.decode(settled), rules_version)
            for month, settings_id, settled, rules_version in rows
        }

    def statement(self, month: str) -> Statement:
        statement, checksum = self._closing(month, Statement)
        return replace(statement, checksum=checksum)

    def lines(self, month: str) -> list[StatementLine]:
        return self._closing(month, _Lines)[0].lines

    def add_closing(self, closed: ClosedMonth, statement: Statement) -> None:
        content, settled = msgspec.json.encode(statement), msgspec.json.encode(closed.settled).decode()
        checksum = _checksum(content, self._document(closed.settings_id), settled)
        row = {"month": closed.month, "settings_id": closed.settings_id, "settled": settled}
        row["rules_version"] = closed.rules_version
        insert_numbered(self._sql, "closings", **row, statement=zlib.compress(content), sha256=checksum)

    def credits(self) -> list[Credit]:
        rows = self._sql(f"SELECT {', '.join(_CREDIT_COLUMNS)} FROM credits ORDER BY id")
        stored = (dict(zip(_CREDIT_COLUMNS, row, strict=True)) for row in rows)
        return [msgspec.convert(one | {"usage": msgspec.json.decode(one["usage"])}, Credit) for one in stored]

    def add_credit(self, credit: Credit) -> None:
        as_text = {"amount": str(credit.amount), "usage": msgspec.json.encode(credit.usage).decode()}
        values = list((msgspec.structs.asdict(credit) | as_text).values())
        self._sql(f"INSERT INTO credits ({', '.join(_CREDIT_COLUMNS)}) VALUES ({', '.join('?' * len(values))})", values)

    def log(self) -> list[LogEntry]:
        rows = self._sql("SELECT at_ms, user_name, action, subject, detail FROM log ORDER BY id")
        return [
            LogEntry(
                at=to_datetime(at_ms - at_ms % SECOND_MS), user=user, action=action, subject=subject, detail=detail
            )
            for at_ms, user, action, subject, detail in rows
        ]

    def add_to_log(self, at_ms: int, user: str, action: str, subject: str, detail: str) -> None:
        insert_numbered(self._sql, "log", at_ms=at_ms, user_name=user, action=action, subject=subject, detail=detail)

    def _document(self, settings_id: int) -> str:
        return str(self._sql("SELECT document FROM settings WHERE id = ?", [settings_id]).fetchone()[0])

    def _closing(self, month: str, shape: type[T]) -> tuple[T, str]:
        """Returns a closed statement, decoded as `shape`, and its checksum. It raises if the two do not match."""
        packed, settings_id, settled, checksum = self._sql(
            "SELECT statement, settings_id, settled, sha256 FROM closings WHERE month = ?", [month]
        ).fetchone()
        try:
            content = zlib.decompress(packed)
        except (zlib.error, TypeError):
            content = b""
        if _checksum(content, self._document(settings_id), settled) != checksum:
            raise LedgerError(f"The closed statement of {month} does not match its checksum. Restore a backup.")
        return msgspec.json.decode(content, type=shape), checksum


def without_secrets(settings: Settings) -> Settings:
    """Returns the settings as a ledger stores them: without the warehouse's URL and the service's sections.

    Those sections' addresses can be secrets, and no bill depends on them.
    """
    defaults = {name: getattr(Settings(), name) for name in ("service", "source", "schedule", "notify")}
    return replace(settings, export=replace(settings.export, warehouse_url=None), **defaults)


def _checksum(statement: bytes, settings: str, settled: str) -> str:
    return hashlib.sha256(b"\n".join((statement, settings.encode(), settled.encode()))).hexdigest()


def months_corrected_in(month: str, closed: Mapping[str, ClosedMonth]) -> list[str]:
    """Returns the closed months directly before this one, whose adjustments go on its statement."""
    months: list[str] = []
    while (month := times.month_after(month, -1)) in closed:
        months.insert(0, month)
    return months
