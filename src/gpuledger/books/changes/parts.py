"""Splits the difference between two statements into volume, mix, rate, moves and the other lines.

The amounts come from the statements' own lines, so the parts add up to the difference between the two. A team's parts
rest on its own lines and usage alone.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from fractions import Fraction

from gpuledger.billing.rules.apportion import as_money, round_minor_units
from gpuledger.books.changes.moves import BilledMonth, MonthsMoves, find_moves
from gpuledger.core.money import minor_digits
from gpuledger.core.times import HOUR_US
from gpuledger.model.results.changes import OTHER_PARTS, Change
from gpuledger.model.results.statements import StatementLine, part_of_statement

# A line's amount is apportioned in several steps, and can be this many minor units away from its hours times its rate.
_ROUNDING_UNITS = 3
# Lines give their hours to 9 decimals, so what is left of a line that has moved whole is not quite nothing.
_FEWEST_HOURS = Fraction(1, 10**6)
Model = str | None


@dataclass
class Use:
    """Billed hours on one GPU model, and their unrounded cost in minor units."""

    hours: Fraction = field(default_factory=Fraction)
    cost: Fraction = field(default_factory=Fraction)

    def add(self, hours: Fraction, cost: Fraction) -> None:
        self.hours += hours
        self.cost += cost


@dataclass
class TeamMonth:
    """One team's statement for one of the two months."""

    amounts: dict[str, Decimal] = field(default_factory=dict)
    """The sum of the lines, under `gpus` and under each of `OTHER_PARTS`."""
    stayed: dict[Model, Use] = field(default_factory=dict)
    """The usage as it would have been billed if nothing had changed hands."""
    moved: Fraction = field(default_factory=Fraction)
    """What the moves added to the statement, in minor units."""


class Prices:
    """The prices at which a change of hours is valued: last month's, and this month's for a model that is new."""

    def __init__(self, before: TeamMonth, after: TeamMonth) -> None:
        self.of_model = {model: use.cost / use.hours for model, use in (after.stayed | before.stayed).items()}
        hours = sum(use.hours for use in before.stayed.values())
        self.mean = sum((use.cost for use in before.stayed.values()), Fraction()) / hours if hours else None
        """Last month's mean price, or None if the team had no usage then."""

    def split(self, model: Model, before: Use, after: Use) -> dict[str, Fraction]:
        """Returns the volume, mix and rate that one model's usage contributes. They add up to its change in cost."""
        price, more_hours = self.of_model.get(model, Fraction()), after.hours - before.hours
        volume = more_hours * (price if self.mean is None else self.mean)
        return {
            "volume": volume,
            "mix": more_hours * price - volume,
            "rate": after.cost - before.cost - more_hours * price,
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
    exact = {name: sum((parts[name] for parts in by_model), Fraction()) for name in ("volume", "mix", "rate")}
    exact["moved"] = after.moved - before.moved
    gpus_before, gpus_after = before.amounts.get("gpus", zero), after.amounts.get("gpus", zero)
    units = {name: round_minor_units(amount) for name, amount in exact.items()}
    # The lines were rounded by themselves. What that leaves over goes to the largest part, where it misleads least.
    largest = max(exact, key=lambda name: abs(units[name]))
    units[largest] += int((gpus_after - gpus_before).scaleb(digits)) - sum(units.values())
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
            own.stayed.setdefault(line.gpu_model, Use()).add(*_hours_and_cost(line, digits))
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
    today = _sum_uses(((one.team or "", one.gpu_model), one.billed_us, one.price) for one in found.usages)
    billed, taken_off = (
        _sum_uses(
            ((one.team, one.usage.gpu_model), one.usage.billed_us, one.price)
            for one in found.moves
            if one.is_billed == is_billed
        )
        for is_billed in (True, False)
    )
    for (team, model), use in billed.items():
        if team in teams and (stayed := teams[team].stayed.get(model)):
            whole = today[team, model]
            cost = stayed.cost * use.cost / whole.cost if whole.cost else Fraction()
            stayed.add(-stayed.hours * use.hours / whole.hours, -cost)
            teams[team].moved += cost
    for (team, model), use in taken_off.items():
        own = teams.setdefault(team, TeamMonth())
        own.stayed.setdefault(model, Use()).add(use.hours, use.cost * minor_units)
        own.moved -= use.cost * minor_units


def _sum_uses(usages: Iterable[tuple[tuple[str, Model], int, Fraction | None]]) -> Mapping[tuple[str, Model], Use]:
    """Sums billed microseconds at their prices, by team and model. The cost is in whole units of the currency."""
    uses: dict[tuple[str, Model], Use] = {}
    for key, billed_us, price in usages:
        hours = Fraction(billed_us, HOUR_US)
        uses.setdefault(key, Use()).add(hours, hours * (price or 0))
    return uses
