"""Shows the sums behind a line of the platform: what each pool cost, and how much of that its usage bears."""

from collections.abc import Iterator, Sequence
from fractions import Fraction

from gpuledger.billing.pricing.pooling import borne_by_usage, place_on_statement
from gpuledger.billing.rules.apportion import round_to_money
from gpuledger.billing.rules.pools import Division
from gpuledger.books.bill import Bill, Part
from gpuledger.core.findings import counted
from gpuledger.core.formatting import listed, money, number
from gpuledger.core.money import minor_digits
from gpuledger.core.times import HOUR_US

_COST_PARTS = {"write_down": "write-down", "support": "support", "energy": "energy"}


def describe_idle_cost(bill: Bill, parts: Sequence[Part]) -> Iterator[str]:
    """Yields the sentences for the entries of the settings that these parts of the platform's cost come from."""
    places = {part.variant for part in parts}
    by_place: dict[str, list[Division]] = {}
    for _, division in bill.charges.divisions:
        if place_on_statement(division) in places:
            by_place.setdefault(division.id.place, []).append(division)
    for place, divisions in by_place.items():
        if sentences := _describe_entry(bill, place, divisions):
            yield sentences
    hardware = {(part.cluster, part.gpu_model) for part in parts if part.variant is None}
    refunded = (one for one in bill.held if (one.cluster, one.gpu_model) in hardware and bill.biller.pools_for(one))
    if refunds := sum(((one.refunded_price or Fraction()) * one.billed_us for one in refunded), Fraction()) / HOUR_US:
        yield f"Workloads that were refunded account for {_format_amount(bill, refunds)}."


def _describe_entry(bill: Bill, place: str, divisions: Sequence[Division]) -> str | None:
    """Describes one entry, which has a division for each of its cloud nodes. It is None if its usage bears it all."""
    amount = sum((one.amount for one in divisions), Fraction())
    borne = sum((borne_by_usage(one, use) for one in divisions for use in one.uses), Fraction())
    if amount == borne:
        return None
    if divisions[0].is_write_off:
        return f"{place} retires the hardware with {_format_amount(bill, amount)} still to be written down."
    if divisions[0].id.node:
        hours = sum(end_ms - start_ms for one in divisions for start_ms, end_ms in one.due) * 1000 / HOUR_US
        nodes = counted(len(divisions), "node")
        detail = f", for {number(hours)} node-hours of {nodes}"
    else:
        parts = divisions[0].parts.items()
        named = [
            f"{_format_amount(bill, own)} of {_COST_PARTS[name]}" for name, own in parts if own and name != "pools"
        ]
        detail = f": {listed(named)}" if named else ""
    return (
        f"{place} costs {_format_amount(bill, amount)} in {bill.month}{detail}. Its usage bears "
        f"{_format_amount(bill, borne)}, which leaves {_format_amount(bill, amount - borne)} on all its GPU models."
    )


def _format_amount(bill: Bill, amount: Fraction) -> str:
    digits = minor_digits(bill.settings.currency)
    return money(round_to_money(amount * 10**digits, digits), bill.settings.currency)
