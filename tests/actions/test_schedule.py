"""Policies on the schedule, with a real Prometheus, mail server and webhook. Only the lever is a stand-in."""

import json
import re
import time

import numpy as np
import pytest
from typer.testing import CliRunner

import gpuledger
from gpuledger.cli import app
from gpuledger.model.settings.schema import Settings
from gpuledger.model.settings.sections.schedule import Mail, Schedule
from gpuledger.schedule.addresses import address_of_user
from gpuledger.simulator import Series
from tests.actions.stand_ins import POLICY, Switches, idle
from tests.scenario import H100, HOUR, MINUTE, START, Recording, stop_clock, unix
from tests.schedule.helpers import by_name, one_round, running, stored_bytes, until, webhook
from tests.schedule.test_statement_mail import mailbox  # noqa: F401 - a fixture
from tests.testbed import prometheus

# The recording begins at a whole hour, a few hours ago.
ZERO = int(time.time() // HOUR * HOUR - 4 * HOUR - START.timestamp())


def notebooks(start, end):
    """`back` works again from its 65th minute on, and `bare` has no user."""
    recording = Recording()
    for card, name in enumerate(("nb", "back", "bare")):
        user = {"hub_jupyter_org_username": "ann"} if name != "bare" else None
        recording.pod(f"lab/{name}", start, end, labels=user)
        idle(
            recording,
            card,
            start,
            end,
            f"lab/{name}",
            lambda at, name=name: 90 * (name == "back" and at - start >= 3900),
        )
    return recording


def series_of(recording):
    samples = {}
    for name, value, at_ms in map(str.split, (line.replace(H100, "H100") for line in recording.lines)):
        samples.setdefault(name, []).append((int(at_ms), float(value)))
    for name, own in samples.items():
        labels = {"__name__": name.partition("{")[0], **dict(re.findall(r'(\w+)="(.*?)"', name))}
        yield Series(labels, *map(np.array, zip(*own, strict=True)))


@pytest.fixture
def hook(monkeypatch):
    with webhook() as hook:
        monkeypatch.setenv("HOOK", hook.url + "/lab")
        yield hook


def settings_of(box, more=""):
    mail = box.settings.replace(" }", ', user_domains = ["example.org"] }')
    receiver = '[[notify]]\nkind = "slack"\nteam = "l*"\nurl_env = "HOOK"\nevents = ["action"]\n'
    limits = 'actions = { service_url = "https://gpus.example.org/", max_fleet_ratio = 1 }\n'
    return mail + limits + receiver + POLICY + more


def test_the_last_check_reads_what_the_schedule_leaves_to_settle(books, mailbox, hook, use_lever, tmp_path):  # noqa: F811
    use_lever(lever := Switches())
    with prometheus(tmp_path / "prometheus") as server:
        server.load(series_of(notebooks(ZERO, ZERO + 2 * HOUR)))
        books.configure(settings_of(mailbox, f'[[source]]\nurl = "{server.url}"\n'))
        stop_clock(unix(ZERO + 50 * MINUTE))
        assert one_round(books)["actions"].state == "ok"
        assert mailbox.recipients == ["ann@example.org"] * 2 and len(hook.taken) == 1
        # The round reads up to minute 55, so by the ledger all three are idle.
        stop_clock(unix(ZERO + 70 * MINUTE))
        steps = {one.subject: one.step for one in books.ledger.act(apply=True).actions}
    assert steps == {"lab/nb": "act", "lab/bare": "act", "lab/back": "cancel"}
    assert sorted(lever.applied) == ["bare", "nb"]
    assert mailbox.taken[0][1]["Subject"].startswith("gpuledger: A policy warns about lab/")
    key = re.search(r"https://gpus.example.org/snooze\?key=(\S+)", mailbox.taken[0][1].get_content())[1]
    assert key.partition(".")[2].encode() not in stored_bytes(books)
    assert books.ledger.verify(deep=True).ok


def idle_for_half_an_hour(books, box, use_lever):
    use_lever(lever := Switches())
    stop_clock(unix(30 * MINUTE))
    books.configure(settings_of(box)).ingest(notebooks(0, 30 * MINUTE))
    return lever


def test_the_team_is_warned_if_the_user_cannot_be(books, mailbox, hook, use_lever):  # noqa: F811
    idle_for_half_an_hour(books, mailbox, use_lever)
    mailbox.refusing.add("ann@example.org")
    hook.status = 500
    task = one_round(books)["actions"]
    assert task.state == "failing" and "slack for l*" in task.last_error
    assert {case.stage for case in books.ledger.action_log().actions} == {"noticed"}
    hook.status = 200
    with running(books.ledger):
        until(lambda: {case.stage for case in books.ledger.action_log().actions} == {"warned"})
        with pytest.raises(gpuledger.InputError, match="Another process"):
            books.ledger.act(apply=True)
    assert len(hook.taken) == 3


@pytest.mark.parametrize("mistake", ["a file with an error", "another file"])
def test_nothing_is_done_after_an_edit_that_missed_the_service(books, mailbox, hook, use_lever, tmp_path, mistake):  # noqa: F811
    lever = idle_for_half_an_hour(books, mailbox, use_lever)
    one_round(books)
    stop_clock(unix(50 * MINUTE))
    books.ingest(notebooks(0, 50 * MINUTE))
    service, good = books.ledger, books.config.read_text()
    service.apply()
    service._apply_settings_once()
    if mistake == "another file":
        (other := tmp_path / "other.toml").write_text(good.replace("enforce = true", "enforce = false"))
        gpuledger.Ledger(books.path, config=other).apply()
    else:
        books.configure(good.replace("enforce = true", "enforce = False"))
    with running(service) as run:
        until(lambda: "settings are in doubt" in (by_name(run.status())["actions"].last_error or ""))
    assert lever.applied == []
    one_round(books.configure(good))
    assert sorted(lever.applied) == ["back", "bare", "nb"]


def test_the_commands(books, mailbox, hook, use_lever):  # noqa: F811
    def run(*words):
        done = CliRunner().invoke(app, ["act", *words, "--ledger", str(books.path), "--config", str(books.config)])
        assert done.exit_code == 0, (done.output, done.exception)
        return done.stdout

    lever = idle_for_half_an_hour(books, mailbox, use_lever)
    assert run().count("would warn") == 3 and mailbox.taken == []
    ids = {one["subject"]: one["id"] for one in json.loads(run("--apply", "--format", "json"))["actions"]}
    assert "The action is due at 2026-11-02 01:05" in run("snooze", ids["lab/back"], "--for", "15m")
    stop_clock(unix(50 * MINUTE))
    books.ingest(notebooks(0, 50 * MINUTE))
    run("--apply")
    assert f"`gpuledger act undo {ids['lab/nb']}` will start it." in run("log", ids["lab/nb"])
    run("undo", ids["lab/nb"], "--reason", "She needs it")
    assert [*lever.off] == ["bare"] and "undone" in run("log", "--where", "user=ann")
    assert run("log", "--format", "csv", "--month", "2026-10").count("\n") == 1
    assert "had not tripped" in run("reset", "--reason", "Test")
    early = CliRunner().invoke(app, ["act", "--ledger", str(books.path), "undo", ids["lab/bare"]])
    assert "after `undo`" in str(early.exception)


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (('match = { namespace = "lab" }', ""), "fits everything"),
        (('"lab"', '["lab", "*"]'), "fits everything"),
        (("40m", "20m"), "before its warning"),
        (('warn_after = "20m"', ""), "warn_after, which is 2h"),
        (("enforce", "exempt = [{}]\nenforce"), "empty table"),
        (("enforce", 'exempt = [{ usr = "ann" }]\nenforce'), "Did you mean 'user'"),
        (("true\n", "true\n" + POLICY), "also that of policy"),
    ],
)
def test_a_policy_is_refused(books, change, problem):
    with pytest.raises(gpuledger.InputError, match=problem):
        books.configure(POLICY.replace(*change)).ledger.act()


def test_a_user_is_mailed_only_within_the_sites_domains():
    mail = Mail(host="h", sender="g@a.org", user_domains=("a.org", "B.org"), user_addresses={"cy": "cy@else.org"})
    known = {"ann": "ann@a.org", "bo@b.org": "bo@b.org", "cy": "cy@else.org"}
    for user in (*known, None, "eve@else.org", "eve%else.org", "eve@else.org,ann@a.org", "ann\nBcc: eve"):
        assert address_of_user(Settings(schedule=Schedule(mail=mail)), user) == known.get(user)
