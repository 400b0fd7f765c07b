"""The scheduled tasks that compact the ledger and keep the warehouse current."""

from datetime import datetime, time, timedelta

from gpuledger.core.findings import Finding
from gpuledger.core.times import HOUR_MS, local_date, parse_duration_ms, to_ms
from gpuledger.pipeline.maintenance.compact import compact
from gpuledger.schedule.apart import run_apart
from gpuledger.schedule.context import TaskContext, WorkContext
from gpuledger.schedule.tasks import Task


class DailyExport(Task):
    kind = "warehouse"

    def __init__(self, context: TaskContext, at: str) -> None:
        super().__init__(context, "warehouse", parse_duration_ms(context.settings.schedule.every))
        self._at = time.fromisoformat(at)

    def run(self) -> list[Finding]:
        return self.context.questions.export("warehouse").findings

    def first_ms(self, now_ms: int) -> int:
        """Returns when the first export is due, which is now if the last one was missed."""
        return max(now_ms, self._after(self.outcome.success_ms)) if self.outcome.success_ms else now_ms

    def next_ms(self, started_ms: int, failed: bool) -> int:
        return started_ms + self.every_ms if failed else self._after(started_ms)

    def _after(self, instant_ms: int) -> int:
        """Returns the first time of day for the export that is later than the instant."""
        zone = self.context.settings.zone
        days = (local_date(instant_ms, zone) + timedelta(days) for days in range(3))
        return next(due for day in days if (due := to_ms(datetime.combine(day, self._at, zone))) > instant_ms)


class HourlyCompaction(Task):
    kind = "compaction"

    def __init__(self, context: TaskContext) -> None:
        super().__init__(context, "compaction", HOUR_MS)

    def run(self) -> list[Finding]:
        return run_apart(self.context, _compact) if self.context.store.exists() else []

    def first_ms(self, now_ms: int) -> int:
        """Returns a quarter of an hour from now, since a new process first has sources to read and pages to prepare."""
        return now_ms + self.every_ms // 4

    def is_due(self, now_ms: int) -> bool:
        return not 0 <= now_ms - (self.outcome.success_ms or 0) < self.every_ms


def _compact(context: WorkContext) -> list[Finding]:
    return compact(context.store, context.settings, context.clock(), context.progress).findings
