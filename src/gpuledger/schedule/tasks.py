"""The base of the schedule's tasks, which records how each run went. The failure of one task never stops another."""

import logging
import re
import traceback
from abc import ABC, abstractmethod

from msgspec import Struct
from msgspec.structs import replace

from gpuledger.core.errors import GpuLedgerError
from gpuledger.core.findings import Finding
from gpuledger.core.times import SECOND_MS, to_datetime
from gpuledger.model.results.service import TaskKind, TaskStatus
from gpuledger.schedule.context import TaskContext

log = logging.getLogger("gpuledger.schedule")
OUTCOMES = "task"
_MOST_FINDINGS = 50
# The readers' remedies name the command line's flags, and here each is a key of the settings.
_FLAG = re.compile(
    r"--(bearer-token-file|user|password-file|(?:ca|cert|key)-file|tenant|selector|timeout|cluster|context)\b"
)


class Outcome(Struct, frozen=True, kw_only=True):
    """How a task's runs have gone. It is stored, so fields may only be added, with defaults."""

    success_ms: int | None = None
    failure_ms: int | None = None
    failing: bool = False
    error: str | None = None
    failures: int = 0
    next_ms: int | None = None
    data_until_ms: int | None = None
    findings: list[Finding] = []


class Task(ABC):
    """Something that the schedule runs again and again."""

    kind: TaskKind
    is_recorded = True
    """The outcome is stored in the ledger, for other processes and for the next start."""

    def __init__(self, context: TaskContext, name: str, every_ms: int) -> None:
        self.context, self.name, self.every_ms = context, name, every_ms
        self.outcome = Outcome()
        self.data_until_ms: int | None = None

    @abstractmethod
    def run(self) -> list[Finding]:
        """Does the work once, and returns its findings."""

    @property
    def key(self) -> str:
        return f"{self.kind} {self.name}"

    def first_ms(self, now_ms: int) -> int:
        """Returns when the first run is due."""
        return now_ms

    def next_ms(self, started_ms: int, failed: bool) -> int:
        """Returns when the run after the one that began at `started_ms` is due."""
        return started_ms + self.every_ms

    def attempt(self) -> int:
        """Runs the task once, records the outcome, and returns when the next run is due."""
        context, started_ms, before = self.context, self.context.clock(), self.outcome
        try:
            findings = [
                replace(one, message=_flags_to_keys(one.message), remedy=_flags_to_keys(one.remedy))
                for one in self.run()
            ]
        except Exception as error:  # noqa: BLE001 - a fault must not end the schedule in silence.
            if context.stop_signal.event.is_set() and self.kind != "exporters":
                context.stop_signal.check()
            error_text = _flags_to_keys(str(error)) if isinstance(error, GpuLedgerError) else log_fault(error)
            log.warning("%r failed: %r", self.name, error_text)
            after = replace(
                before,
                failure_ms=context.clock(),
                failing=True,
                error=error_text,
                failures=before.failures + 1,
                findings=[],
            )
        else:
            if before.failing:
                log.info("%r works again", self.name)
            known = {(finding.code, finding.subject) for finding in before.findings}
            for finding in findings[:_MOST_FINDINGS]:
                if (finding.code, finding.subject) not in known and finding.severity != "info":
                    log.warning("%r: %s: %r", self.name, finding.code, finding.message)
            after = replace(before, success_ms=context.clock(), failing=False, findings=findings[:_MOST_FINDINGS])
        next_ms = self.next_ms(started_ms, after.failing)
        self.outcome = replace(after, next_ms=next_ms, data_until_ms=self.data_until_ms or before.data_until_ms)
        if self.is_recorded:
            try:
                with context.store.write() as transaction:
                    transaction.state.put(OUTCOMES, self.key, self.outcome)
                context.save_settings()
            except GpuLedgerError as error:
                log.warning("The outcome of %r is not recorded: %r", self.name, str(error))
        return next_ms

    def status(self, outcome: Outcome) -> TaskStatus:
        success, failure, next_run, data_until = (
            None if instant_ms is None else to_datetime(instant_ms - instant_ms % SECOND_MS)
            for instant_ms in (outcome.success_ms, outcome.failure_ms, outcome.next_ms, outcome.data_until_ms)
        )
        return TaskStatus(
            name=self.name,
            kind=self.kind,
            state="failing" if outcome.failing else "ok" if success else "waiting",
            last_success=success,
            last_failure=failure,
            last_error=outcome.error,
            failures=outcome.failures,
            next_run=next_run,
            data_until=data_until,
            findings=outcome.findings,
        )


def _flags_to_keys(text: str) -> str:
    return _FLAG.sub(lambda flag: flag[1].replace("-", "_"), text)


def log_fault(error: Exception) -> str:
    """Logs an unexpected error, and returns a message for it. Neither has the error's own text, which may hold a
    secret.
    """
    log.error("%s at:\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
    return f"A fault in gpuledger ({type(error).__name__}). The log says where; please report it."
