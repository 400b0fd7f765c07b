"""Splits the difference between two statements into volume, mix, rate, moves and the other lines.

The amounts come from the statements' own lines, so the parts add up to the difference between the two. A team's parts
rest on its own lines and usage alone.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass, field
from decimal import Decimal
from fractions import Fraction
from typing import Literal, get_args

from msgspec import UNSET

from gpuledger.billing.rules.apportion import as_money, round_minor_units
from gpuledger.books.changes.moves import BilledMonth, MonthsMoves, Move, find_moves
from gpuledger.core.money import minor_digits
from gpuledger.core.times import HOUR_US
from gpuledger.model.results.changes import OTHER_PARTS, Change
from gpuledger.model.results.statements import StatementLine, part_of_statement

# A line's amount is apportioned in several steps, and can be this many minor units away from its hours times its rate.
_ROUNDING_UNITS = 3
# Lines give their hours to 9 decimals, so what is left of a line that has moved whole is not quite nothing.
_FEWEST_HOURS = Fraction(1, 10**6)
Model = str | None
Measure = Literal["hours", "service_units"]
_MEASURES: tuple[Measure, ...] = get_args(Measure)


@dataclass
class Portion:
    """The usage that is paid for by one measure, with its unrounded cost in minor units."""

    hours: Fraction = field(default_factory=Fraction)
    quantity: Fraction = field(default_factory=Fraction)
    """How much of the measure it comes to: service units, or its hours again."""
    cost: Fraction = field(default_factory=Fraction)

    def add(self, hours: Fraction, quantity: Fraction, cost: Fraction) -> None:
        self.hours += hours
        self.quantity += quantity
        self.cost += cost


@dataclass
class Use:
    """The billed usage of one GPU model."""

    portions: dict[Measure, Portion] = field(default_factory=lambda: {measure: Portion() for measure in _MEASURES})

    @property
    def hours(self) -> Fraction:
        return sum((one.hours for one in self.portions.values()), Fraction())

    @property
    def cost(self) -> Fraction:
        return sum((one.cost for one in self.portions.values()), Fraction())

    def add(self, hours: Fraction, cost: Fraction, service_units: Fraction | None) -> None:
        """Adds usage. `service_units` is None if it is paid for by the hour."""
        if service_units is None:
            self.portions["hours"].add(hours, hours, cost)
        else:
            self.portions["service_units"].add(hours, service_units, cost)

    def add_move(self, move: Move, minor_units: int, sign: int = 1) -> None:
        hours, usage = sign * Fraction(move.usage.billed_us, HOUR_US), move.usage
        # Free usage is on a line without its service units if those are not known.
        has_units = move.in_service_units and usage.service_unit_known_us
        units = sign * Fraction(usage.service_unit_us, HOUR_US) if has_units else None
        self.add(hours, hours * move.price * minor_units, units)


@dataclass
class TeamMonth:
    """One team's statement for one of the two months."""

    amounts: dict[str, Decimal] = field(default_factory=dict)
    """The sum of the lines, under `gpus` and under each of `OTHER_PARTS`."""
    stayed: dict[Model, Use] = field(default_factory=dict)
    """The usage as it would have been billed if nothing had changed hands."""
    moved: Fraction = field(default_factory=Fraction)
    """What the moves added to the statement, in minor units."""

    @property
    def has_service_units(self) -> bool:
        return any(use.portions["service_units"].hours > _FEWEST_HOURS for use in self.stayed.values())


class Prices:
    """The prices at which a change of hours is valued: last month's, and this month's for a model that is new."""

    def __init__(self, before: TeamMonth, after: TeamMonth) -> None:
        self.of_model = {model: use.cost / use.hours for model, use in (after.stayed | before.stayed).items()}
        hours = sum(use.hours for use in before.stayed.values())
        self.mean = sum((use.cost for use in before.stayed.values()), Fraction()) / hours if hours else None
        """Last month's mean price, or None if the team had no usage then."""
        self._of_measure: dict[tuple[Model, Measure], Fraction] = {}
        # A team that went over from one measure to the other has had a change of rate, and of nothing else.
        if before.has_service_units and after.has_service_units:
            for model, use in (*after.stayed.items(), *before.stayed.items()):
                portions = ((measure, one) for measure, one in use.portions.items() if one.quantity > _FEWEST_HOURS)
                self._of_measure |= {(model, measure): one.cost / one.quantity for measure, one in portions}

    def split(self, model: Model, before: Use, after: Use) -> dict[str, Fraction]:
        """Returns the parts that one model's usage contributes. They add up to its change in cost."""
        price, more_hours = self.of_model.get(model, Fraction()), after.hours - before.hours
        volume = more_hours * (price if self.mean is None else self.mean)
        at_old_mean = at_old_rates = before.cost + more_hours * price
        if self._of_measure:
            portions = after.portions.items()
            values = (one.quantity * self._of_measure.get((model, measure), 0) for measure, one in portions)
            at_old_rates = sum(values, Fraction())
        return {
            "volume": volume,
            "mix": more_hours * price - volume,
            "mix_of_service_units": at_old_rates - at_old_mean,
            "rate": after.cost - at_old_rates,
        }


def split_changes(before: BilledMonth, after: BilledMonth, teams: Iterable[str]) -> dict[str, Change]:
    """Returns the change of each of these teams."""
    old_moves, new_moves = find_moves(before, after)
    digits = minor_digits(after.biller.pricing.settings.currency)
    old, new = sum_by_team(before.lines, old_moves, digits), sum_by_team(after.lines, new_moves, digits)
    return {team: split_change(old.get(team, TeamMonth()), new.get(team, TeamMonth()), digits) for team in teams}


def split_change(before: TeamMonth, after: TeamMonth, digits: int) -> Change:
    prices, zero = Prices(before, after), as_money(0, digits)
    by_model = [
        prices.split(model, before.stayed.get(model, Use()), after.stayed.get(model, Use()))
        for model in prices.of_model
    ]
    names = "volume", "mix", "mix_of_service_units", "rate"
    exact = {name: sum((parts[name] for parts in by_model), Fraction()) for name in names}
    exact["moved"] = after.moved - before.moved
    gpus_before, gpus_after = before.amounts.get("gpus", zero), after.amounts.get("gpus", zero)
    units = {name: round_minor_units(amount) for name, amount in exact.items()}
    # The lines were rounded by themselves. What that leaves over goes to the largest part, where it misleads least.
    largest = max(exact, key=lambda name: abs(units[name]))
    units[largest] += int((gpus_after - gpus_before).scaleb(digits)) - sum(units.values())
    units["mix"] += units["mix_of_service_units"]
    return Change(
        before=gpus_before,
        after=gpus_after,
        **{name: as_money(amount, digits) for name, amount in units.items()},
        **{name: after.amounts.get(name, zero) - before.amounts.get(name, zero) for name in OTHER_PARTS},
        total_before=sum(before.amounts.values(), zero),
        total_after=sum(after.amounts.values(), zero),
    )


def sum_by_team(lines: Sequence[StatementLine], found: MonthsMoves, digits: int) -> dict[str, TeamMonth]:
    teams: dict[str, TeamMonth] = {}
    for line in lines:
        own, part = teams.setdefault(line.team, TeamMonth()), part_of_statement(line)
        own.amounts[part] = own.amounts.get(part, Decimal()) + line.amount
        if part == "gpus":
            units = None if line.service_units is UNSET else Fraction(Decimal(repr(line.service_units)))
            own.stayed.setdefault(line.gpu_model, Use()).add(*_hours_and_cost(line, digits), units)
    _take_out_moves(teams, found, 10**digits)
    for own in teams.values():
        own.stayed = {model: use for model, use in own.stayed.items() if use.hours > _FEWEST_HOURS}
    return teams


def _hours_and_cost(line: StatementLine, digits: int) -> tuple[Fraction, Fraction]:
    """Returns a line's hours and unrounded cost. A small line's rounded amount would pass for a change of rate."""
    hours, amount = Fraction(Decimal(repr(line.billed_gpu_hours or 0))), Fraction(line.amount) * 10**digits
    at_rate = hours * Fraction(line.rate or 0) * 10**digits
    return hours, at_rate if abs(at_rate - amount) <= _ROUNDING_UNITS else amount


def _take_out_moves(teams: dict[str, TeamMonth], found: MonthsMoves, minor_units: int) -> None:
    """Moves what changed hands from `stayed` to `moved`.

    The data of a closed month may have changed since its lines were made. So usage on a statement is taken out as its
    part of today's usage of that team and model.
    """
    today = _sum_uses(map(Move.as_billed, found.usages), minor_units)
    for (team, model), use in _sum_uses((one for one in found.moves if one.is_billed), minor_units).items():
        if team in teams and (stayed := teams[team].stayed.get(model)):
            teams[team].moved += _take_out_part(stayed, use, today[team, model])
    for (team, model), use in _sum_uses((one for one in found.moves if not one.is_billed), minor_units).items():
        own = teams.setdefault(team, TeamMonth())
        for measure, portion in own.stayed.setdefault(model, Use()).portions.items():
            portion.add(*astuple(use.portions[measure]))
        own.moved -= use.cost


def _take_out_part(stayed: Use, part: Use, whole: Use) -> Fraction:
    """Takes as much of `stayed` as `part` is of `whole`, and returns its cost."""
    cost_before = stayed.cost
    for measure, portion in stayed.portions.items():
        figures = zip(astuple(portion), astuple(part.portions[measure]), astuple(whole.portions[measure]), strict=True)
        portion.add(*(-own * taken / total if total else Fraction() for own, taken, total in figures))
    return cost_before - stayed.cost


def _sum_uses(moves: Iterable[Move], minor_units: int) -> Mapping[tuple[str, Model], Use]:
    """Sums usage by team and model."""
    uses: dict[tuple[str, Model], Use] = defaultdict(Use)
    for move in moves:
        uses[move.team, move.usage.gpu_model].add_move(move, minor_units)
    return uses
