"""The samples that the schedule has scraped from exporters, as a source."""

from collections.abc import Generator

from gpuledger.core.findings import Finding
from gpuledger.model.object_metadata import telemetry_for_ingest
from gpuledger.model.settings.sections.schedule import SCRAPED
from gpuledger.pipeline.ingest.checkpoints import Checkpoint
from gpuledger.pipeline.ingest.commit import Committed, Window
from gpuledger.pipeline.ingest.encode import Staging
from gpuledger.pipeline.ingest.sources.protocol import IngestContext, ReadPlan, Source
from gpuledger.pipeline.workers import Workers
from gpuledger.sources.exporters.normalise import Normaliser
from gpuledger.sources.samples import Samples


class ScrapedSource(Source):
    """The samples that were buffered since the last round. They are one window."""

    uses_workers = False

    def __init__(self, context: IngestContext, name: str, samples: Samples) -> None:
        """`samples` must hold at least one sample."""
        super().__init__(context)
        self._name = name
        self._sampled = int(samples.times_ms.min()), int(samples.times_ms.max()) + 1
        self._normaliser = Normaliser(telemetry_for_ingest(context.settings), context.cluster)
        self._batches = self._normaliser.batches(samples, name)

    @property
    def name(self) -> str:
        return SCRAPED + self._name

    @property
    def is_empty(self) -> bool:
        """The samples hold no series that the ledger keeps."""
        return not self._batches

    def skips_expired_samples(self, plan: ReadPlan) -> bool:
        return False

    def plan_round(self, checkpoint: Checkpoint) -> ReadPlan:
        """Plans one window for the scraped samples.

        The window begins at the last round's newest sample, unless scraping stopped in between.
        """
        (start_ms, end_ms), last_sample_ms = self._sampled, checkpoint.last_sample_ms
        if last_sample_ms and 0 < start_ms - last_sample_ms <= self.context.settings.telemetry.max_gap_ms:
            return ReadPlan((last_sample_ms, end_ms), resumes=True)
        return ReadPlan(self._sampled)

    def windows(self, plan: ReadPlan, workers: Workers, staging: Staging) -> Generator[Window, None, None]:
        if self.is_empty:
            raise self._normaliser.no_gpu_series(f"The source {self._name}")
        yield Window(self._batches, plan.period)

    def conclude(self, plan: ReadPlan, committed: Committed) -> list[Finding]:
        return list(self._normaliser.tally.findings(self._name))
