"""The result of mailing a month's statements."""

from typing import Literal

from msgspec import Struct

from gpuledger.core.findings import Finding
from gpuledger.model.results.base import Result


class MailedStatement(Struct, frozen=True, kw_only=True):
    team: str
    address: str | None
    outcome: Literal["sent", "already_sent", "failed", "no_address"]


class Mailing(Result, frozen=True, kw_only=True):
    """What became of each team's statement, address by address."""

    month: str
    rows: list[MailedStatement]
    findings: list[Finding]

    @property
    def has_failed(self) -> bool:
        return any(row.outcome == "failed" for row in self.rows)
