"""The ledger of four teams, with something for every page: users, a department, a model, a policy and corrections."""

import shutil

import pytest

import gpuledger
from tests.scenario import H100, HOUR, START, Books, Recording, job_table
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


@pytest.fixture(scope="package")
def full_site(prepared, tmp_path_factory):
    books = Books(tmp_path_factory.mktemp("crawl") / "books", SETTINGS + MORE_SETTINGS)
    with gpuledger.Ledger(prepared[0].path)._store.write():
        shutil.copytree(prepared[0].path, books.path, ignore=shutil.ignore_patterns("*-shm"))
    jobs, samples = more_usage()
    ledger = books.ingest(jobs, cluster="lab").ingest(samples).ledger
    assert ledger.accept_credits("all", gpuledger.Period(month=OPEN))
    tokens = dict(prepared[1])
    tokens["department"], tokens["user"] = (
        ledger.create_token(**who)[1] for who in ({"department": "seeing"}, {"user": "ana"})
    )
    with serving(ledger) as url:
        yield Served(books, tokens, url)
