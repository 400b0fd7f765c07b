"""Reads the node agent's JSON lines as the very series that its Prometheus page shows, so both give the same hours."""

import re
from collections.abc import Iterator
from typing import IO, Any

import msgspec
import numpy as np

from gpuledger.core.errors import SourceError
from gpuledger.core.times import EARLIEST_MS, LATEST_MS
from gpuledger.model.metrics import (
    AGENT_FORMAT,
    AGENT_SERIES,
    AGENT_XID_EVENTS,
    HEALTH_RECORD_SCOPES,
    HEALTH_SERIES,
    Scope,
    agent_labels,
)
from gpuledger.sources.samples import Labels, Samples

_MAX_LINE_CHARACTERS = 2**20
_SAMPLES_A_PART = 500_000
_NAMES = {series.field: series.name for series in AGENT_SERIES if series.metric}
_GCM_GROUPS = ("int", "double", "normal")
# As a scrape would, this tells the agent's series from those of an exporter that names nobody on the same card.
_TARGET = {"job": "gpuledger-agent"}
_FORMAT_KEY, _VERSION = AGENT_FORMAT


def recognises(beginning: str) -> bool:
    """Returns whether the text has the key of the agent's format, which is first unless a tool has sorted the keys."""
    return bool(re.match(rf'[\[{{ \t]*"{_FORMAT_KEY}"|[\[{{][^\n]*"{_FORMAT_KEY}"\s*:\s*\d', beginning))


def read(lines: IO[str], where: str, metric_names: set[str]) -> Iterator[Samples]:
    """Yields the samples in the agent's records, and adds their metrics' names to `metric_names`."""
    builder = _SampleBuilder()
    for number, line in enumerate(iter(lambda: lines.readline(_MAX_LINE_CHARACTERS), ""), 1):
        try:
            for record in _records_in(line):
                builder.add(record)
        except ValueError as error:
            raise SourceError(f"{where}, line {number:,}, {error}") from None
        if len(builder.values) >= _SAMPLES_A_PART:
            yield builder.samples(metric_names)
            builder = _SampleBuilder()
    yield builder.samples(metric_names)


def _records_in(line: str) -> Iterator[dict[str, Any]]:
    """Yields a line's records of GPUs and health. As GCM's sinks do, the agent's may write arrays or group fields."""
    if len(line) == _MAX_LINE_CHARACTERS:
        raise ValueError("is over 1 MiB, and so is no record of the agent. Remove it.")
    try:
        parsed = msgspec.json.decode(line) if line.strip() else []
    except (msgspec.DecodeError, RecursionError):
        raise ValueError("is truncated, or is not JSON. Copy the file again, or remove that line.") from None
    for record in parsed if isinstance(parsed, list) else [parsed]:
        if not isinstance(record, dict) or _FORMAT_KEY not in record:
            raise ValueError("is no record of the agent. Remove it.")
        if record[_FORMAT_KEY] != _VERSION:
            raise ValueError("is in a format that this version does not know. Upgrade gpuledger.")
        for group in _GCM_GROUPS:
            if isinstance(record.get(group), dict):
                record |= record[group]
        if record.get("record") in ("gpu", *HEALTH_RECORD_SCOPES):
            yield record


class _SampleBuilder:
    def __init__(self) -> None:
        self._labels: list[Labels] = []
        self._numbers: dict[tuple[tuple[str, str], ...], dict[str, int]] = {}
        self._series: list[int] = []
        self._times_ms: list[int] = []
        self.values: list[float] = []

    def add(self, record: dict[str, Any]) -> None:
        start_ms = record.get("start_ms")
        if not isinstance(start_ms, int) or not EARLIEST_MS <= start_ms < LATEST_MS:
            raise ValueError("has no start_ms between 2015 and 2050. Check the node's clock, and remove that line.")
        if scope := HEALTH_RECORD_SCOPES.get(record["record"]):
            self._add_health(record, scope, start_ms)
            return
        values = {name: record[field] for field, name in _NAMES.items() if record.get(field) is not None}
        self._add(agent_labels(record, Scope.HOLDER), start_ms, values)
        if isinstance(events := record.get("xid_events"), dict):
            for xid, count in events.items():
                self._add(agent_labels(record, Scope.DEVICE) | {"xid": xid}, start_ms, {AGENT_XID_EVENTS: count})

    def _add_health(self, record: dict[str, Any], scope: Scope, start_ms: int) -> None:
        labels = agent_labels(record, scope)
        for series in (one for one in HEALTH_SERIES if one.scope == scope):
            value = record.get(series.field)
            if series.by and isinstance(value, dict):
                for key, own in value.items():
                    self._add(labels | {series.by: key}, start_ms, {series.name: own})
            elif not series.by and value is not None:
                self._add(labels, start_ms, {series.name: value})

    def _add(self, labels: Labels, start_ms: int, values: dict[str, Any]) -> None:
        numbers = self._numbers.setdefault(tuple(labels.items()), {}) if values else {}
        for name, value in values.items():
            if type(value) not in (int, float) or abs(value) > 1e300:
                raise ValueError(f"has a value for {name} that is no number. Remove that line.")
            if name not in numbers:
                numbers[name] = len(self._labels)
                self._labels.append({"__name__": name, **_TARGET, **labels})
            self._series.append(numbers[name])
            self._times_ms.append(start_ms)
            self.values.append(value)

    def samples(self, metric_names: set[str]) -> Samples:
        metric_names.update(labels["__name__"] for labels in self._labels)
        series, times_ms = np.array(self._series, np.int64), np.array(self._times_ms, np.int64)
        return Samples.grouped(self._labels, series, times_ms, np.array(self.values, np.float64))
