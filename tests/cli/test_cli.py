"""The commands, as a person or a script runs them."""

import csv
import io
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.scenario import HOUR, Recording

DAY = ["--from", "2026-11-02", "--to", "2026-11-03"]


@pytest.fixture
def ingested(books, run):
    recording = Recording().pod("vision/train", 0, 10 * HOUR, gpus=8, created_by_kind="Job", created_by_name="resnet")
    for card in range(8):
        recording.gpu(card, 0, 10 * HOUR, "vision/train", step=120, util=90, occupancy=0.65, memory=4096)
    recording.gpu(8, 0, HOUR, "=cmd|x/[bold]\x1b[2J", node="n2", util=0, occupancy=0)
    return run("ingest", books.save(recording), "--format", "json")


def test_two_lines_give_a_chargeback(ingested, run):
    assert [(one["id"], one["cards"]) for one in json.loads(ingested.stdout)["ingests"]] == [(1, 9)]
    table = run("report", *DAY, "--rate", "3.50").stdout
    assert re.search(r"vision +80\.0 +80\.0 +72\.0 +52\.0 +90% .* 100% +\$280\.00", table)
    assert re.search(r"total +81\.0 .*\$283\.50", table)
    assert "100.0% of held time has an activity reading" in table
    assert "See `gpuledger reconcile`" in table  # The recording stops with its pods running, before the day ends.


def test_json_is_one_document_in_the_promised_shape(ingested, run):
    report = json.loads(run("report", *DAY, "--rate", "3.50", "--model", "effective", "--format", "json").stdout)
    assert [report[key] for key in ("from", "to", "model", "currency")] == [
        "2026-11-02T00:00:00Z",
        "2026-11-03T00:00:00Z",
        "effective",
        "USD",
    ]
    assert (report["rows"][0]["cost"], report["totals"]["fleet_energy_kwh"]) == ("182.00", None)
    assert set(report["findings"][0]) == {"code", "severity", "subject", "message", "remedy"}


def test_names_stay_text(ingested, run):
    rows = list(csv.DictReader(io.StringIO(run("report", "--by", "team", "--format", "csv").stdout)))
    assert [(row["team"], row["held_gpu_hours"], row["cost"]) for row in rows] == [
        ("vision", "80.0", ""),
        ("'=cmd|x", "1.0", ""),
    ]
    assert "[bold]\\x1b[2J" in run("report", "--by", "workload").stdout
    assert "[bold]\\x1b[2J" in run("report", "--by", "workload", "--format", "csv").stdout


def test_job_ingests_retract_and_verify(ingested, run):
    job = json.loads(run("job", "resnet", "--rate", "3.50", "--format", "json").stdout)
    assert (job["team"], job["totals"]["cost"], len(job["cards"])) == ("vision", "280.00", 8)
    assert re.search(r"total +80\.0 .* 4,096 .*\$280\.00", run("job", "vision/train", "--rate", "3.50").stdout)
    assert "sound" in run("verify", "--deep").stdout
    assert "complete" in run("ingests").stdout
    next(Path(os.environ["GPULEDGER_LEDGER"]).glob("usage/*/*")).unlink()
    assert "is missing" in run("verify", expect=1).stdout
    assert "retracted" in run("retract", 1).stdout
    assert "Nothing to report" in run("report", *DAY, "--rate", "3.50").stdout


def test_inspect_needs_no_ledger(books, run):
    assert re.search(r"n1 +GPU-0 .* 50% .* a/p", run("inspect", books.save(Recording().gpu(0, 0, 1, "a/p"))).stdout)
    assert not Path(os.environ["GPULEDGER_LEDGER"]).exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("report --by taem", "Did you mean 'team'"),
        ("report --month 2026-11 --last 7d", "in one way"),
        ("report --rate 3,50", "such as 3.50"),
        ("report --config nowhere.toml", "Cannot read the settings"),
        ("ingest localhost:9090", "starts with http://"),
        ("ingest me:hush@localhost:9090", "no file me:***@localhost"),
        ("job nothing", "no workload 'nothing'"),
        ("verify", "no ledger"),
    ],
)
def test_bad_usage_is_one_message_and_exit_2(run, arguments, message):
    done = run(*arguments.split(), "--format", "json", expect=2)
    assert (done.stdout, done.stderr.count("\n")) == ("", 1)
    assert message in done.stderr


def test_help_loads_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "gpuledger", "--help"]
    imported = set(re.findall(r"\| +(\w+)", subprocess.run(command, capture_output=True, text=True, check=True).stderr))
    assert "typer" in imported
    assert not imported & {"numpy", "pyarrow", "duckdb", "httpx", "rich", "msgspec"}


def test_a_report_loads_no_other_subject(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "gpuledger", "report", "--ledger", tmp_path]
    command += ["--config", os.devnull]
    stderr = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = set(re.findall(r"\| +gpuledger\.([\w.]+)", stderr))
    assert "analysis.usage.usage" in imported
    others = "actions", "analysis.capacity", "analysis.waste", "certification", "monitoring", "schedule", "sources"
    assert not imported & {*others, "analysis.inference", "books.bill", "cli.certify_tables", "metering.meter"}
