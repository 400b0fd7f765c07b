"""Says which of some usage was reassigned or refunded, and why. A note names no team but the one that pays."""

from collections.abc import Iterable, Iterator

from gpuledger.billing.pricing.priced_usage import PricedUsage
from gpuledger.core.findings import Finding


def describe_reassignments(usages: Iterable[PricedUsage]) -> list[str]:
    """Returns a sentence for each reassignment that decides who pays for some of the usage."""
    deciding = {usage.reassigned.by[-1].id: usage.reassigned.by[-1] for usage in usages if usage.reassigned}
    return [
        f"{one.full_name} was {one.change} (reassignment {number}): {one.made.reason.rstrip('.')}."
        for number, one in sorted(deciding.items())
    ]


def reassignment_findings(usages: Iterable[PricedUsage]) -> Iterator[Finding]:
    for sentence in describe_reassignments(usages):
        yield Finding("reassigned", "info", "reassignment", sentence, "")
