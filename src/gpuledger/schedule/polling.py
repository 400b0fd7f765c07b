"""The scheduled tasks that ingest a source, and the two for sources that keep a history: servers and Slurm."""

import threading
from abc import abstractmethod
from contextlib import closing
from dataclasses import replace
from functools import partial

from gpuledger.core.findings import Finding
from gpuledger.core.times import SECOND_MS, parse_duration_ms, rfc3339
from gpuledger.model.settings.sections.schedule import Source as SourceSettings
from gpuledger.pipeline.ingest.checkpoints import Checkpoint, load_checkpoint
from gpuledger.pipeline.ingest.run import run_ingest
from gpuledger.pipeline.ingest.sources.protocol import IngestContext, Source
from gpuledger.pipeline.ingest.sources.server import NoGpuData, ServerSource
from gpuledger.pipeline.ingest.sources.slurm import FinishedRuns, SlurmSource
from gpuledger.schedule.apart import run_apart
from gpuledger.schedule.context import TaskContext, WorkContext
from gpuledger.schedule.tasks import Task
from gpuledger.sources.exporters.normalise import Normaliser
from gpuledger.sources.prometheus.client import Prometheus
from gpuledger.sources.prometheus.sample_counts import SampleCounter
from gpuledger.sources.run_options import RecordOptions


class SourceTask(Task):
    """The task for one [[source]] entry of the settings. Each run is one round, which resumes from a checkpoint."""

    default_every: str | None = None
    """The time between rounds for an entry that gives none. None stands for `schedule.every`."""

    def __init__(self, context: TaskContext, name: str, entry: SourceSettings) -> None:
        schedule = context.settings.schedule
        super().__init__(context, name, parse_duration_ms(entry.every or self.default_every or schedule.every))
        self._entry = entry
        self._reading = threading.Lock()
        self._ingest_context = _make_ingest_context(context, entry)

    @staticmethod
    @abstractmethod
    def handles(entry: SourceSettings) -> bool:
        """Returns whether the entry is for a source of this kind."""

    @property
    def is_reading(self) -> bool:
        return self._reading.locked()

    def attempt(self) -> int:
        with self._reading:
            return super().attempt()

    def read_newest(self) -> None:
        """Brings the ledger up to the present, for the last check before an action. Any thread may call this.

        By default it does nothing, which suits a source that is committed every few seconds anyway.
        """

    def _ingest_round(self, source: Source) -> list[Finding]:
        checkpoint = _checkpoint_of(self.context, self._entry, source.name)
        self.data_until_ms = checkpoint.last_sample_ms
        return run_ingest(source, source.plan_round(checkpoint), checkpoint, self._note_checkpoint).findings

    def _note_checkpoint(self, checkpoint: Checkpoint) -> None:
        self.data_until_ms = checkpoint.last_sample_ms


class ServerTask(SourceTask):
    kind = "prometheus"

    @staticmethod
    def handles(entry: SourceSettings) -> bool:
        return bool(entry.url)

    def run(self) -> list[Finding]:
        with closing(_connect(self.context, self._entry)) as server:
            source_name = server.name
        try:
            return run_apart(self.context, partial(_read_server_round, self.name, self._entry))
        finally:
            self.data_until_ms = _checkpoint_of(self.context, self._entry, source_name).last_sample_ms

    def read_newest(self) -> None:
        """Reads the minutes that a round leaves to settle. The checkpoint stays, so a round reads them again."""
        server = _connect(self.context, self._entry)
        with self._reading, self.context.stop_signal.closing_on_stop(server.close):
            source = ServerSource(self._ingest_context, server)
            run_ingest(source, source.plan_read(None))


class SlurmTask(SourceTask):
    kind = "sacct"

    def __init__(self, context: TaskContext, name: str, entry: SourceSettings) -> None:
        super().__init__(context, name, entry)
        self._finished = FinishedRuns()

    @staticmethod
    def handles(entry: SourceSettings) -> bool:
        return entry.sacct

    def run(self) -> list[Finding]:
        options = RecordOptions(zone=self.context.settings.zone, cluster=self._entry.cluster)
        return self._ingest_round(SlurmSource(self._ingest_context, options, self._finished))

    def read_newest(self) -> None:
        self.attempt()

    def _note_checkpoint(self, checkpoint: Checkpoint) -> None:
        super()._note_checkpoint(checkpoint)
        self._finished.note_committed(checkpoint.ingest_id)


def _make_ingest_context(context: WorkContext, entry: SourceSettings) -> IngestContext:
    return IngestContext(
        store=context.store,
        settings=context.settings,
        cluster=entry.cluster,
        clock=context.clock,
        progress=context.progress,
        scheduler=context.settings.schedule.scheduler,
        check_stop=context.stop_signal.check,
        blocking=context.stop_signal.blocking,
    )


def _checkpoint_of(context: WorkContext, entry: SourceSettings, source_name: str) -> Checkpoint:
    with context.store.read() as snapshot:
        return load_checkpoint(snapshot, source_name, entry.cluster or "", context.clock())


def _connect(context: WorkContext, entry: SourceSettings) -> Prometheus:
    connection = context.connection(entry, parse_duration_ms(entry.timeout or "2m") / SECOND_MS)
    retries = connection.retries if entry.retries is None else entry.retries
    connection = replace(
        connection,
        selector=entry.selector,
        retries=retries,
        compress=entry.compress,
        cloud=entry.cloud,
        remote_read=entry.remote_read is not False,
    )
    return Prometheus(entry.url or "", connection)


def _read_server_round(name: str, entry: SourceSettings, context: WorkContext) -> list[Finding]:
    """Reads a server from its checkpoint on. It keeps nothing but in the ledger, so any process can do it."""
    server, settings = _connect(context, entry), context.settings
    with context.stop_signal.closing_on_stop(server.close):
        source = ServerSource(_make_ingest_context(context, entry), server)
        checkpoints = [_checkpoint_of(context, entry, source.name)]
        plan = source.plan_round(checkpoints[0])
        start_ms, end_ms = plan.period
        if start_ms >= end_ms:
            return []
        try:
            findings = run_ingest(source, plan, checkpoints[0], checkpoints.append).findings
        except NoGpuData:
            if not SampleCounter(server, Normaliser(settings.telemetry)).count((end_ms, context.clock())).samples:
                raise
            message = "The server's GPU data is all newer than telemetry.settle, so none has been read yet."
            return [Finding("source_new", "info", name, message, "A later round reads it.")]
    newest_ms = checkpoints[-1].last_sample_ms or start_ms
    if end_ms - newest_ms <= settings.telemetry.max_gap_ms:
        return findings
    message = f"The server answers, and has no GPU data after {rfc3339(newest_ms, settings.zone)}."
    remedy = "Check that the exporters run and are scraped. Samples that come later will be read."
    warnings = [finding for finding in findings if finding.severity != "info"]
    return [Finding("source_silent", "warning", name, message, remedy), *warnings]
