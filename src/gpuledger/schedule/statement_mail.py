"""Mails each team its own part of a closed statement. An address gets it once, and a failed send is tried again."""

import io
from collections.abc import Callable, Iterator, Sequence
from email.message import EmailMessage
from functools import cache

from gpuledger.books.exports.html.statement_page import file_stem, statement_html
from gpuledger.books.exports.workbook import write_workbook
from gpuledger.core import times
from gpuledger.core.actor import user_name
from gpuledger.core.findings import Finding, counted, some_of
from gpuledger.core.formatting import money, printable
from gpuledger.core.progress import Progress, quietly
from gpuledger.ledger.store import Snapshot, Store
from gpuledger.model.results.mailing import MailedStatement, Mailing
from gpuledger.model.results.statements import PLATFORM, Statement, describe_difference, split_by_team
from gpuledger.model.results.workload_costs import WorkloadCosts, split_workloads
from gpuledger.model.settings.overlaps import days_of
from gpuledger.model.settings.schema import Settings
from gpuledger.schedule.delivery import DeliveryError, MailRefused, MailServer, key_of

# A kind of state in the catalog. Each value is named by a month and a team, and lists the addresses that have the mail.
_MAILED = "mailed-statement"
# Many servers refuse a mail of 10 MB, and an attachment grows by a third on its way.
_LARGEST_WORKBOOK_BYTES = 5_000_000
_XLSX = "application", "vnd.openxmlformats-officedocument.spreadsheetml.sheet"


def addresses_by_team(settings: Settings, month: str) -> dict[str, list[str]]:
    """Returns each team's addresses for a month's statement. Those that differ only in letter case are one."""
    found: dict[str, dict[str, str]] = {}
    for rule in settings.team:
        # An address beside a user is that user's, who must not get the bills of a team before joining or after leaving.
        if "user" in rule.match and not times.within([days_of(rule)], [_days_of_month(month)]):
            continue
        for address in rule.email if rule.name else ():
            found.setdefault(rule.name or "", {}).setdefault(address.lower(), address)
    return {team: list(addresses.values()) for team, addresses in found.items()}


def _days_of_month(month: str) -> times.Interval:
    return times.first_day(month).toordinal(), times.first_day(times.month_after(month)).toordinal()


class StatementMailer:
    def __init__(self, store: Store, settings: Settings, server: MailServer, now_ms: int) -> None:
        self._store, self._server, self._now_ms = store, server, now_ms
        self._settings, self._link = settings, settings.schedule.link
        self._addresses: dict[str, list[str]] = {}
        self._findings: list[Finding] = []
        self._is_server_down = False

    def send(self, statement: Statement, read_workloads: Callable[[], WorkloadCosts], progress: Progress) -> Mailing:
        self._addresses = addresses_by_team(self._settings, statement.month)
        parts, rows = split_by_team(statement), list[MailedStatement]()
        workloads_of = cache(lambda: split_workloads(read_workloads(), parts))
        for done, (team, part) in enumerate(parts.items()):
            progress("Mailing statements", done / len(parts))
            if team in self._addresses:
                rows += self._send_to_team(part, lambda team=team: workloads_of()[team])  # type: ignore[misc]
            elif team != PLATFORM:
                rows.append(MailedStatement(team=team, address=None, outcome="no_address"))
        if lacking := [row.team for row in rows if row.outcome == "no_address"]:
            message = f"{some_of(lacking, 10)} got no statement, for lack of an address."
            remedy = "Give one in the team table's column `email`, or in the [[team]] rule, and mail the month again."
            self._findings.append(Finding("no_address", "warning", statement.month, message, remedy))
        return Mailing(month=statement.month, rows=rows, findings=self._findings)

    def _send_to_team(self, part: Statement, read_workloads: Callable[[], WorkloadCosts]) -> Iterator[MailedStatement]:
        team, sent = part.team or "", list[str]()
        with self._store.read() as snapshot:
            waiting = self._not_yet_mailed(snapshot, part)
        if waiting and not self._is_server_down:
            waiting, sent = self._send_once(part, read_workloads())
        for address in self._addresses[team]:
            if address in waiting:
                yield MailedStatement(team=team, address=address, outcome="sent" if address in sent else "failed")
            else:
                yield MailedStatement(team=team, address=address, outcome="already_sent")

    def _send_once(self, part: Statement, workloads: WorkloadCosts) -> tuple[list[str], list[str]]:
        """Mails a team's statement, and returns the addresses that lacked it and those of them that have it now."""
        team, message = part.team or "", self._compose(part, workloads)
        # The write lock is held while the server takes the mail, so that two runs at once do not both send it.
        with self._store.write() as transaction:
            waiting = self._not_yet_mailed(transaction, part)
            if sent := self._deliver(message, part, waiting) if waiting else []:
                mailed = [*_mailed_to(transaction, part), *(address.lower() for address in sent)]
                transaction.state.put(_MAILED, _state_name(part), mailed)
                detail = f"the statement of {team}, to {', '.join(sent)}"
                transaction.records.add_to_log(self._now_ms, user_name(), "mail", part.month, detail)
        return waiting, sent

    def _not_yet_mailed(self, snapshot: Snapshot, part: Statement) -> list[str]:
        mailed = _mailed_to(snapshot, part)
        return [address for address in self._addresses[part.team or ""] if address.lower() not in mailed]

    def _deliver(self, message: EmailMessage, part: Statement, to: Sequence[str]) -> list[str]:
        """Returns the addresses that the server took the mail for, and notes why it did not take the others."""
        remedy = "Mail the month again. Only those who lack their statement will get it."
        try:
            # Should a crash lose the record of a mail, its repeat has the same id, by which mailboxes drop it.
            refused = self._server.send(message, to, key_of(part.checksum, part.team, sorted(to)))
        except DeliveryError as error:
            # A server that cannot be reached would keep every other team waiting as long again.
            self._is_server_down = not isinstance(error, MailRefused)
            self._findings.append(Finding("mail_failed", "error", part.team or "", str(error), remedy))
            return []
        if refused:
            text = f"The mail server refused {some_of(refused, 10)}."
            self._findings.append(Finding("mail_failed", "error", part.team or "", text, remedy))
        return [address for address in to if address not in refused]

    def _compose(self, part: Statement, workloads: WorkloadCosts) -> EmailMessage:
        month, team, number = f"{times.first_day(part.month):%B %Y}", part.team or "", part.teams[0].number
        workbook = io.BytesIO()
        write_workbook(workbook, [part], [workloads], quietly)
        has_workbook = workbook.tell() <= _LARGEST_WORKBOOK_BYTES
        paragraphs = [
            f"The GPU statement of {team} for {month} comes to {money(part.total, part.currency)}.",
            describe_difference(part),
            "It is attached as a page to print, and as a spreadsheet with every workload."
            if has_workbook
            else f"It is attached. The spreadsheet of its {counted(len(workloads.rows), 'row')} is too large to mail.",
            self._link,
            part.issuer,
        ]
        message = self._server.compose(
            f"GPU statement {number}: {team}, {month}", "\n\n".join(map(printable, filter(None, paragraphs)))
        )
        stem = f"{part.month}-{file_stem(team)}"
        message.add_attachment(statement_html(part), "html", cte="base64", filename=f"{stem}.html")
        if has_workbook:
            message.add_attachment(workbook.getvalue(), *_XLSX, filename=f"{stem}.xlsx")
        return message


def _state_name(part: Statement) -> str:
    return f"{part.month} {key_of(part.team)}"


def _mailed_to(snapshot: Snapshot, part: Statement) -> list[str]:
    return snapshot.state.get(_MAILED, _state_name(part), list[str]) or []
