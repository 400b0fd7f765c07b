"""Finds the facts that GPU readings state through their labels: where each card is, and who is named on it.

The fleet (rule 4) and the holders that have no record (rule 9) are worked out from these facts.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache

from gpuledger.model.evidence import Facts, Kind, Origin, Pairs, Span, Subject, join_spans, pairs
from gpuledger.model.fractions import WORKS_ON
from gpuledger.model.metrics import Signal
from gpuledger.model.readings import Readings, unbroken_runs

_UTILIZATION = Signal.UTILIZATION
# Each run is the first time, the last time and the last step of samples that came without a break.
_Runs = set[tuple[int, int, int]]


def label_facts_in(readings: Readings) -> Facts:
    """Returns the facts that the readings' labels state, each with the time in which they did so."""
    runs: dict[Origin, _Runs] = defaultdict(set)
    with_utilization: dict[Origin, _Runs] = defaultdict(set)
    for index, _, first_ms, last_ms, step_ms in unbroken_runs(readings.offsets, readings.times_ms):
        origin, _, signal = readings.series[index]
        runs[origin].add((first_ms, last_ms, step_ms))
        if signal == _UTILIZATION:
            with_utilization[origin].add((first_ms, last_ms, step_ms))
    facts: dict[Subject, list[Span]] = defaultdict(list)
    for origin, own in runs.items():
        for subject, fact, detail in _facts_of(origin):
            # A partitioned card can have a row of its own, but no utilization in it.
            for run in own if fact != "profile" or origin.slice_id else with_utilization[origin]:
                facts[subject].append(Span(fact, detail, "", *run))
    return {subject: join_spans(spans) for subject, spans in facts.items()}


def _facts_of(origin: Origin) -> Iterator[tuple[Subject, str, Pairs]]:
    """Yields the subject, name and detail of each fact that one series' labels state."""
    if not origin.host:
        yield Subject(Kind.POD, f"{origin.namespace}/{origin.pod}"), WORKS_ON, pairs(card=origin.card)
        return
    card = Subject(Kind.CARD, origin.card)
    yield card, "host", _name_detail(origin.host)
    if origin.gpu_model:
        yield card, "model", _name_detail(origin.gpu_model)
    yield card, "profile", _name_detail(origin.slice_profile)
    if origin.slice_id and origin.slice_id == origin.slice_profile:
        # The profile stands in for a missing instance id, so the card's slices of one size cannot be told apart.
        yield card, "unnumbered_slices", ()
    if origin.replica:
        yield card, "time_sliced", ()
    own_labels = tuple([(f"label_{key}", value) for key, value in origin.own_labels])
    if origin.exporter_pod:
        yield Subject(Kind.EXPORTER, origin.pod_family), "seen", ()
        exporter = Subject(Kind.POD, f"{origin.exporter_namespace}/{origin.exporter_pod}")
        yield exporter, "exports", pairs(host=origin.host)
    if origin.pod:
        pod = Subject(Kind.POD, f"{origin.namespace}/{origin.pod}")
        yield pod, "named", pairs(host=origin.host, uid=origin.pod_uid) + own_labels
        if origin.claimed:
            device = f"{origin.card}/{origin.slice_id}"
            yield pod, "claimed", pairs(uid=origin.pod_uid, device=device, profile=origin.slice_profile)
    if origin.job:
        yield Subject(Kind.JOB, origin.job), "named", own_labels
        if origin.account_source == "environment":
            yield Subject(Kind.UNCONFIRMED, origin.job), "account", pairs(account=origin.account)
        elif origin.account_source:
            yield Subject(Kind.JOB, origin.job), "confirmed", pairs(account=origin.account)


@lru_cache(maxsize=4096)
def _name_detail(name: str) -> Pairs:
    """Returns the detail that gives a name. It is cached so that many cards share one value, which is pickled once."""
    return pairs(name=name)
