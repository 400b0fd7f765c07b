"""Sets the calls beside what the engines served, and says what part of a model's cost each call is (rule 21)."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cache, cached_property
from typing import NamedTuple

from gpuledger.analysis.inference.names import find_model, find_team
from gpuledger.analysis.inference.served import Portion, Served
from gpuledger.analysis.inference.tokens import Tokens, add_tokens, subtract_tokens
from gpuledger.core import times
from gpuledger.core.times import HOUR_MS
from gpuledger.model.counters import UNKNOWN

# The engines' times split the cost only if the pods that measured them served this part of the tokens.
_LEAST_TIMED_PART = 0.9
# Health checks reach an engine and are not counted as calls, or the other way round.
_PROBE_TOKENS_AN_HOUR = 500
# Fewer requests than this say nothing of what a pod is for.
_TELLING_REQUESTS = 50


class Call(NamedTuple):
    """What one caller used of a model in one step of time."""

    step_ms: int
    caller: str | None
    team: str | None
    tokens: Tokens


@dataclass
class Offering:
    """The pods of one model that the same calls go to, and whose tokens therefore have one price."""

    model: str
    stated_weight: Fraction
    is_spread: bool
    """Whether the callers pay."""
    portions: list[Portion] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)

    @cached_property
    def served(self) -> Tokens:
        """What the engines counted."""
        return add_tokens(portion.tokens for portion in self.portions)

    @cached_property
    def called(self) -> Tokens:
        """What the gateway counted."""
        return add_tokens(call.tokens for call in self.calls)

    @cached_property
    def unknown_by_caller(self) -> frozenset[str]:
        """The counts, of `cached` and `requests`, that the engines have and that the gateway lacks for some caller."""
        by_caller: dict[str, list[Tokens]] = defaultdict(list)
        for call in self.calls:
            if call.caller:
                by_caller[call.caller].append(call.tokens)
        sums = [own for own in map(add_tokens, by_caller.values()) if own.total]
        lacks = {
            "cached": bool(sums) and self.served.cached > 0 and not self.called.cached,
            "requests": any(not own.requests for own in sums),
        }
        return frozenset(name for name in lacks if lacks[name])

    @cached_property
    def counted(self) -> Tokens:
        """The tokens that the cost is divided over, which are the larger of the two counts."""
        return Tokens(max(self.served.input, self.called.input), max(self.served.output, self.called.output))

    @cached_property
    def is_measured(self) -> bool:
        """Whether the split between input and output rests on no stated weight."""
        served = self.served
        if not (self.counted.input and self.counted.output):
            return True
        pods_with_times = {one.pod and one.pod.id for one in self.portions if one.tokens.engine_ms}
        timed = sum(one.tokens.total for one in self.portions if (one.pod and one.pod.id) in pods_with_times)
        has_all = served.input and served.output and served.prefill_ms and served.decode_ms
        return bool(has_all) and timed >= _LEAST_TIMED_PART * served.total

    @cached_property
    def output_weight(self) -> Fraction:
        """How many input tokens cost as much as one output token."""
        served = self.served
        if self.is_measured and served.input and served.output and served.prefill_ms and served.decode_ms:
            return Fraction(served.decode_ms * served.input, served.prefill_ms * served.output)
        return self.stated_weight

    @cached_property
    def has_unlabelled_prefill(self) -> bool:
        """Whether some pods answer each request with one token, while the others give longer answers."""
        by_pod: dict[object, list[Tokens]] = defaultdict(list)
        for portion in self.portions:
            by_pod[portion.pod and portion.pod.id].append(portion.tokens)
        short = add_tokens(one for one in map(add_tokens, by_pod.values()) if 0 < one.output <= 1.1 * one.requests)
        rest = subtract_tokens(self.served, short)
        return short.requests >= _TELLING_REQUESTS and rest.output > 2 * rest.requests > 0

    def part_for(self, tokens: Tokens) -> Fraction:
        """Returns the part of the cost that some of the called tokens bear."""
        return tokens.weigh(self.output_weight) / self._weighed if self._weighed else Fraction()

    @cached_property
    def _weighed(self) -> Fraction:
        return self.counted.weigh(self.output_weight)

    def measure_disagreement(self, served: Served) -> float:
        """Returns the part of the cost on which the gateway and the engines disagree, or 0 if that is tolerable.

        Cached replies, retries and broken streams always part the two a little. So do the edges of the period, since
        a gateway counts a request when it ends.
        """
        lives = times.union(portion.pod.life for portion in self.portions if portion.pod)
        length_ms = sum(end_ms - start_ms for start_ms, end_ms in times.within(lives, [served.during]))
        difference = Tokens(abs(self.served.input - self.called.input), abs(self.served.output - self.called.output))
        if not length_ms or difference.total <= _PROBE_TOKENS_AN_HOUR * length_ms / HOUR_MS:
            return 0.0
        settings, part = served.settings.inference, self.part_for(difference)
        from_cache = min(float(self.part_for(subtract_tokens(self.called, self.served))), settings.cached_replies)
        allowed = max(settings.tolerance, served.settings.telemetry.max_gap_ms / length_ms)
        # These two leave a count far out, even where it bears too little of the cost to pass the tolerance.
        lacks_output = not self.served.output and self.called.output > _PROBE_TOKENS_AN_HOUR * length_ms / HOUR_MS
        repeats_input = self.has_unlabelled_prefill and self.served.input > (1 + allowed) * self.called.input
        return float(part) if part - from_cache > allowed or lacks_output or repeats_input else 0.0

    def describe_disagreement(self) -> str:
        return (
            f"the engines of {self.model} counted {self.served.input:,} input and {self.served.output:,} output "
            f"tokens, and the gateway {self.called.input:,} and {self.called.output:,}"
        )


class Offerings:
    """Groups what was served by model, and gives each call to the pods that answered it.

    While some pods of a model are spread by tokens, all calls are taken to go to those. Other pods with the same
    model, such as a team's private copy, then have no callers.
    """

    def __init__(self, served: Served, *, calls_by_step: bool = True) -> None:
        """Without `calls_by_step`, calls are summed over each time in which no rule changes, which is quicker."""
        self._served = served
        self._rules_since = cache(lambda at_ms: served.rule_starts_ms[bisect_right(served.rule_starts_ms, at_ms) - 1])
        self._spread = {(one.model, self._rules_since(one.step_ms)) for one in served.portions if one.is_spread}
        self._offerings: dict[tuple[str, str], Offering] = {}
        self.unserved = Counter[str]()
        """The tokens that a gateway counted for models that the fleet does not serve, by the gateway's name."""
        self._models = {portion.model for portion in served.portions}
        for portion in served.portions:
            kind = self._kind_of(portion.model, portion.step_ms)
            is_private = kind == "spread" and portion.usage is not None and not portion.is_spread
            key = portion.model, "private" if is_private else kind
            if key not in self._offerings:
                self._offerings[key] = Offering(portion.model, served.output_weight, key[1] == "spread")
            self._offerings[key].portions.append(portion)
        self._add_calls(served.steps_ms if calls_by_step else served.rule_starts_ms)

    def __iter__(self) -> Iterator[Offering]:
        return (self._offerings[key] for key in sorted(self._offerings))

    def find_model(self, name: str) -> str:
        """Returns the served model that a gateway's name means, or else the name."""
        return find_model(self._served.settings.inference, self._models, name)

    def _kind_of(self, model: str, at_ms: int) -> str:
        return "spread" if (model, self._rules_since(at_ms)) in self._spread else "shown"

    def _add_calls(self, starts_ms: list[int]) -> None:
        served, settings, zone = self._served, self._served.settings.inference, self._served.settings.zone
        dates = {day for rule in settings.caller for day in (rule.start, rule.until) if day}
        dates_ms = (times.midnight_ms(day, zone) for day in dates)
        edges_ms = {*starts_ms, *(at_ms for at_ms in dates_ms if served.during[0] < at_ms < served.during[1])}
        team_of = cache(lambda caller, at_ms: find_team(settings, caller, times.local_date(at_ms, zone)))
        for row in served.counters.sum_by_caller([*sorted(edges_ms), served.during[1]], self.find_model):
            offering = self._offerings.get((row.model, self._kind_of(row.model, row.start_ms)))
            # Two engines that name no model need not have the same one.
            if offering is None or row.model == UNKNOWN:
                self.unserved[row.model] += row.tokens.total
            elif any(row.tokens):
                team = team_of(row.caller, row.start_ms) if row.caller else None
                offering.calls.append(Call(served.step_of(row.start_ms), row.caller, team, row.tokens))
