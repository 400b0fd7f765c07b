"""Writes statements in the FinOps Open Cost and Usage Specification, version 1.2.

BilledCost adds up to each statement exactly. List and contracted costs are price x quantity, unrounded, as FOCUS asks.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import date, datetime, timedelta
from decimal import Decimal
from typing import BinaryIO
from zoneinfo import ZoneInfo

from gpuledger.books.exports.files import csv_cell, write_csv
from gpuledger.books.exports.views import HOUR_DECIMALS, statement_numbers
from gpuledger.core import times
from gpuledger.model.results.statements import LineDay, Statement, StatementLine

_COLUMNS = """
    BilledCost BillingAccountId BillingAccountName BillingCurrency BillingPeriodEnd BillingPeriodStart
    ChargeCategory ChargeClass ChargeDescription ChargeFrequency ChargePeriodEnd ChargePeriodStart
    CommitmentDiscountStatus ConsumedQuantity ConsumedUnit ContractedCost ContractedUnitPrice EffectiveCost
    InvoiceId InvoiceIssuerName ListCost ListUnitPrice PricingCurrency PricingCurrencyContractedUnitPrice
    PricingCurrencyEffectiveCost PricingCurrencyListUnitPrice PricingQuantity PricingUnit ProviderName PublisherName
    ServiceCategory ServiceName ServiceSubcategory SkuId SkuMeter SkuPriceDetails SkuPriceId SubAccountId SubAccountName
    x_BillingModel x_Charge x_Cluster x_CorrectedMonth x_CostCentre x_EffectiveGpuHours x_StatementLine
    x_StatementStatus x_TelemetryCoverage HostProviderName ServiceProviderName x_RateName x_ServedModel x_Tokens
"""
# The FinOps validator wants these even where prices are in the billing currency, and CommitmentDiscountStatus
# even where it is always empty.
_COPIES = {
    "PricingCurrency": "BillingCurrency",
    "PricingCurrencyContractedUnitPrice": "ContractedUnitPrice",
    "PricingCurrencyEffectiveCost": "EffectiveCost",
    "PricingCurrencyListUnitPrice": "ListUnitPrice",
}
_UNIT = "GPU-Hours"
Row = dict[str, object]


def write_focus(file: BinaryIO, statements: Sequence[Statement]) -> int:
    columns = _COLUMNS.split()
    sources = [_COPIES.get(name, name) for name in columns]
    rows = ([csv_cell(row.get(name)) for name in sources] for statement in statements for row in _rows(statement))
    return write_csv(file, columns, rows)


def _rows(statement: Statement) -> Iterator[Row]:
    zone, numbers = ZoneInfo(statement.timezone), statement_numbers(statement)
    days: dict[str, list[LineDay]] = defaultdict(list)
    for day in statement.days:
        days[day.line].append(day)
    for line in statement.lines:
        shared = _identity(statement, line) | {"InvoiceId": numbers[line.team]}
        if line.kind == "usage" and line.charge in ("gpus", "unused") and line.rate is not None and days[line.id]:
            for day in days[line.id]:
                yield shared | _metered(line, line.rate, day, zone)
        else:
            yield shared | _lump_sum(statement, line, zone)


def _identity(statement: Statement, line: StatementLine) -> Row:
    return {
        # Cost centres are often numbers, and these columns must read as text.
        "BillingAccountId": f"cost-centre/{line.cost_centre}" if line.cost_centre else line.team,
        "BillingAccountName": f"Cost centre {line.cost_centre}" if line.cost_centre else line.team,
        **dict.fromkeys(("SubAccountId", "SubAccountName"), line.team),
        **dict.fromkeys(("InvoiceIssuerName", "ProviderName", "PublisherName"), statement.issuer),
        # FOCUS 1.3 puts these two in the place of ProviderName and PublisherName.
        **dict.fromkeys(("HostProviderName", "ServiceProviderName"), statement.issuer),
        "BillingCurrency": statement.currency,
        "BillingPeriodStart": statement.start,
        "BillingPeriodEnd": statement.end,
        "ChargeClass": "Correction" if line.corrects else None,
        "ChargeDescription": line.description,
        "ServiceCategory": "Compute",
        "ServiceSubcategory": "Other (Compute)",
        "ServiceName": "GPU compute",
        # A correction is made under the model of the month that it corrects, which its line does not name.
        "x_BillingModel": statement.model if line.kind == "usage" else None,
        "x_Charge": line.charge,
        "x_Cluster": line.cluster,
        "x_CorrectedMonth": line.corrects,
        "x_CostCentre": line.cost_centre,
        "x_RateName": line.rate_name or None,
        "x_StatementLine": line.id,
        "x_StatementStatus": statement.status,
    }


def _metered(line: StatementLine, rate: Decimal, day: LineDay, zone: ZoneInfo) -> Row:
    """Returns the columns of one day of a line that is billed by the hour."""
    list_rate = rate if line.list_rate is None else line.list_rate
    billed = _quantity(day.billed_gpu_hours)
    return {
        **_sku(line),
        "SkuPriceId": f"{_sku(line)['SkuId']} at {list_rate.normalize():f}",
        "ChargeCategory": "Usage",
        "ChargeFrequency": "Usage-Based",
        "ChargePeriodStart": _midnight(day.day, zone),
        "ChargePeriodEnd": _midnight(day.day + timedelta(days=1), zone),
        **dict.fromkeys(("BilledCost", "EffectiveCost"), _cost(day.amount)),
        "ListUnitPrice": _with_point(list_rate),
        "ListCost": _with_point(list_rate * billed),
        "ContractedUnitPrice": _with_point(rate),
        "ContractedCost": _with_point(rate * billed),
        "PricingQuantity": billed,
        "PricingUnit": _UNIT,
        "ConsumedQuantity": _quantity(day.held_gpu_hours),
        "ConsumedUnit": _UNIT,
        "x_EffectiveGpuHours": None if day.effective_gpu_hours is None else _quantity(day.effective_gpu_hours),
        "x_TelemetryCoverage": None if day.coverage is None else _quantity(day.coverage),
    }


def _lump_sum(statement: Statement, line: StatementLine, zone: ZoneInfo) -> Row:
    """Returns the columns of a line with no hourly price: a correction, a credit, or a share of shared or idle cost."""
    start, end = statement.start, statement.end
    if line.corrects:
        start, end = map(times.to_datetime, times.month_interval(times.first_day(line.corrects), zone))
    row: Row = {
        "ChargeCategory": "Credit" if line.kind == "credit" and line.amount < 0 else "Adjustment",
        "ChargeFrequency": "Recurring" if line.kind == "usage" else "One-Time",
        "ChargePeriodStart": start,
        "ChargePeriodEnd": end,
        **dict.fromkeys(("BilledCost", "EffectiveCost", "ListCost", "ContractedCost"), _cost(line.amount)),
    }
    if line.kind == "adjustment" and line.charge in ("gpus", "unused"):
        row |= _sku(line) | {"ChargeCategory": "Usage"}
        for name, hours in (("Pricing", line.billed_gpu_hours), ("Consumed", line.held_gpu_hours)):
            if hours is not None:
                row |= {f"{name}Quantity": _quantity(hours), f"{name}Unit": _UNIT}
    if line.served_model:
        tokens = (line.input_tokens or 0) + (line.output_tokens or 0)
        row |= {"x_ServedModel": line.served_model, "x_Tokens": tokens}
    return row


def _sku(line: StatementLine) -> Row:
    return {
        "SkuId": line.gpu_model or "GPU",
        "SkuMeter": "Unused reserved time" if line.charge == "unused" else "GPU time",
    }


def _midnight(day: date, zone: ZoneInfo) -> datetime:
    return times.to_datetime(times.midnight_ms(day, zone))


def _quantity(value: float) -> Decimal:
    return _with_point(Decimal(f"{value:.{HOUR_DECIMALS}f}"))


def _cost(amount: Decimal) -> Decimal:
    return amount if "." in f"{amount:f}" else _with_point(amount)


def _with_point(value: Decimal) -> Decimal:
    """Drops trailing zeros but keeps a decimal point, since loaders that guess types would take 8 for an integer."""
    whole, _, fraction = f"{value:f}".partition(".")
    return Decimal(f"{whole}.{fraction.rstrip('0') or 0}")
