"""Divides a month's statement by workload, and says which users and jobs spent the most.

That takes a reading of every workload, so it is done only where it is shown. A close stores the result.
"""

import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from decimal import Decimal

import msgspec
from msgspec.structs import replace

from gpuledger.analysis.usage.reassignment_notes import describe_reassignments
from gpuledger.billing.pricing import costs, measures
from gpuledger.billing.pricing.parts import suits_parts
from gpuledger.billing.pricing.priced_usage import PricedUsage
from gpuledger.billing.pricing.pricer import Biller
from gpuledger.billing.pricing.row_sums import RowSums, keys_of_rows
from gpuledger.books.adjustments import biller_as_closed
from gpuledger.core import times
from gpuledger.core.errors import LedgerError
from gpuledger.ledger.store import Snapshot, Transaction
from gpuledger.model.measures import holder_measures_in
from gpuledger.model.results.statements import Statement, TeamSummary
from gpuledger.model.results.workload_costs import Spender, WorkloadCost, WorkloadCosts, split_workloads

# A kind of state in the catalog. Each value is named by its month, and is the compressed JSON of its rows.
_CLOSED_WORKLOADS = "closed-workloads"
_KEYS = (
    "cluster",
    "namespace",
    "workload",
    "job_name",
    "owner",
    "user",
    "account",
    "gpu_model",
    "department_path",
    "cost_centre",
)
_MEASURES = holder_measures_in(WorkloadCost.__struct_fields__)
_MOST_LISTED = 10
_MOST_USERS_OF_A_JOB = 3


def workload_costs_of(biller: Biller, month: str, teams: frozenset[str] | None = None) -> WorkloadCosts:
    """Returns the workloads of a month's statement, for some teams or for all."""
    snapshot = biller.snapshot
    if packed := snapshot.state.get(_CLOSED_WORKLOADS, month, bytes):
        rows = [row for row in _unpack(packed, month) if teams is None or row.team in teams]
    else:
        own = biller_as_closed(biller, month)
        rows = list(_price_workloads(own if teams is None else Biller(snapshot, own.pricing, None, teams), month))
    as_billed = bool(packed) or month not in snapshot.records.closed()
    return WorkloadCosts(month=month, currency=biller.pricing.settings.currency, as_billed=as_billed, rows=rows)


def has_stored_workloads(snapshot: Snapshot, month: str) -> bool:
    return month in snapshot.state.names(_CLOSED_WORKLOADS)


def store_workload_costs(transaction: Transaction, workloads: WorkloadCosts) -> None:
    transaction.state.put(_CLOSED_WORKLOADS, workloads.month, zlib.compress(msgspec.json.encode(workloads.rows), 3))


def teams_on(statement: Statement) -> frozenset[str] | None:
    """Returns the teams of a part of a statement, or None for the whole fleet's."""
    return frozenset(one.team for one in statement.teams) if statement.team or statement.department else None


def workloads_on(statement: Statement, workloads: WorkloadCosts) -> WorkloadCosts:
    """Returns the workloads that are on a part of a statement. A department's may have only some of a team's."""
    if statement.department:
        booked = {(line.team, line.department_path or None) for line in statement.lines if line.kind == "usage"}
        return replace(workloads, rows=[row for row in workloads.rows if (row.team, row.department_path) in booked])
    teams = {summary.team for summary in statement.teams}
    return replace(workloads, rows=[row for row in workloads.rows if row.team in teams])


def add_spenders(statement: Statement, workloads: WorkloadCosts) -> Statement:
    """Returns the statement with each team's costliest users and jobs."""
    by_team = split_workloads(workloads_on(statement, workloads), (summary.team for summary in statement.teams))
    return replace(statement, teams=[_with_spenders(one, by_team[one.team].rows) for one in statement.teams])


def _unpack(packed: bytes, month: str) -> list[WorkloadCost]:
    try:
        return msgspec.json.decode(zlib.decompress(packed), type=list[WorkloadCost])
    except zlib.error:
        raise LedgerError(f"The workloads that were stored with {month} are damaged. Restore a backup.") from None


def _price_workloads(biller: Biller, month: str) -> Iterator[WorkloadCost]:
    settings = biller.pricing.settings
    interval = times.month_interval(times.first_day(month), settings.zone)
    # Each team's cost is rounded among the whole fleet's, as it is on the statement.
    fleet = measures.grouped(biller.charges(interval, ["team"]).held, ["team"])
    units_of_team = dict(zip(fleet, costs.shares_of_cost(fleet.values()), strict=True))
    whole_keys, part_keys = ([key for key in _KEYS if suits_parts(key) is wanted] for wanted in (False, True))
    lines = biller.lines(interval, ["team", *whole_keys], part_keys=part_keys)
    held = (one for one in lines if one.team is not None and one.in_books)
    for (team,), usages in measures.grouped(held, ["team"]).items():
        columns = measures.priced_columns(usages, _KEYS, _MEASURES, settings.currency, units_of_team[team,])
        keys = list(zip(*(columns[key] for key in _KEYS), strict=True))
        columns["note"] = map(_find_notes(usages).get, keys)
        columns["billed_service_units"] = map(_sum_billed_service_units(usages).get, keys)
        rows = [
            WorkloadCost(team=team or "", **dict(zip(columns, row, strict=True)))
            for row in zip(*columns.values(), strict=True)
        ]
        yield from sorted(rows, key=lambda row: (row.cost or 0, row.held_gpu_hours), reverse=True)


def _sum_billed_service_units(usages: Sequence[PricedUsage]) -> dict[measures.Key, float]:
    known = [usage for usage in usages if usage.in_service_units and usage.service_unit_known_us]
    rows = RowSums(known, _KEYS)
    return {key: round(us / times.HOUR_US, 6) for key, us in zip(rows.keys, rows.sum("service_unit_us"), strict=True)}


def _find_notes(usages: Sequence[PricedUsage]) -> dict[measures.Key, str]:
    reassigned: dict[measures.Key, list[PricedUsage]] = {}
    for usage in usages:
        for key in keys_of_rows(usage, _KEYS) if usage.reassigned else ():
            reassigned.setdefault(key, []).append(usage)
    return {key: " ".join(describe_reassignments(own)) for key, own in reassigned.items()}


def _with_spenders(summary: TeamSummary, rows: Sequence[WorkloadCost]) -> TeamSummary:
    by_workload = {(row.cluster, row.namespace, row.workload): row for row in reversed(rows)}
    top = [
        replace(one, user=row.user, job_name=row.job_name or row.owner)
        if (row := by_workload.get((one.cluster, one.namespace, one.workload)))
        else one
        for one in summary.top_workloads
    ]
    has_names = any(row.job_name or row.owner for row in rows)
    return replace(
        summary,
        top_workloads=top,
        users=_rank(rows, lambda row: row.user, with_users=False) if any(row.user for row in rows) else [],
        jobs=_rank(rows, lambda row: row.job, with_users=True) if has_names else [],
    )


def _rank(
    rows: Iterable[WorkloadCost], name_of: Callable[[WorkloadCost], str | None], with_users: bool
) -> list[Spender]:
    """Returns the costliest names, followed by one entry for all the rest."""
    groups: dict[str | None, list[WorkloadCost]] = {}
    for row in rows:
        groups.setdefault(name_of(row), []).append(row)
    unnamed = groups.pop(None, [])
    ordered = sorted(groups, key=lambda name: (-(_cost_of(groups[name]) or 0), name or ""))
    rest = [*unnamed, *(row for name in ordered[_MOST_LISTED:] for row in groups[name])]
    listed = [_sum_up(name, groups[name], with_users) for name in ordered[:_MOST_LISTED]]
    return [*listed, _sum_up(None, rest, with_users=False)] if rest else listed


def _sum_up(name: str | None, rows: Sequence[WorkloadCost], with_users: bool) -> Spender:
    by_user = Counter[str]()
    for row in rows if with_users else ():
        if row.user:
            by_user[row.user] += round(row.held_gpu_hours * 3600)
    return Spender(
        name=name,
        users=[user for user, _ in by_user.most_common(_MOST_USERS_OF_A_JOB)],
        workloads=len({(row.cluster, row.namespace, row.workload) for row in rows}),
        held_gpu_hours=round(sum(row.held_gpu_hours for row in rows), 6),
        cost=_cost_of(rows),
    )


def _cost_of(rows: Iterable[WorkloadCost]) -> Decimal | None:
    known = [row.cost for row in rows if row.cost is not None]
    return sum(known, Decimal()) if known else None
