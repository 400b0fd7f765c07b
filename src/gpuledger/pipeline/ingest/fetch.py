"""Fetches a server's windows ahead of their commit. A large window is split into shares, each fetched by one task."""

from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace

from gpuledger.core.times import DAY_MS, SECOND_MS, Interval
from gpuledger.model.settings.schema import Telemetry
from gpuledger.pipeline.ingest.encode import Destination, EncodedBatch, encode_batch
from gpuledger.pipeline.workers import Workers
from gpuledger.sources.exporters.normalise import Normaliser, Tally
from gpuledger.sources.prometheus.client import Prometheus
from gpuledger.sources.prometheus.fetch_plan import LiveSource, PodNames, Share, Window, find_label_names
from gpuledger.sources.prometheus.remote_read.negotiation import Negotiation

_USUAL_STEP_MS = 30 * SECOND_MS
_MOST_WINDOWS_AT_ONCE = 32
# The progress that is shown counts a window's GPU series as this much of its fetch.
_GPU_PART_OF_A_FETCH = 0.9


@dataclass(frozen=True)
class Fetch:
    """The task of fetching a window, or one share of a window."""

    server: Prometheus
    telemetry: Telemetry
    cluster: str | None
    window: Interval
    destination: Destination | None
    label_names: dict[str, str]
    counter_names: tuple[str, ...] = ()
    share: Share | None = None
    """The part of the window to read. None stands for all of it."""


@dataclass
class Fetched:
    """What a task fetched, with the counts of what it dropped and the pods that its GPU series name."""

    batches: list[EncodedBatch]
    tally: Tally
    pods: PodNames


def fetch(task: Fetch) -> Fetched:
    """Reads, normalises and encodes the task's samples. It runs on a worker."""
    normaliser = Normaliser(task.telemetry, task.cluster)
    source = LiveSource(task.server, normaliser, task.label_names, task.counter_names)
    samples, pods = task.share(source, task.window) if task.share else (source.read(task.window), PodNames())
    batches = normaliser.batches(samples, task.server.name)
    del samples
    return Fetched(
        [encode_batch(batch, task.destination, bool(task.share)) for batch in batches], normaliser.tally, pods
    )


@dataclass(frozen=True)
class Fetcher:
    """Runs the fetch tasks of one server, a few windows ahead of the caller."""

    server: Prometheus
    normaliser: Normaliser
    """The tally of every task is added to this normaliser's."""
    cluster: str | None
    workers: Workers
    destination: Callable[[], Destination]
    progress: Callable[[float], None]
    """Other threads call this function with roughly the instant that the fetch of a split window has come to."""
    counter_names: tuple[str, ...]
    negotiation: Negotiation

    def windows(self, period: Interval) -> Generator[tuple[Interval, list[EncodedBatch]], None, None]:
        """Yields each window of the period with its batches, in the order of time."""
        names = find_label_names(self.server, period)
        source, samples = LiveSource(self.server, self.normaliser, names, self.counter_names), 0.0
        threads = ThreadPoolExecutor(_MOST_WINDOWS_AT_ONCE, thread_name_prefix="fetch")
        fetching: deque[tuple[Interval, Future[Fetched]]] = deque()
        try:
            for window in source.windows(*period, self.negotiation.prepare):
                (start_ms, end_ms), samples_a_ms = window.interval, window.series / _USUAL_STEP_MS
                # The number of series is known only for one day at a time, so the estimate looks no further.
                self.workers.expect(samples + samples_a_ms * min(period[1] - start_ms, DAY_MS))
                samples += samples_a_ms * (end_ms - start_ms)
                destination = self.destination() if self.workers.count and window.series else None
                task = Fetch(
                    self.server,
                    self.normaliser.telemetry,
                    self.cluster,
                    window.interval,
                    destination,
                    names,
                    self.counter_names,
                )
                # A window of many shares keeps all workers busy, so the next window waits until it is fetched.
                at_once = min(max(2, self.workers.count + 1) // window.shares, _MOST_WINDOWS_AT_ONCE)
                before = fetching[-1][1] if fetching and not at_once else None
                fetching.append((window.interval, threads.submit(self._fetch, source, window, task, before)))
                while len(fetching) > max(1, at_once):
                    yield self._wait_for(*fetching.popleft())
            while fetching:
                yield self._wait_for(*fetching.popleft())
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def _wait_for(self, window: Interval, future: Future[Fetched]) -> tuple[Interval, list[EncodedBatch]]:
        fetched = future.result()
        if fetched.batches:
            self.negotiation.confirm()
        self.normaliser.tally.add(fetched.tally)
        return window, fetched.batches

    def _fetch(self, source: LiveSource, window: Window, task: Fetch, before: Future[Fetched] | None) -> Fetched:
        """Fetches one window, after waiting for the window `before` if one is given."""
        if before:
            before.result()
            del before
        if window.shares == 1:
            return self.workers.run(fetch, task)
        whole, (start_ms, end_ms) = Fetched([], Tally(), PodNames()), window.interval

        def gather(shares: list[Share], shows_progress: bool = False) -> None:
            for done, part in enumerate(self.workers.map(fetch, (replace(task, share=one) for one in shares)), 1):
                whole.batches += part.batches
                whole.tally.add(part.tally)
                whole.pods.add(part.pods)
                if shows_progress:
                    self.progress(start_ms + (end_ms - start_ms) * (done / len(shares)) * _GPU_PART_OF_A_FETCH)

        gather(source.gpu_shares(window), shows_progress=True)
        # The GPU series name the pods whose records are needed.
        gather(source.named_shares(whole.pods))
        if whole.batches:
            gather(source.node_shares(window))
        return replace(whole, pods=PodNames())
