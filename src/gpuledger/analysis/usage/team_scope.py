"""Holds a report to a caller's teams, by their exact names, and to a size that the service can bear."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from gpuledger.analysis.usage.job import FoundWorkload, find_candidates, require_one
from gpuledger.billing.pricing.keys import Filter
from gpuledger.billing.pricing.lookup.key_lookup import KeyLookup
from gpuledger.billing.pricing.priced_usage import PricedUsage
from gpuledger.billing.pricing.reader import Pricing, UsageReader
from gpuledger.core import times
from gpuledger.core.errors import InputError
from gpuledger.core.times import DAY_MS, HOUR_MS, Interval
from gpuledger.ledger.catalog.files import FileKind
from gpuledger.ledger.query.planner import HOLDER_COLUMNS, RowFilter
from gpuledger.ledger.query.usage import UsageFiles
from gpuledger.ledger.store import Snapshot
from gpuledger.model.departments import Reach
from gpuledger.model.results.service import NotFound
from gpuledger.model.settings.schema import Settings

# None stands for the whole fleet.
Teams = frozenset[str] | None
MOST_GROUPS = 150_000


@dataclass(frozen=True)
class TeamFilter(Filter):
    """A filter that also requires one of some teams.

    A team's name is never read as a glob or a list, and no condition can let another team through.
    """

    teams: frozenset[str]

    @property
    def keys(self) -> list[str]:
        return sorted({*super().keys, "team"})

    def admits(self, values: Mapping[str, str | None]) -> bool:
        return values["team"] in self.teams and super().admits(values)


def within_teams(where: Filter, teams: Teams) -> Filter:
    return where if teams is None else TeamFilter(where.wanted, where.unwanted, teams, reach=where.reach)


def is_visible(usage: PricedUsage, teams: Teams, reach: Reach | None) -> bool:
    """Tells whether some usage is of one of the teams, and within the reach if there is one."""
    is_of_team = teams is None or usage.team in teams
    return is_of_team and (
        reach is None or reach.includes(usage.team, usage.booking.department_path, usage.values.get("user"))
    )


def require_few_groups(
    snapshot: Snapshot, settings: Settings, during: Interval, keys: Iterable[str], rows: RowFilter
) -> None:
    """Refuses keys that would cut the usage in `rows` into more groups than a shared service has memory for."""
    keys = {*keys}
    columns = KeyLookup(snapshot, settings, during).columns(keys) - {"cluster_id"}
    step_ms = HOUR_MS if "hour" in keys else DAY_MS if "day" in keys else None
    is_coarse = columns <= {*HOLDER_COLUMNS, "gpu_model"} and step_ms != HOUR_MS
    if is_coarse or sum(one.entries for one in snapshot.catalog.files(FileKind.USAGE, during)) <= MOST_GROUPS:
        return
    files = UsageFiles(snapshot, snapshot.catalog.files(FileKind.USAGE, during), during, rows)
    if files.count_of_groups(sorted({*columns, *HOLDER_COLUMNS, "gpu_model"}), step_ms) > MOST_GROUPS:
        raise InputError(
            f"These keys cut the period's usage into more than {MOST_GROUPS:,} groups, the most that the service "
            "takes on. Ask for a shorter period, one team or fewer keys, or use the command line."
        )


def find_workload(
    snapshot: Snapshot, pricing: Pricing, wanted: str, cluster: str | None, teams: Teams, reach: Reach | None = None
) -> FoundWorkload:
    """Finds a workload as `find_job` does, but as if the ledger had only the workloads that the caller may see."""
    if found := find_all_workloads(snapshot, pricing, wanted, cluster, teams, reach):
        return require_one(found, wanted)
    raise NotFound(f"There is no workload {wanted!r}. A report by workload lists them.")


def find_all_workloads(
    snapshot: Snapshot, pricing: Pricing, wanted: str, cluster: str | None, teams: Teams, reach: Reach | None
) -> list[FoundWorkload]:
    """Returns the caller's workloads that the name means, under the likeliest reading of it that finds any."""
    for found in find_candidates(snapshot, wanted, cluster):
        if teams is not None or reach:
            found = [own for one in found if (own := _own_runs(snapshot, pricing, one, teams, reach)).rows]
        if found:
            return found
    return []


def own_period(
    snapshot: Snapshot,
    pricing: Pricing,
    found: FoundWorkload,
    period: Interval | None,
    teams: Teams,
    reach: Reach | None = None,
) -> Interval | None:
    """Returns the part of the period in which the workload belonged to these teams.

    That is all of it, unless a dated rule moved the workload between teams. Then it is the last interval in which the
    workload was theirs, or (0, 0) if there is none.
    """
    hours: dict[int, bool] = {}
    for line in _held_lines(snapshot, pricing, found, period or found.lifetime(), ["hour"], reach):
        hour_ms = line.bucket_ms
        # A rule on nodes can divide one hour of a job between teams.
        hours[hour_ms] = hours.get(hour_ms, False) or is_visible(line, teams, reach)
    if all(hours.values()):
        return period
    last_ms = max((hour_ms for hour_ms, is_own in hours.items() if is_own), default=None)
    if last_ms is None:
        return 0, 0
    before_ms = max((hour_ms for hour_ms, is_own in hours.items() if not is_own and hour_ms < last_ms), default=0)
    return min(hour_ms for hour_ms in hours if hour_ms > before_ms), times.hour_end_ms(last_ms, pricing.settings.zone)


def _own_runs(
    snapshot: Snapshot, pricing: Pricing, found: FoundWorkload, teams: Teams, reach: Reach | None
) -> FoundWorkload:
    lines = _held_lines(snapshot, pricing, found, found.lifetime(), ["workload", "uid"], reach)
    own = {(line.workload, line.uid) for line in lines if is_visible(line, teams, reach)}
    return found._replace(rows=[row for row in found.rows if (row.workload, row.uid) in own])


def _held_lines(
    snapshot: Snapshot,
    pricing: Pricing,
    found: FoundWorkload,
    during: Interval,
    keys: Sequence[str],
    reach: Reach | None,
) -> Iterator[PricedUsage]:
    reader = UsageReader(snapshot, replace(pricing, model="held"), during, [*keys, *(reach.user_keys if reach else ())])
    return (line for line in reader.read((), found.workloads()) if line.team is not None)
