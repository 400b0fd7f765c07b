"""The ledger of four teams, with something for every page: users, a department, a model, a policy and corrections."""

import shutil

import pytest

import gpuledger
from gpuledger.demo_site.certification import certify_simulated
from gpuledger.ledger.cases import save_case
from gpuledger.model.cases import POD, Case, Step, Subject
from tests.scenario import A100, H100, HOUR, START, Books, Recording, job_table
from tests.web.conftest import FIRST, FIRST_BEFORE, OPEN, SETTINGS, Served, serving

MORE_SETTINGS = """
[[department]]
name = "seeing"
teams = ["vision"]

[[policy]]
name = "idle pods"
when = "idle"
match = { team = ["vision", "nlp"] }
warn_after = "1h"
act_after = "2h"
"""


def more_usage():
    """The jobs of the closed month come late. Those of nlp are so large that its figures are nobody else's."""
    start = int((FIRST - START).total_seconds())
    hours = [int((first - START).total_seconds()) // HOUR for first in (FIRST_BEFORE, FIRST)]
    rows = [
        f"{job + number},{team},{gpus},{hour},{hour + 3},{user}"
        for number, hour in enumerate(hours)
        for job, team, gpus, user in ((7001, "vision", 1, "ana"), (8001, "nlp", 777, "secret-user"))
    ]
    serving_and_failing = (
        Recording()
        .vllm("vision/resnet", "captions", start, start + 4 * HOUR, step=120, input=10, output=2)
        .vllm("nlp/bert-secret", "secret-model", start, start + 4 * HOUR, step=120, input=10, output=2)
    )
    card = {"UUID": "GPU-00", "Hostname": "n1", "modelName": H100}
    serving_and_failing.series(
        "DCGM_FI_DEV_XID_ERRORS", card, lambda at: 79 * (at >= start + 3 * HOUR), start, start + 4 * HOUR, 120
    )
    return job_table(*rows, more="user"), serving_and_failing


def add_case_and_certification(books):
    ledger, at_ms = books.ledger, int(FIRST_BEFORE.timestamp() + HOUR) * 1000
    certify_simulated(ledger._store, ledger._settings, books.folder, "default", {"n2": (A100, 235.0)}, at_ms)
    subject = Subject(kind=POD, cluster="default", namespace="vision", name="worker", team="vision", gpus=1)
    case = Case(
        id="c1",
        policy="idle pods",
        when="idle",
        subject=subject,
        stage="cancelled",
        is_over=True,
        since_ms=at_ms,
        seen_ms=at_ms,
        reason="vision/worker has left its GPU idle.",
        evidence={"idle_minutes": 60},
        steps=(Step(at_ms, "warn", "Warned vision."), Step(at_ms, "cancel", "It went back to work.")),
    )
    with ledger._store.write() as transaction:
        save_case(transaction, case)


@pytest.fixture(scope="package")
def full_site(prepared, tmp_path_factory):
    books = Books(tmp_path_factory.mktemp("crawl") / "books", SETTINGS + MORE_SETTINGS)
    with gpuledger.Ledger(prepared[0].path)._store.write():
        shutil.copytree(prepared[0].path, books.path, ignore=shutil.ignore_patterns("*-shm"))
    jobs, samples = more_usage()
    ledger = books.ingest(jobs, cluster="lab").ingest(samples).ledger
    assert ledger.accept_credits("all", gpuledger.Period(month=OPEN))
    add_case_and_certification(books)
    tokens = dict(prepared[1])
    tokens["department"], tokens["user"] = (
        ledger.create_token(**who)[1] for who in ({"department": "seeing"}, {"user": "ana"})
    )
    with serving(ledger) as url:
        yield Served(books, tokens, url)
