"""The node agent's verdicts and dcgm-exporter's gauges of faults, as facts about each host's health.

A span's own times are always those of its samples. A time that a sample states, such as a boot, goes in the detail.
"""

from collections.abc import Callable, Iterator

import numpy as np

from gpuledger.core.times import EARLIEST_MS, LATEST_MS, SECOND_MS
from gpuledger.model.evidence import Facts, Kind, Origin, Pairs, Span, Subject, join_spans, pairs
from gpuledger.model.fault_gauges import FAULT_GAUGES
from gpuledger.model.health import STATUS_NUMBERS, Status
from gpuledger.model.metrics import BOOT_TIME, DCGM_BLANKS, FAULT_LAST, FAULT_START, HEALTH_STATUS, REPAIR_TIME
from gpuledger.model.readings import Floats, unbroken_runs
from gpuledger.model.settings.schema import Telemetry
from gpuledger.sources.exporters.gpu_labels import host_of
from gpuledger.sources.exporters.name_case import usual_card_id
from gpuledger.sources.samples import Labels, Samples, first_label

_STATUS_OF_NUMBER = {number: status.value for status, number in STATUS_NUMBERS.items()}
_FACT_OF_TIME = {
    BOOT_TIME.name: "booted",
    REPAIR_TIME.name: "repaired",
    FAULT_START.name: "fault",
    FAULT_LAST.name: "fault",
}
# This stands for "at the time of the sample". Without it, a lasting fault would have a span for every sample.
_NOW = 0


def facts_of(samples: Samples, telemetry: Telemetry, origin_of: Callable[[Labels], Origin | None]) -> Facts:
    """Returns the facts in the series of `HEALTH_METRICS`. Values that can have no meaning are left out."""
    facts: Facts = {}
    if not len(samples):
        return facts
    meanings = np.concatenate([_meanings(labels["__name__"], at_ms, values) for labels, at_ms, values in samples])
    known = Samples(samples.labels, samples.offsets, samples.times_ms, meanings).only(~np.isnan(meanings))
    for series, index, *when in unbroken_runs(known.offsets, known.times_ms, known.values):
        for host, fact, detail in _read(known.labels[series], int(known.values[index]), telemetry, origin_of):
            facts.setdefault(Subject(Kind.HEALTH, host), []).append(Span(fact, detail, "", *when))
    return {subject: join_spans(spans) for subject, spans in facts.items()}


def _meanings(name: str, times_ms: np.ndarray, values: Floats) -> Floats:
    """Returns a whole number for each sample, which changes only when the fact does, or NaN for an impossible one."""
    if gauge := FAULT_GAUGES.get(name):
        is_possible = (values >= 0) & (values < DCGM_BLANKS[0])
        return np.where(is_possible, np.where(is_possible, values, 0).astype(np.int64) & gauge.bits != 0, np.nan)
    if name == HEALTH_STATUS.name:
        return np.where(np.isin(values, list(_STATUS_OF_NUMBER)), values, np.nan)
    stated_ms = np.rint(np.clip(values, 0, LATEST_MS) * SECOND_MS)
    stated_ms[(stated_ms < EARLIEST_MS) | (stated_ms >= LATEST_MS)] = np.nan
    return np.where(abs(stated_ms - times_ms) < SECOND_MS, _NOW, stated_ms) if name == FAULT_LAST.name else stated_ms


def _read(
    labels: Labels, meaning: int, telemetry: Telemetry, origin_of: Callable[[Labels], Origin | None]
) -> Iterator[tuple[str, str, Pairs]]:
    """Yields the host, name and detail of the fact that a series states, unless its labels do not say enough."""
    name = labels["__name__"]
    if gauge := FAULT_GAUGES.get(name):
        if origin := origin_of(labels):
            status = gauge.status if meaning else Status.OK
            yield origin.host, "gauge", pairs(gpu=origin.card, code=gauge.code, status=status.value)
        return
    host, check, status_text = host_of(labels, telemetry), labels.get("check", ""), labels.get("status", "")
    if not host:
        return
    if name == HEALTH_STATUS.name:
        yield host, "checked", pairs(check=check, status=_STATUS_OF_NUMBER[meaning])
    elif (fact := _FACT_OF_TIME[name]) != "fault":
        yield host, fact, pairs(at_ms=str(meaning))
    elif check and status_text in (Status.WARNING, Status.CRITICAL):
        card = first_label(labels, ("exported_UUID", "UUID", "uuid"))
        what = {key: labels.get(key, "") for key in ("check", "status", "action", "part")}
        what |= {"code": labels.get("cause", ""), "gpu": card and usual_card_id(card)}
        yield host, fact, pairs(**what, at_ms="" if meaning == _NOW else str(meaning))
