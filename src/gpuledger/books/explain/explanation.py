"""Explains a statement line, a team or a workload by its holdings, cards, hours, rules and gaps."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from fractions import Fraction
from operator import itemgetter
from typing import Any

from msgspec import structs

from gpuledger.analysis.usage import findings as usage_findings
from gpuledger.analysis.usage.reassignment_notes import describe_reassignments
from gpuledger.billing.pricing import costs, measures
from gpuledger.billing.pricing.lookup.attributes import Attributes, WorkloadId
from gpuledger.billing.pricing.priced_usage import PricedUsage
from gpuledger.billing.pricing.pricer import Biller
from gpuledger.billing.pricing.row_sums import RowSums
from gpuledger.billing.rules.apportion import as_money, as_rate
from gpuledger.core import times
from gpuledger.core.findings import Finding
from gpuledger.core.formatting import money, number
from gpuledger.core.money import minor_digits
from gpuledger.core.times import Interval
from gpuledger.ledger.catalog import expiry
from gpuledger.model.measures import as_hours
from gpuledger.model.results.rows import GapRow, HoldingRow, ReportRow, RuleRow
from gpuledger.model.results.statements import StatementLine
from gpuledger.model.results.usage import Explanation
from gpuledger.model.settings.types import format_setting, plain

_HOLDING_KEYS = ("cluster", "namespace", "workload", "uid")
_CARD_KEYS = ("cluster", "node", "gpu", "gpu_model")
_BASES = {
    "held": "Every held GPU-hour is billed, whether or not the GPU was busy.",
    "active": "Held time is billed where the GPU's activity was above 5%.",
    "effective": "Held time is billed in proportion to {signal} ({calibration:g} is full use).",
    "blend": "{floor:.0%} of held time is billed, the rest in proportion to {signal} ({calibration:g} is full use).",
}
# A holding and its readings never begin and end at the same instant. So unmeasured time below this part of an hour's
# held time is not reported as a gap.
_LEAST_GAP_PART = 0.01


@dataclass(frozen=True)
class Subject:
    """The usage that is to be explained: what `is_own` accepts among `workloads`, or among all if that is None."""

    name: str
    during: Interval
    is_own: Callable[[PricedUsage], bool]
    workloads: Sequence[WorkloadId] | None = None
    unused: Sequence[PricedUsage] = ()
    units: int | None = None
    """The usage's cost on the bill, in minor units, which may be one unit away from its own rounded cost."""
    line: StatementLine | None = None
    steps: Sequence[str] = ()
    findings: Sequence[Finding] = field(default_factory=list)
    refunded: Sequence[PricedUsage] = ()
    """For a refund, the hourly usage that it gives back, which stands in place of any other."""


def build_explanation(biller: Biller, subject: Subject, limit: int | None) -> Explanation:
    currency = biller.pricing.settings.currency

    def own(
        keys: Sequence[str], workloads: Sequence[WorkloadId] | None, part_keys: Sequence[str] = ()
    ) -> list[PricedUsage]:
        if subject.refunded:
            return [_with_values(usage, [*keys, *part_keys]) for usage in subject.refunded]
        usages = biller.lines(subject.during, keys, (), workloads, part_keys=part_keys) if workloads != [] else ()
        return [usage for usage in usages if usage.team is not None and subject.is_own(usage)]

    held = own(_HOLDING_KEYS, subject.workloads)
    usage_findings.require_signal(held)
    # A biller for some teams passes over the others' rows far quicker than a list of thousands of workloads would.
    is_narrow = held and subject.workloads is None and biller.row_filter(subject.during) is not None
    workloads = None if is_narrow else list({_id_of(usage) for usage in held})
    cards, hours = own(["cluster", "gpu_model"], workloads, ["node", "gpu"]), own([], workloads, ["hour"])
    billed = [*held, *subject.unused]
    units = costs.rounded_cost(billed) if subject.units is None else subject.units
    if subject.unused:
        cards = [one.with_keys(_CARD_KEYS) for one in subject.unused]
    lists = {
        "holdings": _largest_first(measures.priced_rows(held, _HOLDING_KEYS, currency, units if held else 0)),
        "cards": _largest_first(measures.priced_rows(cards, _CARD_KEYS, currency, units if cards else 0)),
    }
    by_hour = measures.priced_rows(hours, ["hour"], currency, units if hours else 0)
    shown = {name: rows[:limit] for name, rows in lists.items()}
    explained = Explanation(
        subject=subject.name,
        start=times.to_datetime(subject.during[0]),
        end=times.to_datetime(subject.during[1]),
        currency=currency,
        line=plain(subject.line) if subject.line else None,
        totals=measures.priced_measures(billed, units, currency),
        steps=[*subject.steps, *describe_reassignments(held), *_describe_steps(billed, currency)],
        rules=list(_list_rules(biller, billed)),
        holdings=list(_add_times(biller, subject.during, shown["holdings"], held)),
        cards=shown["cards"],
        hours=sorted(by_hour, key=lambda row: datetime.fromisoformat(row["hour"])),
        gaps=_find_gaps(hours, biller),
        samples=None,
        omitted={name: len(rows) - len(shown[name]) for name, rows in lists.items()},
        findings=[
            *subject.findings,
            *usage_findings.holder_findings(held),
            *_find_expired_samples(biller, subject, held),
        ],
    )
    return _without_readings(explained) if subject.refunded else explained


def _with_values(usage: PricedUsage, keys: Sequence[str]) -> PricedUsage:
    """Returns a copy of some hourly usage as if it had been read by these keys. Lost work has no node or card."""
    other = usage.with_keys(keys)
    other.values = {key: usage.values.get(key) or getattr(usage, key, None) or None for key in keys}
    return other


def _without_readings(explained: Explanation) -> Explanation:
    """Leaves out what was measured. A refund is for parts of hours, and readings are known only for whole ones."""
    unknown = dict.fromkeys(("active_gpu_hours", "busy_gpu_hours", "effective_gpu_hours", "energy_kwh", "coverage"))
    lists = {name: [row | unknown for row in getattr(explained, name)] for name in ("holdings", "cards", "hours")}
    return structs.replace(explained, **lists, totals={**explained.totals, **unknown}, gaps=[], findings=[])


def _find_expired_samples(biller: Biller, subject: Subject, held: Sequence[PricedUsage]) -> Iterator[Finding]:
    snapshot, zone = biller.snapshot, biller.pricing.settings.zone
    for cluster_id in sorted({usage.cluster_id for usage in held}):
        if gone := times.within([subject.during], expiry.without_samples(snapshot, cluster_id)):
            first, last = times.rfc3339(gone[0][0], zone), times.rfc3339(gone[-1][1], zone)
            message = f"The samples from {first} to {last} are gone, under the retention. The hours from them are kept."
            remedy = "A backup from before then has them."
            yield Finding("samples_expired", "info", snapshot.catalog.clusters()[cluster_id], message, remedy)


def _id_of(usage: PricedUsage) -> WorkloadId:
    return usage.cluster_id, usage.namespace, usage.workload, usage.uid


def _largest_first(rows: list[ReportRow]) -> list[ReportRow]:
    return sorted(rows, key=lambda row: (-(row["cost"] or 0), -row["held_gpu_hours"]))


def _describe_steps(usages: Sequence[PricedUsage], currency: str) -> Iterator[str]:
    digits = minor_digits(currency)
    by_the_hour = (usage for usage in usages if usage.time_us and not usage.in_service_units)
    for terms in {usage.terms.model: usage.terms for usage in by_the_hour}.values():
        yield _BASES[terms.model].format(signal=terms.signal, calibration=terms.calibration, floor=terms.floor)
    if any(usage.in_service_units for usage in usages):
        yield "Service units are Slurm's billing count x the hours held x the usage factor of the job's QOS."
    if any(usage.supply.is_cloud for usage in usages):
        yield "A cloud node is paid for while it exists. The price below is the mean over the nodes."
    by_price: dict[tuple[str, Fraction, str], list[PricedUsage]] = {}
    for usage in usages:
        if usage.unit_price is not None and usage.in_books:
            # Each cloud node has a price of its own, so they are shown together, as on the statement.
            price = Fraction(usage.rate or 0) if usage.supply.is_cloud else usage.unit_price
            by_price.setdefault((usage.gpu_model or "an unknown model", price, usage.price_key), []).append(usage)
    for (gpu_model, *_), own in sorted(by_price.items(), key=lambda item: item[0]):
        amount = number(as_hours(measures.total(own, "priced_us")), 4)
        what = "service units" if own[0].in_service_units else "billed GPU-hours"
        hardware = f"{gpu_model} ({own[0].price_name})" if own[0].price_name else gpu_model
        cost = money(as_money(costs.rounded_cost(own), digits), currency)
        yield f"{amount} {what} of {hardware} x {money(as_rate(costs.mean_price(own), digits), currency)} = {cost}."


def _list_rules(biller: Biller, usages: Iterable[PricedUsage]) -> Iterator[RuleRow]:
    settings = biller.pricing.settings
    rate_places = {id(rate): f"rate[{position}]" for position, rate in enumerate(settings.rate, 1)}
    reservations = {f"reservation[{position}]": one for position, one in enumerate(settings.reservation, 1)}
    applied: dict[tuple[str, str], list[Any]] = {}
    for usage in usages:
        rules: list[tuple[str, str, Any]] = [
            (one.id.place.partition("[")[0], one.id.place, one.entry) for one in biller.pools_for(usage)
        ]
        if place := usage.reservation:
            rules.append(("reservation", place, reservations[place]))
        elif not usage.reassigned or usage.team == usage.reassigned.former.team:
            rules.append(("team", usage.team_rule.place if usage.team_rule else "default", usage.team_rule))
        if usage.rate_rule:
            rules.append(("rate", rate_places.get(id(usage.rate_rule), "--rate"), usage.rate_rule))
        for kind, place, rule in rules:
            applied.setdefault((kind, place), [rule, 0])[1] += usage.billed_us
    for (kind, place), (rule, billed_us) in sorted(applied.items(), key=lambda item: item[0], reverse=True):
        text = format_setting(plain(rule)) if rule else "the namespace, the table's team or the account"
        yield {"kind": kind, "place": place, "rule": text, "billed_gpu_hours": as_hours(billed_us)}


def _add_times(
    biller: Biller, during: Interval, rows: Sequence[ReportRow], held: Sequence[PricedUsage]
) -> Iterator[HoldingRow]:
    attributes = Attributes(biller.snapshot, during, biller.pricing.settings.telemetry.max_gap_ms)
    usages = {tuple(usage.values.values()): usage for usage in held}
    for row in rows:
        usage = usages[itemgetter(*_HOLDING_KEYS)(row)]
        start_ms, end_ms, basis = attributes.holding(_id_of(usage), usage.scheduler)
        start, end = (None if edge is None else times.rfc3339(edge) for edge in (start_ms, end_ms))
        yield {**row, "start": start, "end": end, "known_from": basis}


def _find_gaps(hours: Sequence[PricedUsage], biller: Biller) -> list[GapRow]:
    """Returns the runs of hours in which held time has no reading, or is billed on an estimate."""
    gaps: list[tuple[int, int, int, int]] = []
    rows = RowSums(hours, ["hour"])
    starts_ms = [times.to_ms(datetime.fromisoformat(hour or "")) for hour in rows.columns["hour"]]
    sums = (rows.sum(name) for name in ("time_us", "activity_measured_us", "estimated_us"))
    for hour_ms, held_us, measured_us, estimated_us in sorted(zip(starts_ms, *sums, strict=True)):
        unmeasured_us = held_us - measured_us
        if max(unmeasured_us, estimated_us) > held_us * _LEAST_GAP_PART:
            start_ms = hour_ms
            end_ms = times.hour_end_ms(start_ms, biller.pricing.settings.zone)
            if gaps and gaps[-1][1] == start_ms:
                start_ms, _, earlier_unmeasured_us, earlier_estimated_us = gaps.pop()
                unmeasured_us += earlier_unmeasured_us
                estimated_us += earlier_estimated_us
            gaps.append((start_ms, end_ms, unmeasured_us, estimated_us))
    return [
        {
            "from": times.rfc3339(start_ms),
            "to": times.rfc3339(end_ms),
            "unmeasured_gpu_hours": as_hours(unmeasured_us),
            "estimated_gpu_hours": as_hours(estimated_us),
        }
        for start_ms, end_ms, unmeasured_us, estimated_us in gaps
    ]
