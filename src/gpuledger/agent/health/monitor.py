"""Runs the checks inside the agent, and turns their verdicts into records."""

import logging
import time

from gpuledger.agent.health.checker import Checker
from gpuledger.agent.health.verdicts import Verdict
from gpuledger.agent.observations import Record
from gpuledger.agent.workers import Worker
from gpuledger.core.formatting import printable
from gpuledger.model.health import STATUS_NUMBERS, Status
from gpuledger.model.metrics import BOOT_TIME, FAULT_LAST, FAULT_START, HEALTH_STATUS, REPAIR_TIME

_log = logging.getLogger(__name__)


class Monitor:
    """Gives one verdict for each window. A round that is not done in `wait_seconds` is published with a later one."""

    def __init__(self, checker: Checker, wait_seconds: float) -> None:
        self._checker, self._wait_seconds = checker, wait_seconds
        self._worker = Worker[Verdict]("health")
        self._logged: set[object] = set()

    def check(self) -> list[Record]:
        """Starts a round, and returns the records of every round that has finished since the last call."""
        late = self._worker.submit(self._checker.check)
        verdicts = [one for one in (late, self._worker.result(time.monotonic() + self._wait_seconds)) if one]
        for verdict in verdicts:
            self._log_changes(verdict)
        return [record for verdict in verdicts for record in records_of(verdict)]

    def _log_changes(self, verdict: Verdict) -> None:
        troubles: dict[object, str] = {
            (check.code, check.status, len(check.faults)): f"{check.code} is {check.status}. {check.message}"
            for check in verdict.checks
            if check.status not in (Status.OK, Status.NOT_APPLICABLE)
        }
        if error := self._checker.history.write_error:
            troubles[error] = error
        for key, message in troubles.items():
            if key not in self._logged:
                _log.warning("health: %s", printable(message))
        if self._logged and not troubles:
            _log.info("health: No check finds a fault any more.")
        self._logged = set(troubles)


def records_of(verdict: Verdict) -> list[Record]:
    """Returns a record for the verdict, and then one for each fault."""
    instant = {"start_ms": verdict.at_ms, "end_ms": verdict.at_ms}
    statuses = {one.code.value: STATUS_NUMBERS[one.status] for one in verdict.checks if one.status in STATUS_NUMBERS}
    records: list[Record] = [
        {
            "record": "health",
            **instant,
            "status": verdict.status.value,
            HEALTH_STATUS.field: statuses,
            BOOT_TIME.field: verdict.boot_ms // 1000,
            REPAIR_TIME.field: verdict.repair_ms / 1000 if verdict.repair_ms else None,
        }
    ]
    records += [
        {
            "record": "health_fault",
            **instant,
            "check": check.code.value,
            "status": fault.status.value,
            "cause": fault.cause,
            "action": fault.action.value,
            "gpu_uuid": fault.gpu_uuid,
            "part": fault.part,
            "message": printable(f"{fault.headline}. {fault.evidence}".strip()),
            FAULT_START.field: fault.first_ms / 1000,
            FAULT_LAST.field: fault.last_ms / 1000,
        }
        for check in verdict.checks
        for fault in check.faults
    ]
    return [{name: value for name, value in record.items() if value is not None} for record in records]
