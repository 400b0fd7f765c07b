"""What the ingest loop asks of a source: its name, where to resume, and its evidence, one window at a time.

To add a source, subclass `AddressedSource` in a module beside this one, and list the class in `kinds.py`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from gpuledger.core.connection import Connection
from gpuledger.core.errors import InputError
from gpuledger.core.findings import Finding
from gpuledger.core.progress import Progress
from gpuledger.core.times import DAY_MS, EARLIEST_MS, HOUR_MS, Interval, parse_duration_ms, rfc3339
from gpuledger.ledger.store import Store
from gpuledger.model.settings.schema import Settings
from gpuledger.pipeline.ingest.checkpoints import Checkpoint
from gpuledger.pipeline.ingest.commit import Committed, Window
from gpuledger.pipeline.ingest.encode import Staging
from gpuledger.pipeline.workers import Workers
from gpuledger.sources.run_options import RecordOptions

_FIRST_READ_DAYS = 31


@dataclass(frozen=True)
class IngestContext:
    """The ledger that an ingest writes to, and the caller's means to watch and to stop the ingest."""

    store: Store
    settings: Settings
    cluster: str | None
    """The cluster name that the user gave. It overrides any name in the source."""
    clock: Callable[[], int]
    progress: Progress
    scheduler: str | None = None
    """The address of the Dask cluster that does the work, if there is one."""
    check_stop: Callable[[], None] = lambda: None
    """Long work calls this function often. It raises to abandon the ingest."""
    blocking: Callable[[], AbstractContextManager[None]] = nullcontext
    """A source enters this context for a call that cannot be interrupted, so that a stop need not wait for the call."""

    @property
    def settle_ms(self) -> int:
        """How long a sample or a record usually takes, at most, to reach its source."""
        return parse_duration_ms(self.settings.telemetry.settle)

    def format_interval(self, interval: Interval) -> str:
        start, end = (rfc3339(edge_ms, self.settings.zone) for edge_ms in interval)
        return f"from {start} to {end}"


@dataclass(frozen=True)
class ReadPlan:
    """The period that one ingest reads, and how that period was chosen."""

    period: Interval
    is_given: bool = False
    """The user gave the period."""
    resumes: bool = False
    """The period continues from an earlier read of the same source."""
    expects_data: bool = False
    """The source should have data from the period's start on, so a gap there deserves a warning."""


class Source(ABC):
    """Somewhere that evidence comes from. One instance serves one ingest.

    A subclass must give `name` and `windows`. The defaults of the rest suit a source that keeps its own history, and
    so can be asked for any period.
    """

    uses_workers = True
    """Large work may go to worker processes or to Dask."""
    needs_gpu_series = False
    """The user is warned if the ingest brings neither GPU series nor job records."""

    def __init__(self, context: IngestContext) -> None:
        self.context = context

    @property
    @abstractmethod
    def name(self) -> str:
        """The name under which the ledger stores this source's ingests, and finds where to resume."""

    @property
    def display_name(self) -> str:
        """What messages call the source."""
        return self.name

    @abstractmethod
    def windows(self, plan: ReadPlan, workers: Workers, staging: Staging) -> Generator[Window, None, None]:
        """Yields the period's evidence. Each window is committed before the next one is asked for.

        A source that yields no window must raise, here or in `conclude`.
        """

    def conclude(self, plan: ReadPlan, committed: Committed) -> list[Finding]:
        """Returns the source's findings after its last window, or raises if the read brought nothing of use."""
        return []

    def close(self) -> None:  # noqa: B027 - most sources hold nothing open.
        """Releases the source's connections."""

    def skips_expired_samples(self, plan: ReadPlan) -> bool:
        """Returns whether samples of days past their retention are left out. Otherwise they fail the ingest.

        A read whose start nobody chose would fail again on every try, so by default it leaves them out.
        """
        return not plan.is_given

    def plan_read(self, period: Interval | None) -> ReadPlan:
        """Plans an ingest that a user asked for. With no period, it resumes from the source's newest stored sample."""
        now_ms = self.context.clock()
        if period:
            return ReadPlan(self._limit_to_past(period, now_ms), is_given=True, expects_data=True)
        last_sample_ms = self._last_stored_sample_ms(now_ms)
        if last_sample_ms is None:
            return ReadPlan((now_ms - now_ms % DAY_MS - _FIRST_READ_DAYS * DAY_MS, now_ms))
        return ReadPlan((self.resume_from(min(last_sample_ms, now_ms - 1)), now_ms), resumes=True, expects_data=True)

    def resume_from(self, last_sample_ms: int) -> int:
        """Returns where `plan_read` resumes. Reads overlap, since remote writes and Slurm's records arrive late."""
        return last_sample_ms - self.context.settle_ms

    def plan_round(self, checkpoint: Checkpoint) -> ReadPlan:
        """Plans one round of the schedule, which resumes from the checkpoint of the last round."""
        now_ms = self.context.clock()
        if checkpoint.last_sample_ms:
            start_ms, resumes = checkpoint.last_sample_ms - self.context.settle_ms, True
        else:
            start_ms, resumes = self._first_round_start(checkpoint, now_ms)
        return ReadPlan((min(start_ms, now_ms - 1), now_ms), resumes=resumes, expects_data=bool(checkpoint.ingest_id))

    def _first_round_start(self, checkpoint: Checkpoint, end_ms: int) -> tuple[int, bool]:
        """Returns where to start while the checkpoint has no sample, and whether that resumes an earlier read."""
        has_run = bool(checkpoint.ingest_id)
        if not has_run and (read_by_hand_ms := self._last_stored_sample_ms(self.context.clock())):
            return read_by_hand_ms - self.context.settle_ms, True
        start_ms = end_ms - parse_duration_ms(self.context.settings.schedule.look_back)
        return start_ms - start_ms % HOUR_MS, has_run

    def _last_stored_sample_ms(self, now_ms: int) -> int | None:
        name = self.name
        with self.context.store.read() as snapshot:
            return snapshot.catalog.last_sample_ms(name, self.context.cluster or "", now_ms)

    def _limit_to_past(self, period: Interval, now_ms: int) -> Interval:
        start_ms, end_ms = period
        if start_ms >= now_ms:
            raise InputError(f"The period {self.context.format_interval(period)} has not begun. Give one in the past.")
        if end_ms <= EARLIEST_MS:
            raise InputError(f"The period {self.context.format_interval(period)} is before any GPU exporter existed.")
        return max(start_ms, EARLIEST_MS), min(end_ms, now_ms)


@dataclass(frozen=True)
class IngestRequest:
    """What the user gave to `gpuledger ingest`, besides the period and the cluster."""

    address: str | Path
    connection: Connection
    record_options: Callable[[], RecordOptions]
    """Checks and returns the options for scheduler records. Only a source that reads such records calls it."""
    replace: bool
    kube_context: str | None = None


class AddressedSource(Source):
    """A source that a user can name in `gpuledger ingest`."""

    takes_selector = False

    @staticmethod
    @abstractmethod
    def recognises(address: str | Path) -> bool:
        """Returns whether the address names a source of this kind."""

    @classmethod
    @abstractmethod
    def open(cls, context: IngestContext, request: IngestRequest) -> Self:
        """Returns the source at the request's address. The caller closes it."""
