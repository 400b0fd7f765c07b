"""Turns the samples of token counters into whole numbers, and drops the impossible ones (rule 3)."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from gpuledger.core.findings import Finding, some_of
from gpuledger.model.counters import ENGINE, UNKNOWN, Counters, Figure
from gpuledger.model.settings.schema import Telemetry
from gpuledger.sources.inference.dialects import PROCESS_START, plain_name
from gpuledger.sources.inference.labels import LabelReader
from gpuledger.sources.samples import NO_TIME, Samples

_SCALES = {Figure.PREFILL: 1e6, Figure.DECODE: 1e6, Figure.CREATED: 1e3, Figure.STARTED: 1e3, Figure.PRESENT: 0}
# Above this, a float no longer holds every whole number.
_HIGHEST = 2**53
_REMEDIES = {
    "pod": "Have the scrape add the labels `namespace` and `pod`, which tie the tokens to the GPUs' cost. Without "
    "them, a server that two scrape jobs read may count twice.",
    "model": "If neither does, have the scrape add `model_name`.",
}


@dataclass
class CounterTally:
    """What an ingest has seen of token counters."""

    lacking: set[tuple[str, str]] = field(default_factory=set)
    """Each label that some counter lacks, `pod` or `model`, with the counter's metric."""

    def add(self, more: "CounterTally") -> None:
        self.lacking |= more.lacking

    def findings(self, where: str) -> Iterator[Finding]:
        for label in _REMEDIES:
            if metrics := {metric for lacked, metric in self.lacking if lacked == label}:
                yield counter_without(label, metrics, where)


def counter_without(label: str, names: set[str], where: str) -> Finding:
    unless = ", unless the pod's label llm-d.ai/model or the settings name one" if label == "model" else ""
    message = f"Some series of {some_of(names)} name no {label}. Their tokens count under {UNKNOWN}{unless}."
    return Finding(f"counter_without_{label}", "warning", where, message, _REMEDIES[label])


def without_untimed_starts(samples: Samples) -> Samples:
    """Leaves out a process's start that has no timestamp. An exporter that stamps its own samples may not stamp it."""
    if not len(samples) or samples.times_ms.min() != NO_TIME:
        return samples
    is_start = np.array([plain_name(labels["__name__"]) == PROCESS_START for labels in samples.labels])
    return samples.only(~np.repeat(is_start, np.diff(samples.offsets)) | (samples.times_ms != NO_TIME))


class CounterReader:
    """Reads the token counters of one ingest."""

    def __init__(self, telemetry: Telemetry) -> None:
        self.labels = LabelReader(telemetry)
        self._targets: set[tuple[str, str]] = set()
        self._held_starts: dict[str, list[Counters]] = {}

    def wants(self, metric: str) -> bool:
        return bool(self.labels.vocabulary.meanings(metric))

    def reads(self, metric: str) -> bool:
        return self.wants(metric) or plain_name(metric) == PROCESS_START

    def read(self, cluster: str, samples: Samples, tally: CounterTally, dropped: Counter[str]) -> Counters | None:
        """Returns the counters among a cluster's samples, with the starts of their processes.

        Every program exports its start. So a start is held back until its target shows a counter, which in a file may
        be much later.
        """
        metrics = set(filter(self.reads, {labels["__name__"] for labels in samples.labels}))
        if not metrics:
            return None
        samples = samples.only_series([labels["__name__"] in metrics for labels in samples.labels])
        counters = self._in_whole_numbers(samples, tally, dropped)
        self._targets |= {(cluster, one.target) for one in counters.series if one.figure != Figure.STARTED}
        parts, held = [], []
        for part in (*self._held_starts.pop(cluster, []), counters):
            is_known = np.array([(cluster, one.target) in self._targets for one in part.series], bool)[part.row]
            if is_known.any():
                parts.append(part.only(is_known))
            if not is_known.all():
                held.append(part.only(~is_known))
        self._held_starts[cluster] = held
        return Counters.concatenate(parts) if parts else None

    def _in_whole_numbers(self, samples: Samples, tally: CounterTally, dropped: Counter[str]) -> Counters:
        found = [self.labels.series(labels) for labels in samples.labels]
        samples = samples.only_series([one is not None for one in found])
        series = [one for one in found if one]
        for one, labels in zip(series, samples.labels, strict=True):
            if one.figure in (Figure.INPUT, Figure.OUTPUT):
                # A gateway holds no GPUs, so its pod does not matter.
                if not one.server.pod and one.server.layer == ENGINE:
                    tally.lacking.add(("pod", labels["__name__"]))
                if not one.server.model:
                    tally.lacking.add(("model", labels["__name__"]))
        row = np.repeat(np.arange(len(series), dtype=np.int32), np.diff(samples.offsets))
        with np.errstate(invalid="ignore", over="ignore"):
            values = np.rint(samples.values * np.array([_SCALES.get(one.figure, 1) for one in series], float)[row])
            is_possible = (values >= 0) & (values <= _HIGHEST)
            counters = Counters(series, row, samples.times_ms, values.astype(np.int64))
        for number, count in zip(*np.unique(row[~is_possible], return_counts=True), strict=True):
            if series[number].figure != Figure.STARTED:
                dropped[samples.labels[number]["__name__"]] += int(count)
        return counters.only(is_possible)
