"""The one ingest loop. It commits a source's windows in turn, for the command line and for the schedule alike."""

from collections.abc import Callable
from contextlib import closing, nullcontext

from gpuledger.core.errors import GpuLedgerError
from gpuledger.core.findings import Finding
from gpuledger.core.times import rfc3339
from gpuledger.model.results.usage import IngestResult
from gpuledger.pipeline.ingest.checkpoints import Checkpoint
from gpuledger.pipeline.ingest.commit import IngestWriter
from gpuledger.pipeline.ingest.encode import Staging
from gpuledger.pipeline.ingest.sources.protocol import ReadPlan, Source
from gpuledger.pipeline.maintenance import ingests
from gpuledger.pipeline.workers import Workers


def run_ingest(
    source: Source,
    plan: ReadPlan,
    checkpoint: Checkpoint | None = None,
    on_checkpoint: Callable[[Checkpoint], None] = lambda checkpoint: None,
) -> IngestResult:
    """Reads the planned period into the ledger. After an error, the windows that were committed stay.

    The schedule gives the source's `checkpoint`. Each window then stores a newer one, which `on_checkpoint` gets.
    """
    context = source.context
    writer = IngestWriter(
        context.store,
        context.settings,
        source.name,
        context.cluster or "",
        context.clock,
        checkpoint=checkpoint,
        skips_expired=source.skips_expired_samples(plan),
    )
    try:
        _commit_windows(source, plan, writer, on_checkpoint)
    except GpuLedgerError as error:
        if not writer.committed.until_ms:
            raise
        until = rfc3339(writer.committed.until_ms, context.settings.zone)
        raise type(error)(f"{error} All before {until} is in the ledger, and none of the rest.") from None
    committed = writer.committed
    findings = source.conclude(plan, committed)
    ingest_id, ledger_findings = writer.finish()
    findings = [*findings, *ledger_findings]
    is_of_use = committed.cards or committed.has_records or committed.has_counters or committed.has_health
    if source.needs_gpu_series and not is_of_use:
        findings.append(_no_gpu_telemetry(source.display_name))
    return IngestResult(
        ingest=ingests.find(context.store, ingest_id),
        clusters=sorted(committed.clusters),
        cards=len(committed.cards),
        has_token_counters=committed.has_counters,
        has_health=committed.has_health,
        findings=findings,
    )


def _commit_windows(
    source: Source, plan: ReadPlan, writer: IngestWriter, on_checkpoint: Callable[[Checkpoint], None]
) -> None:
    context = source.context

    def check_stop(task: str, finished: float) -> None:
        context.check_stop()

    # Workers that are never entered run every task in this thread.
    pool = Workers(context.scheduler, context.check_stop) if source.uses_workers else nullcontext(Workers())
    # These close in reverse order, so the workers have ended before the staging lock is released.
    with (
        closing(Staging(context.store)) as staging,
        pool as workers,
        closing(source.windows(plan, workers, staging)) as windows,
    ):
        for window in windows:
            context.check_stop()
            writer.commit(window, workers, context.progress if window.shows_progress else check_stop)
            if writer.checkpoint:
                on_checkpoint(writer.checkpoint)


def _no_gpu_telemetry(source_name: str) -> Finding:
    return Finding(
        "no_gpu_telemetry",
        "warning",
        source_name,
        "This source has scheduler records but no GPU series, so it cannot say how busy the GPUs were.",
        "Ingest the source that has dcgm-exporter's or AMD's metrics as well.",
    )
