"""Faults, verdicts and certifications for small scenarios. Times are seconds from START."""

from datetime import timedelta

from gpuledger.certification.evidence import store_certification
from gpuledger.ledger.store import Store
from gpuledger.model.results.certification import Certification, JobRecord, NodeRecord, Reason, Span, WorkflowRecord
from gpuledger.model.results.measurements import Diagnostics, DiagTest, Measurements
from gpuledger.setup.load import read_settings
from tests.scenario import HOUR, START, Recording, unix

XID, XID_EVENTS = "DCGM_FI_DEV_XID_ERRORS", "gpuledger_agent_xid_events"
STEP = 120


def at(seconds):
    return START + timedelta(seconds=seconds)


def hours(moment):
    return moment and (moment - START).total_seconds() / HOUR


def card(number=0, node="n1"):
    return {"UUID": f"GPU-{number}", "Hostname": node}


class Node(Recording):
    """The series of one node's exporter and agent."""

    def __init__(self, name="n1"):
        super().__init__()
        self.name = name

    def works(self, number, start, end, holder=None, util=90, job=None):
        return self.gpu(number, start, end, holder, node=self.name, step=STEP, util=util, hpc_job=job)

    def idles(self, number, start, end, holder=None, job=None):
        return self.works(number, start, end, holder, 0, job)

    def gauge(self, metric, value, start, end, number=0):
        return self.series(metric, card(number, self.name), value, start, end, STEP)

    def xid(self, code, start, end, number=0):
        """DCGM's gauge, which is 0 until `start` and then shows the code until `end`."""
        return self.gauge(XID, lambda now: code * (now >= start), 0, end, number)

    def xid_event(self, code, when, number=0):
        return self.series(XID_EVENTS, card(number, self.name) | {"xid": code}, 1, when, when + 1)

    def agent(self, metric, value, start, end, **labels):
        return self.series(f"gpuledger_agent_{metric}", {"Hostname": self.name} | labels, value, start, end, STEP)

    def checked(self, check, number, start, end):
        return self.agent("health_status", number, start, end, check=check)

    def fault(self, check, cause, start, end, status="critical", is_event=False, **labels):
        labels |= {"check": check, "status": status, "cause": cause, "action": "reboot"}
        self.checked(check, 2 if status == "critical" else 1, start, end)
        self.agent("health_fault_start_seconds", unix(start), start, end, **labels)
        return self.agent("health_fault_last_seconds", unix(start) if is_event else unix, start, end, **labels)


def certify(books, start, end, verdict, workloads=(), node="n1", test="nccl", others=(), covers=()):
    """`test` is `nccl`, `command`, or the name of one of DCGM's diagnostics."""
    is_diag = test not in ("nccl", "command")
    found = Diagnostics(tests=[DiagTest(name=test, status="pass" if verdict == "passed" else "fail")])
    job = JobRecord(
        name="j",
        nodes=[node, *others],
        gpu_model=None,
        gpus=None,
        status=verdict,
        workloads=list(workloads),
        measurements=Measurements(diagnostics=found) if is_diag else None,
    )
    workflow = WorkflowRecord(
        name="w",
        category="dcgm-diag" if is_diag else test,
        nccl_test="all_reduce" if test == "nccl" else None,
        scale="",
        status=verdict,
        jobs=[job],
        covers=list(covers),
    )
    tested = {"under_test": [Span(at(start), at(end))], "verdict": verdict, "verdict_at": at(end)}
    record = Certification(
        id=f"run-{start}",
        name="run",
        namespace="",
        cluster="default",
        launcher="local",
        status=verdict,
        started=at(start),
        updated=at(end),
        nodes=[NodeRecord(name=node, gpu_model=None, gpus=None, rack=None, reasons=[Reason("x", "slow")], **tested)],
        workflows=[workflow],
    )
    store_certification(Store(books.path), read_settings(books.config), record, lambda: 1)
    return books
