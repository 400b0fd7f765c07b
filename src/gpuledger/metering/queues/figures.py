"""Reads the facts about a scheduler's queues as figures over time."""

from typing import NamedTuple

from gpuledger.core.times import Interval, union
from gpuledger.metering.spans import Timeline, by_fact, end_of, latest, observed_timeline
from gpuledger.model.evidence import Facts, Span
from gpuledger.model.queue_gauges import Figure


class Queue(NamedTuple):
    """One queue of Kueue, KAI or Volcano."""

    scheduler: str
    name: str
    facts: dict[str, list[Span]]
    max_gap_ms: int

    @property
    def cohort(self) -> str:
        """The group of queues that lend each other their unused quota."""
        span = latest(self.facts.get(Figure.QUOTA, []))
        return span.get("cohort") if span else ""

    @property
    def flavors(self) -> list[str]:
        """The kinds of GPU that the queue has a quota of. A scheduler that has no flavors gives only ""."""
        return sorted({span.get("flavor") for span in self.facts.get(Figure.QUOTA, [])})

    def time_listed(self) -> list[Interval]:
        """Returns the time in which the API server was read, and listed the queue."""
        return union((span.first_ms, end_of(span, self.max_gap_ms)) for span in self.facts.get("listed", []))

    def values(self, figure: Figure, flavor: str = "") -> Timeline[float]:
        """Returns a figure over the time in which it was seen. The pieces of several resources overlap, and add up.

        Spans of one value are joined when they are under five minutes apart, so a gauge that goes back and forth has
        several values at once. The lowest is taken, which the gauge is known to have reached.
        """
        parts: dict[tuple[str, str], list[Span]] = {}
        for span in self.facts.get(figure, []):
            if span.get("flavor") == flavor:
                parts.setdefault((span.get("resource"), span.get("status")), []).append(span)
        return [
            (start, end, float(dict(detail)["value"]))
            for spans in parts.values()
            for start, end, detail in observed_timeline(spans, self.max_gap_ms, lambda span: float(span.get("value")))
        ]


def queues_in(facts: Facts, max_gap_ms: int) -> list[Queue]:
    """Returns the queues that some subjects describe, each with the facts of all its days."""
    by_queue: dict[tuple[str, str], list[Span]] = {}
    for subject, spans in facts.items():
        scheduler, name, *_ = subject.name.split("/")
        by_queue.setdefault((scheduler, name), []).extend(spans)
    return [Queue(*key, by_fact(spans, max_gap_ms), max_gap_ms) for key, spans in sorted(by_queue.items())]
