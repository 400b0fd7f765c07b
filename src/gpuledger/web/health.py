"""Joins what the ledger says of its sources with what the periodic run says of them."""

from datetime import UTC, date, datetime

from msgspec.structs import replace

from gpuledger.analysis.usage.timeline import LEAST_STEP_GPU_HOURS
from gpuledger.core.findings import Finding
from gpuledger.model.results.service import SOURCE_KINDS, DataHealth, DayCoverage, ScheduleStatus, SourceHealth
from gpuledger.model.results.usage import Report


def lag_seconds(until: datetime | None) -> float | None:
    return None if until is None else max(round((datetime.now(UTC) - until).total_seconds()), 0)


def coverage_by_day(report: Report) -> list[DayCoverage]:
    """Returns the days of a report by day, but for those that the data reaches for only a moment."""
    rows = [row for row in report.rows if row["held_gpu_hours"] >= LEAST_STEP_GPU_HOURS] or report.rows
    return [DayCoverage(date.fromisoformat(row["day"]), row["held_gpu_hours"], row["coverage"]) for row in rows]


def fleet_health(
    health: DataHealth, ingested: list[SourceHealth], schedule: ScheduleStatus, settings_error: str | None
) -> DataHealth:
    """Adds the sources and the failing tasks to the health of the data. Scheduled sources come first."""
    by_name, sources, findings = {one.source: one for one in ingested}, [], list(health.findings)
    for task in schedule.tasks:
        findings += task.findings
        if task.kind in SOURCE_KINDS:
            known = by_name.pop(task.name, SourceHealth(source=task.name))
            error = task.last_error if task.state == "failing" else None
            run = {"last_success": task.last_success, "last_error": error, "next_run": task.next_run}
            sources.append(replace(known, scheduled=True, data_until=task.data_until or known.data_until, **run))
        elif task.state == "failing":
            message = f"{task.name} is failing: {task.last_error}"
            findings.append(Finding("task_failing", "warning", task.name, message, "It is tried again by itself."))
    if settings_error:
        remedy = "The last good settings stay in force until the file is put right."
        findings.insert(0, Finding("settings_not_loaded", "error", "settings", settings_error, remedy))
    sources = [replace(one, lag_seconds=lag_seconds(one.data_until)) for one in (*sources, *by_name.values())]
    return replace(health, sources=sources, findings=findings)
