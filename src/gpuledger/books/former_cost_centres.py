"""Restores the dates of cost centres in the settings of a month that was closed under version 2 of the rules.

That version booked a whole month to one cost centre, so it stored a team table's dates widened to whole months. Without
the exact dates, the effect of the corrected rule would be put down to changed settings.
"""

from datetime import date

from msgspec.structs import replace

from gpuledger.core import times
from gpuledger.model.settings.schema import CostCentre, Settings


def with_exact_dates(before: Settings, now: Settings, month: str) -> Settings:
    """Returns the earlier settings, with today's dates for each cost centre that only the widening sets apart."""
    first, until = times.first_day(month), times.first_day(times.month_after(month))
    # The team rules came from the same rows as the cost centres, and kept their exact dates.
    row_dates = {day for rule in before.team for day in (rule.start, rule.until)}
    in_month: dict[tuple[str, str | None], list[CostCentre]] = {}
    for entry in now.cost_centre:
        if entry.name and not entry.match and (entry.start or date.min) < until and (entry.until or date.max) > first:
            in_month.setdefault((entry.team, entry.name), []).append(entry)
    entries: list[CostCentre] = []
    for entry in before.cost_centre:
        exact = in_month.get((entry.team, entry.name), []) if entry.in_force(first) else []
        dates = {day for one in exact for day in (one.start, one.until) if day and first < day < until}
        entries += exact if dates and dates <= row_dates else [entry]
    return replace(before, cost_centre=tuple(entries))
