"""Turns records into samples of the series in the metric catalog. A sample has the time of its record's start."""

from collections.abc import Iterable, Sequence

from gpuledger.agent.observations import Record
from gpuledger.model.metrics import AGENT_SERIES, HEALTH_RECORD_SCOPES, HEALTH_SERIES, AgentSeries, Scope, agent_labels

Labels = tuple[tuple[str, str], ...]
# Points are keyed by labels and time, so that the several records of a shared device give each series one sample.
Points = dict[tuple[Labels, int], float]
_SCOPES = {"gpu": (Scope.DEVICE, Scope.HOLDER), "host": (Scope.HOST,)} | {
    kind: (scope,) for kind, scope in HEALTH_RECORD_SCOPES.items()
}
ALL_SERIES = (*AGENT_SERIES, *HEALTH_SERIES)


def points_of(records: Iterable[Record], wanted: Sequence[AgentSeries] = ALL_SERIES) -> dict[AgentSeries, Points]:
    found: list[Points] = [{} for _ in wanted]
    for record in records:
        labels = {scope: tuple(agent_labels(record, scope).items()) for scope in _SCOPES[record["record"]]}
        for series, points in zip(wanted, found, strict=True):
            if (value := record.get(series.field)) is None or series.scope not in labels:
                continue
            if not series.by:
                points[labels[series.scope], record["start_ms"]] = value
                continue
            for key, part in (value if isinstance(value, dict) else dict.fromkeys(value, 1)).items():
                points[(*labels[series.scope], (series.by, key)), record["start_ms"]] = part
    return {series: points for series, points in zip(wanted, found, strict=True) if points}


def holders_now(window: Sequence[Record]) -> list[Labels]:
    """Returns the labels of each device and holder at a window's end."""
    last = (record for record in window if record["record"] == "gpu" and record["end_ms"] == window[-1]["end_ms"])
    return list(dict.fromkeys(tuple(agent_labels(record, Scope.HOLDER).items()) for record in last))
