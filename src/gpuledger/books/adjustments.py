"""Works out the corrections to closed months (rule 18).

An adjustment is a fresh pricing of a month, less all that has been posted for that month. Nothing keeps a list of what
is owed, so nothing can be posted twice or lost.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from itertools import takewhile
from typing import NamedTuple

from msgspec import UNSET
from msgspec.structs import replace

from gpuledger.billing.pricing.pricer import Biller
from gpuledger.billing.pricing.reader import Pricing
from gpuledger.books.bill import Bill, line_id
from gpuledger.books.former_cost_centres import with_exact_dates
from gpuledger.books.shares import split_units
from gpuledger.core import times
from gpuledger.core.findings import Finding, counted, some_of
from gpuledger.core.formatting import money
from gpuledger.ledger.catalog.books import ClosedMonth, Records, months_corrected_in
from gpuledger.ledger.reassignments import reassignments_at_close, reassignments_in_force
from gpuledger.metering import RULES_VERSION
from gpuledger.model.results.reassignments import Reassignment
from gpuledger.model.results.statements import Cause, Charge, StatementLine
from gpuledger.model.settings.schema import Settings
from gpuledger.model.settings.types import format_setting, plain

# A close posts an adjustment with one of these causes only with `--accept-repricing`.
REPRICING_CAUSES = ("settings", "rules")
_FIRST_WITH_DATED_COST_CENTRES = 3
_WHY = {
    "data": "Data for {month} that changed after its close",
    "settings": "{month} under changed settings",
    "rules": "{month} under corrected accounting rules, with any late data",
    "reassignment": "Workloads of {month} that were reassigned or refunded after its close",
}
_REPRICING_TEXTS = {
    "settings": (
        "Changed settings or a renamed cluster",
        "If that is meant, pass --accept-repricing. If not, give the changed rules a `from` date, or the cluster's "
        "new name. `gpuledger log` shows what changed.",
    ),
    "rules": (
        "This release's corrected accounting rules",
        "Read the lines with --dry-run, and pass --accept-repricing. A credit can waive any of them.",
    ),
}
_WHAT = {"gpus": "{model}", "unused": "reserved and unused {model}", "shared": "shared cost", "idle": "idle {model}"}


class Key(NamedTuple):
    """The fields by which a month's posted lines are compared with its fresh ones.

    The department is not among them, because a change to the tree moves no money.
    """

    charge: Charge
    team: str
    cost_centre: str | None
    gpu_model: str | None


class Sums(NamedTuple):
    amount: Decimal = Decimal()
    held_gpu_hours: float = 0.0
    billed_gpu_hours: float = 0.0


@dataclass(frozen=True)
class Correction:
    """The adjustment lines that one closed month is owed, which may be none."""

    bill: Bill
    """The closed month, priced afresh."""
    lines: list[StatementLine]
    accepted_unpriced_us: int
    """The unpriced time that the month's latest settlement already let pass."""


def biller_as_closed(biller: Biller, month: str) -> Biller:
    """Returns a biller with the settings and reassignments that a month was closed with, or `biller` if it is open."""
    snapshot = biller.snapshot
    if (closed := snapshot.records.closed().get(month)) is None:
        return biller
    settings, reassignments = snapshot.records.settings(closed.settings_id), reassignments_at_close(snapshot, month)
    return Biller(snapshot, Pricing(settings, None, None, biller.pricing.now_ms, reassignments))


def next_open(month: str, closed: Mapping[str, ClosedMonth]) -> str:
    while month in closed:
        month = times.month_after(month)
    return month


def find_corrections(biller: Biller, month: str) -> Iterator[Correction]:
    """Yields the correction of each closed month that is adjusted on this month's statement."""
    records = biller.snapshot.records
    closed = records.closed()
    months = months_corrected_in(month, closed)
    stored = {own: records.lines(own) for own in months}
    for own in months:
        posted = list(posted_for(own, stored))
        last = [closing for closing in closed.values() if own in closing.settled][-1]
        bill = Bill(biller, own, strict=False)
        before = records.settings(last.settings_id)
        if last.rules_version < _FIRST_WITH_DATED_COST_CENTRES:
            before = with_exact_dates(before, bill.settings, own)
        # Only the earlier release had the earlier accounting rules, so the effect of late data cannot be told apart
        # from the effect of the rules.
        first_cause: Cause = "data" if last.rules_version == RULES_VERSION else "rules"
        unmoved = _price_with(reassignments_at_close(biller.snapshot, last.month), bill)
        as_before = None if _is_repriced_by_rename(records, last, before) else _price_as_before(before, unmoved)
        between = as_before.lines if as_before else posted
        lines = [
            *_make_adjustments(month, own, first_cause, posted, between),
            *_make_adjustments(month, own, "settings", between, unmoved.lines),
            *_name_workloads(_make_adjustments(month, own, "reassignment", unmoved.lines, bill.lines), unmoved, bill),
        ]
        # Late usage that only the new settings give to a team would otherwise be charged and refunded to another.
        owed = {key for key, sums in sums_of(lines).items() if sums.amount}
        yield Correction(bill, [line for line in lines if key_of(line) in owed], last.settled[own])


def check_repricing(correction: Correction) -> Iterator[Finding]:
    """Yields an error for each cause, other than late data, that would adjust the closed month."""
    month, currency = correction.bill.month, correction.bill.settings.currency
    for cause in REPRICING_CAUSES:
        if lines := [line for line in correction.lines if line.cause == cause]:
            what, remedy = _REPRICING_TEXTS[cause]
            net = money(sum((line.amount for line in lines), Decimal()), currency)
            adjustments = f"{counted(len(lines), 'adjustment')} for {some_of(line.team for line in lines)}"
            message = f"{what} would reprice the closed month {month}: {adjustments}, net {net}."
            yield Finding("repricing", "error", month, message, remedy)


def posted_for(month: str, statements: Mapping[str, Iterable[StatementLine]]) -> Iterator[StatementLine]:
    """Yields what has been billed for a month: its own lines, and the adjustments to it on later statements."""
    for own, lines in statements.items():
        yield from (line for line in lines if line.kind != "credit" and (line.corrects or own) == month)


def key_of(line: StatementLine) -> Key:
    return Key(line.charge or "gpus", line.team, line.cost_centre, line.gpu_model)


def describe_charge(key: Key) -> str:
    return _WHAT[key.charge].format(model=key.gpu_model or "GPUs")


def sums_of(lines: Iterable[StatementLine]) -> dict[Key, Sums]:
    sums: dict[Key, Sums] = {}
    for line in lines:
        amount, held, billed = sums.get(key := key_of(line), Sums())
        sums[key] = Sums(amount + line.amount, held + (line.held_gpu_hours or 0), billed + (line.billed_gpu_hours or 0))
    return sums


def _is_repriced_by_rename(records: Records, last: ClosedMonth, before: Settings) -> bool:
    """Tells whether a cluster was renamed after that close, under settings in which a cluster's name can matter."""
    rules = (*before.rate, *before.pool, *before.team, *before.cost_centre, *before.reservation, *before.inventory)
    since = takewhile(lambda entry: (entry.action, entry.subject) != ("close", last.month), reversed(records.log()))
    return any(entry.action == "rename" for entry in since) and any(
        "cluster" in format_setting(plain(one)) for one in (*rules, *before.asset, *before.cloud_node)
    )


def _price_with(reassignments: tuple[Reassignment, ...], bill: Bill) -> Bill:
    """Prices a month under other reassignments. If they come to the same for that month, it returns `bill`."""

    def touching(some: Iterable[Reassignment]) -> list[int]:
        return [one.id for one in some if times.overlap_ms(one.during_ms, bill.interval)]

    snapshot, pricing = bill.biller.snapshot, bill.biller.pricing
    if touching(reassignments) == touching(reassignments_in_force(snapshot)):
        return bill
    other = Pricing(pricing.settings, pricing.model, pricing.rate, pricing.now_ms, reassignments)
    return Bill(Biller(snapshot, other), bill.month, strict=False)


def _name_workloads(lines: Iterable[StatementLine], before: Bill, after: Bill) -> Iterator[StatementLine]:
    """Adds to each line the workloads that it is for, and the reasons. A team is told only of its own workloads."""
    old, new = _reassignments_by_payer(before), _reassignments_by_payer(after)
    for line in lines:
        was, now = (found.get((line.team, line.gpu_model), {}) for found in (old, new))
        changed = [now[number] for number in now.keys() - was.keys()]
        changed += [one for number, one in was.items() if number not in now and one.undone]
        notes = some_of(f"{one.full_name}: {(one.undone or one.made).reason}" for one in changed)
        yield replace(line, description=f"{line.description} ({notes})") if notes and line.charge == "gpus" else line


def _reassignments_by_payer(bill: Bill) -> dict[tuple[str | None, str | None], dict[int, Reassignment]]:
    """Returns the reassignments that gave a team some usage or took it away, by team and GPU model."""
    found: dict[tuple[str | None, str | None], dict[int, Reassignment]] = {}
    for usage in bill.held:
        if reassigned := usage.reassigned:
            for team in {reassigned.former.team, *(one.team for one in reassigned.by)}:
                found.setdefault((team, usage.gpu_model), {}).update({one.id: one for one in reassigned.by})
    return found


def _price_as_before(before: Settings, bill: Bill) -> Bill | None:
    """Prices today's data under the settings that the month was last billed with.

    Returns None if those settings metered the month differently. Every change is then put down to the settings.
    """
    if _metering_settings(before, bill) != _metering_settings(bill.settings, bill):
        return None
    if _pricing_settings(before) == _pricing_settings(bill.settings):
        return bill
    pricing = Pricing(before, None, None, bill.biller.pricing.now_ms, bill.biller.pricing.reassignments)
    return Bill(Biller(bill.biller.snapshot, pricing), bill.month, strict=False)


def _metering_settings(settings: Settings, bill: Bill) -> object:
    """Returns the settings that decide the month's hours, in a form that can be compared."""
    telemetry = settings.telemetry
    inventory = [
        (replace(entry, start=None, until=None, rack=None, owner=None), during)
        for entry in settings.inventory
        if (during := times.within([bill.interval], [times.dates_interval(entry.start, entry.until, settings.zone)]))
    ]
    return (
        telemetry.max_gap_ms,
        set(telemetry.exporter_pods),
        settings.waste.idle_watts,
        settings.waste.frozen_for,
        settings.model_aliases,
        settings.slices_per_card,
        inventory,
    )


def _pricing_settings(settings: Settings) -> object:
    """Returns the settings that decide teams and prices, in a form that can be compared."""
    names = (
        "books_start",
        "billing",
        "rate",
        "usage_factor",
        "pool",
        "asset",
        "energy",
        "cloud_node",
        "team",
        "department",
        "cost_centre",
        "reservation",
        "inventory",
        "inference",
    )
    return [getattr(settings, name) for name in names]


def _make_adjustments(
    month: str, corrects: str, cause: Cause, before: Sequence[StatementLine], after: Sequence[StatementLine]
) -> Iterator[StatementLine]:
    """Yields the adjustment lines for each key whose amount differs between `before` and `after`."""
    changes: dict[Key, dict[str | None, Sums]] = {}
    for sign, lines in ((-1, before), (1, after)):
        for line in lines:
            by_department, path = changes.setdefault(key_of(line), {}), line.department_path or None
            amount, held, billed = by_department.get(path, Sums())
            by_department[path] = Sums(
                amount + sign * line.amount,
                held + sign * (line.held_gpu_hours or 0),
                billed + sign * (line.billed_gpu_hours or 0),
            )
    for key in sorted(changes, key=lambda key: [part or "" for part in key]):
        what, has_hours = describe_charge(key), key.charge in ("gpus", "unused")
        for path, change in _net_by_department(changes[key]):
            yield StatementLine(
                id=line_id(month, corrects, cause, *key, department_path=path),
                kind="adjustment",
                **key._asdict(),
                department_path=path or UNSET,
                description=f"{_WHY[cause].format(month=corrects)}: {what}",
                held_gpu_hours=round(change.held_gpu_hours, 6) + 0.0 if has_hours else None,
                billed_gpu_hours=round(change.billed_gpu_hours, 6) + 0.0 if has_hours else None,
                amount=change.amount,
                corrects=corrects,
                cause=cause,
            )


def _net_by_department(changes: Mapping[str | None, Sums]) -> Iterator[tuple[str | None, Sums]]:
    """Divides the net change of one key among the departments whose amounts changed in the same direction.

    So late usage goes to the department that the team was in, a refund goes to the one that paid, and a team that has
    only been moved gets no adjustment.
    """
    amount = sum((one.amount for one in changes.values()), Decimal())
    held = sum(one.held_gpu_hours for one in changes.values())
    billed = sum(one.billed_gpu_hours for one in changes.values())
    paths = sorted((path for path in changes if changes[path].amount * amount > 0), key=lambda path: path or "")
    if not paths:
        return
    whole, minor_unit = sum(changes[path].amount for path in paths), Decimal(1).scaleb(int(amount.as_tuple().exponent))
    ratios = {path: Fraction(changes[path].amount) / Fraction(whole) for path in paths}
    for (path, ratio), units in zip(ratios.items(), split_units(int(amount / minor_unit), ratios), strict=True):
        if whole == amount and len(paths) == len(changes):
            yield path, changes[path]
        elif units:
            yield path, Sums(units * minor_unit, held * float(ratio), billed * float(ratio))
