import re

from gpuledger import Period
from tests.scenario import DAY, HOUR, Recording, job_table, stop_clock, unix
from tests.schedule.test_statement_mail import mailbox, october  # noqa: F401 - a fixture
from tests.web.conftest import CLOSED, Served, serving
from tests.web.forms.test_steps import logged, totals
from tests.web.forms.visitor import visiting


def test_a_month_that_fails_a_check_is_closed_only_with_a_reason(office):
    office.books.ingest(job_table("now,vision,3,0,1"))
    form = office.open("/forms/close", month="2026-11")
    assert "2026-11 has not ended." in form.text and "A check fails" in form.submit().hints["force"]
    assert form.submit(force="Year end").confirm().effect == [("vision", "$20.00", "-$14.00", "$6.00")]
    statement = office.ledger.statement("2026-11")
    assert (statement.status, statement.forced_reason, statement.closed_by[:3]) == ("closed", "Year end", "ops")
    assert "closed already" in form.submit(force="Again").text


def test_repricing_must_be_accepted_by_itself(office):
    office.open("/forms/close").submit().confirm()
    office.books.configure('[[rate]]\nper_gpu_hour = "3"\n').ingest(job_table("now,vision,1,0,1"))
    office.books.ledger.apply()
    stop_clock(unix(31 * DAY))
    form = office.open("/forms/close")
    assert "net $15.00" in form.text and [*form.submit().hints] == ["accept_repricing"]
    assert form.submit(accept_repricing="yes").confirm().headline == "Done: close November 2026 at $18.00"


def test_a_job_is_reassigned_and_given_back(office):
    form = office.open("/forms/reassign", workload="bert", team="nlp")
    assert [*form.submit(reason="x").hints] == ["payer"]
    assert [*form.submit(reason="x", refund="yes", since="2026-10-30", through="2026-10-28").hints] == ["through"]
    preview = form.submit(payer="vision", reason="Wrong account")
    assert preview.effect == [
        ("nlp, October 2026", "$10.00", "-$10.00", "$0.00"),
        ("vision, October 2026", "$0.00", "+$10.00", "$10.00"),
    ]
    assert totals(office) == {"nlp": "10.00", "vision": "20.00"}
    preview.confirm()
    assert totals(office) == {"vision": "30.00"} and "moved to vision" in office.open("/admin").text
    office.open("/forms/undo-reassignment").submit(reason="It was right").confirm()
    # The job ran from 20:00 on the 28th, so that one day has four of its five hours.
    form.submit(refund="yes", since="2026-10-28", through="2026-10-28", reason="A bad node").confirm()
    assert (totals(office), logged(office)) == ({"nlp": "2.00", "vision": "20.00"}, [("ops", "reassign")] * 3)


def test_a_tokens_secret_is_shown_once_and_stored_nowhere(office):
    form = office.open("/forms/token")
    assert [*form.submit(name="ann", role="finance", holder="nlp").hints] == ["holder"]
    assert "Did you mean 'vision'?" in form.submit(name="ann", holder="visoin").text
    preview = form.submit(name="ann", holder="vision")
    assert "gpl_" not in preview.content and len(office.ledger.tokens()) == 3
    office.tokens["ann"] = secret = re.search(r"gpl_\w+", preview.confirm().text)[0]
    reloaded = preview.confirm()
    assert "shown once" in reloaded.text and "gpl_" not in reloaded.content and len(office.ledger.tokens()) == 4
    assert not [path for path in office.path.rglob("*") if path.is_file() and secret.encode() in path.read_bytes()]
    assert office.get("ann", "me")["teams"] == ["vision"]
    office.open("/forms/revoke-token", id=secret.split("_")[1]).submit().confirm()
    office.get("ann", "me", 401)
    assert [(one.user[:3], one.detail) for one in office.ledger.log()[-2:]] == [
        ("ops", f"{done} the token 'ann' for team vision") for done in ("made", "revoked")
    ]


def test_breaks_and_waste_are_accepted_and_opened_again(own_site):
    month = Period(month=CLOSED)
    with own_site() as site, visiting(site, "admin") as visit:

        def follow(page, form):
            return visit(re.search(rf'href="(/forms/{form}[^"]*)"', visit(page).content)[1].replace("&amp;", "&"))

        at_stake = f"${site.ledger.reconcile(month).at_stake_cost:,}"
        preview = follow(f"/reconciliation?month={CLOSED}", "accept-breaks").submit(reason="A short test")
        assert preview.effect[0][1:] == (at_stake, f"-{at_stake}", "$0.00")
        assert f"month={CLOSED}" in str(preview.confirm().response.url)
        assert site.ledger.reconcile(month).breaks[0].acceptance.user.startswith("ops ")
        follow(f"/reconciliation?month={CLOSED}", "reopen-break").submit(reason="It was no test").confirm()
        assert site.ledger.reconcile(month).open_breaks == 1

        until = f"{int(CLOSED[:4]) + 1}{CLOSED[4:]}-01"
        follow(f"/waste?month={CLOSED}", "accept-waste").submit(until=until, reason="On standby").confirm()
        assert [one.acceptance.reason for one in site.ledger.waste(month).accepted] == ["On standby"]
        follow(f"/waste?month={CLOSED}", "reopen-waste").submit(reason="No longer").confirm()
        assert site.ledger.waste(month).accepted == []


def test_mail_that_failed_is_sent_by_trying_again(books, mailbox):  # noqa: F811
    ledger = october(books, mailbox)
    ledger.close("2026-10")
    tokens = {"admin": ledger.create_token(admin=True)[1]}
    with serving(ledger) as url, visiting(Served(books, tokens, url), "admin") as visit:
        preview = visit("/forms/mail").submit()
        assert (preview.headline, mailbox.recipients) == ("Mail 2 statements of October 2026?", [])
        mailbox.refusing = {"cy@example.org"}
        assert "Not all of the mail went out" in preview.confirm().hints[None]
        mailbox.refusing = set()
        assert [preview.confirm().headline[:5] for _ in range(2)] == ["Done:"] * 2
    assert mailbox.recipients == ["ann@example.org", "bo@example.org", "cy@example.org"]


def test_a_repair_ends_the_faults_before_it(office):
    recording = Recording().gpu(0, 0, HOUR, "nlp/bert")
    labels = {"UUID": "GPU-0", "Hostname": "n1", "gpu": "0"}
    office.books.ingest(recording.series("DCGM_FI_DEV_XID_ERRORS", labels, lambda at: 79 * (at > HOUR - 120), 0, HOUR))
    assert office.open("/hardware").headline == "1 of 1 node is not fit for work"
    form = office.open("/forms/repair", nodes="n1")
    assert "Did you mean 'n1'?" in form.submit(nodes="n11", reason="Reseated").hints["nodes"]
    assert "it ends 0 open faults" in form.submit(reason="Reseated", at="2026-11-01T10:00").text
    preview = form.submit(reason="Reseated")
    assert "it ends 1 open fault" in preview.text and office.ledger.faults(open_only=True).nodes
    assert preview.confirm().headline == preview.confirm().headline == "Done: record the repair of n1"
    assert office.open("/hardware").headline == "No critical fault is known"
    assert logged(office) == [("ops", "repair")] and office.ledger.verify(deep=True).findings == []


def test_a_refund_that_is_due_is_not_forgotten_at_the_close_or_after_it(office):
    # The card fails after an hour of work in October, and the pod ends with it.
    start, end = -3 * DAY, -3 * DAY + HOUR
    recording = Recording().gpu(0, start, end, "nlp/bert").gpu(0, end, end + HOUR, util=0)
    labels = {"UUID": "GPU-0", "Hostname": "n1", "gpu": "0"}
    recording.series("DCGM_FI_DEV_XID_ERRORS", labels, lambda at: 79 * (at > end - 120), start, end + HOUR)
    office.books.ingest(recording)
    preview = office.open("/forms/close").submit(force="Its telemetry has a gap")
    assert "Refunds of $2.00 for faulty hardware are due" in preview.text
    preview.confirm()
    assert "$2.00 is still due for work on faulty hardware in October 2026" in office.open("/admin").text
    office.open("/forms/refunds", of="2026-10").submit().confirm()
    assert "still due" not in office.open("/admin").text
