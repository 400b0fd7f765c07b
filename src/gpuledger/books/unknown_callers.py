"""Finds the callers that would pay for tokens as teams that the books do not know (rule 21)."""

import glob
import json
from collections import Counter
from collections.abc import Collection, Iterator

from gpuledger.billing.rules.apportion import round_to_money
from gpuledger.books.bill import Bill
from gpuledger.core.findings import Finding
from gpuledger.core.formatting import money
from gpuledger.core.money import minor_digits

_MOST_NAMED = 50


def check_callers(bill: Bill, charged: Collection[str] | None = None) -> Iterator[Finding]:
    """Yields an error for each such caller, with the entry to add. `charged` limits that to some teams."""
    units = Counter[str]()
    for line in bill.lines:
        part = bill.parts[line.id]
        if part.for_tokens and line.amount > 0 and (charged is None or part.team in charged):
            units[part.team] += int(line.amount.scaleb(minor_digits(bill.settings.currency)))
    teams = _known_teams(bill) if units else set()
    unknown = sorted(units.keys() - teams, key=lambda caller: (-units[caller], caller))
    for caller in unknown[:_MOST_NAMED]:
        alike = min((team for team in teams if team.casefold() == caller.casefold()), default="NAME")
        name, team = (json.dumps(text, ensure_ascii=False) for text in (glob.escape(caller), alike))
        message = f"In {bill.month}, the caller {caller} has tokens for {_money(bill, units[caller])}, and is no team."
        remedy = f"Add this after the other callers:\n[[inference.caller]]\nname = {name}\nteam = {team}"
        yield Finding("unmapped_usage", "error", caller, message, remedy)
    if rest := unknown[_MOST_NAMED:]:
        cost = _money(bill, sum(units[caller] for caller in rest))
        message = f"In {bill.month}, {len(rest):,} more callers, with tokens for {cost}, are no teams."
        remedy = "The `name` of an [[inference.caller]] is a glob, so one entry can map many."
        yield Finding("unmapped_usage", "error", "other callers", message, remedy)


def _known_teams(bill: Bill) -> set[str]:
    """Returns the teams that the settings name, and those that hold GPUs in the month."""
    settings = bill.settings
    sharing = (team for rule in settings.team if isinstance(rule.spread, dict) for team in rule.spread)
    named = {*(rule.name for rule in settings.team), *(rule.team for rule in settings.inference.caller), *sharing}
    return {team for team in (*named, *(usage.team for usage in bill.chargeable)) if team}


def _money(bill: Bill, units: int) -> str:
    currency = bill.settings.currency
    return money(round_to_money(units, minor_digits(currency)), currency)
