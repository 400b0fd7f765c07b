"""Moves the cost of teams with `spread = "tokens"` to the teams that called their models (rule 21)."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import date
from fractions import Fraction
from typing import NamedTuple

from msgspec.structs import replace

from gpuledger.analysis.inference.calls import Offering, Offerings
from gpuledger.analysis.inference.counters import months_with_counters
from gpuledger.analysis.inference.served import Portion, Served
from gpuledger.analysis.inference.tokens import Tokens, add_tokens, divide_tokens
from gpuledger.billing.pricing.priced_usage import PricedUsage
from gpuledger.billing.pricing.pricer import Biller
from gpuledger.billing.rules.apportion import apportion, as_rate, round_to_money
from gpuledger.core import times
from gpuledger.core.findings import Finding
from gpuledger.core.formatting import money, rate
from gpuledger.core.money import minor_digits
from gpuledger.core.times import Interval
from gpuledger.model.results.statements import StatementLine


class SpreadCost(NamedTuple):
    """All that one team's rules spread by tokens in a month, in minor units."""

    exact: Fraction
    units: int


class TokenShare(NamedTuple):
    """What one team pays for its tokens of a model. The serving team's own share is negative: what the callers pay."""

    team: str
    serving_team: str
    model: str
    units: int
    tokens: Tokens
    usages: list[PricedUsage]
    """For the serving team, the usage whose cost is moved."""
    days: dict[date, Fraction]
    """For a caller, the part of the model's cost that it bears from each day on which some rule starts or ends."""
    steps: list[str]
    """The sentences that explain the amount. They tell nothing of any other caller."""

    @property
    def description(self) -> str:
        counts = f"{self.tokens.input:,} input and {self.tokens.output:,} output tokens of {self.model}"
        if self.team == self.serving_team:
            return f"{counts}, paid by the teams that called it"
        return f"{counts}, served by {self.serving_team}"

    def add_to(self, line: StatementLine, amounts: Sequence[int], position: int) -> StatementLine:
        """Returns one of the share's lines with its part of the tokens. `amounts` are those of all of its lines."""
        own = self._replace(tokens=divide_tokens(self.tokens, amounts)[position])
        sign = -1 if self.team == self.serving_team else 1
        return replace(
            line,
            description=own.description,
            served_model=self.model,
            input_tokens=sign * own.tokens.input,
            output_tokens=sign * own.tokens.output,
        )


class TokenShares:
    """One month's shares, which add up to 0 for each model and serving team."""

    def __init__(self, biller: Biller, month: Interval, spread: Mapping[str, SpreadCost]) -> None:
        self._settings = settings = biller.pricing.settings
        self._digits = minor_digits(settings.currency)
        self.shares: list[TokenShare] = []
        self.findings: list[Finding] = []
        has_counters = months_with_counters(biller.snapshot, settings, month)
        offerings = [one for one in Offerings(Served(biller, month)) if one.is_spread] if has_counters else []
        by_team: dict[str | None, list[tuple[Offering, list[Portion]]]] = defaultdict(list)
        for offering in offerings:
            for team, portions in _portions_by_team(offering).items():
                by_team[team].append((offering, portions))
        for team, cost in spread.items():
            exact = [_cost_of(portions) for _, portions in by_team[team]]
            *of_models, rest = apportion([*exact, max(cost.exact - sum(exact), Fraction())], cost.units)
            for (offering, portions), model_cost, units in zip(by_team[team], exact, of_models, strict=True):
                self.shares += self._divide_model(offering, team, portions, SpreadCost(model_cost, units))
            if rest:
                self.findings.append(self._describe_rest(team, rest))

    def _divide_model(
        self, offering: Offering, serving_team: str, portions: list[Portion], cost: SpreadCost
    ) -> Iterator[TokenShare]:
        calls: dict[str, list[Tokens]] = defaultdict(list)
        days: dict[str, dict[date, Fraction]] = defaultdict(lambda: defaultdict(Fraction))
        for call in offering.calls:
            if call.team and call.team != serving_team and call.tokens.total:
                calls[call.team].append(call.tokens)
                days[call.team][times.local_date(call.step_ms, self._settings.zone)] += offering.part_for(call.tokens)
        called = {team: add_tokens(calls[team]) for team in sorted(calls)}
        parts = [offering.part_for(tokens) for tokens in called.values()]
        *amounts, kept = apportion([cost.units * part for part in (*parts, 1 - sum(parts, Fraction()))])
        # Where several teams run the model, each of their lines has a part of the tokens, so that none is shown twice.
        held_us = {team: sum(one.held_us for one in own) for team, own in _portions_by_team(offering).items()}
        position = list(held_us).index(serving_team)
        shown = [divide_tokens(tokens, list(held_us.values()))[position] for tokens in called.values()]
        prices = self._describe_prices(offering)
        for team, units, tokens in zip(called, amounts, shown, strict=True):
            first = f"{team} called {offering.model} for {tokens.input:,} input and {tokens.output:,} output tokens."
            yield TokenShare(team, serving_team, offering.model, units, tokens, [], days[team], [first, *prices])
        if called:
            first = (
                f"The pods of {offering.model} cost {self._money(cost.units)}. Other teams pay "
                f"{self._money(cost.units - kept)} of that. The other {self._money(kept)} is for the team's own calls "
                "and for tokens with no known caller."
            )
            usages = list({id(one.usage): one.usage for one in portions if one.usage}.values())
            units, tokens = kept - cost.units, add_tokens(shown)
            yield TokenShare(serving_team, serving_team, offering.model, units, tokens, usages, {}, [first, *prices])

    def _describe_prices(self, offering: Offering) -> list[str]:
        cost = _cost_of(offering.portions) / 10**self._digits
        for_input, for_output = (
            rate(as_rate(cost * offering.part_for(million), self._digits), self._settings.currency)
            for million in (Tokens(input=10**6), Tokens(output=10**6))
        )
        if not offering.counted.output:
            return [f"With the model's idle time, a million input tokens cost {for_input} in this month."]
        if offering.is_measured:
            basis = "The two prices follow the prefill and decode time that the engines measured."
        else:
            weight = self._settings.inference.output_weight
            basis = (
                f"The split between the two is an estimate, in which an output token counts for {weight:g} of input."
            )
        prices = f"a million input tokens cost {for_input} in this month, and a million output tokens {for_output}"
        return [f"With the model's idle time, {prices}.", basis]

    def _describe_rest(self, team: str, units: int) -> Finding:
        message = (
            f"{self._money(units)} of the cost of {team} is for pods that serve no known model, and is not spread."
        )
        remedy = "Ingest their token counters, or name them under `pods` in an [[inference.model]]."
        return Finding("cost_without_model", "warning", team, message, remedy)

    def _money(self, units: int) -> str:
        return money(round_to_money(units, self._digits), self._settings.currency)


def _cost_of(portions: Sequence[Portion]) -> Fraction:
    return sum((one.cost or Fraction() for one in portions), Fraction())


def _portions_by_team(offering: Offering) -> dict[str, list[Portion]]:
    by_team: dict[str, list[Portion]] = defaultdict(list)
    for portion in offering.portions:
        if portion.usage and portion.usage.team:
            by_team[portion.usage.team].append(portion)
    return dict(sorted(by_team.items()))
