"""Adds a credit or a debit to a team's next open statement."""

import re
from collections.abc import Mapping, Sequence
from decimal import Decimal, InvalidOperation

from gpuledger.billing.pricing.pricer import Biller
from gpuledger.billing.pricing.reader import Pricing
from gpuledger.billing.rules.apportion import as_money
from gpuledger.books.adjustments import next_open
from gpuledger.books.corrections.refunds import RefundedUsage
from gpuledger.core import times
from gpuledger.core.actor import user_name
from gpuledger.core.errors import InputError, did_you_mean
from gpuledger.core.findings import some_of
from gpuledger.core.formatting import money
from gpuledger.core.money import minor_digits
from gpuledger.ledger.store import Transaction
from gpuledger.model.results.statements import PLATFORM, Credit
from gpuledger.sources.tables.cells import is_number, reads_either_way, tidy

_LARGEST_CREDIT = 10**15


def add_credit(
    transaction: Transaction,
    pricing: Pricing,
    team: str,
    amount: Decimal,
    reason: str,
    month: str | None,
    reference: str | None,
    usage: Mapping[str, Sequence[str]],
    *,
    is_from_usage: bool = False,
) -> Credit:
    """Adds a credit and returns it. A credit for a closed month goes on the next open month's statement.

    `usage` has the globs of the usage that it refunds. A repeat with the same `reference` adds nothing, and
    returns the earlier credit. With `is_from_usage`, the caller has taken the team and the globs from the month's
    usage, so that is not read again to check them.
    """
    records, settings = transaction.records, pricing.settings
    closed, earlier = records.closed(), records.credits()
    for prior in (one for one in earlier if reference and one.reference == reference):
        if (prior.team, prior.amount) != (team, amount) or month not in (None, prior.month, prior.corrects):
            raise InputError(
                f"The reference {reference!r} is that of credit {prior.id}, "
                f"of {money(prior.amount, prior.currency)} to "
                f"{prior.team} in {prior.month}. Give another; to correct that one, add its opposite."
            )
        return prior
    this_month = times.month_name(times.local_date(pricing.now_ms, settings.zone))
    wanted = month or (times.month_after(max(closed)) if closed else this_month)
    if settings.books_start and wanted < times.month_name(settings.books_start):
        raise InputError(f"{wanted} is before books_start, and has no statement. Give a later --month.")
    if not is_from_usage:
        require_team(Biller(transaction, pricing), team, wanted)
    added = Credit(
        id=len(earlier) + 1,
        month=next_open(wanted, closed),
        team=team,
        amount=amount,
        currency=settings.currency,
        reason=reason,
        corrects=wanted if wanted in closed else None,
        reference=reference,
        usage={key: list(dict.fromkeys(globs)) for key, globs in sorted(usage.items())},
    )
    if usage and not is_from_usage and not RefundedUsage(Biller(transaction, pricing)).of(added):
        raise InputError(f"No usage that {team} pays for in {wanted} fits those conditions. Check them and the month.")
    if not reference:
        _refuse_repeat(added, earlier)
    records.add_credit(added)
    conditions = "".join(f", for {key}={some_of(globs)}" for key, globs in added.usage.items())
    kind = "a debit of " if amount > 0 else ""
    log_text = f"{kind}{money(amount, settings.currency)} in {added.month}{conditions}: {reason}"
    records.add_to_log(pricing.now_ms, user_name(), "credit", team, log_text)
    return added


def line_amount(given: object, debit: bool, currency: str) -> Decimal:
    """Returns the amount that the statement will show, which is negative for a credit.

    Only `debit` raises a bill, so that a misread sign cannot do so.
    """
    text, digits = tidy(str(given)), minor_digits(currency)
    try:
        amount = Decimal(_plain_number(text, currency) if isinstance(given, str) else text)
    except InvalidOperation:
        amount = Decimal("NaN")
    if not amount.is_finite() or not 0 < amount.copy_abs() <= _LARGEST_CREDIT or amount != round(amount, digits):
        example = as_money(250 * 10**digits, digits)
        raise InputError(f"{text!r} is not an amount of {currency}. Write a number other than 0, such as {example}.")
    if text.startswith("-" if debit else "+"):
        raise InputError(f"{text} could be meant either way. A credit lowers the bill; with --debit it raises it.")
    return as_money(int(abs(amount).scaleb(digits)) * (1 if debit else -1), digits)


def _plain_number(text: str, currency: str) -> str:
    """Takes the currency and the thousands separators out of an amount as people type it, such as 1.250,50 €."""
    symbol = re.escape(money(Decimal(), currency).strip("0 "))
    number = re.sub(rf"^[+-]?\s*(?:{symbol}|{currency})?\s*|\s*(?:{symbol}|{currency})$", "", text, flags=re.I)
    if number.startswith(("+", "-")) or not is_number(number):
        return text
    if not reads_either_way(number):
        # Only the last mark can be the decimal one, and only if it does not also stand between the thousands.
        mark = next((one for one in reversed(number) if one in ".,"), "")
        whole, fraction = number.split(mark) if mark and number.count(mark) == 1 else (number, "")
        return re.sub("[., '\u2019]", "", whole) + (f".{fraction}" if fraction else "")
    if "." in number and minor_digits(currency) == 3:
        return number
    thousands = re.sub("[.,]", "", number)
    # A page shows a currency that has no decimals in this way.
    if not minor_digits(currency) and text.lstrip("+-") == money(Decimal(thousands), currency):
        return thousands
    small = Decimal(number.replace(",", ".")).normalize()
    raise InputError(f"{text!r} is not an amount of {currency} that is clear. Write {thousands} or {small:f}.")


def _refuse_repeat(credit: Credit, earlier: list[Credit]) -> None:
    """Refuses a credit that repeats another, even across a close, so that a command run twice does not pay twice."""

    def identity_of(one: Credit) -> tuple[str, Decimal, list[str]]:
        return one.team, one.amount, one.reason.casefold().split()

    for prior in earlier:
        if identity_of(prior) == identity_of(credit) and (credit.corrects or credit.month) in (
            prior.month,
            prior.corrects,
        ):
            raise InputError(
                f"This repeats credit {prior.id}, of {money(prior.amount, prior.currency)} to {prior.team} in "
                f"{prior.month}, and was not added. If a second one is meant, give it a new --reference."
            )


def require_team(biller: Biller, team: str, month: str) -> None:
    records, settings = biller.snapshot.records, biller.pricing.settings
    known = {PLATFORM, *(rule.name for rule in settings.team), *(rule.team for rule in settings.reservation)}
    known |= {one.team for one in records.credits()}
    if team not in known:
        known |= {line.team for closed in records.closed() for line in records.lines(closed)}
    if team not in known:
        start_ms, _ = times.month_interval(times.first_day(times.month_after(month, -12)), settings.zone)
        known |= {usage.team for usage in biller.charges((start_ms, times.FOREVER_MS), ()).held}
    if team not in known:
        raise InputError(
            f"No team is called {team!r}.{did_you_mean(team, filter(None, known))} `gpuledger report` lists the teams."
        )
