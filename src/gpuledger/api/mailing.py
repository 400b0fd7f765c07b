"""The call of `Ledger` that mails each team its statement."""

from pathlib import Path
from typing import TYPE_CHECKING

from gpuledger.api.base import LedgerBase
from gpuledger.core.errors import InputError
from gpuledger.core.period import parse_month
from gpuledger.model.results.mailing import Mailing

if TYPE_CHECKING:
    from gpuledger.schedule.delivery import MailServer


class Mailings(LedgerBase):
    def mail_statements(self, month: str) -> Mailing:
        """Mails each team its part of a closed month's statement, at those of its addresses that lack it."""
        from gpuledger.api.queries.books import StatementQuery
        from gpuledger.api.queries.changes import WorkloadCostsQuery
        from gpuledger.schedule.statement_mail import StatementMailer

        month, server = parse_month(month), self._mail_server()
        self._require_ledger()
        with self._store.read() as snapshot:
            if month not in snapshot.records.closed():
                raise InputError(f"{month} is still open, and only a final statement is mailed. Close it first.")
        mailer = StatementMailer(self._store, self._apply_settings(), server, self._clock.now_ms())
        statement = self._ask(StatementQuery(month))
        return mailer.send(statement, lambda: self._ask(WorkloadCostsQuery(month)), self._progress)

    def _mail_server(self) -> "MailServer":
        """Returns the server to mail statements through, or raises if the settings lack it or any address."""
        from gpuledger.schedule.context import open_mail_server

        settings = self._settings
        if not settings.schedule.mail:
            raise InputError(
                "No mail server is named. Add [schedule.mail], with host and from, and give the settings file: "
                "the ledger does not store that section."
            )
        if not any(rule.email for rule in settings.team):
            raise InputError(
                "No team has an address. Add a column `email` to the team table, or `email` to a [[team]]."
            )
        return open_mail_server(settings.schedule.mail, self._file.absolute().parent if self._file else Path())
