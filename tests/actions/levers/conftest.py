"""Real Slurm is started once for a file, and only by a test that asks for it."""

import pytest

from tests.schedule.helpers import webhook
from tests.testbed.slurm import slurm


@pytest.fixture(autouse=True)
def away_from_the_machines_slurm(tmp_path, monkeypatch):
    """With no file of this name, Slurm's commands would look for the machine's own."""
    (tmp_path / "slurm.conf").touch()
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))
    monkeypatch.delenv("SLURM_CONF_SERVER", raising=False)


@pytest.fixture(scope="module")
def started_slurm():
    with slurm("AccountingStorageEnforce=limits\n") as cluster:
        cluster.run("sacctmgr --immediate add account nlp,vision,phys")
        cluster.run("sacctmgr --immediate add user root account=nlp,vision,phys")
        yield cluster


@pytest.fixture
def cluster(started_slurm, away_from_the_machines_slurm, monkeypatch):
    for name, value in started_slurm.environment.items():
        monkeypatch.setenv(name, value)
    yield started_slurm
    started_slurm.run("scancel --user=root")
    started_slurm.wait("the jobs to end", lambda: not started_slurm.run("squeue --noheader"))


@pytest.fixture
def hook(monkeypatch):
    with webhook() as hook:
        monkeypatch.setenv("HOOK", hook.url)
        yield hook
