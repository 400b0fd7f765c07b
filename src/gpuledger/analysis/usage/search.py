"""Finds the teams, users, nodes and workloads whose names contain a text."""

from collections.abc import Iterator, Sequence

import pyarrow.compute as pc

from gpuledger.analysis.usage.team_scope import Teams, find_all_workloads
from gpuledger.billing.pricing import measures
from gpuledger.billing.pricing.keys import Filter
from gpuledger.billing.pricing.pricer import Biller
from gpuledger.billing.pricing.reader import UsageReader
from gpuledger.core import times
from gpuledger.core.times import Interval
from gpuledger.ledger.catalog.files import FileKind
from gpuledger.ledger.query.jobs import JobFiles
from gpuledger.ledger.query.usage import UsageFiles
from gpuledger.model.measures import as_hours
from gpuledger.model.results.search import Match, MatchKind, SearchResult
from gpuledger.model.usage import Status

MOST_NAMES = 1000
# The keys that tell the matches of each kind apart.
_KEYS: dict[MatchKind, tuple[str, ...]] = {
    "team": ("team",),
    "user": ("user",),
    "node": ("node", "cluster"),
    "workload": ("workload", "cluster", "namespace", "team", "user", "job_name"),
}


def search(biller: Biller, during: Interval, text: str, where: Filter, teams: Teams) -> SearchResult:
    """Searches the period's usage that passes the filter, in any letter case.

    A workload's whole name, id or owner is also looked up in the rest of the ledger. Whole names come first.
    """
    wanted, matches, is_cut = text.casefold(), list[Match](), False
    rows = biller.row_filter(during) or {}
    files = UsageFiles(biller.snapshot, biller.snapshot.catalog.files(FileKind.USAGE, during), during, rows)
    for kind, keys in _KEYS.items():
        if kind == "team":
            matches += (one for one in _read(biller, during, kind, where, {}) if wanted in one.name.casefold())
            continue
        by_job_name = _find_jobs_named(biller, during, text) if kind == "workload" else set()
        names = [name for name in files.names_in(keys[0]) if wanted in name.casefold() or name in by_job_name]
        names.sort(key=lambda name: (len(name), name))
        found = _read(biller, during, kind, where, {keys[0]: set(names[:MOST_NAMES])}) if names else ()
        # The same id can be another job's in another cluster.
        matches += (one for one in found if wanted in f"{one.name}\0{one.job_name or ''}".casefold())
        is_cut |= len(names) > MOST_NAMES
    seen = {(one.name, one.cluster, one.namespace) for one in matches if one.kind == "workload"}
    for own in find_all_workloads(biller.snapshot, biller.pricing, text, None, teams, where.reach):
        name, namespace = own.owner or own.name, own.rows[0].namespace or None
        if (name, own.cluster, namespace) not in seen:
            matches.append(Match(kind="workload", name=name, cluster=own.cluster, namespace=namespace))
    matches.sort(key=lambda one: (one.held_gpu_hours is not None and one.name.casefold() != wanted, _rank(one)))
    start, end = map(times.to_datetime, during)
    return SearchResult(text=text, start=start, end=end, matches=matches, is_cut=is_cut)


def _rank(match: Match) -> tuple[int, float]:
    return list(_KEYS).index(match.kind), -(match.held_gpu_hours or 0)


def _read(
    biller: Biller, during: Interval, kind: MatchKind, where: Filter, names: dict[str, set[str]]
) -> Iterator[Match]:
    """Yields the matches of one kind among the usage that has these names. A node counts even if nobody held it."""
    keys: Sequence[str] = _KEYS[kind]
    rows = {**(biller.row_filter(during) or {}), **names}
    lines = UsageReader(biller.snapshot, biller.pricing, during, [*keys, *where.keys], rows).read()
    for (name, *more), own in measures.grouped((one for one in lines if where.admits(one.values)), keys).items():
        held = measures.with_status(own, Status.HELD)
        if name and (held or kind == "node"):
            hours = as_hours(measures.total(held, "time_us"))
            yield Match(kind=kind, name=name, **dict(zip(keys[1:], more, strict=True)), held_gpu_hours=hours)


def _find_jobs_named(biller: Biller, during: Interval, text: str) -> set[str]:
    """Returns the ids of the jobs whose names contain the text."""
    ids: set[str] = set()
    for cluster_id in biller.snapshot.catalog.clusters():
        for _, runs in JobFiles(biller.snapshot, cluster_id).columns(["job", "job_name"], during):
            ids.update(runs["job"].filter(pc.match_substring(runs["job_name"], text, ignore_case=True)).to_pylist())
    return ids
