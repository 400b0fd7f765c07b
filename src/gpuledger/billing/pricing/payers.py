"""Decides all that follows from the team: the department, the cost centres and the rate (rules 13 and 16)."""

from datetime import date
from fractions import Fraction
from functools import cache

from gpuledger.billing.pricing.priced_usage import Ruling
from gpuledger.billing.rules.bookings import Booking
from gpuledger.billing.rules.cost_centres import CostCentres
from gpuledger.billing.rules.departments import AccountTree, Departments
from gpuledger.billing.rules.rules import Rules, ValueOf
from gpuledger.core import times
from gpuledger.ledger.store import Snapshot
from gpuledger.metering.spans import lasting_timeline, value_at
from gpuledger.model.evidence import Kind
from gpuledger.model.keys import BOOKING_KEYS
from gpuledger.model.settings.schema import Settings, TeamRule


class Payers:
    """The settings' rules, with the departments that the ledger's Slurm accounts add to them."""

    def __init__(self, snapshot: Snapshot, settings: Settings, rules: Rules, cost_centres: CostCentres) -> None:
        self._rules, self._cost_centres = rules, cost_centres
        self.departments = read_departments(snapshot, settings, rules)
        self.keys = (rules.keys | cost_centres.keys) - {*BOOKING_KEYS}
        """The keys of usage that any rule asks about."""
        self.dates = sorted({*rules.dates, *cost_centres.dates, *self.departments.dates})
        """The days on which any rule may give another answer than on the day before."""

    def booking(self, team: str, day: date, value_of: ValueOf) -> Booking:
        return Booking(self.departments.path_of(team, day), self._cost_centres.of_usage(team, day, value_of))

    def rule(
        self,
        team: str,
        team_rule: TeamRule | None,
        day: date,
        value_of: ValueOf,
        is_slurm_run: bool = False,
        grant: str | None = None,
    ) -> Ruling:
        """Returns the ruling on some usage that a team pays for. A `grant` takes the place of its cost centres."""
        booking = self.booking(team, day, value_of)
        if grant:
            booking = booking._replace(centres=((grant, Fraction(1)),))
        known = booking.key_values() | {"team": team}
        rate = self._rules.rate(day, lambda key: known[key] if key in known else value_of(key), is_slurm_run)
        return Ruling.at_rate(team, team_rule, rate)._replace(booking=booking)


def read_departments(snapshot: Snapshot, settings: Settings, rules: Rules) -> Departments:
    """Returns the tree of departments. Slurm's accounts are read only if the settings ask for them.

    A day has the accounts that were known when it began. Where clusters disagree about an account's parent, the cluster
    whose name sorts first wins.
    """
    if not any(entry.from_slurm for entry in settings.department):
        return Departments(settings, lambda _: AccountTree({}, {}), ())
    zone, clusters = settings.zone, snapshot.catalog.clusters()
    timelines = [
        (clusters[cluster_id], subject.name, lasting_timeline(spans, settings.telemetry.max_gap_ms))
        for cluster_id in sorted(clusters, key=clusters.__getitem__)
        for subject, spans in snapshot.index(cluster_id).facts_of_kind(Kind.ACCOUNT).items()
    ]

    @cache
    def accounts_on(day: date) -> AccountTree:
        at_ms = times.midnight_ms(max(day, date(1971, 1, 1)), zone)
        parents: dict[str, str] = {}
        accounts_of_teams: dict[str, list[str]] = {}
        for cluster, account, timeline in timelines:
            if parent := dict(value_at(timeline, at_ms) or ()).get("name"):
                parents.setdefault(account, parent)
                team, _ = rules.team(day, {"cluster": cluster, "account": account, "parent_account": parent}.get)
                accounts_of_teams.setdefault(team, []).append(account)
        # A rule that goes by the user or the partition can still give a team the name of its account.
        return AccountTree(parents, {account: [account] for account in parents} | accounts_of_teams)

    changes_ms = {start_ms for _, _, timeline in timelines for start_ms, _, _ in timeline[1:]}
    next_days = {date.fromordinal(times.local_date(at_ms - 1, zone).toordinal() + 1) for at_ms in changes_ms}
    return Departments(settings, accounts_on, next_days | rules.dates)
