"""When the policy runs its plan again. The node had a fault at minute 10, and was repaired at minute 20."""

from datetime import timedelta

import pytest
from msgspec.structs import replace

from gpuledger.actions.recovery import recovery_of
from gpuledger.core.times import to_ms
from gpuledger.model.cases import NODE, Case, Subject
from gpuledger.model.results.faults import CertificationVerdict
from tests.actions.test_unhealthy import POLICY, Fleet
from tests.certification.sample_logs import nccl


@pytest.mark.parametrize(
    ("changes", "passes_nccl", "said"),
    [
        ({"certifications": 0}, False, None),
        ({"certifications": 2}, False, None),
        ({"certifications": 3}, False, "inconclusive 3 times"),
        ({"certifications": 3, "repaired_ms": 0}, False, None),
        ({"certifications": 1, "certifying": "run-1"}, False, "run-1 is under way"),
        ({"certifications": 1}, True, "did not test that"),
    ],
)
def test_the_plan_runs_a_few_times_for_each_repair_until_it_has_a_verdict(books, changes, passes_nccl, said):
    fleet = Fleet(books, POLICY + 'plan = "plan.toml"\n', n1={10: 48})
    fleet.repair(20)
    if passes_nccl:
        fleet.certify(21, "nccl-loopback-nvswitch", nccl())
    node = next(one for one in books.ledger.faults().nodes if one.node == "n1")
    subject, repaired_ms = Subject(kind=NODE, cluster="default", name="n1"), to_ms(node.repairs[0].at)
    case = Case(id="c", policy="bad nodes", when="unhealthy", subject=subject, since_ms=0, seen_ms=0, reason="")
    recovery = recovery_of(replace(case, **{"repaired_ms": repaired_ms} | changes), node, books.ledger._settings)
    assert (recovery.needs_test, recovery.passed_ms) == (said is None, None) and (said or "") in recovery.detail


def test_a_pass_through_which_the_fault_stood_does_not_stand_in_for_one_after_the_repair(books):
    fleet = Fleet(books, POLICY + 'plan = "plan.toml"\n')
    fleet.repair(20)
    node = next(one for one in books.ledger.faults().nodes if one.node == "n1")
    subject, repaired = Subject(kind=NODE, cluster="default", name="n1"), node.repairs[0].at
    case = Case(id="c", policy="bad nodes", when="unhealthy", subject=subject, since_ms=0, seen_ms=0, reason="")

    def needs_test(minutes_after_repair):
        at = repaired + timedelta(minutes=minutes_after_repair)
        passes = [CertificationVerdict(at=at, passed=True, certification="run", tested=["gpu"])]
        return recovery_of(case, replace(node, certifications=passes), books.ledger._settings).needs_test

    assert (needs_test(-5), needs_test(5)) == (True, False)
