import logging
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.scenario import Books, stop_clock

ALL_SHARED = os.environ.get("GPULEDGER_TEST_STORAGE") == "shared"

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")
# A shell has its background jobs ignore Ctrl-C, and the commands that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def away_from_the_users_files(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("GPULEDGER_") and name != "GPULEDGER_FIELD_DATA"]:
        monkeypatch.delenv(name)
    # No test may reach the user's own cluster, or the one that it runs in.
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "no-kubeconfig"))
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    monkeypatch.setenv("GPULEDGER_LEDGER", str(tmp_path / "default-ledger"))


@pytest.fixture(autouse=True)
def clock_runs_again():
    yield
    stop_clock(None)


@pytest.fixture(autouse=True)
def usual_log_levels():
    """A command that an earlier test ran in this process may have set them."""
    for name in ("gpuledger", "gpuledger.schedule"):
        logging.getLogger(name).setLevel(logging.NOTSET)


@pytest.fixture(scope="session")
def shared_storage(tmp_path_factory):
    """One for all tests: start again whatever you stop."""
    from tests.testbed import postgres, s3, shared

    with pytest.MonkeyPatch.context() as patch:
        for name, value in s3.ENVIRONMENT.items():
            patch.setenv(name, value)
        with postgres.postgres() as database, s3.s3(tmp_path_factory.mktemp("s3")) as bucket:
            yield shared.SharedStorage(database, bucket)


@pytest.fixture
def new_shared_ledger(shared_storage, tmp_path, monkeypatch):
    """Gives the URL of a new ledger on PostgreSQL and S3 at each call, or with its files in a folder that is given."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    with shared_storage.for_one_test():
        yield shared_storage.new_ledger


class _NoFolder(str):
    def glob(self, *_):
        pytest.skip("It is about a ledger's folder")

    rglob = exists = iterdir = __truediv__ = glob


@pytest.fixture(autouse=True)
def storage_of_scenarios(request, monkeypatch):
    """With GPULEDGER_TEST_STORAGE=shared, every `Books` that a test makes is on PostgreSQL and S3."""
    if ALL_SHARED:
        if request.node.get_closest_marker("embedded"):
            pytest.skip("It is about a ledger's folder")
        new_url = request.getfixturevalue("new_shared_ledger")
        monkeypatch.setattr(Books, "new_place", lambda _: _NoFolder(new_url()))


@pytest.fixture
def books(tmp_path):
    return Books(tmp_path / "books")


@pytest.fixture
def run(tmp_path):
    """Runs the real command in a process of its own."""

    def run(*arguments, expect=0, **options):
        command = [sys.executable, "-m", "gpuledger", *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, timeout=120, **options)
        assert done.returncode == expect, done.stderr
        assert "Traceback" not in done.stderr
        return done

    return run


@pytest.fixture
def field_data():
    if folder := os.environ.get("GPULEDGER_FIELD_DATA"):
        return Path(folder)
    return pytest.skip("GPULEDGER_FIELD_DATA does not name a folder of real captures")
