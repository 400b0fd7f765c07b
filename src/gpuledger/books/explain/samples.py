"""Reads the stored samples behind a workload's hours."""

from collections.abc import Iterator, Mapping, Sequence

from gpuledger.analysis.usage.job import FoundWorkload
from gpuledger.billing.pricing.pricer import Biller
from gpuledger.books.explain.explanation import Subject
from gpuledger.core import times
from gpuledger.core.errors import InputError
from gpuledger.core.times import Interval
from gpuledger.ledger.catalog.files import FileKind
from gpuledger.ledger.storage import parquet
from gpuledger.model.metrics import UNITS
from gpuledger.model.readings import DROPPED
from gpuledger.model.results.rows import SampleRow

_MOST_SAMPLES = 500_000


def read_samples(biller: Biller, found: FoundWorkload, subject: Subject) -> list[SampleRow]:
    """Returns each card's samples from the time in which the workload held it. Copies of a sample are shown once."""
    snapshot, during, cards = biller.snapshot, subject.during, dict[str, list[Interval]]()
    for usage in filter(subject.is_own, biller.lines(during, ["gpu", "hour"], (), found.workloads())):
        hour = usage.bucket_ms, times.hour_end_ms(usage.bucket_ms, biller.pricing.settings.zone)
        cards.setdefault(usage.values["gpu"] or "", []).append(hour)
    ran = [(row.start_ms, row.end_ms) for row in found.rows if row.start_ms is not None and row.end_ms is not None]
    wanted = {card: times.within(times.within(hours, ran), [during]) for card, hours in cards.items()}
    anywhere = times.union(interval for intervals in wanted.values() for interval in intervals)
    seen: set[tuple[int, str, str, str, float | None, str]] = set()
    for entry in snapshot.catalog.files(FileKind.READINGS, during, found.cluster_id):
        if times.within([(entry.start_ms, entry.end_ms)], anywhere):
            seen.update(_in_file(snapshot.content(entry), wanted))
        if len(seen) > _MOST_SAMPLES:
            raise InputError(f"{found.name} has over {_MOST_SAMPLES:,} samples. Ask for fewer with --from and --to.")
    return [
        SampleRow(
            time=times.to_datetime(at_ms), gpu=card, slice=slice_id or None, signal=signal, value=value, metric=metric
        )
        for at_ms, card, slice_id, signal, value, metric in sorted(
            seen, key=lambda sample: (sample[:4], sample[5], sample[4] or 0)
        )
    ]


def _in_file(
    content: bytes, wanted: Mapping[str, Sequence[Interval]]
) -> Iterator[tuple[int, str, str, str, float | None, str]]:
    for (origin, metric, signal), times_ms, values in parquet.readings_from_bytes(content):
        for interval in wanted.get(origin.card, ()):
            first, stop = times_ms.searchsorted(interval)
            for at_ms, value in zip(times_ms[first:stop].tolist(), values[first:stop].tolist(), strict=True):
                reading = None if value == DROPPED else value / UNITS[signal].steps
                yield at_ms, origin.card, origin.slice_id, signal.value, reading, metric
