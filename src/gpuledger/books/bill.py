"""Prices a month afresh, and turns it into statement lines (rule 17).

Money is apportioned from the top down: the total, then teams, then lines, then days. So a team's GPUs cost the same
here as in a report by team, and asking for days changes no line.
"""

import hashlib
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from fractions import Fraction
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

from msgspec import UNSET

from gpuledger.analysis.usage import findings
from gpuledger.billing.pricing import costs, measures
from gpuledger.billing.pricing.payers import Payers
from gpuledger.billing.pricing.priced_usage import PricedUsage
from gpuledger.billing.pricing.pricer import Biller, rounded_totals
from gpuledger.billing.pricing.splits import split_by_cost_centre
from gpuledger.billing.rules import models
from gpuledger.billing.rules.apportion import apportion, as_money, as_rate
from gpuledger.billing.rules.bookings import NO_CENTRE, Booking
from gpuledger.books.line_days import UsageByDay
from gpuledger.books.service_unit_lines import with_service_units
from gpuledger.books.shares import Share, divide_cost, divide_in_proportion, group_by_booking
from gpuledger.books.token_shares import SpreadCost, TokenShare, TokenShares
from gpuledger.core import times
from gpuledger.core.findings import Finding
from gpuledger.core.money import minor_digits
from gpuledger.model.measures import as_hours
from gpuledger.model.results.statements import PLATFORM, Charge, LineDay, StatementLine

K = TypeVar("K", bound=Hashable)


class Part(NamedTuple):
    """A statement line before it is booked to cost centres. `units` is its amount in the currency's minor unit."""

    charge: Charge
    team: str
    units: int
    description: str
    cluster: str | None = None
    gpu_model: str | None = None
    variant: Decimal | str | None = None
    """The rate, or the team whose cost is shared. It tells apart a team's lines for the same hardware."""
    sources: Sequence[PricedUsage] = ()
    name: str | None = None
    """What the price is called."""
    for_tokens: TokenShare | None = None


class Bill:
    """One month's usage lines, as today's data and the biller's settings price them.

    With `daily`, each line is also split by day, though one group of its usage may still span many days. Usage that
    lacks the billed signal is an error if `strict`, and is otherwise left unpriced.
    """

    def __init__(self, biller: Biller, month: str, *, daily: bool = False, strict: bool = True) -> None:
        self.biller, self.month, self.settings = biller, month, biller.pricing.settings
        self.first_day = times.first_day(month)
        self.interval = times.month_interval(self.first_day, self.settings.zone)
        self.terms = models.terms_on(self.settings.billing, self.first_day, biller.pricing.model)
        self.charges = biller.charges(self.interval, [], part_keys=["day"] if daily else [])
        self.held = self.charges.held
        findings.require_signal(self.held if strict else ())
        self.findings: list[Finding] = []
        self.lines: list[StatementLine] = []
        self.days: list[LineDay] = []
        self.parts: dict[str, Part] = {}
        """The part that each line came from, by the line's id."""
        self._digits = minor_digits(self.settings.currency)
        held_units, unused_units, idle_units = rounded_totals(self.charges)
        gpus = list(self._make_hourly_parts("gpus", self.held, held_units))
        unused = self._make_hourly_parts("unused", self.charges.unused, unused_units)
        for part in sorted(
            [*gpus, *unused, *self._make_shared_parts(gpus), *self._make_idle_parts(idle_units)],
            key=lambda one: one.team,
        ):
            self._add_lines(part, daily)
        if self.settings.department:
            self.findings += self._find_teams_in_two_departments()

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
        priced = (usage for usage in usages if usage.unit_price is not None and usage.in_books and usage.has_signal)
        for team, own, team_units in _apportion_by(priced, lambda usage: usage.team or "", units):
            for (cluster, model, *_), sources, line_units in _apportion_by(own, hardware_and_rate, team_units):
                description = f"{what} of {model or 'an unknown model'} in {cluster}"
                if name := sources[0].price_name or None:
                    description += f" ({name})"
                variant = variant_of(sources[0])
                yield Part(charge, team, line_units, description, cluster, model or None, variant, sources, name)

    def _make_shared_parts(self, gpus: Sequence[Part]) -> Iterator[Part]:
        """Yields the parts that move the cost of teams with a `spread` rule onto other teams. They add up to 0."""
        by_team: dict[str, list[Part]] = {}
        for part in gpus if any(rule.spread for rule in self.settings.team) else ():
            by_team.setdefault(part.team, []).append(part)
        own_costs: dict[str, Fraction] = {}
        spreads: list[tuple[str, Any, int]] = []
        by_tokens: dict[str, SpreadCost] = {}
        for team, parts in by_team.items():
            usages = (usage for part in parts for usage in part.sources)
            for _, own, units in _apportion_by(
                usages, lambda one: repr(_spread_of(one)), sum(one.units for one in parts)
            ):
                if (spread := _spread_of(own[0])) == "tokens":
                    by_tokens[team] = SpreadCost(costs.exact_cost(own), units)
                elif spread:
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
        if by_tokens:
            yield from self._make_token_parts(by_tokens)

    def _make_token_parts(self, spread: Mapping[str, SpreadCost]) -> Iterator[Part]:
        divided = TokenShares(self.biller, self.interval, spread)
        self.findings += divided.findings
        for share in divided.shares:
            variant = ascii((share.serving_team, share.model))
            yield Part("shared", share.team, share.units, share.description, variant=variant, for_tokens=share)

    def _make_idle_parts(self, units: int) -> Iterator[Part]:
        """Yields the platform's parts for the cost of pools that no team pays."""
        keys = sorted(self.charges.idle, key=lambda key: [(part is None, str(part)) for part in key])
        for key, share in zip(keys, apportion([self.charges.idle[key] for key in keys], units), strict=True):
            hardware = f"{key.gpu_model or 'an unknown model'} in {key.cluster}"
            description = f"Capacity of {hardware} that no team pays for" if key.cluster else "Pools that had no usage"
            name = key.name
            if key.is_write_off:
                description, name = "The value that was left of retired hardware", f"{name}, written off"
            if name:
                description += f" ({name})"
            if share:
                yield Part("idle", PLATFORM, share, description, key.cluster, key.gpu_model, key.place, name=name)

    def book(self, team: str, units: int, usages: Sequence[PricedUsage] = ()) -> list[Share]:
        """Divides an amount that has no usage of its own, such as a credit, among a team's cost centres.

        It goes where the cost of `usages` went, or else the team's own cost in this month. If there was none, it goes
        by the days of the month.
        """
        groups = group_by_booking(usages or self._usage_of_teams.get(team, ()))
        weights = {booking: costs.exact_cost(own) for booking, own in groups.items()}
        if any(weights.values()):
            return divide_in_proportion(units, weights)
        until = times.first_day(times.month_after(self.month))
        edges = [self.first_day, *(day for day in self._payers.dates if self.first_day < day < until), until]
        days = Counter[Booking]()
        for start, end in pairwise(edges):
            days[self._payers.booking(team, start, lambda _: None)] += (end - start).days
        return divide_in_proportion(units, days)

    def _book_tokens(self, share: TokenShare) -> list[Share]:
        """Books a caller's share by the time of its calls, and the serving team's where the model's cost was booked."""
        weights: dict[Booking, Fraction] = {}
        for day, part in share.days.items():
            booking = self._payers.booking(share.team, day, lambda _: None)
            weights[booking] = weights.get(booking, 0) + part
        # Calls have no keys, so cost centres that all have a `match` take them as they take the team's own usage.
        own = self._usage_of_teams.get(share.team, ())
        needs_keys = all(one.centres == NO_CENTRE for one in weights) and any(
            usage.booking.centres != NO_CENTRE for usage in own
        )
        if needs_keys or not weights:
            return self.book(share.team, share.units, share.usages)
        return divide_in_proportion(share.units, weights)

    @cached_property
    def _usage_of_teams(self) -> dict[str, list[PricedUsage]]:
        return _group_by(self.chargeable, lambda usage: usage.team or "")

    @cached_property
    def _payers(self) -> Payers:
        return self.biller.pricing.payers(self.biller.snapshot)

    def _find_teams_in_two_departments(self) -> Iterator[Finding]:
        """Yields a warning for each team that the globs of two departments fit, which only its name can show."""
        claims: dict[str, list[str]] = {}
        for team, day in {(usage.team or "", usage.day) for usage in self.chargeable}:
            if len(names := self._payers.departments.claims_on(team, day)) > 1:
                claims[team] = max(names, claims.get(team, names))
        for team, names in sorted(claims.items()):
            message = f"The team {team} fits the departments {' and '.join(names)}. It is counted in {names[0]}."
            yield Finding("two_departments", "warning", team, message, "Narrow the `teams` of one of them.")

    def _add_lines(self, part: Part, daily: bool) -> None:
        """Adds a line for each of the part's cost centres and departments and, with `daily`, the days of the lines."""
        groups = group_by_booking(part.sources)
        whole_days = UsageByDay(part.sources) if daily and len(groups) == 1 else None
        if part.for_tokens:
            shares = self._book_tokens(part.for_tokens)
        else:
            shares = divide_cost(part.units, groups) if groups else self.book(part.team, part.units)
        for position, share in enumerate(shares):
            own, ratio = part, Fraction(1)
            if len(groups) > 1:
                sources = [usage for booking in share.ratios for usage in groups[booking]]
                is_whole = set(share.ratios.values()) == {1}
                own = part._replace(sources=sources, units=share.units if is_whole else costs.rounded_cost(sources))
                counted = [piece for usage in sources for piece in _pieces_for(usage, share.cost_centre)]
            else:
                counted, ratio = list(part.sources), next(iter(share.ratios.values()))
            line = self._make_line(own, share, counted, ratio)
            if part.for_tokens:
                line = part.for_tokens.add_to(line, [abs(one.units) for one in shares], position)
            self.parts[line.id] = own
            self.lines.append(line)
            if daily and counted:
                days = whole_days or UsageByDay(counted)
                self.days += days.divide_line(line.id, share.units, ratio, self._digits)

    def _make_line(self, part: Part, share: Share, counted: Sequence[PricedUsage], ratio: Fraction) -> StatementLine:
        """Returns the line for one share of a part. Its hours are `ratio` of those of `counted`."""
        held_us, billed_us = (measures.total(counted, column) for column in ("time_us", "billed_us"))
        key = part.charge, part.team, share.cost_centre, part.cluster, part.gpu_model, part.variant
        line = StatementLine(
            id=line_id(self.month, *key, department_path=share.department_path),
            kind="usage",
            charge=part.charge,
            team=part.team,
            cost_centre=share.cost_centre,
            department_path=share.department_path or UNSET,
            cluster=part.cluster,
            gpu_model=part.gpu_model,
            description=part.description,
            held_gpu_hours=as_hours(float(held_us * ratio)) if part.sources else None,
            billed_gpu_hours=as_hours(float(billed_us * ratio)) if part.sources else None,
            rate=as_rate(costs.mean_price(part.sources), self._digits) if part.sources else None,
            rate_name=part.name or UNSET,
            list_rate=self._list_rate(part.sources),
            amount=as_money(share.units, self._digits),
        )
        if part.sources and part.sources[0].in_service_units:
            return with_service_units(line, counted, ratio, self.settings.currency)
        return line

    def _list_rate(self, sources: Sequence[PricedUsage]) -> Decimal | None:
        """Returns the hardware's own rate, or None if a pool sets the price or there was no single rate on all days."""
        if not sources or self.biller.pools_for(sources[0]):
            return None
        rates = {one.supply.hardware_rate for one in sources}
        rate = rates.pop()
        return None if rates or rate is None else as_rate(Fraction(rate), self._digits)


def line_id(month: str, *key: object, department_path: str | None = None) -> str:
    """Returns a line's id, which stays the same before and after the close, and reveals nothing of other teams."""
    normalized = [str(Fraction(part)) if isinstance(part, Decimal) else part for part in key]
    if department_path:
        normalized.append(department_path)
    return f"{month}-{hashlib.sha256(ascii(normalized).encode()).hexdigest()[:12]}"


def _pieces_for(usage: PricedUsage, centre: str | None) -> list[PricedUsage]:
    """Returns the usage or, if it is split over cost centres, the piece of it that this one pays for."""
    if len(usage.booking.centres) == 1:
        return [usage]
    return [piece for piece in split_by_cost_centre(usage) if piece.values["cost_centre"] == centre]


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
