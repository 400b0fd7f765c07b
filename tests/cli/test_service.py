"""With --service, a command prints what it would print beside the ledger, or says why it cannot."""

import json
import subprocess
import sys

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from gpuledger import GpuLedgerError
from gpuledger.cli import app
from gpuledger.cli.service import client
from tests.actions.stand_ins import POLICY, Site, idle
from tests.analysis.inference import serving as inference
from tests.analysis.reliability.hardware import Node
from tests.scenario import HOUR, MINUTE, Books, Recording, stop_clock, unix
from tests.web.conftest import CLOSED, OPEN, Served, prepared, serving, site  # noqa: F401 - fixtures
from tests.web.people import RATE, books_of_people

ON_THE_FLEET = (
    "report --by team,label:app,day --where team!=nlp --sort held:asc --model active",
    f"report --month {CLOSED} --by workload --limit 2",
    f"departments --month {CLOSED} --statement",
    "job vision/worker",
    f"queue --from {CLOSED}-01 --to {CLOSED}-02 --by namespace",
    "waste --check held_idle,unheld_card",
    f"capacity --month {CLOSED} --headroom 0",
    "compare",
    "rates",
    "reconcile",
    f"statement {CLOSED}",
    f"statement {OPEN} --team nlp",
    f"changes --month {OPEN}",
    "explain --workload resnet",
    "explain {line}",
    f"budget --month {CLOSED}",
    "log",
)
ON_POLICIES = ("act", "act log", "act log {case}", "act saved", "inference --by model,team --api-price 0.15/0.60")
ON_HARDWARE = ("faults --open", "reliability", "certify credits")


def invoke(words, **environment):
    return CliRunner().invoke(app, words.split(), env=environment)


def ask(served, words, who="admin"):
    return invoke(words, GPULEDGER_SERVICE=served.url, GPULEDGER_TOKEN=served.tokens.get(who, who))


def assert_same(served, words):
    for form in ("table", "csv", "json"):
        local = invoke(f"{words} --format {form} --ledger {served.path} --config {served.config}")
        remote = ask(served, f"{words} --format {form}")
        assert local.stdout and local.exit_code in (0, 1), local.exception
        assert (remote.stdout, remote.stderr, remote.exit_code) == (local.stdout, local.stderr, local.exit_code), (
            remote.exception
        )


@pytest.fixture
def fleet(site):  # noqa: F811
    # Forecasts and lags go by the time, which has to be the same for both answers.
    stop_clock(site.ledger.log()[-1].at.timestamp() + 1)
    return site


@pytest.mark.parametrize("words", ON_THE_FLEET)
def test_a_command_prints_the_same(fleet, words):
    assert_same(fleet, words.format(line=fleet.ledger.statement(CLOSED).lines[0].id))


def test_policies_and_tokens_print_the_same_in_the_services_time_zone(tmp_path):
    models = inference.Site().replica("llm/pod", "m", input=100).calls("search", "m", input=25)
    books = Books(tmp_path / "books", f'timezone = "Asia/Tokyo"\n{inference.SPREAD}{POLICY}')
    engine = Site(books.ingest(models, idle(Recording(), "lab", 0, 30 * MINUTE, "lab/nb")))
    engine.round(30 * MINUTE)
    stop_clock(unix(31 * MINUTE))
    with serving(books.ledger) as url:
        served = Served(books, {"admin": books.ledger.create_token(admin=True)[1]}, url)
        for words in ON_POLICIES:
            assert_same(served, words.format(case=engine.cases[0].id))


def test_faults_print_the_same(books):
    node = Node().works(0, 0, HOUR, "lab/train").idles(0, HOUR, 2 * HOUR, "lab/train").xid(79, HOUR, 2 * HOUR)
    books.configure(RATE).ingest(node)
    stop_clock(unix(2 * HOUR))
    assert books.ledger.proposed_credits().rows
    with serving(books.ledger) as url:
        served = Served(books, {"admin": books.ledger.create_token(admin=True)[1]}, url)
        for words in ON_HARDWARE:
            assert_same(served, words)


def test_every_command_that_takes_a_service_is_compared():
    def takers(command, path):
        if any(parameter.name == "service" for parameter in command.params):
            yield path.strip()
        for name, inner in getattr(command, "commands", {}).items():
            yield from takers(inner, f"{path} {name}")

    offered, compared = list(takers(get_command(app), "")), (*ON_THE_FLEET, *ON_POLICIES, *ON_HARDWARE)
    assert [name for name in offered if not any(words.startswith(name) for words in compared)] == []
    assert "job" in offered


@pytest.mark.parametrize("words", ["report --by workload,day", "report --by workload --limit 5", "waste", "log"])
def test_a_long_list_is_fetched_to_its_end(fleet, monkeypatch, words):
    monkeypatch.setattr(client, "limits", type("SmallPages", (), {"PAGE_ROWS": 2}))
    assert_same(fleet, words)


def test_pages_from_before_and_after_an_ingest_are_not_joined(fleet, monkeypatch):
    pages = iter([({"rows": [1], "totals": 1}, True), ({"rows": [2], "totals": 2}, False)])
    monkeypatch.setattr(client.ServiceLedger, "_get", lambda *_: next(pages))
    assert "Ask again" in str(ask(fleet, "report").exception)


def test_a_user_on_a_login_node_asks_for_a_job_without_the_heavy_libraries(tmp_path):
    books = books_of_people(tmp_path / "books")
    environment = {"GPULEDGER_TOKEN": books.ledger.create_token(user="ana")[1], "HOME": str(tmp_path)}
    with serving(books.ledger, path_prefix="/gpus") as url:
        command = [sys.executable, "-X", "importtime", "-m", "gpuledger", "job", "--service", f"{url}/"]
        own, other = (
            subprocess.run([*command, job, "--format", "json"], env=environment, capture_output=True, text=True)
            for job in ("7001", "7002")
        )
    assert json.loads(own.stdout)["totals"]["cost"] == "4.00"
    assert (other.returncode, other.stdout, "no workload '7002'" in other.stderr) == (2, "", True)
    assert [name for name in ("duckdb", "pyarrow", "numpy", "fastapi") if name in own.stderr] == []


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (f"close {OPEN}", "cannot be asked"),
        (f"close {OPEN} --service http://127.0.0.1:1", "cannot be asked"),
        ("token create --admin", "cannot be asked"),
        ("ingest jobs.csv", "cannot be asked"),
        ("act snooze 1", "cannot be asked"),
        ("reconcile --accept 1 --reason x", "cannot be asked"),
        (f"statement {OPEN} --html page.html", "cannot be asked"),
        ("act --apply", "with --apply"),
        ("report --rate 9", "with --rate"),
        ("job resnet --model active", "with --model"),
        ("report --config other.toml", "--config cannot go"),
        ("report --ledger here --service http://127.0.0.1:1", "--ledger cannot go"),
        ("report --month=", "empty"),
        ("report --month 2026-13", "--month '2026-13' cannot be read"),
        ("statement ../log", "cannot be read"),
        ("report --service 127.0.0.1:1", "Write the service's address"),
        ("report --service=", "Write the service's address"),
        ("report --service http://ana:secret@127.0.0.1:1", "Write the service's address"),
        ("report --service {url}/wrong-prefix", "not as a gpuledger service"),
    ],
)
def test_what_a_service_cannot_do_is_said_and_no_local_ledger_is_used(fleet, tmp_path, words, said):
    refused = ask(fleet, words.format(url=fleet.url))
    assert isinstance(refused.exception, GpuLedgerError) and said in str(refused.exception)
    assert "secret" not in str(refused.exception) and not (tmp_path / "default-ledger").exists()


@pytest.mark.parametrize(
    ("token", "said"),
    [("", "is not set"), ("gpl_wrong", "is wrong"), ("gpl_\nx", "line break"), ("nlp", "whole fleet")],
)
def test_a_token_that_does_not_do_is_named_and_not_quoted(fleet, token, said):
    message = str(ask(fleet, "capacity", token).exception)
    assert said in message and "gpl_" not in message


def test_a_service_that_has_stopped(books):
    with serving(books.ledger) as url:
        pass
    assert "Cannot ask the service" in str(invoke(f"report --service {url}").exception)


def test_a_reader_of_two_teams_is_printed_two_statements(tmp_path):
    books = books_of_people(tmp_path / "books")
    tokens = {"both": books.ledger.create_token(team=["vision", "nlp"])[1]}
    with serving(books.ledger) as url:
        printed = ask(Served(books, tokens, url), f"statement {OPEN}", "both").stdout
    _, nlp, vision = printed.split(f"Statement for {OPEN}, ")
    assert nlp.startswith("nlp") and "$8.00" in nlp and "$34.00" not in nlp
    assert vision.startswith("vision") and "$34.00" in vision and "$42.00" not in printed
