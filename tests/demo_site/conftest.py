from contextlib import chdir
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

import gpuledger
from gpuledger.cli import app
from tests.scenario import stop_clock

# The hardest moment for the story: last month is in another year, and this one has no data yet.
NEW_YEAR = datetime(2027, 1, 1, 0, 10, tzinfo=UTC).timestamp()


@pytest.fixture(scope="session")
def built_demo(tmp_path_factory):
    """The demo's ledger and what its command printed, built beside a file that is no settings file."""
    home, folder = tmp_path_factory.mktemp("home"), tmp_path_factory.mktemp("demo")
    (home / "gpuledger.toml").write_text("not settings at all")
    stop_clock(NEW_YEAR)
    with chdir(home):
        done = CliRunner().invoke(app, ["demo", "--ledger", str(folder), "--all-findings"])
    assert done.exit_code == 0, done.output
    ledger = gpuledger.Ledger(folder)
    return SimpleNamespace(home=home, folder=folder, printed=done.stdout, advice=done.stderr, ledger=ledger)


@pytest.fixture
def demo(built_demo):
    stop_clock(NEW_YEAR)
    return built_demo
