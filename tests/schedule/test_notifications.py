"""Webhooks go to a stand-in. Alertmanager and the mail server are real."""

import email
import email.policy
import logging
import ssl
from contextlib import contextmanager
from datetime import UTC, datetime

import httpx
import pytest
import trustme
from aiosmtpd.controller import Controller
from aiosmtpd.smtp import AuthResult

import gpuledger
from gpuledger.api.schedule import PeriodicRun
from tests.scenario import DAY, HOUR, Recording, job_table
from tests.schedule.helpers import one_round, stored_bytes, webhook
from tests.testbed.servers import _free_address, _running, require

EIGHTY_FIVE_HOURS = "1,vision,8.5,0,10"
RATE = '[[rate]]\nper_gpu_hour = "1"\n'
BUDGETS = RATE + '[[budget]]\nteam = "*"\namount = "100"\n'


@pytest.fixture
def hook(books, set_clock):
    set_clock(12 * HOUR)
    with webhook() as hook:
        for name in ("vision", "nlp", "fleet", "all"):
            (books.folder / name).write_text(f"{hook.url}/{name}\n")
        yield hook


def slack(name, team="", more=""):
    return f'[[notify]]\nkind = "slack"\nurl_file = "{name}"\n' + f'team = "{team}"\n' * bool(team) + more + "\n"


EACH_ITS_OWN = slack("vision", "vision") + slack("nlp", "nlp") + slack("fleet")


def test_a_budget_is_told_to_its_team_alone_once_for_each_threshold(books, hook):
    of_the_fleet = '[[budget]]\nname = "nlp"\namount = "90"\nthresholds = [1.0]\n'
    books.configure(BUDGETS + of_the_fleet + EACH_ITS_OWN).ingest(job_table(EIGHTY_FIVE_HOURS, "2,nlp,2,0,5"))
    one_round(books)
    one_round(books)
    (text,) = hook.texts("/vision")
    assert "vision has spent $85.00 of $100.00, and so has reached 80%." in text and "nlp" not in text
    assert ["$95.00 of $90.00" in text for text in hook.texts("/fleet")] == [True]
    assert hook.texts("/nlp") == []
    books.ingest(job_table("3,vision,4,0,5"))
    one_round(books)
    assert "reached 100%" in hook.texts("/vision")[1] and len(hook.taken) == 3


def test_a_failed_delivery_waits_even_past_its_month_and_shows_no_secret(books, hook, set_clock, caplog):
    caplog.set_level(logging.INFO)
    (books.folder / "vision").write_text(f"{hook.url}/hunter2")
    books.configure(BUDGETS + slack("vision", "vision") + slack("missing", "nlp")).ingest(job_table(EIGHTY_FIVE_HOURS))
    hook.status = 500
    tasks = one_round(books)
    assert "answered 500" in tasks["slack for vision"].last_error
    assert "Cannot read" in tasks["slack for nlp"].last_error
    hook.status = 200
    set_clock(40 * DAY)
    assert one_round(books)["slack for vision"].state == "ok"
    one_round(books)
    assert ["reached 80%" in text for text in hook.texts("/hunter2")] == [True]
    assert "answered 500" in caplog.text
    assert b"hunter2" not in stored_bytes(books) + (caplog.text + repr(tasks)).encode()


def test_a_notification_that_cannot_be_worked_out_holds_back_no_other(books, hook, monkeypatch):
    monkeypatch.setattr(gpuledger.Ledger, "waste", lambda *_: {}["hunter2"])
    books.configure(BUDGETS + slack("vision", "vision")).ingest(job_table(EIGHTY_FIVE_HOURS))
    assert one_round(books)["slack for vision"].last_error.startswith("A fault in gpuledger (KeyError).")
    assert len(hook.texts("/vision")) == 1


def test_only_statements_that_are_closed_from_now_on_are_told(books, hook, set_clock):
    set_clock(70 * DAY)
    books.configure(RATE + EACH_ITS_OWN).ingest(job_table("1,vision,1,0,5", "2,vision,2,720,725", "3,nlp,3,720,725"))
    assert books.ledger.close("2026-11", force="a test").outcome == "closed"
    one_round(books)
    assert hook.taken == []
    assert books.ledger.close("2026-12", force="a test").outcome == "closed"
    one_round(books)
    one_round(books)
    for path, total in (("/vision", "$10.00"), ("/nlp", "$15.00"), ("/fleet", "$25.00")):
        (text,) = hook.texts(path)
        assert f"for 2026-12 is closed. It comes to {total}." in text and text.count("$") == 1


def test_waste_is_one_short_message_and_is_not_told_again_as_it_grows(books, hook, set_clock):
    def idle(start, end):
        recording = Recording().gpu("n", start, end, "nlp/small", util=0, step=240)
        for card in range(24):
            recording.gpu(card, start, end, f"vision/book-{card // 2}", util=0, step=240)
        return recording

    books.configure(RATE + slack("vision", "vision") + slack("nlp", "nlp")).ingest(idle(0, 5 * HOUR))
    one_round(books)
    (text,) = hook.texts("/vision")
    assert text.count("In the last day: 10.0 GPU-hours, worth $10.00.") == 10 and "And 2 smaller findings" in text
    # Its five GPU-hours are under the eight that are worth a message.
    assert hook.texts("/nlp") == [] and "small " not in text
    books.ingest(idle(5 * HOUR, 9 * HOUR))
    set_clock(14 * HOUR)
    one_round(books)
    assert len(hook.texts("/vision")) == 1
    assert ["nlp/small held" in text for text in hook.texts("/nlp")] == [True]


def test_names_stay_text_in_a_webhook(books, hook):
    books.configure(BUDGETS + slack("all", "*")).ingest(job_table("1,<!channel> @all [a](b) r&d,8.5,0,10"))
    one_round(books)
    ((_, body),) = hook.taken
    assert "&lt;!channel&gt; @\u200ball [a]\u200b(b) r&amp;d has spent" in body["text"]
    assert "<" not in body["text"] and body["mrkdwn"] is False


def test_alertmanager_takes_each_teams_alert(books, tmp_path):
    require("prometheus-alertmanager")
    address, config = _free_address(), tmp_path / "alertmanager.yml"
    config.write_text("route: {receiver: nobody}\nreceivers: [{name: nobody}]\n")
    command = ["prometheus-alertmanager", f"--config.file={config}", f"--storage.path={tmp_path / 'alerts'}"]
    command += [f"--web.listen-address={address}", "--cluster.listen-address="]
    now = datetime.now(UTC)
    times = f"{now:%Y-%m}-01T00:00:00,{now:%Y-%m}-01T01:00:00"
    notify = f'[[notify]]\nkind = "alertmanager"\nteam = "*"\nurl = "http://{address}"\nevents = ["budget"]\n'
    books.configure(f'[schedule]\nlink = "https://gpus.example.org"\n{BUDGETS}{notify}')
    books.ingest(Recording(["job,team,gpus,start,end", f"1,vision,120,{times}", f"2,nlp,90,{times}"]))
    assert "Cannot reach Alertmanager" in one_round(books)["alertmanager for *"].last_error
    with _running(command, tmp_path, address, "Listening on"):
        assert one_round(books)["alertmanager for *"].state == "ok"
        alerts = httpx.get(f"http://{address}/api/v2/alerts", trust_env=False).json()
    passed = [alert for alert in alerts if alert["labels"]["alertname"] == "GpuledgerBudgetThreshold"]
    assert {one["labels"]["team"]: one["labels"]["severity"] for one in passed} == {
        "vision": "critical",
        "nlp": "warning",
    }
    assert all(alert["generatorURL"] == "https://gpus.example.org" for alert in passed)


def test_an_alert_is_kept_firing_while_its_cause_stands(books, hook, set_clock):
    notify = f'[[notify]]\nkind = "alertmanager"\nteam = "*"\nurl = "{hook.url}"\nevents = ["budget"]\n'
    books.configure(BUDGETS + notify).ingest(job_table(EIGHTY_FIVE_HOURS))

    def posted_at(hour):
        set_clock(hour * HOUR)
        hook.taken.clear()
        one_round(books)
        alerts = [alert for _, body in hook.taken for alert in body]
        return [alert for alert in alerts if alert["labels"]["alertname"] == "GpuledgerBudgetThreshold"]

    (first,), (later,) = posted_at(12), posted_at(15)
    assert later["labels"] == first["labels"]
    assert (first["endsAt"][11:16], later["endsAt"][11:16]) == ("13:00", "16:00")
    books.configure(BUDGETS.replace("100", "1000000") + notify)
    assert posted_at(16) == []


@contextmanager
def mail_server(folder, security):
    """Yields its settings, and the envelopes that it has taken."""
    taken, authority, tls = [], trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(folder / "ca.pem")

    class Mailbox:
        async def handle_RCPT(self, server, session, envelope, address, options):
            if address.startswith("gone@") or (security != "none" and not session.authenticated):
                return "550 Refused"
            envelope.rcpt_tos.append(address)
            return "250 OK"

        async def handle_DATA(self, server, session, envelope):
            taken.append(envelope)
            return "250 OK"

    def log_in(server, session, envelope, mechanism, given):
        return AuthResult(success=tuple(given) == (b"ledger", b"hunter2"), handled=False)

    port = int(_free_address().partition(":")[2])
    options = {"starttls": {"tls_context": tls}, "tls": {"ssl_context": tls, "auth_require_tls": False}, "none": {}}
    own = {"server_hostname": "localhost", "authenticator": log_in, "ready_timeout": 60}
    controller = Controller(Mailbox(), "127.0.0.1", port, **own, **options[security])
    controller.start()
    try:
        login = 'user = "ledger"\npassword_env = "MAIL_PASSWORD"\n'
        yield f'[schedule.mail]\nhost = "127.0.0.1"\nport = {port}\nfrom = "gpus@example.org"\n{login}', taken
    finally:
        controller.stop()


MAIL = '[[notify]]\nkind = "mail"\nteam = "*"\nto = ["lead@example.org", "gone@example.org"]\n'


@pytest.mark.filterwarnings("ignore:Session.login_data")
@pytest.mark.parametrize("security", ["starttls", "tls"])
def test_mail_needs_trust_and_a_login_and_keeps_names_out_of_its_headers(books, set_clock, monkeypatch, security):
    set_clock(12 * HOUR)
    with mail_server(books.folder, security) as (server, taken):
        settings = f'{BUDGETS}{MAIL}{server}security = "{security}"\n'
        books.configure(settings).ingest(job_table('1,"é\nBcc: x@example.org =?utf-8?q?=0A?=",8.5,0,10'))
        monkeypatch.setenv("MAIL_PASSWORD", "wrong")
        assert "CERTIFICATE_VERIFY_FAILED" in one_round(books)["mail for *"].last_error
        books.configure(settings + 'ca_file = "ca.pem"')
        assert "refused the login" in one_round(books)["mail for *"].last_error
        monkeypatch.setenv("MAIL_PASSWORD", "hunter2")
        assert [finding.subject for finding in one_round(books)["mail for *"].findings] == ["gone@example.org"]
        one_round(books)
    (envelope,) = taken
    message = email.message_from_bytes(envelope.content, policy=email.policy.default)
    assert envelope.rcpt_tos == ["lead@example.org"] and "Bcc" not in message
    assert message["Subject"] == "gpuledger: 1 notice for é Bcc: x@example.org = ?utf-8?q?=0A?= (budget)"
    assert "has spent $85.00 of $100.00" in message.get_content()


def test_mail_is_not_sent_in_the_clear_when_the_server_has_no_starttls(books, monkeypatch):
    monkeypatch.setenv("MAIL_PASSWORD", "hunter2")
    with mail_server(books.folder, "none") as (server, taken):
        (task,) = PeriodicRun(books.configure(MAIL + server).ledger).send_tests().tasks
    assert "STARTTLS" in task.last_error and taken == []


def test_the_command_tests_receivers_runs_a_round_and_shows_it(books, hook, run):
    flags = "--ledger", books.path, "--config", books.configure(slack("vision", "vision")).config
    assert "slack for vision" in run("schedule", "--test-notify", *flags).stdout
    assert "This is a test" in hook.texts("/vision")[0]
    (books.folder / "vision").unlink()
    run("schedule", "--run", *flags, expect=1)
    assert '"state": "failing"' in run("schedule", "--format", "json", *flags, expect=1).stdout


def test_a_receiver_for_every_team_hears_of_budgets_that_have_only_a_match(books, hook):
    budgets = '[[budget]]\nname = "big"\namount = "90"\nmatch = { cluster = "def*" }\n[[budget]]\namount = "91"\n'
    books.configure(RATE + budgets + EACH_ITS_OWN + slack("all", "*")).ingest(job_table(EIGHTY_FIVE_HOURS))
    one_round(books)
    (of_all,), (of_fleet,) = hook.texts("/all"), hook.texts("/fleet")
    assert "of $90.00" in of_all and "of $91.00" not in of_all
    assert "of $90.00" in of_fleet and "of $91.00" in of_fleet and hook.texts("/vision") == []


def test_a_notice_about_no_team_has_no_prefix_among_those_of_teams(books, hook):
    budget = '[[budget]]\nname = "big"\namount = "90"\nmatch = { cluster = "def*" }\n'
    one_round(books.configure(BUDGETS + budget + slack("all", "*")).ingest(job_table(EIGHTY_FIVE_HOURS)))
    (text,) = hook.texts("/all")
    assert "\n- big has spent" in text and "\n- vision: " in text


IDLE_JOBS = job_table(
    *(f"job-of-{user or 'nobody'},vision,1,0,10,0,{user}" for user in ("gone", "ann", "bob", "eve@elsewhere.org", "")),
    more="utilization,user",
)


def test_each_user_is_mailed_their_own_waste_once(books, set_clock):
    set_clock(12 * HOUR)
    with mail_server(books.folder, "none") as (server, taken):
        mail = server.partition("user =")[0] + 'security = "none"\nuser_domains = ["example.org"]\n'
        books.configure(f'[[notify]]\nkind = "mail"\nteam = "*"\nto_users = true\n{mail}').ingest(IDLE_JOBS)
        assert [finding.subject for finding in one_round(books)["mail for *"].findings] == ["gone@example.org"]
        one_round(books)
    assert [envelope.rcpt_tos for envelope in taken] == [["ann@example.org"], ["bob@example.org"]]
    assert b"job-of-ann" in taken[0].content and taken[0].content.count(b"job-of-") == 1


def test_accepted_waste_is_not_told(books, hook):
    books.configure(slack("vision", "vision")).ingest(IDLE_JOBS)
    of_ann = next(finding for finding in books.ledger.waste().findings if finding.user == "ann")
    books.ledger.accept_waste(of_ann.id, until="2026-12-01", reason="A benchmark of idle power")
    one_round(books)
    (text,) = hook.texts("/vision")
    assert "job-of-bob" in text and "job-of-ann" not in text
