"""Only a tenant's monitor shows a card or a node's records, so its series were left out of the bill."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from gpuledger.books.reconciliation.doubts import Cause, Doubt
from gpuledger.books.reconciliation.scope import Scope
from gpuledger.core import times
from gpuledger.core.times import Interval
from gpuledger.metering.spans import end_of
from gpuledger.model.evidence import LEFT_OUT_CARDS, LEFT_OUT_RECORDS, Kind, Subject
from gpuledger.model.metrics import HOW_TO_TRUST

_LEFT_OUT = Cause(
    "missing_data",
    "cards_left_out",
    "cards were shown only by a monitor in the namespace {}, which is not trusted, so they are not billed",
    f"{HOW_TO_TRUST} If there are no such cards, accept this break.",
)
_RECORDS_LEFT_OUT = Cause(
    "missing_data",
    "records_left_out",
    "GPU nodes were listed only by a monitor in the namespace {}, which is not trusted, so their pods are billed "
    "without their records, or not at all",
    f"{HOW_TO_TRUST} If there are no such nodes, accept this break.",
)


def check(scope: Scope) -> Iterator[Doubt]:
    for cluster_id, cluster in scope.clusters.items():
        cards, records = (_find_shown(scope, cluster_id, subject) for subject in (LEFT_OUT_CARDS, LEFT_OUT_RECORDS))
        if not cards and not records:
            continue
        hosts = {one.host for one in (*cards, *records)}
        of_cards, of_hosts = _find_covered_time(scope, {one.card for one in cards}, hosts)
        in_doubt: dict[str, list[Interval]] = {}
        for one, intervals in cards.items():
            for during in _uncovered(scope, intervals, [*of_cards.get(one.card, ()), *of_hosts.get(one.host, ())]):
                in_doubt.setdefault(one.host, []).append(during)
                yield _doubt(_LEFT_OUT, cluster, one, during)
        # A node's time is at stake only once, and at the most GPUs that were shown on it.
        for one in sorted(records, key=lambda one: -one.gpus):
            covered = [*of_hosts.get(one.host, ()), *in_doubt.get(one.host, ())]
            for during in _uncovered(scope, records[one], covered):
                in_doubt.setdefault(one.host, []).append(during)
                yield _doubt(_RECORDS_LEFT_OUT, cluster, one, during)


class _Shown(NamedTuple):
    """One card, or some GPUs of a node, that a monitor in a namespace showed."""

    namespace: str
    host: str
    card: str
    gpu_model: str
    gpus: float


def _find_shown(scope: Scope, cluster_id: int, subject: Subject) -> dict[_Shown, list[Interval]]:
    shown: dict[_Shown, list[Interval]] = {}
    for span in scope.snapshot.index(cluster_id).spans(subject):
        if during := scope.clip(span.first_ms, span.last_ms + 1):
            gpus = float(span.get("gpus") or 1)
            one = _Shown(span.fact, span.get("host"), span.get("card"), span.get("gpu_model"), gpus)
            shown.setdefault(one, []).append(during)
    return shown


def _uncovered(scope: Scope, shown: list[Interval], covered: list[Interval]) -> list[Interval]:
    # Two scrapes of one exporter never begin and end at the same instant.
    least_ms = scope.settings.telemetry.max_gap_ms if covered else 0
    return [one for one in times.without(times.union(shown), times.union(covered)) if one[1] - one[0] > least_ms]


def _doubt(cause: Cause, cluster: str, shown: _Shown, during: Interval) -> Doubt:
    cause = replace(cause, happened=cause.happened.format(shown.namespace))
    time_us = round((during[1] - during[0]) * 1000 * shown.gpus)
    return Doubt(cause, cluster, None, during, time_us, None, shown.gpu_model, subject=shown.namespace)


def _find_covered_time(
    scope: Scope, cards: set[str], hosts: set[str]
) -> tuple[dict[str, list[Interval]], dict[str, list[Interval]]]:
    """Returns when believed series showed each card, and when a scheduler that lists each host had records.

    Every cluster is searched, since the series that were left out cannot be believed about theirs.
    """
    of_cards: dict[str, list[Interval]] = {}
    of_hosts: dict[str, list[Interval]] = {}
    max_gap_ms = scope.settings.telemetry.max_gap_ms
    for cluster_id in scope.clusters:
        facts = scope.snapshot.index(cluster_id).facts_about(Subject(Kind.CARD, card) for card in cards)
        for card, spans in facts.items():
            seen = ((span.first_ms, end_of(span, max_gap_ms)) for span in spans if span.fact == "host")
            of_cards.setdefault(card.name, []).extend(seen)
        witnesses = scope.witnesses(cluster_id)
        for host in witnesses.count_listed_gpus(scope.during, hosts):
            of_hosts.setdefault(host, []).extend(witnesses.records)
    return of_cards, of_hosts
