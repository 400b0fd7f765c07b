"""Completes a statement's line whose usage is priced in service units."""

from collections.abc import Sequence
from fractions import Fraction

from msgspec.structs import replace

from gpuledger.billing.pricing.costs import exact_cost
from gpuledger.billing.pricing.measures import total
from gpuledger.billing.pricing.priced_usage import PricedUsage
from gpuledger.billing.rules.apportion import as_rate
from gpuledger.core import formatting
from gpuledger.core.money import minor_digits
from gpuledger.core.times import HOUR_US
from gpuledger.model.results.statements import StatementLine


def with_service_units(
    line: StatementLine, usages: Sequence[PricedUsage], ratio: Fraction, currency: str
) -> StatementLine:
    """Returns the line with `ratio` of the usage's service units, and their price.

    The description has both, so that every form of the statement shows how the amount came about. The line keeps a
    rate for its hours, so that hours x rate is the amount on every line.
    """
    digits, service_unit_us = minor_digits(currency), total(usages, "service_unit_us")
    price = usages[0].unit_price or Fraction()
    if service_unit_us:
        # Each cloud node has a price of its own, so this is their mean.
        price = exact_cost(usages) * HOUR_US / (service_unit_us * 10**digits)
    line = replace(
        line, rate=as_rate(price * service_unit_us / (total(usages, "billed_us") or 1), digits), list_rate=None
    )
    if not all(usage.service_unit_known_us for usage in usages):
        # Only usage that is free gets on a line without its service units.
        return line
    units, rate = round(float(service_unit_us * ratio / HOUR_US), 6), as_rate(price, digits)
    hardware = line.description.partition(" of ")[2]
    description = f"{formatting.number(units, 2)} service units at {formatting.rate(rate, currency)}, on {hardware}"
    return replace(line, service_units=units, service_unit_rate=rate, description=description)
