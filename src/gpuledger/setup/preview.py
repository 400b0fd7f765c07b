"""What `gpuledger apply` shows: how a file differs from the ledger's settings, and what that does to each bill."""

from collections import defaultdict
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Literal

from msgspec.structs import replace

from gpuledger.billing.pricing.pricer import Biller
from gpuledger.billing.pricing.reader import Pricing
from gpuledger.books import adjustments
from gpuledger.books.bill import Bill
from gpuledger.books.statement import known_months
from gpuledger.core.findings import Finding, counted, some_of
from gpuledger.core.formatting import money
from gpuledger.core.progress import Progress
from gpuledger.ledger.settings_history import changes_between, own_file, require_same_books
from gpuledger.ledger.store import Snapshot, Store
from gpuledger.model.results.settings import BillChange, SettingsChange
from gpuledger.pipeline.derive.metered_reading import MeteredReader
from gpuledger.setup.apply import GivenSettings, is_same_file, store_settings
from gpuledger.setup.load import LoadedSettings
from gpuledger.setup.matches import all_hours

# Amounts by month and team.
_Bills = dict[tuple[str, str], Decimal]
# By an adjustment's cause: what makes it, and what can be done about it.
_REPRICING = {
    "settings": ("These settings", "To leave the past alone, give the new rules a `from` date."),
    "rules": ("This release's corrected rules, with any late data,", "`gpuledger statement MONTH --lines` lists them."),
}


def apply(store: Store, given: GivenSettings | None, dry_run: bool, now_ms: int, progress: Progress) -> SettingsChange:
    """Applies a file, unless `dry_run`, and returns what changes. With no file it only upgrades the ledger."""
    with store.read() as snapshot:
        before, former_file = snapshot.records.current_settings(), own_file(snapshot)
        after = given.settings if given else before
        require_same_books(snapshot.records, after)
        closed, has_older_format = set(snapshot.records.closed()), snapshot.has_older_format
    if has_older_format and not dry_run:
        # The upgrade comes first, so that the metering for the old bills is kept.
        store_settings(store, None, now_ms)
    changes = changes_between(before, after)
    old_bills: _Bills = {}
    new_bills: _Bills = {}
    findings: list[Finding] = []
    if changes:
        with MeteredReader().read(store, before, all_hours(store, before), progress) as snapshot:
            old_bills = _price_all_months(snapshot, Pricing(before, None, None, now_ms), progress)
    if not dry_run:
        store_settings(store, given, now_ms)
    may_reprice = bool(closed and (changes or has_older_format))
    if changes or may_reprice or not dry_run:
        pricing = Pricing(after, None, None, now_ms)
        with MeteredReader().read(store, after, all_hours(store, after), progress) as snapshot:
            if changes:
                new_bills = _price_all_months(snapshot, pricing, progress)
            if may_reprice:
                findings += _warn_of_repricing(snapshot, pricing, progress)
    rows = list(_compare_bills(old_bills, new_bills, closed, before.currency == after.currency))
    findings += _warn_of_replaced_file(given, former_file)
    if given:
        loaded = LoadedSettings(given.file)
        findings += loaded.unread_columns
        findings += (replace(one, severity="warning") for one in loaded.find_dead_rates())
    if has_older_format:
        message = f"The ledger {'would be' if dry_run else 'was'} upgraded to this release's format and rules."
        findings.append(Finding("ledger_upgraded", "info", store.name, message, "Older releases then refuse it."))
    return SettingsChange(
        applied=not dry_run,
        file=str(given.full_path) if given else None,
        changes=changes,
        currency_before=before.currency,
        currency=after.currency,
        rows=rows,
        findings=findings,
    )


def _price_all_months(snapshot: Snapshot, pricing: Pricing, progress: Progress) -> _Bills:
    """Prices every month afresh. Credits are left out, since no setting changes them."""
    bills: _Bills = defaultdict(Decimal)
    pooled = {pool.month for pool in pricing.settings.pool if pool.month}
    months = sorted({*known_months(snapshot, pricing.settings.zone), *pooled})
    for done, month in enumerate(months):
        progress(f"Pricing {month}", done / len(months))
        for line in Bill(Biller(snapshot, pricing), month, strict=False).lines:
            bills[month, line.team] += line.amount
    return dict(bills)


def _compare_bills(old: _Bills, new: _Bills, closed: set[str], same_currency: bool) -> Iterator[BillChange]:
    for month, team in sorted({*old, *new}):
        before, after = old.get((month, team)), new.get((month, team))
        difference = (after or Decimal()) - (before or Decimal()) if same_currency else None
        if difference != 0:
            status: Literal["open", "closed"] = "closed" if month in closed else "open"
            yield BillChange(month=month, status=status, team=team, before=before, after=after, difference=difference)


def _warn_of_repricing(snapshot: Snapshot, pricing: Pricing, progress: Progress) -> Iterator[Finding]:
    """Yields a warning for the adjustments to closed months that the next close would refuse.

    They are measured from what was billed, which need not be what the ledger's former settings would give.
    """
    closed = snapshot.records.closed()
    lines = []
    for month in sorted({adjustments.next_open(one, closed) for one in closed}):
        for done, correction in enumerate(adjustments.find_corrections(Biller(snapshot, pricing), month)):
            progress("Comparing with the closed months", done / len(closed))
            lines += correction.lines
    for cause, (what, advice) in _REPRICING.items():
        if own := [line for line in lines if line.cause == cause]:
            months = sorted({line.corrects for line in own if line.corrects})
            net = money(sum((line.amount for line in own), Decimal()), pricing.settings.currency)
            message = (
                f"{what} reprice closed months: {some_of(months)}. "
                f"The next open month gets {counted(len(own), 'adjustment')}, net {net}."
            )
            yield Finding(
                "repricing", "warning", months[0], message, f"Its close will need --accept-repricing. {advice}"
            )


def _warn_of_replaced_file(given: GivenSettings | None, former_file: Path | None) -> Iterator[Finding]:
    if given and former_file and not is_same_file(former_file, given.full_path):
        message = f"{given.full_path} takes the place of {former_file} as the ledger's settings file."
        remedy = "A service or a job that still names the former file goes on using it, and applies it again."
        yield Finding("settings_file_replaced", "warning", str(former_file), message, remedy)
