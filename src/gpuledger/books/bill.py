"""Prices a month afresh, and turns it into statement lines (rule 17).

Money is apportioned from the top down: the total, then teams, then lines, then days. So a team's GPUs cost the same
here as in a report by team, and asking for days changes no line.
"""

import hashlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from fractions import Fraction
from functools import cache
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

from gpuledger.analysis.usage import findings
from gpuledger.billing.pricing import costs, measures
from gpuledger.billing.pricing.priced_usage import PricedUsage
from gpuledger.billing.pricing.pricer import Biller, rounded_totals
from gpuledger.billing.rules import models
from gpuledger.billing.rules.apportion import apportion, as_money, as_rate
from gpuledger.core import times
from gpuledger.core.findings import Finding
from gpuledger.core.money import minor_digits
from gpuledger.model.measures import as_hours, holder_measures_in
from gpuledger.model.results.statements import PLATFORM, Charge, LineDay, StatementLine

K = TypeVar("K", bound=Hashable)
_DAY_MEASURES = holder_measures_in(LineDay.__struct_fields__)
_day_hours = itemgetter("held_gpu_hours", "billed_gpu_hours", "effective_gpu_hours")


class Part(NamedTuple):
    """A statement line before it is split over cost centres. `units` is its amount in the currency's minor unit."""

    charge: Charge
    team: str
    units: int
    description: str
    cluster: str | None = None
    gpu_model: str | None = None
    variant: Decimal | str | None = None
    """The rate, or the team whose cost is shared. It tells apart a team's lines for the same hardware."""
    sources: Sequence[PricedUsage] = ()


class Bill:
    """One month's usage lines, as today's data and the biller's settings price them.

    With `daily`, each line is also split by day. Usage that lacks the billed signal is an error if `strict`, and is
    otherwise left unpriced.
    """

    def __init__(self, biller: Biller, month: str, *, daily: bool = False, strict: bool = True) -> None:
        self.biller, self.month, self.settings = biller, month, biller.pricing.settings
        self.first_day = times.first_day(month)
        self.interval = times.month_interval(self.first_day, self.settings.zone)
        self.terms = models.terms_on(self.settings.billing, self.first_day, biller.pricing.model)
        self.charges = biller.charges(self.interval, ["day"] if daily else [])
        self.held = self.charges.held
        findings.require_signal(self.held if strict else ())
        self.findings: list[Finding] = []
        self.lines: list[StatementLine] = []
        self.days: list[LineDay] = []
        self.parts: dict[str, Part] = {}
        """The part that each line came from, by the line's id."""
        self._digits = minor_digits(self.settings.currency)
        self._hardware_rate = cache(biller.pricing.rules.hardware_rate)
        held_units, unused_units, idle_units = rounded_totals(self.charges)
        gpus = list(self._make_hourly_parts("gpus", self.held, held_units))
        unused = self._make_hourly_parts("unused", self.charges.unused, unused_units)
        for part in sorted(
            [*gpus, *unused, *self._make_shared_parts(gpus), *self._make_idle_parts(idle_units)],
            key=lambda one: one.team,
        ):
            self._add_lines(part, daily)

    @property
    def chargeable(self) -> list[PricedUsage]:
        """The held and the unused reserved time that lies in the books."""
        return [usage for usage in (*self.held, *self.charges.unused) if usage.in_books]

    @property
    def unpriced_us(self) -> int:
        unmeasured_us = sum(usage.time_us for usage in self.held if not usage.has_signal)
        return unmeasured_us + sum(usage.billed_us for usage in self.chargeable if usage.lacks_rate)

    def _make_hourly_parts(self, charge: Charge, usages: Iterable[PricedUsage], units: int) -> Iterator[Part]:
        what = f"{self.terms.model.capitalize()} GPU-hours" if charge == "gpus" else "Reserved and unused GPU-hours"
        priced = (usage for usage in usages if usage.price is not None and usage.in_books and usage.has_signal)
        for team, own, team_units in _apportion_by(priced, lambda usage: usage.team or "", units):
            for (cluster, model, *_), sources, line_units in _apportion_by(own, hardware_and_rate, team_units):
                description = f"{what} of {model or 'an unknown model'} in {cluster}"
                if name := sources[0].price_name:
                    description += f" ({name})"
                variant = variant_of(sources[0])
                yield Part(charge, team, line_units, description, cluster, model or None, variant, sources)

    def _make_shared_parts(self, gpus: Sequence[Part]) -> Iterator[Part]:
        """Yields the parts that move the cost of teams with a `spread` rule onto other teams. They add up to 0."""
        by_team: dict[str, list[Part]] = {}
        for part in gpus if any(rule.spread for rule in self.settings.team) else ():
            by_team.setdefault(part.team, []).append(part)
        own_costs: dict[str, Fraction] = {}
        spreads: list[tuple[str, Any, int]] = []
        for team, parts in by_team.items():
            usages = (usage for part in parts for usage in part.sources)
            for _, own, units in _apportion_by(
                usages, lambda one: repr(_spread_of(one)), sum(one.units for one in parts)
            ):
                if spread := _spread_of(own[0]):
                    spreads.append((team, spread, units))
                else:
                    own_costs[team] = costs.exact_cost(own)
        moved: dict[tuple[str, str], int] = {}
        for source, spread, units in spreads:
            weights = _weights(spread, {team: cost for team, cost in own_costs.items() if team != source})
            if not weights and units:
                message = f"No other team has usage in {self.month}, so the cost of {source} is not spread."
                self.findings.append(Finding("nobody_to_share", "warning", source, message, "Give percentages."))
            for team, share in zip(weights, apportion([units * part for part in weights.values()]), strict=True):
                moved[team, source] = moved.get((team, source), 0) + share
                moved[source, source] = moved.get((source, source), 0) - share
        for (team, source), units in moved.items():
            description = "Spread over other teams" if team == source else f"Share of the cost of {source}"
            if units:
                yield Part("shared", team, units, description, variant=source)

    def _make_idle_parts(self, units: int) -> Iterator[Part]:
        """Yields the platform's parts for the cost of pools that no team pays."""
        keys = measures.in_key_order(self.charges.idle)
        shares = apportion([self.charges.idle[cluster, model] for cluster, model in keys], units)
        for (cluster, model), share in zip(keys, shares, strict=True):
            hardware = f"{model or 'an unknown model'} in {cluster}"
            description = f"Capacity of {hardware} that no team pays for" if cluster else "Pools that had no usage"
            if share:
                yield Part("idle", PLATFORM, share, description, cluster, model)

    def _add_lines(self, part: Part, daily: bool) -> None:
        """Adds a line for each of the part's cost centres and, with `daily`, the days of those lines."""
        centres = self.biller.pricing.cost_centres.of_team(part.team, self.first_day)
        by_day = _group_by(part.sources, lambda usage: usage.day) if daily else {}
        day_costs, denominator = costs.exact_costs(by_day.values())
        days = list(zip(by_day, measures.compute_for_each(_DAY_MEASURES, by_day.values()), strict=True))
        held_us, billed_us = (measures.total(part.sources, column) for column in ("time_us", "billed_us"))
        for (centre, ratio), units in zip(centres.items(), split_units(part.units, centres), strict=True):
            key = line_id(self.month, part.charge, part.team, centre, part.cluster, part.gpu_model, part.variant)
            self.parts[key] = part
            self.lines.append(
                StatementLine(
                    id=key,
                    kind="usage",
                    charge=part.charge,
                    team=part.team,
                    cost_centre=centre,
                    cluster=part.cluster,
                    gpu_model=part.gpu_model,
                    description=part.description,
                    held_gpu_hours=as_hours(float(held_us * ratio)) if part.sources else None,
                    billed_gpu_hours=as_hours(float(billed_us * ratio)) if part.sources else None,
                    rate=as_rate(part.sources[0].price or Fraction(), self._digits) if part.sources else None,
                    rate_name=(part.sources[0].price_name or None) if part.sources else None,
                    list_rate=self._list_rate(part.sources),
                    amount=as_money(units, self._digits),
                )
            )
            shares = apportion(
                [cost * ratio.numerator for cost in day_costs], units if days else 0, denominator * ratio.denominator
            )
            for (day, used), share in zip(days, shares, strict=True):
                held, billed, effective = _day_hours(used)
                if ratio.denominator != 1:
                    held, billed, effective = (own and round(own * float(ratio), 9) for own in _day_hours(used))
                self.days.append(
                    LineDay(
                        line=key,
                        day=day,
                        held_gpu_hours=held,
                        billed_gpu_hours=billed,
                        effective_gpu_hours=effective,
                        coverage=used["coverage"],
                        amount=as_money(share, self._digits),
                    )
                )

    def _list_rate(self, sources: Sequence[PricedUsage]) -> Decimal | None:
        """Returns the hardware's own rate, or None if a pool sets the price or there was no single rate on all days."""
        if not sources or self.biller.pools_for(sources[0]):
            return None
        cluster, model, *_ = hardware_and_rate(sources[0])
        rules = [self._hardware_rate(day, cluster, model) for day in {one.day for one in sources}]
        rates = {rule.per_gpu_hour if rule else None for rule in rules}
        rate = rates.pop()
        return None if rates or rate is None else as_rate(Fraction(rate), self._digits)


def line_id(month: str, *key: object) -> str:
    """Returns a line's id, which stays the same before and after the close, and reveals nothing of other teams."""
    normalized = [str(Fraction(part)) if isinstance(part, Decimal) else part for part in key]
    return f"{month}-{hashlib.sha256(ascii(normalized).encode()).hexdigest()[:12]}"


def split_units(units: int, ratios: Mapping[Any, Fraction]) -> list[int]:
    """Splits an amount by the ratios. A negative amount is split as the positive one is, so that the two cancel."""
    sign = -1 if units < 0 else 1
    return [sign * share for share in apportion([abs(units) * ratio for ratio in ratios.values()])]


def hardware_and_rate(usage: PricedUsage) -> tuple[str, str, Decimal, str]:
    """Returns all that tells apart one team's lines of one charge."""
    return usage.cluster, usage.gpu_model or "", Decimal(-1) if usage.rate is None else usage.rate, usage.price_key


def variant_of(usage: PricedUsage) -> Decimal | str:
    """Returns the `variant` of the part that some usage goes into."""
    _, _, rate, price_key = hardware_and_rate(usage)
    return f"{Fraction(rate)} {price_key}" if price_key else rate


def _spread_of(usage: PricedUsage) -> Any:
    return usage.team_rule and usage.team_rule.spread


def _weights(spread: str | Mapping[str, Decimal], own_costs: Mapping[str, Fraction]) -> dict[str, Fraction]:
    """Returns each team's part of a spread cost, in order of name. It is empty if nobody can take a part."""
    if isinstance(spread, Mapping):
        weights = {team: Fraction(percent) for team, percent in spread.items()}
    else:
        weights = dict(own_costs) if spread == "cost" else dict.fromkeys(own_costs, Fraction(1))
    whole = sum(weights.values())
    return {team: weights[team] / whole for team in sorted(weights) if whole}


def _group_by(usages: Iterable[PricedUsage], key: Callable[[PricedUsage], K]) -> dict[K, list[PricedUsage]]:
    groups: dict[Any, list[PricedUsage]] = {}
    for usage in usages:
        groups.setdefault(key(usage), []).append(usage)
    return {value: groups[value] for value in sorted(groups)}


def _apportion_by(
    usages: Iterable[PricedUsage], key: Callable[[PricedUsage], K], units: int
) -> Iterator[tuple[K, list[PricedUsage], int]]:
    """Groups the usage by a key, and yields each key with its usage and its share of `units`."""
    groups = _group_by(usages, key)
    return zip(groups, groups.values(), costs.shares_of_cost(groups.values(), units), strict=True)
