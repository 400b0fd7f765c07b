"""Every release opens the ledger in format_1, and no command touches a ledger of a newer format."""

import shutil
import socket
import sqlite3
from contextlib import closing
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pytest
from typer.main import get_command
from typer.testing import CliRunner

import gpuledger
from gpuledger.cli import app
from gpuledger.ledger import tokens
from gpuledger.ledger.catalog.expiry import LABEL_FACTS_FILE
from gpuledger.ledger.catalog.files import FileKind
from gpuledger.ledger.storage import parquet
from gpuledger.model.usage import KEY_COLUMNS, USAGE_COLUMNS
from tests.scenario import HOUR, Recording

FORMAT_1 = Path(__file__).with_name("format_1")
BOTH_MONTHS = gpuledger.Period(start=datetime(2025, 1, 1, tzinfo=UTC), end=datetime(2025, 3, 1, tzinfo=UTC))
HELD = {"red": 42, "physics": 4 * 6 + 2 * 10 + 1, "biology": 8 * 3, "late": 2 * 2}
COMMANDS = {
    **dict.fromkeys(["queue", "capacity", "waste", "budget", "compare", "log", "ingests", "compact", "init"], ""),
    **dict.fromkeys(["check", "token list", "certify cancel", "certify report", "certify credits"], ""),
    **dict.fromkeys(["departments", "changes", "rates", "inference"], ""),
    "reassign": "train --refund --reason test",
    "certify history": "",
    "faults": "",
    "reliability": "",
    "repair": "h2 --note test",
    "apply": "",
    "act log": "",
    "act saved": "",
    "act snooze": "0",
    "act undo": "0",
    "act reset": "--reason test",
    "reconcile": "",
    "ingest": "samples.prom",
    "report": "--last 7d",
    "job": "train",
    "statement": "2025-01",
    "close": "2025-02",
    "credit": "--team red --amount 1 --reason test",
    "explain": "--team red",
    "export": "parquet --out out",
    "serve": "--listen 127.0.0.1:0",
    "schedule": "--run",
    "retract": "1",
    "rename-cluster": "hpc other",
    "verify": "--discard-damaged",
    "backup": "out",
    "restore": "backup --damaged-only",
    "move": "postgresql://127.0.0.1:{port}/none --files out",
    "token create": "--admin",
    "token revoke": "dashboard",
    "certify controller": "--namespace burn-in",
    "certify run": "plan.toml",
}
# They take --ledger as every command does, and open none; or refuse any that is a folder.
OTHERS = {"demo", "agent", "nvml_monitor", "doctor", "inspect", "inventory", "slurm-hooks", "create"}
OTHERS |= {"health", "stack size", "stack render", "certify isolate", "certify read"}


@pytest.fixture
def ledger(tmp_path):
    return gpuledger.Ledger(shutil.copytree(FORMAT_1, tmp_path / "ledger"))


def held(ledger, by="team"):
    return {row[by]: row["held_gpu_hours"] for row in ledger.report(BOTH_MONTHS, by=by).rows}


def test_format_1_has_its_figures(ledger):
    assert held(ledger) == HELD
    (red,) = ledger.report(BOTH_MONTHS, where="team=red", model="effective").rows
    assert (red["billed_gpu_hours"], red["energy_kwh"], red["cost"]) == (21, pytest.approx(16.8), Decimal("52.50"))
    january, february = ledger.statement("2025-01"), ledger.statement("2025-02")
    assert (january.status, january.total) == ("closed", (12 + 4 * 6 + 2 * 5) * Decimal("2.50"))
    others = {(line.kind, line.team): line.amount for line in february.lines if line.kind != "usage"}
    assert others == {("adjustment", "late"): 10, ("credit", "physics"): Decimal("-7.25")}
    assert [(one.status, one.nodes[0].name) for one in ledger.certifications()] == [("passed", "h2")]
    assert [entry.action for entry in ledger.log()] == ["settings", "close", "expire", "credit"]
    with ledger._store.read() as snapshot:
        assert tokens.active(snapshot, tokens.digest(f"gpl_{'0' * 12}_{'0' * 64}"), 0).teams == ["red"]


def test_format_1_has_every_kind_of_file():
    with closing(sqlite3.connect(f"{(FORMAT_1 / 'catalog.sqlite').as_uri()}?immutable=1", uri=True)) as catalog:
        kinds = set(catalog.execute("SELECT kind, path LIKE '%.compacted%' FROM files"))
    both = (FileKind.READINGS, FileKind.FACTS, FileKind.RUNS, FileKind.USAGE)
    assert kinds == {("jobs", 0), ("rollups", 0), *((kind, is_compacted) for kind in both for is_compacted in (0, 1))}


def test_the_label_facts_of_format_1_are_found_by_their_stored_name():
    with closing(sqlite3.connect(f"{(FORMAT_1 / 'catalog.sqlite').as_uri()}?immutable=1", uri=True)) as catalog:
        kinds = catalog.execute("SELECT DISTINCT kind FROM files WHERE fingerprint = ?", [LABEL_FACTS_FILE]).fetchall()
    assert kinds == [(FileKind.FACTS,)]


def test_format_1_can_be_checked_rebuilt_changed_and_backed_up(ledger, tmp_path):
    statement = ledger.statement("2025-01")
    assert ledger.verify(deep=True).ok
    ledger.retract(5)
    ledger.compact()
    ledger.backup(tmp_path / "backup")
    (restored := gpuledger.Ledger(tmp_path / "restored")).restore(tmp_path / "backup")
    assert restored.verify(repair=True).ok
    assert held(restored) == {"wrong" if team == "biology" else team: hours for team, hours in HELD.items()}
    assert restored.statement("2025-01") == statement


def test_each_command_is_tried_on_a_newer_format():
    def names(command, *path):
        if hasattr(command, "commands"):
            return {name for word, own in command.commands.items() for name in names(own, *path, word)}
        return {" ".join(path)} if any("--ledger" in one.opts for one in command.params) else set()

    assert names(get_command(app)) == {*COMMANDS, *OTHERS}


@pytest.mark.parametrize("command", COMMANDS)
def test_a_newer_format_is_refused_untouched(ledger, tmp_path, monkeypatch, command):
    def contents():
        return {path: path.read_bytes() for path in ledger.path.rglob("*") if path.is_file() and path.stat().st_size}

    monkeypatch.chdir(tmp_path)
    Path("samples.prom").write_text(Recording().gpu(0, 0, HOUR).text())
    Path("plan.toml").write_text('launcher = "local"\n')
    if command in ("schedule", "check"):
        Path("gpuledger.toml").write_text('[retention]\nsamples = "1d"\n')
    with closing(sqlite3.connect(ledger.path / "catalog.sqlite")) as catalog:
        catalog.execute("PRAGMA user_version = 99")
    before = contents()
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        words = f"{command} {COMMANDS[command].format(port=unanswered.getsockname()[1])}".split()
        done = CliRunner().invoke(app, [*words, "--ledger", str(ledger.path)])
    assert isinstance(done.exception, gpuledger.LedgerError), done.output
    assert "has format 99" in str(done.exception)
    assert contents() == before


def test_a_usage_file_that_is_older_than_a_column_is_read_with_that_column_blank():
    texts = {name: ["a", "b"] for name in KEY_COLUMNS}
    rows = pa.table({name: texts.get(name, [1, 2]) for name in USAGE_COLUMNS}).drop_columns(["qos", "pooled_us"])
    content = parquet.usage_to_bytes(rows, 1).to_pybytes()
    expected = {"qos": [None, None], "time_us": [1, 2], "pooled_us": [0, 0]}
    assert parquet.usage_from_bytes(content).select(list(expected)).to_pydict() == expected
    assert [batch.to_pydict() for batch in parquet.usage_batches(content, list(expected), 10)] == [expected]
