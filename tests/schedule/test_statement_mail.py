import email
import io
from concurrent.futures import ThreadPoolExecutor
from email import policy

import openpyxl
import pytest
from aiosmtpd.controller import Controller

from gpuledger import InputError
from tests.books.months import RATE, jobs
from tests.scenario import job_table
from tests.testbed.servers import _free_address

TEAMS = "team,account,email\nvision,v,ann@example.org; bo@example.org\nnlp,n,cy@example.org\nquiet,q,\n"


class Mailbox:
    """An SMTP server on loopback, which refuses the addresses in `refusing`."""

    def __init__(self):
        self.port, self.refusing, self.taken = int(_free_address().partition(":")[2]), set(), []
        self.controller = Controller(self, "127.0.0.1", self.port, server_hostname="localhost", ready_timeout=60)

    async def handle_RCPT(self, server, session, envelope, address, options):
        if address in self.refusing:
            return "450 Try later"
        envelope.rcpt_tos.append(address)
        return "250 OK"

    async def handle_DATA(self, server, session, envelope):
        self.taken.append((envelope.rcpt_tos, email.message_from_bytes(envelope.content, policy=policy.default)))
        return "250 OK"

    @property
    def settings(self):
        return (
            f'schedule.mail = {{ host = "127.0.0.1", port = {self.port}, security = "none", from = "g@example.org" }}\n'
        )

    @property
    def recipients(self):
        return sorted(address for addresses, _ in self.taken for address in addresses)


@pytest.fixture
def mailbox():
    box = Mailbox()
    box.controller.start()
    yield box
    box.controller.stop()


def october(books, mailbox):
    (books.folder / "teams.csv").write_text(TEAMS)
    books.configure(RATE + mailbox.settings + 'team = [{ csv = "teams.csv" }]')
    rows = ("resnet,x,1,-100,-90,v", "bert,x,1,-100,-95,n", "other,x,1,-100,-99,q")
    return books.ingest(job_table(*rows, more="account")).ledger


def outcomes(mailing):
    return {row.address or row.team: row.outcome for row in mailing.rows}


def test_each_team_gets_its_own_statement_once(books, mailbox):
    ledger = october(books, mailbox)
    assert ledger.close("2026-10", mail=True, dry_run=True).mailing is None
    mailing = ledger.close("2026-10", mail=True).mailing
    assert [row.outcome for row in mailing.rows] == ["sent", "no_address", "sent", "sent"]
    assert [finding.code for finding in mailing.findings] == ["no_address"]
    to, message = mailbox.taken[1]
    assert (to, message["Subject"]) == (
        ["ann@example.org", "bo@example.org"],
        "GPU statement GPU-2026-10-003: vision, October 2026",
    )
    assert "comes to $20.00" in message.get_body(["plain"]).get_content()
    page, workbook = (part.get_content() for part in message.iter_attachments())
    cells = str([list(sheet.values) for sheet in openpyxl.load_workbook(io.BytesIO(workbook))])
    assert all("resnet" in text and "bert" not in text and "nlp" not in text for text in (page, cells))
    again = ledger.close("2026-10", mail=True)
    assert (again.outcome, {*outcomes(again.mailing).values()}) == ("already_closed", {"already_sent", "no_address"})
    assert len(mailbox.taken) == len([entry for entry in ledger.log() if entry.action == "mail"]) == 2


def test_a_refused_address_is_tried_again_alone(books, mailbox, run):
    october(books, mailbox)
    command = "close", "2026-10", "--mail", "--ledger", books.path, "--config", books.config
    mailbox.refusing = {"cy@example.org", "bo@example.org"}
    assert "1 sent, 2 failed" in run(*command, expect=1).stdout
    mailbox.refusing = set()
    assert "2 sent, 1 sent before" in run(*command).stdout
    assert mailbox.recipients == ["ann@example.org", "bo@example.org", "cy@example.org"]


def test_a_server_that_is_down_leaves_the_month_closed_and_the_mail_for_the_next_try(books):
    mailbox = Mailbox()
    closing = october(books, mailbox).close("2026-10", mail=True)
    assert (closing.outcome, {*outcomes(closing.mailing).values()}) == ("closed", {"failed", "no_address"})
    assert [finding.code for finding in closing.mailing.findings] == ["mail_failed", "no_address"]
    mailbox.controller.start()
    try:
        with ThreadPoolExecutor() as threads:
            mailings = list(threads.map(lambda _: books.ledger.mail_statements("2026-10"), range(2)))
    finally:
        mailbox.controller.stop()
    assert not any(mailing.has_failed for mailing in mailings)
    assert mailbox.recipients == ["ann@example.org", "bo@example.org", "cy@example.org"]


def test_a_teams_name_adds_no_header(books, mailbox):
    rule = 'team = [{ name = "é\\nBcc: x@example.org", match = { team = "a" }, email = ["ann@example.org"] }]'
    books.configure(RATE + mailbox.settings + rule).ingest(jobs("1 a 1 10-05 1")).ledger.close("2026-10", mail=True)
    ((to, message),) = mailbox.taken
    assert (to, message["Bcc"]) == (["ann@example.org"], None)


def test_what_is_missing_is_said_before_the_close(books, mailbox):
    books.configure(RATE).ingest(jobs("1 a 1 10-05 1"))
    for settings, says in ((RATE, "No mail server"), (RATE + mailbox.settings, "No team has an address")):
        with pytest.raises(InputError, match=says):
            books.configure(settings).ledger.close("2026-10", mail=True)
    with pytest.raises(InputError, match="still open"):
        october(books, mailbox).mail_statements("2026-10")


def test_a_user_is_mailed_only_for_the_months_in_the_team(books, mailbox):
    october(books, mailbox)
    (books.folder / "teams.csv").write_text(
        "team,account,user,from,until,email\nvision,*,,,,\n"
        "vision,,gone,,2026-10-01,gone@example.org\nvision,,leaver,,2026-10-02,leaver@example.org\n"
        "vision,,next,2026-11-01,,next@example.org\nvision,old-grant,,,2026-01-01,head@example.org\n"
    )
    books.ledger.close("2026-10", mail=True)
    assert mailbox.recipients == ["head@example.org", "leaver@example.org"]
