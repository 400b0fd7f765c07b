"""Turns the successive states of objects into spans. It does no I/O, and is told the time."""

from collections import defaultdict
from collections.abc import Iterable

from msgspec import Struct

from gpuledger.model.evidence import WATCHED, Facts, Span
from gpuledger.sources.kubernetes.objects import Fact


class _Open(Struct, gc=False):
    """A fact that is still true."""

    stream: str
    first_ms: int
    """The start of the part that has not been taken yet."""
    is_taken: bool = False


class Tracker:
    """The facts of the objects of one resource, from when they are seen until they are taken for the ledger."""

    def __init__(self) -> None:
        # A fact with an `until_ms` becomes a span at once, and is then only remembered, as None.
        self._objects: dict[str, dict[Fact, _Open | None]] = {}
        self._ended: Facts = defaultdict(list)

    def see(self, uid: str, facts: Iterable[Fact], at_ms: int, now_ms: int) -> None:
        """Notes what an object has said since `at_ms`. Whatever else it used to say ended then."""
        before = self._objects.pop(uid, {})
        after = {
            fact: before[fact] if fact in before else self._open(fact, at_ms, now_ms, is_change=bool(before))
            for fact in facts
        }
        if ended := [(fact, own) for fact, own in before.items() if own and fact not in after]:
            # The fact that takes another's place may tell when exactly that was.
            told_ms = {(fact.subject, fact.name): fact.until_ms or fact.since_ms for fact in after.keys() - before}
            for fact, own in ended:
                end_ms = told_ms.get((fact.subject, fact.name)) or at_ms
                self._close(fact, own, end_ms if (fact.since_ms or 0) < end_ms < at_ms else at_ms)
        if after:
            self._objects[uid] = after

    def forget_all(self, at_ms: int) -> None:
        """Ends all facts, since nothing is known of the objects after this instant."""
        for uid in list(self._objects):
            self.see(uid, (), at_ms, at_ms)

    def take(self, until_ms: int) -> Facts:
        """Returns the spans since the last call. Facts that are still true reach up to `until_ms`."""
        taken, self._ended = self._ended, defaultdict(list)
        for facts in self._objects.values():
            for fact, own in facts.items():
                if own and (own.first_ms < until_ms - 1 or not own.is_taken):
                    span = _span(fact, own, until_ms)
                    taken[fact.subject].append(span)
                    own.first_ms, own.is_taken = span.last_ms, True
        return taken

    def _open(self, fact: Fact, at_ms: int, now_ms: int, is_change: bool) -> _Open | None:
        # The index joins the spans of one stream across short gaps. A state that comes back, such as a node's second
        # cordon, has a stream of its own so that it stays apart from the first.
        began_ms = fact.since_ms or (at_ms if is_change and fact.detail and not fact.until_ms else "")
        own = _Open(f"{WATCHED}{began_ms}", min(fact.since_ms or at_ms, now_ms))
        if fact.until_ms is None:
            return own
        # Another machine's clock may be ahead, and nothing is known beyond now.
        end_ms = min(fact.until_ms, now_ms + 1)
        own.first_ms = min(own.first_ms, end_ms - 1)
        self._close(fact, own, end_ms)
        return None

    def _close(self, fact: Fact, own: _Open, end_ms: int) -> None:
        if own.first_ms < end_ms - 1 or not own.is_taken:
            self._ended[fact.subject].append(_span(fact, own, end_ms))


def _span(fact: Fact, own: _Open, end_ms: int) -> Span:
    return Span(fact.name, fact.detail, own.stream, own.first_ms, max(own.first_ms, end_ms - 1), 1)
