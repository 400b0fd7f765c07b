"""Only a tenant's monitor shows a card, so its series were left out, and nothing else says who held it."""

from collections.abc import Iterator
from dataclasses import replace

from gpuledger.books.reconciliation.doubts import Cause, Doubt
from gpuledger.books.reconciliation.scope import Scope
from gpuledger.core import times
from gpuledger.core.times import Interval
from gpuledger.metering.spans import end_of
from gpuledger.model.evidence import LEFT_OUT_CARDS, Kind, Subject
from gpuledger.model.metrics import HOW_TO_TRUST

_LEFT_OUT = Cause(
    "missing_data",
    "cards_left_out",
    "cards were shown only by a monitor in the namespace {}, which is not trusted, so they are not billed",
    f"{HOW_TO_TRUST} If there are no such cards, accept this break.",
)


def check(scope: Scope) -> Iterator[Doubt]:
    max_gap_ms = scope.settings.telemetry.max_gap_ms
    for cluster_id, cluster in scope.clusters.items():
        shown: dict[tuple[str, str, str, str], list[Interval]] = {}
        for span in scope.snapshot.index(cluster_id).spans(LEFT_OUT_CARDS):
            if during := scope.clip(span.first_ms, span.last_ms + 1):
                key = span.fact, span.get("card"), span.get("host"), span.get("gpu_model")
                shown.setdefault(key, []).append(during)
        if not shown:
            continue
        of_cards, of_hosts = _find_covered_time(scope, {key[1] for key in shown}, {key[2] for key in shown})
        for (namespace, card, host, gpu_model), intervals in shown.items():
            cause = replace(_LEFT_OUT, happened=_LEFT_OUT.happened.format(namespace))
            covered = times.union([*of_cards.get(card, ()), *of_hosts.get(host, ())])
            for start_ms, end_ms in times.without(times.union(intervals), covered):
                # Two scrapes of one exporter never begin and end at the same instant.
                if not covered or end_ms - start_ms > max_gap_ms:
                    time_us = (end_ms - start_ms) * 1000
                    yield Doubt(cause, cluster, None, (start_ms, end_ms), time_us, None, gpu_model, subject=namespace)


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
