"""Finds the pools that could not be divided as meant, and the energy that could not be priced."""

from collections.abc import Iterable, Iterator, Sequence

from gpuledger.billing.pricing.pricer import Charges
from gpuledger.billing.rules import assets, models
from gpuledger.billing.rules.pools import Division
from gpuledger.billing.rules.supplies import Supply
from gpuledger.core import times
from gpuledger.core.findings import Finding, some_of
from gpuledger.core.formatting import number, percent_short_of_all
from gpuledger.core.times import HOUR_US
from gpuledger.model.settings.schema import Settings
from gpuledger.model.settings.sections.costs import Asset, CloudNode

# The readings of a card and the time that it is in the fleet never end at quite the same instant.
_NEARLY_ALL = 0.999


def pool_findings(charges: Charges, declared: bool) -> Iterator[Finding]:
    """Yields warnings about pools that could not be divided as meant. `declared` says that there is an inventory."""
    monthly = [(month, one) for month, one in charges.divisions if not isinstance(one.entry, CloudNode)]
    for month, division in monthly:
        if division.amount and not division.weighted_hours and not division.is_write_off:
            place = division.id.place
            yield Finding(
                "pool_without_usage",
                "warning",
                place,
                f"{place} has no usage to divide it over in {month}, so all of it is the platform's.",
                "Ingest that month, or check the entry's dates and conditions, and that not all rates are 0.",
            )
    unsized = (line for line in charges.held if line.scheduler and not line.on_card)
    if not declared and any(one.idle == "platform" for _, one in monthly) and any(unsized):
        yield Finding(
            "idle_needs_capacity",
            "warning",
            "billing.idle",
            "Idle cost is to stay with the platform, but the size of the fleet is not known, so the teams pay for it.",
            "Declare the nodes under [[inventory]] in the settings; `gpuledger inventory` drafts that from sinfo.",
        )
    yield from double_cost_findings(charges.divisions)
    yield from unseen_node_findings(charges.divisions)


def double_cost_findings(divisions: Sequence[tuple[str, Division]]) -> Iterator[Finding]:
    """Yields a warning for hardware that is in two assets, or that is both an asset and a cloud node."""
    return find_double_costs(
        {use.kind.supply for _, one in divisions if isinstance(one.entry, Asset) for use in one.uses}
    )


def find_double_costs(supplies: Iterable[Supply]) -> Iterator[Finding]:
    paid_for = ([pool.place for pool in supply.pools if not pool.place.startswith("pool")] for supply in supplies)
    for places in sorted({tuple(places) for places in paid_for if len(places) > 1}):
        yield Finding(
            "overlapping_assets",
            "warning",
            ", ".join(places),
            f"{' and '.join(places)} are for some of the same GPUs, which are paid for twice.",
            "Narrow one of them, or give it an `until`. Equipment that several assets share can be a [[pool]].",
        )


def unseen_node_findings(divisions: Sequence[tuple[str, Division]]) -> Iterator[Finding]:
    """Yields a warning for the cloud nodes on which something was held, and whose life no source shows."""
    unseen: dict[str, list[str]] = {}
    for _, division in divisions:
        if division.is_unseen and any(use.billed_us for use in division.uses):
            unseen.setdefault(division.id.place, []).append(division.id.node or "")
    for place, nodes in unseen.items():
        yield Finding(
            "cloud_node_unseen",
            "warning",
            place,
            f"{place} has no cost for {some_of(nodes)}, since nothing shows for how long they existed.",
            "Ingest the nodes' series from Kubernetes, or their GPUs' telemetry. Or put their invoice in a [[pool]].",
        )


def energy_findings(divisions: Sequence[tuple[str, Division]], settings: Settings) -> Iterator[Finding]:
    """Yields a finding for each asset whose energy has a price, and whose power was not measured all the time."""
    for month, division in divisions:
        day = times.first_day(month)
        if not isinstance(division.entry, Asset) or not assets.energy_terms(settings.energy, day).per_kwh:
            continue
        capacity_us = sum(use.capacity_us for use in division.uses)
        measured_us = sum(use.power_measured_us for use in division.uses)
        if measured_us < capacity_us * _NEARLY_ALL:
            coverage, place = measured_us / capacity_us, division.id.place
            yield Finding(
                "energy_not_measured",
                "warning" if coverage < models.terms_on(settings.billing, day, None).min_coverage else "info",
                place,
                f"In {month}, power was measured for {percent_short_of_all(coverage)} of the time of {place}. Its cost "
                f"has no energy for the other {number((capacity_us - measured_us) / HOUR_US)} GPU-hours.",
                "Ingest the GPUs' power for that time, or add an estimate of your own as a [[pool]] for the month.",
            )
