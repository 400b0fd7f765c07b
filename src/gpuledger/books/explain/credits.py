"""Explains a credit's line. A refund for a fault is traced to the fault, its jobs, and their hours and rates."""

from dataclasses import replace

from gpuledger.billing.pricing.pricer import Biller
from gpuledger.books.bill import line_id
from gpuledger.books.corrections.fault_credits import find_refund
from gpuledger.books.corrections.refunds import MOVED_PREFIX
from gpuledger.books.explain.explanation import Subject
from gpuledger.core import times
from gpuledger.core.formatting import moment, money
from gpuledger.model.results.statements import Credit, StatementLine


def of_credit(biller: Biller, month: str, line: StatementLine) -> Subject:
    """Returns the subject for a line of this month's statement. A credit that was given by hand has no usage."""
    settings, credit = biller.pricing.settings, _find_credit(biller, month, line)
    used = times.month_interval(times.first_day(line.corrects or month), settings.zone)
    subject = Subject(line.id, used, lambda _: False, [], line=line)
    if credit and (credit.reference or "").startswith(MOVED_PREFIX):
        return replace(subject, steps=["A workload was reassigned, and an earlier credit for it moved with its cost."])
    proposal_id, has_number, _ = (credit.reference or "").rpartition("/") if credit else ("", "", "")
    if not (credit and has_number and (found := find_refund(biller, used, proposal_id))) or found[0].team != line.team:
        what = "added this charge" if line.amount > 0 else "gave this credit"
        return replace(subject, steps=[f"An administrator {what} by hand. It is not worked out from hours and rates."])
    refund, usages = found
    place = " of ".join(filter(None, (refund.gpu, refund.node))) or refund.cluster
    start, end = (moment(edge, settings.timezone) for edge in (refund.start, refund.end))
    steps = [
        f"The fault was {refund.cause} on {place}, {f'at {start}' if start == end else f'from {start} to {end}'}.",
        f"The time that it cost the workloads below is refunded, and comes to {money(refund.cost, settings.currency)}.",
    ]
    if -line.amount != refund.cost:
        steps.append(
            f"This line has {money(-line.amount, settings.currency)} of that. The rest is on other lines, or is yet to "
            "be credited, or the data has changed since."
        )
    return replace(subject, refunded=usages, steps=steps)


def _find_credit(biller: Biller, month: str, line: StatementLine) -> Credit | None:
    path = line.department_path or None
    for credit in biller.snapshot.records.credits():
        if line_id(month, "credit", credit.id, line.cost_centre, department_path=path) == line.id:
            return credit
    return None
