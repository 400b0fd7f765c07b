"""Finds one workload by its name, and reports what it held, how well it used that, and what it cost."""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from itertools import product
from typing import Any, NamedTuple, cast

import pyarrow as pa
import pyarrow.compute as pc

from gpuledger.analysis.usage.findings import holder_findings, require_signal
from gpuledger.analysis.usage.reassignment_notes import reassignment_findings
from gpuledger.billing.pricing import costs, measures
from gpuledger.billing.pricing.lookup.attributes import Attributes, WorkloadId
from gpuledger.billing.pricing.lookup.owners import owners_in
from gpuledger.billing.pricing.priced_usage import PricedUsage
from gpuledger.billing.pricing.pricer import Biller
from gpuledger.core import times
from gpuledger.core.errors import InputError, did_you_mean
from gpuledger.core.findings import Finding, some_of
from gpuledger.core.times import BEGINNING_MS, FOREVER_MS, HOUR_MS, Interval
from gpuledger.ledger.query.jobs import JobFiles
from gpuledger.ledger.store import Snapshot
from gpuledger.metering.runs.run_records import held_intervals, uids
from gpuledger.model.measures import HEALTH_SUMS
from gpuledger.model.results.base import describe_basis
from gpuledger.model.results.rows import JobCard, JobRun
from gpuledger.model.results.usage import Job
from gpuledger.model.runs import RUN_SCHEMA
from gpuledger.model.usage import WorkloadRow

_MOST_QUALIFIERS = 3
_RUN_KEYS = ("workload", "uid")
_CARD_KEYS = ("node", "gpu", "gpu_model")
# A row that has a name, and the owner through which it has that name, if it is not the row's own.
_Match = tuple[str | None, WorkloadRow]


class FoundWorkload(NamedTuple):
    """A workload that was found by its name, with a row for each of its pods or runs."""

    name: str
    cluster: str
    cluster_id: int
    rows: list[WorkloadRow]
    owner: str | None = None
    """The owner that the name means, such as `PyTorchJob/llama`. It is None if the name is a pod's or a job's own."""

    def workloads(self) -> list[WorkloadId]:
        return list({(self.cluster_id, row.namespace, row.workload, row.uid) for row in self.rows})

    def lifetime(self) -> Interval:
        """Returns the time that the workload's usage lies in, or (0, 0) if it never started.

        The interval is generous at both ends, since a label's last reading lasts for up to an hour.
        """
        starts = [row.start_ms for row in self.rows if row.start_ms is not None]
        ends = [row.end_ms for row in self.rows if row.end_ms is not None]
        return (min(starts) - 2 * HOUR_MS, max(ends) + HOUR_MS) if starts else (0, 0)


def find_job(snapshot: Snapshot, wanted: str, cluster: str | None) -> FoundWorkload:
    """Finds a workload by a pod's name or uid, a job id, or the name of an owner such as a PyTorchJob.

    The name may begin with `namespace/`, and an owner's also with its kind.
    """
    if found := next(filter(None, find_candidates(snapshot, wanted, cluster)), None):
        return require_one(found, wanted)
    clusters = (key for key, name in snapshot.catalog.clusters().items() if cluster in (None, name))
    names = [known for cluster_id in clusters for known in snapshot.index(cluster_id).workload_names()]
    raise InputError(
        f"The ledger has no workload {wanted!r}.{did_you_mean(wanted.strip().split('/')[-1], names)} "
        "`gpuledger report --by workload` lists them."
    )


def find_candidates(snapshot: Snapshot, wanted: str, cluster: str | None) -> Iterator[list[FoundWorkload]]:
    """Yields the workloads that the name may mean under each reading of it, the likeliest reading first.

    In `a/b`, for example, `a` may be a cluster, a namespace, the kind of an owner, or a part of the name.
    """
    parts = wanted.strip().split("/")
    clusters = {key: value for key, value in snapshot.catalog.clusters().items() if cluster in (None, value)}
    # A table's job may have a slash in its own name.
    for first, look_up in product(reversed(range(len(parts))[: _MOST_QUALIFIERS + 1]), (_find_by_name, _find_by_owner)):
        name, found = "/".join(parts[first:]), []
        for cluster_id, cluster_name in clusters.items():
            places: dict[tuple[str, str | None], list[WorkloadRow]] = {}
            for owner, row in look_up(snapshot, cluster_id, name, set(parts[:first]) - {cluster_name}):
                places.setdefault((row.namespace, owner), []).append(row)
            found += [FoundWorkload(name, cluster_name, cluster_id, rows, owner) for (_, owner), rows in places.items()]
        yield found


def require_one(found: Sequence[FoundWorkload], wanted: str) -> FoundWorkload:
    if len(found) > 1:
        in_several = len({one.cluster_id for one in found}) > 1
        needs_kind = len({(one.cluster_id, one.rows[0].namespace) for one in found}) < len(found)
        choices = (
            (
                one.cluster if in_several else "",
                one.rows[0].namespace,
                one.owner if needs_kind and one.owner else one.name,
            )
            for one in found
        )
        listed = some_of(("/".join(filter(None, parts)) for parts in choices), 10)
        raise InputError(f"Several workloads are called {wanted!r}. Give one of {listed}.")
    return found[0]


def _fits(qualifiers: set[str], row: WorkloadRow, kind: str) -> bool:
    """Tells whether each qualifier is the row's namespace or this kind, which kubectl writes in lower case."""
    return all(qualifier.lower() == kind.lower() for qualifier in qualifiers - {row.namespace})


def _find_by_name(snapshot: Snapshot, cluster_id: int, name: str, qualifiers: set[str]) -> list[_Match]:
    """Returns the pods and runs with this name.

    The id of an array or a heterogeneous job stands for all of its parts.
    """

    def named(runs: pa.Table) -> pa.Table:
        parts = [pc.starts_with(runs["job"], name + joint) for joint in "_+"]
        return runs.filter(reduce(pc.or_, [pc.equal(runs["job"], name), pc.equal(runs["raw_id"], name), *parts]))

    job_files = JobFiles(snapshot, cluster_id)
    having = [file for file, ids in job_files.columns(["job", "raw_id"], (BEGINNING_MS, FOREVER_MS)) if len(named(ids))]
    runs = pa.concat_tables([RUN_SCHEMA.empty_table(), *(named(job_files.whole(file)) for file in having)])
    columns = [uids(runs).to_pylist(), *(edges.tolist() for edges in held_intervals(runs))]
    rows = [_row_of_run(run, *more) for run, *more in zip(runs.to_pylist(), *columns, strict=True)]
    rows = (rows or snapshot.index(cluster_id).workloads_called(name)) if name else []
    return [(None, row) for row in rows if _fits(qualifiers, row, "Pod")]


def _row_of_run(run: dict[str, Any], uid: str, start_ms: int, end_ms: int) -> WorkloadRow:
    return WorkloadRow(
        namespace="",
        workload=run["job"],
        uid=uid,
        from_ms=BEGINNING_MS,
        until_ms=FOREVER_MS,
        node=None,
        start_ms=start_ms or None,
        end_ms=end_ms or None,
        created_ms=run["submitted_ms"],
        basis="scheduler",
        state=run["state"],
        owner=None,
        priority_class=None,
        gpus=None,
        known_until_ms=None,
        labels="{}",
    )


def _find_by_owner(snapshot: Snapshot, cluster_id: int, name: str, qualifiers: set[str]) -> list[_Match]:
    """Returns the pods that have an owner of this name, at any level."""
    index, attributes = snapshot.index(cluster_id), Attributes(snapshot, (BEGINNING_MS, FOREVER_MS), 0)
    rows = dict.fromkeys(index.workloads_labelled(name))
    referenced, ending = owners_in(index).referenced, f"/{name}"
    for namespace, owner in index.owners():
        for one in referenced(namespace, owner):
            if one.endswith(ending) and one.partition("/")[2] == name:
                rows |= dict.fromkeys(index.workloads_owned_by(namespace, owner))
    # A Notebook and its StatefulSet have one name, and are one workload even for pods that do not show the Notebook.
    above: dict[tuple[str, str], str] = {}
    matches = []
    for row in rows:
        kinds_and_names = (owner.partition("/") for owner in attributes.owners(cluster_id, row))
        if named := [
            f"{kind}/{own}" for kind, _, own in kinds_and_names if own == name and _fits(qualifiers, row, kind)
        ]:
            above |= {(row.namespace, owner): named[-1] for owner in named[:-1]}
            matches.append((named[-1], row))
    return [(above.get((row.namespace, owner), owner), row) for owner, row in matches]


def build_job_report(
    biller: Biller, found: FoundWorkload, period: Interval | None, is_own: Callable[[PricedUsage], bool]
) -> Job:
    """Returns what a workload held, used and cost. `is_own` tells which of its usage the caller may see."""
    snapshot, pricing = biller.snapshot, biller.pricing
    currency, namespace = pricing.settings.currency, found.rows[0].namespace
    during, keys = period or found.lifetime(), ["team", "user", "job_name", *_RUN_KEYS, *_CARD_KEYS]
    attributes = Attributes(snapshot, during, pricing.settings.telemetry.max_gap_ms)
    records = {(row.workload, row.uid): row for row in sorted(found.rows, key=lambda row: (row.basis, row.from_ms))}
    held = list(filter(is_own, biller.lines(during, keys, HEALTH_SUMS, found.workloads())))
    require_signal(held)
    cost = costs.rounded_cost(held)
    used = {(row["workload"], row["uid"] or ""): row for row in measures.priced_rows(held, _RUN_KEYS, currency)}
    unused = measures.priced_measures([], 0, currency)
    runs = [
        {
            "workload": run[0],
            "uid": run[1] or None,
            **_describe_run(row, found.cluster_id, attributes),
            **used.get(run, unused),
        }
        for run, row in sorted(records.items(), key=lambda item: (item[1].start_ms or FOREVER_MS, item[0]))
        if run in used or period is None
    ]
    by_card = measures.grouped(held, _CARD_KEYS).values()
    cards = [
        {**row, **measures.health_measures(lines)}
        for row, lines in zip(measures.priced_rows(held, _CARD_KEYS, currency), by_card, strict=True)
    ]
    findings = [*reassignment_findings(held), *holder_findings(held)]
    findings += _point_to_owner(found, attributes)
    if not held:
        message = f"{found.name} held no GPU{' in this period' if period else ''}."
        findings.append(
            Finding("nothing_held", "info", found.name, message, "It ran at another time, or has not had a node yet.")
        )
    billing_models = {line.terms.model for line in held} or {pricing.model or pricing.settings.billing.model}
    model = billing_models.pop() if len(billing_models) == 1 else "mixed"
    in_service_units = {line.in_service_units for line in held}
    return Job(
        workload=found.name,
        owner=found.owner,
        namespace=namespace or None,
        cluster=found.cluster,
        team=", ".join(sorted({line.values["team"] or "" for line in held})) or None,
        model=model,
        basis=describe_basis(model, False in in_service_units, True in in_service_units),
        currency=currency,
        runs=cast(list[JobRun], runs),
        cards=cast(list[JobCard], cards),
        totals={**measures.priced_measures(held, cost, currency), **measures.health_measures(held)},
        findings=findings,
        user=_join_values(held, "user"),
        job_name=_join_values(held, "job_name"),
    )


def _join_values(held: Sequence[PricedUsage], key: str) -> str | None:
    return ", ".join(sorted({value for line in held if (value := line.values[key])})) or None


def _point_to_owner(found: FoundWorkload, attributes: Attributes) -> Iterator[Finding]:
    """Says so if the workload is only a part of what its user submitted."""
    row = max(found.rows, key=lambda row: (row.start_ms or 0, row.basis, row.from_ms))
    owner = attributes.owner(found.cluster_id, row)
    if owner and not (found.owner and owner.partition("/")[2] == found.name):
        message = f"{found.owner or found.name} is {'part' if found.owner else 'one pod'} of {owner}."
        remedy = f"Ask for {row.namespace}/{owner} to see all of its pods and restarts."
        yield Finding("part_of_owner", "info", found.name, message, remedy)


def _describe_run(row: WorkloadRow, cluster_id: int, attributes: Attributes) -> dict[str, Any]:
    instants = {"created": row.created_ms, "start": row.start_ms, "end": row.end_ms}
    known = {name: None if at_ms is None else times.rfc3339(at_ms) for name, at_ms in instants.items()}
    owner = attributes.owner(cluster_id, row)
    return known | {"known_from": row.basis, "state": attributes.state(cluster_id, row), "owner": owner}
