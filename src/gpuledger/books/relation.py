"""Says how a month's cost in a report relates to that month's statement, so that no two totals stand unexplained."""

from collections.abc import Callable, Iterable
from decimal import Decimal

from gpuledger.billing.pricing.keys import Filter
from gpuledger.billing.pricing.reader import Pricing
from gpuledger.core import times
from gpuledger.core.formatting import listed, money
from gpuledger.core.times import Interval
from gpuledger.ledger.catalog.books import months_corrected_in
from gpuledger.ledger.store import Snapshot
from gpuledger.model.results.statements import PLATFORM, part_of_statement

_OTHER_LINES = {
    "unused": "reserved GPUs that were not used",
    "shared": "shared cost",
    "idle": "idle cost that stays with the platform",
    "adjustments": "adjustments to earlier months",
    "credits": "credits",
}


def relate_to_statement(
    snapshot: Snapshot, pricing: Pricing, during: Interval, where: Filter, cost: Decimal | None
) -> str | None:
    """Returns what sets the cost of held GPUs apart from the statement, or None if the period is not one month.

    It tells nothing of the teams that the filter leaves out.
    """
    first_day = times.local_date(during[0], pricing.settings.zone)
    if cost is None or during != times.month_interval(first_day, pricing.settings.zone):
        return None
    if pricing.model or pricing.rate is not None:
        return "This is priced in another way than the month's statement, and is not what anybody is billed."
    if {*where.keys} - {"team"}:
        return "This is a part of the month's usage, at today's data. The statement has what each team is billed."
    month = times.month_name(first_day)

    def is_shown(team: str) -> bool:
        return where.admits({"team": team})

    if month in snapshot.records.closed():
        return _relate_to_closed(snapshot, pricing.settings.currency, month, is_shown, cost)
    if added := list(_may_be_added(snapshot, pricing, month, is_shown)):
        return f"This is the cost of held GPUs alone. The open statement adds any {listed(added)}."
    return "The open statement has the same total."


def _relate_to_closed(
    snapshot: Snapshot, currency: str, month: str, is_shown: Callable[[str], bool], cost: Decimal
) -> str:
    sums: dict[str, Decimal] = {}
    for line in snapshot.records.lines(month):
        if is_shown(line.team):
            part = part_of_statement(line)
            sums[part] = sums.get(part, Decimal()) + line.amount
    sentences = []
    if since := cost - sums.get("gpus", Decimal()):
        direction = "added" if since > 0 else "taken off"
        sentences.append(
            f"Late data or corrections have {direction} {money(abs(since), currency)} since the close, "
            "which a later statement adjusts."
        )
    if others := [f"{money(sums[part], currency)} for {what}" for part, what in _OTHER_LINES.items() if sums.get(part)]:
        sentences.append(f"The statement also has {listed(others)}.")
    if not sentences:
        return "The closed statement has the same total."
    return " ".join([f"The closed statement comes to {money(sum(sums.values(), cost * 0), currency)}.", *sentences])


def _may_be_added(snapshot: Snapshot, pricing: Pricing, month: str, is_shown: Callable[[str], bool]) -> Iterable[str]:
    """Yields the kinds of line that the open statement may have. Their amounts would take as long as the statement."""
    settings, records = pricing.settings, snapshot.records
    is_possible = {
        "unused": bool(settings.reservation),
        "shared": any(rule.spread for rule in settings.team),
        "idle": is_shown(PLATFORM) and bool(settings.pool or settings.asset or settings.cloud_node),
        "adjustments": bool(months_corrected_in(month, records.closed())),
        "credits": any(credit.month == month and is_shown(credit.team) for credit in records.credits()),
    }
    return (what for part, what in _OTHER_LINES.items() if is_possible[part])
