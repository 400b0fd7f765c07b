import json
import subprocess
import sys

import pytest

from gpuledger.agent.health.checker import Checker
from gpuledger.agent.health.settings import HealthSettings, Places
from gpuledger.model.health import Check

_EXITS = {"ok": 0, "warning": 1, "critical": 2, "unknown": 3}


@pytest.fixture
def command(node):
    """Runs the real command on the stand-in node."""

    def run(*arguments, files=node.health_files, **variables):
        words = [sys.executable, "-m", "gpuledger", "health", "--proc-dir", node.proc.root, *files, *arguments]
        environment = node.environment | variables
        done = subprocess.run(list(map(str, words)), env=environment, capture_output=True, text=True, timeout=60)
        assert "Traceback" not in done.stderr, done.stderr
        return done

    return run


@pytest.fixture
def health(command):
    """Returns each check's part of the command's JSON by its code, and the node's status under "node"."""

    def run(*arguments, **options):
        done = command("--format", "json", *arguments, **options)
        document = json.loads(done.stdout)
        assert done.returncode == _EXITS[document["status"]]
        return {check["code"]: check for check in document["checks"]} | {"node": document["status"]}

    return run


@pytest.fixture
def check(tmp_path):
    """Runs one check that needs no driver in this process, as a new command would, and returns its verdict."""

    def run(code, *, log=tmp_path / "log", sysfs=tmp_path / "sys", state=None, fabric_log=None, **settings):
        places = Places(log, sysfs, tmp_path / "proc", state, fabric_log)
        (verdict,) = Checker(HealthSettings(**settings), places, [Check(code)]).check().checks
        return verdict

    return run
