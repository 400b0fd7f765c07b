"""The files that a site hands to `gpuledger ingest`, as values that can be changed before they are written."""

from dataclasses import dataclass, replace
from datetime import UTC, datetime

from gpuledger.simulator import Series
from tests.simulator.text_formats import write_exposition

MINUTE_MS = 60_000
HOUR_MS = 60 * MINUTE_MS
EXPORTER = "the exporter"
KUBE_STATE = "kube-state-metrics"
SCHEDULER = "the scheduler's gauges"
SACCT = "sacct"


@dataclass(frozen=True)
class SampleFile:
    """The samples of one source, as exposition text."""

    source: str
    series: tuple[Series, ...]
    missing_bytes: int = 0
    """This many bytes are cut off the end of the last line."""

    def write(self, path):
        write_exposition(self.series, path)
        _cut_off(path, self.missing_bytes)


@dataclass(frozen=True)
class SacctFile:
    """The saved output of sacct."""

    columns: tuple[str, ...]
    rows: tuple[dict[str, str], ...]
    period_ms: tuple[int, int] | None = None
    """The period that the user gives at ingest, if any."""
    missing_bytes: int = 0
    source: str = SACCT

    def write(self, path):
        lines = [self.columns, *([row[column] for column in self.columns] for row in self.rows)]
        path.write_text("".join("|".join(line) + "\n" for line in lines))
        _cut_off(path, self.missing_bytes)


def _cut_off(path, byte_count):
    if byte_count:
        with path.open("r+b") as file:
            file.truncate(max(0, path.stat().st_size - byte_count))


def keep_samples(series, wanted):
    """Returns the series with only the samples that a mask selects."""
    return replace(series, times_ms=series.times_ms[wanted], values=series.values[wanted])


def change_labels(series, changes):
    """Returns the series with some labels changed. A value of None removes its label."""
    return replace(series, labels={name: value for name, value in (series.labels | changes).items() if value})


def to_datetime(instant_ms):
    return datetime.fromtimestamp(instant_ms / 1000, UTC)


def format_time(instant_ms):
    return f"{to_datetime(instant_ms):%Y-%m-%dT%H:%M:%S}"


def parse_time(text):
    """Returns a time of sacct in milliseconds, or None for `Unknown`, `None` and an empty cell."""
    if not text[:1].isdigit():
        return None
    return int(datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp() * 1000)


def format_duration(duration_ms):
    minutes, seconds = divmod(duration_ms // 1000, 60)
    return f"{minutes // 60:02d}:{minutes % 60:02d}:{seconds:02d}"


def parse_duration(text):
    """Returns a duration of less than a day in milliseconds, or None for an empty cell."""
    if not text:
        return None
    hours, minutes, seconds = map(int, text.split(":"))
    return ((hours * 60 + minutes) * 60 + seconds) * 1000
