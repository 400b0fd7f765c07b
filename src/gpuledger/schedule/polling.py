"""The scheduled tasks that ingest a source, and the two for sources that keep a history: servers and Slurm."""

import threading
from abc import abstractmethod
from dataclasses import replace

from gpuledger.core.findings import Finding
from gpuledger.core.times import SECOND_MS, parse_duration_ms, rfc3339
from gpuledger.model.settings.sections.schedule import Source as SourceSettings
from gpuledger.pipeline.ingest.checkpoints import Checkpoint, load_checkpoint
from gpuledger.pipeline.ingest.run import run_ingest
from gpuledger.pipeline.ingest.sources.protocol import IngestContext, ReadPlan, Source
from gpuledger.pipeline.ingest.sources.server import NoGpuData, ServerSource
from gpuledger.pipeline.ingest.sources.slurm import FinishedRuns, SlurmSource
from gpuledger.schedule.context import TaskContext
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
        self._ingest_context = IngestContext(
            store=context.store,
            settings=context.settings,
            cluster=entry.cluster,
            clock=context.clock,
            progress=context.progress,
            scheduler=schedule.scheduler,
            check_stop=context.stop_signal.check,
            blocking=context.stop_signal.blocking,
        )

    @staticmethod
    @abstractmethod
    def handles(entry: SourceSettings) -> bool:
        """Returns whether the entry is for a source of this kind."""

    def attempt(self) -> int:
        with self._reading:
            return super().attempt()

    def read_newest(self) -> None:
        """Brings the ledger up to the present, for the last check before an action. Any thread may call this.

        By default it does nothing, which suits a source that is committed every few seconds anyway.
        """

    def _plan_round(self, source: Source) -> tuple[ReadPlan, Checkpoint]:
        with self.context.store.read() as snapshot:
            checkpoint = load_checkpoint(snapshot, source.name, self._entry.cluster or "", self.context.clock())
        self.data_until_ms = checkpoint.last_sample_ms
        return source.plan_round(checkpoint), checkpoint

    def _ingest_round(self, source: Source) -> list[Finding]:
        plan, checkpoint = self._plan_round(source)
        return run_ingest(source, plan, checkpoint, self._note_checkpoint).findings

    def _note_checkpoint(self, checkpoint: Checkpoint) -> None:
        self.data_until_ms = checkpoint.last_sample_ms


class ServerTask(SourceTask):
    kind = "prometheus"

    @staticmethod
    def handles(entry: SourceSettings) -> bool:
        return bool(entry.url)

    def run(self) -> list[Finding]:
        server = self._connect()
        with self.context.stop_signal.closing_on_stop(server.close):
            source = ServerSource(self._ingest_context, server)
            plan, checkpoint = self._plan_round(source)
            start_ms, end_ms = plan.period
            if start_ms >= end_ms:
                return []
            try:
                findings = run_ingest(source, plan, checkpoint, self._note_checkpoint).findings
            except NoGpuData:
                if not self._has_samples_since(server, end_ms):
                    raise
                message = "The server's GPU data is all newer than telemetry.settle, so none has been read yet."
                return [Finding("source_new", "info", self.name, message, "A later round reads it.")]
        settings, newest_ms = self.context.settings, self.data_until_ms or start_ms
        if end_ms - newest_ms <= settings.telemetry.max_gap_ms:
            return findings
        message = f"The server answers, and has no GPU data after {rfc3339(newest_ms, settings.zone)}."
        remedy = "Check that the exporters run and are scraped. Samples that come later will be read."
        warnings = [finding for finding in findings if finding.severity != "info"]
        return [Finding("source_silent", "warning", self.name, message, remedy), *warnings]

    def read_newest(self) -> None:
        """Reads the minutes that a round leaves to settle. The checkpoint stays, so a round reads them again."""
        server = self._connect()
        with self._reading, self.context.stop_signal.closing_on_stop(server.close):
            source = ServerSource(self._ingest_context, server)
            run_ingest(source, source.plan_read(None))

    def _connect(self) -> Prometheus:
        entry = self._entry
        connection = self.context.connection(entry, parse_duration_ms(entry.timeout or "2m") / SECOND_MS)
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

    def _has_samples_since(self, server: Prometheus, start_ms: int) -> bool:
        counter = SampleCounter(server, Normaliser(self.context.settings.telemetry))
        return counter.count((start_ms, self.context.clock())).samples > 0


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
