"""`job` and `waste` speak of what the user submitted, over all of its pods and restarts."""

import pytest

from gpuledger import InputError
from tests.scenario import HOUR, Books, Recording, period


def idle_pod(recording, name, card, start, end, owner, **more):
    kind, owner_name = owner.split("/")
    recording.gpu(card, start, end, f"a/{name}", node=f"n{card}", util=0, power=60, memory=0)
    recording.pod(f"a/{name}", start, end, node=f"n{card}", created_by_kind=kind, created_by_name=owner_name, **more)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A PyTorchJob holds 2 + 3 + 1 hours, the last after a restart. A Notebook of the same name holds 2."""
    recording = Recording()
    idle_pod(recording, "llama-worker-0", 0, 0, 2 * HOUR, "PyTorchJob/llama")
    idle_pod(recording, "llama-worker-1", 1, 0, 3 * HOUR, "PyTorchJob/llama")
    idle_pod(recording, "llama-worker-0", 2, 3 * HOUR, 4 * HOUR, "PyTorchJob/llama", uid="again")
    idle_pod(recording, "llama-0", 3, 0, HOUR, "StatefulSet/llama")
    idle_pod(
        recording, "llama-0", 4, 2 * HOUR, 3 * HOUR, "StatefulSet/llama", uid="2", labels={"notebook_name": "llama"}
    )
    return Books(tmp_path_factory.mktemp("site"), '[[rate]]\nper_gpu_hour = "2"').ingest(recording)


@pytest.mark.parametrize("name", ["PyTorchJob/llama", "a/pytorchjob/llama", "default/a/PyTorchJob/llama"])
def test_an_owner_has_all_its_pods_and_restarts(site, name):
    job = site.ledger.job(name)
    assert (job.owner, len(job.runs), job.totals["held_gpu_hours"]) == ("PyTorchJob/llama", 3, 6)
    assert "part_of_owner" not in {finding.code for finding in job.findings}


def test_two_owners_of_one_name_are_not_added_up(site):
    with pytest.raises(InputError, match=r"Give one of a/Notebook/llama\W+(and )?a/PyTorchJob/llama\.$"):
        site.ledger.job("llama")


def test_a_pod_names_its_owner(site):
    job = site.ledger.job("llama-worker-1")
    (finding,) = (finding for finding in job.findings if finding.code == "part_of_owner")
    assert (job.owner, job.totals["held_gpu_hours"]) == (None, 3)
    assert "a/PyTorchJob/llama" in finding.remedy


def test_waste_has_one_finding_for_the_pods_of_an_owner(site):
    first, *others = (one for one in site.ledger.waste(period(0, 4 * HOUR)).findings if one.code == "held_idle")
    assert (first.subject, first.workload, first.gpu_hours, first.cost) == (
        "a/PyTorchJob/llama",
        "llama-worker-1",
        6,
        12,
    )
    assert (first.evidence["nodes"], len(first.evidence["pods"])) == (["n0", "n1", "n2"], 3)
    assert {(one.subject, one.owner) for one in others} == {
        ("a/llama-0", "StatefulSet/llama"),
        ("a/llama-0", "Notebook/llama"),
    }
