"""The scheduled task for a Kubernetes API server, which is watched all the time."""

from dataclasses import replace

from gpuledger.core.errors import SourceError
from gpuledger.core.findings import Finding
from gpuledger.core.times import SECOND_MS, parse_duration_ms
from gpuledger.model.settings.sections.schedule import Source
from gpuledger.pipeline.ingest.sources.kubernetes import KubernetesSource
from gpuledger.schedule.context import TaskContext
from gpuledger.schedule.polling import SourceTask

# A watch that breaks off leaves up to this much time unconfirmed.
_LONGEST_WATCH_SECONDS = 10


class WatchTask(SourceTask):
    """The watcher's threads never wait for the ledger. Each round commits what they have seen."""

    kind = "kubernetes"
    # After a kill, the next process resumes from the last round. A busy server remembers little more than a minute.
    default_every = "30s"

    def __init__(self, context: TaskContext, name: str, entry: Source) -> None:
        super().__init__(context, name, entry)
        self.keeps_watching = True
        """Without this, the task reads the server only once."""
        self._source: KubernetesSource | None = None

    @staticmethod
    def handles(entry: Source) -> bool:
        return entry.kubernetes

    def run(self) -> list[Finding]:
        source = self._source = self._source or self._connect()
        findings = self._ingest_round(source)
        if not source.watcher.is_alive and not self.context.stop_signal.event.is_set():
            raise SourceError("A fault in gpuledger has ended a watch. The log says where; please report it.")
        return findings

    def finish(self) -> None:
        """Commits what was seen since the last round, once the schedule has been told to stop."""
        if self._source:
            try:
                self.attempt()
            finally:
                self._source.close()

    def _connect(self) -> KubernetesSource:
        entry, stop_signal = self._entry, self.context.stop_signal
        # A stop does not interrupt a commit, since nobody could see these changes again.
        unstoppable = replace(self._ingest_context, check_stop=lambda: None, progress=lambda task, finished: None)
        kubeconfig = self.context.path(entry.kubeconfig) if entry.kubeconfig else None
        with stop_signal.blocking():
            timeout_seconds = parse_duration_ms(entry.timeout or "2m") / SECOND_MS
            source = KubernetesSource(unstoppable, entry.context, kubeconfig, timeout_seconds)
            if not self.keeps_watching:
                source.watcher.read_once()
                return source
        source.watcher.start(min(_LONGEST_WATCH_SECONDS, self.every_ms // SECOND_MS), stop_signal.event)
        while source.watcher.is_starting:
            stop_signal.event.wait(0.05)
            stop_signal.check()
        return source
