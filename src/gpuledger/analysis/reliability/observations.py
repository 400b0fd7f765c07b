"""Reads a node's evidence as observations of faults, and as the events that can end those faults."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from gpuledger.analysis.reliability.evidence import CardEvidence, NodeEvidence
from gpuledger.core import times
from gpuledger.core.times import FOREVER_MS, MINUTE_MS, Interval
from gpuledger.metering.spans import DEFAULT_STEP_MS
from gpuledger.model.evidence import SPAN_GAP_MS, Span
from gpuledger.model.fault_gauges import FAULT_GAUGES
from gpuledger.model.health import Action, Check, Status
from gpuledger.model.results.faults import Ending, FaultSource
from gpuledger.model.xids import FATAL_XIDS, classify_xid, describe_xid

# A card may be lost if it gives no readings for this long, while others in its node do.
_LOST_AFTER_MS = 10 * MINUTE_MS
NO_READINGS = "no_readings"
_GAUGE_OF_CODE = {gauge.code: gauge for gauge in FAULT_GAUGES.values()}


class Symptom(NamedTuple):
    """What is wrong with a node. Sources that report the same symptom report the same fault."""

    gpu: str
    """The card, or "" for the whole node."""
    check: str
    code: str
    severity: str
    part: str = ""
    """A port or an address, for a symptom that has no card."""

    @property
    def is_event(self) -> bool:
        """Whether it happens at an instant, like an XID. Otherwise it is a state, and seen for as long as it lasts."""
        return self.check in (Check.XID, Check.SXID) or self.code == NO_READINGS

    @property
    def cause(self) -> str:
        """The symptom in words."""
        kind, _, number = self.code.partition("_")
        if kind in ("xid", "sxid") and number.isdecimal() and len(number) < 10:
            return describe_xid(int(number)) if kind == "xid" else f"SXid {number}"
        if self.code == NO_READINGS:
            return "a card that stopped giving readings"
        return f"{self.check}: {self.code}".replace("_", " ") + (f" on {self.part}" if self.part else "")


@dataclass
class Observations:
    """All that the sources say of one symptom. Each pair of times is a first and a last instant."""

    source: FaultSource
    action: str
    seen: list[Interval] = field(default_factory=list)
    """When the fault itself was there."""
    shown: list[Interval] = field(default_factory=list)
    """When a source reported it, which for an event goes on afterwards."""
    published: list[Interval] = field(default_factory=list)
    """The part of `shown` in which the agent gave it as the node's verdict."""
    endings: list[tuple[int, Ending]] = field(default_factory=list)
    """When a source found it gone."""


def find_observations(node: NodeEvidence) -> dict[Symptom, Observations]:
    found: dict[Symptom, Observations] = {}
    _add_verdicts(node, found)
    _add_gauges(node, found)
    for uuid, card in node.cards.items():
        _add_xids(uuid, card, found)
    _add_silences(node, found)
    return found


def new_errors(card: CardEvidence) -> Iterator[Span]:
    """Yields the card's XID errors. DCGM keeps showing a code, so it is new only if the card was seen without it."""
    shown_until_ms: dict[str, int] = {}
    for span in sorted(card.errors, key=lambda span: span.first_ms):
        since_ms = shown_until_ms.get(span.get("code"), 0)
        if span.fact == "xid_event" or _was_read_between(card, since_ms, span.first_ms):
            yield span
        shown_until_ms[span.get("code")] = max(since_ms, span.last_ms)


def _was_read_between(card: CardEvidence, after_ms: int, before_ms: int) -> bool:
    # A run of readings covers the time between two slow scrapes too, in which nothing was read.
    return before_ms - after_ms > card.gap_ms and bool(times.within([(after_ms + 1, before_ms)], card.seen))


def _add_verdicts(node: NodeEvidence, found: dict[Symptom, Observations]) -> None:
    """Adds the agent's faults. One is cleared when its check next runs without reporting it."""
    for span in node.spans("fault"):
        gpu = span.get("gpu")
        symptom = Symptom(gpu, span.get("check"), span.get("code"), span.get("status"), "" if gpu else span.get("part"))
        own, published = found.setdefault(symptom, Observations("agent", span.get("action"))), _edges(span)
        # A node's clock may be ahead of the one that stamps its samples.
        at_ms = min(int(span.get("at_ms") or 0), span.first_ms)
        own.seen.append((at_ms, at_ms) if at_ms else published)
        own.shown.append(published)
        own.published.append(published)
    for symptom, own in found.items():
        runs = [one for one in node.spans("checked") if one.get("check") == symptom.check]
        own.endings += _cleared(own.published, [one for one in runs if one.get("status") != Status.UNKNOWN])


def _add_gauges(node: NodeEvidence, found: dict[Symptom, Observations]) -> None:
    raised: dict[Symptom, list[Interval]] = {}
    for span in node.spans("gauge"):
        if span.get("status") != Status.OK and (gauge := _GAUGE_OF_CODE.get(span.get("code"))):
            raised.setdefault(Symptom(span.get("gpu"), gauge.check, gauge.code, gauge.status), []).append(_edges(span))
    for symptom, during in raised.items():
        own = found.setdefault(symptom, Observations("exporter", _GAUGE_OF_CODE[symptom.code].action))
        own.seen += during
        own.shown += during
        is_ok = symptom.gpu, symptom.code, Status.OK
        runs = [one for one in node.spans("gauge") if (one.get("gpu"), one.get("code"), one.get("status")) == is_ok]
        own.endings += _cleared(during, runs)


def _cleared(shown: list[Interval], runs: list[Span]) -> Iterator[tuple[int, Ending]]:
    """Yields the first run of a check after each time that it showed a fault. Silence clears nothing."""
    # Two sources may show the fault at once, and only the last of them counts.
    spells = times.union((first_ms, last_ms + 1) for first_ms, last_ms in shown)
    returns_ms = [*(start_ms for start_ms, _ in spells[1:]), FOREVER_MS]
    pending = sorted(runs, key=lambda run: run.first_ms, reverse=True)
    for last_ms, back_ms in zip((end_ms - 1 for _, end_ms in spells), returns_ms, strict=False):
        while pending and pending[-1].last_ms <= last_ms:
            pending.pop()
        # After a gap in the data, the next run may be one that shows the fault still.
        if pending and pending[-1].first_ms < back_ms:
            run = pending[-1]
            next_ms = min(last_ms + (run.step_ms or DEFAULT_STEP_MS), run.last_ms)
            yield run.first_ms if run.first_ms > last_ms else next_ms, "cleared"


def _add_xids(uuid: str, card: CardEvidence, found: dict[Symptom, Observations]) -> None:
    fatal: dict[int, list[Span]] = {}
    for span in (one for one in new_errors(card) if int(one.get("code")) in FATAL_XIDS):
        fatal.setdefault(int(span.get("code")), []).append(span)
    for code, errors in fatal.items():
        has_events = any(span.fact == "xid_event" for span in errors)
        observations = Observations("agent" if has_events else "exporter", classify_xid(code).action)
        own = found.setdefault(Symptom(uuid, Check.XID, f"xid_{code}", Status.CRITICAL), observations)
        own.seen += (_edges(span) if span.fact == "xid_event" else (span.first_ms, span.first_ms) for span in errors)
        spans = [span for span in card.errors if span.detail == errors[0].detail]
        own.shown += map(_edges, spans)
        if showing := [_edges(span) for span in spans if span.fact == "last_xid"]:
            own.endings += _restarts(card, showing)


def _restarts(card: CardEvidence, showing: list[Interval]) -> Iterator[tuple[int, Ending]]:
    """Yields when a card came back without the code that it had shown. Its driver was then loaded again."""
    with_code = times.union((first_ms - SPAN_GAP_MS, last_ms + 1) for first_ms, last_ms in showing)
    returns = [(back_ms, back_ms + 1) for back_ms, _ in card.seen if back_ms > with_code[0][0]]
    return ((back_ms, "restarted") for back_ms, _ in times.without(returns, with_code))


def _add_silences(node: NodeEvidence, found: dict[Symptom, Observations]) -> None:
    """Adds the cards that fell silent while others of their model went on, where nothing better explains it.

    That is only a warning. A sound card falls silent too when it is repartitioned, passed through to a virtual machine,
    left out by the exporter or taken out.
    """
    if len({tuple(card.seen) for card in node.cards.values()}) < 2:
        return
    by_agent = [(one.first_ms, one.last_ms + 1) for one in node.spans("checked") if one.get("check") == Check.GPU_LOST]
    for uuid, card in node.cards.items():
        alike = [seen for other in node.cards.values() if other.gpu_model == card.gpu_model for seen in other.seen]
        watched, replaced_ms = times.without(alike, by_agent), node.replaced_ms(uuid) or FOREVER_MS
        xids = [
            seen[0] for symptom, own in found.items() if symptom.gpu == uuid and symptom.is_event for seen in own.seen
        ]
        for start_ms, end_ms in times.without([(card.seen[0][0], replaced_ms)] if card.seen else [], card.seen):
            missed = times.within([(start_ms, end_ms)], watched)
            is_explained = any(abs(at_ms - start_ms) <= _LOST_AFTER_MS for at_ms in xids)
            if is_explained or sum(end - start for start, end in missed) < _LOST_AFTER_MS:
                continue
            symptom = Symptom(uuid, Check.GPU_LOST, NO_READINGS, Status.WARNING)
            own = found.setdefault(symptom, Observations("exporter", Action.INSPECT))
            # The silence begins just after the last reading, or when the node comes back without the card.
            lost_ms = missed[0][0] - (missed[0][0] == start_ms)
            own.seen.append((lost_ms, lost_ms))
            own.shown.append((lost_ms, missed[-1][1] - 1))
            if end_ms < replaced_ms:
                own.endings.append((end_ms, "cleared"))


def _edges(span: Span) -> Interval:
    return span.first_ms, span.last_ms
