"""The policy that holds new work where a budget is used up, and lifts the hold when it no longer is.

Doubt keeps a hold from being set, and never keeps one from being lifted: a budget that is raised or renewed releases
its places, whatever breaks are open.
"""

import glob
from collections.abc import Iterator, Sequence
from datetime import date
from fnmatch import fnmatchcase
from functools import cache, cached_property

from gpuledger.actions.matching import keys_of, policy_for
from gpuledger.actions.places import ACCOUNT, LOCAL_QUEUE, LOOK_BACK_DAYS, NAMESPACE, Place, Places, recent_hours
from gpuledger.actions.protocols import Due, Survey
from gpuledger.billing.pricing.keys import Filter
from gpuledger.billing.pricing.pricer import Biller
from gpuledger.billing.rules.rules import ValueOf, matches
from gpuledger.books.budgets.periods import BudgetPeriods
from gpuledger.books.budgets.report import Budgets, Standing
from gpuledger.books.reconciliation.reconciler import Doubts, Reconciler
from gpuledger.core import times
from gpuledger.core.findings import Finding, some_of
from gpuledger.core.globs import globs_in
from gpuledger.core.times import Interval
from gpuledger.model.cases import Case
from gpuledger.model.departments import levels_of
from gpuledger.model.settings.schema import Settings
from gpuledger.model.settings.sections.actions import Hold, Policy

_HOLD_OF_KIND: dict[str, Hold] = {NAMESPACE: "quota", LOCAL_QUEUE: "kueue", ACCOUNT: "slurm"}


class BudgetPolicies:
    lifts = True
    needs_newest_readings = False

    def usage_needed(
        self, settings: Settings, policies: Sequence[Policy], cases: Sequence[Case], now_ms: int
    ) -> Sequence[Interval]:
        in_force = BudgetPeriods(settings).in_force(_month_at(now_ms, settings))
        periods = (period.interval(settings) for _, own in in_force for period in own)
        return times.union([recent_hours(settings, now_ms), *periods]) if policies else []

    def survey(self, biller: Biller, policies: Sequence[Policy], cases: Sequence[Case], is_last_check: bool) -> Survey:
        return _BudgetSurvey(biller, policies).result(cases)


class _BudgetSurvey:
    def __init__(self, biller: Biller, policies: Sequence[Policy]) -> None:
        self._biller, self._policies = biller, policies
        self._settings, self._now_ms = biller.pricing.settings, biller.pricing.now_ms
        self._budgets = Budgets(biller, _month_at(self._now_ms, self._settings))
        today = times.local_date(self._now_ms, self._settings.zone)
        standings = (one for one in (self._budgets.standings if policies else ()) if self._policies_of(one))
        self._in_force = [one for one in standings if one.row["from"] <= today < one.row["until"]]
        self._used_up = [one for one in self._in_force if one.row["spent"] is not None and _is_used_up(one)]
        self._doubts = cache(self._find_doubts)

    def result(self, cases: Sequence[Case]) -> Survey:
        due: dict[tuple[str, ...], Due] = {}
        findings: list[Finding] = []
        for standing in self._used_up:
            own = {place for place in self._places.all if self._is_own(place, standing)}
            chosen = [(place, policy) for place in sorted(own) if (policy := self._choose_policy(place, standing))]
            doubt = self._find_doubt(standing) if chosen else None
            for one in (self._describe(place, policy, standing, doubt) for place, policy in chosen):
                # A place has one hold, however many of its budgets are used up. One that is beyond doubt is preferred.
                if one.subject.key not in due or (due[one.subject.key].held_back and not doubt):
                    due[one.subject.key] = one
            findings += self._report_what_cannot_be_held(standing, own)
        unknown = [_identify(one) for one in self._in_force if one.row["spent"] is None]
        over = {
            case.id: "No budget that the policy enforces there is used up any more."
            for case in cases
            if case.subject.key not in due and case.evidence.get("budget") not in unknown
        }
        return Survey(list(due.values()), over, findings)

    @cached_property
    def _places(self) -> Places:
        keys = {key for one in self._used_up for key in one.budget.match} | {*keys_of(self._policies)}
        return Places(self._biller, sorted(keys))

    def _policies_of(self, standing: Standing) -> list[Policy]:
        """Returns the policies whose `budget` fits. A budget of the fleet or of a whole cluster has none."""
        budget, name = standing.budget, standing.row["name"]
        if not budget.holders and budget.match.keys() <= {"cluster"}:
            return []
        return [one for one in self._policies if any(fnmatchcase(name, own) for own in globs_in(one.budget or "*"))]

    def _is_own(self, place: Place, standing: Standing) -> bool:
        places = self._places
        if not _counts_against(standing, places.value_of(place)):
            return False
        payers = (own for part in places.parts_of(place) for own in (places.value_of(part), *places.other_payers(part)))
        return all(_counts_against(standing, value_of) for value_of in payers)

    def _choose_policy(self, place: Place, standing: Standing) -> Policy | None:
        policies, places = self._policies_of(standing), self._places
        parts = [{key: places.value_of(part)(key) for key in keys_of(policies)} for part in places.parts_of(place)]
        policy = policy_for(policies, parts)
        return policy if policy and _HOLD_OF_KIND[place.kind] in policy.holds else None

    def _describe(self, place: Place, policy: Policy, standing: Standing, doubt: str | None) -> Due:
        row, subject = standing.row, self._places.subject_of(place)
        evidence: dict[str, object] = {"budget": _identify(standing)}
        # The team sees this, and may see the amounts only of a budget that is its own.
        if row["team"]:
            evidence |= {"unit": row["unit"], "limit": str(row["budget"]), "spent": str(row["spent"])}
        name = "/".join(filter(None, (subject.namespace, subject.name)))
        reason = f"The {place.noun} {name} counts against the budget {_title_of(standing)}, which is used up."
        return Due(
            policy=policy, subject=subject, reason=reason, seen_ms=self._now_ms, evidence=evidence, held_back=doubt
        )

    def _find_doubt(self, standing: Standing) -> str | None:
        if standing.unknown:
            return "Some of its usage has no rate or no service units, so its spending is not known."
        wanted = {key: list(globs_in(globs)) for key, globs in standing.budget.match.items()}
        wanted |= {key: [glob.escape(standing.row[key])] for key in ("team", "department") if standing.row[key]}
        breaks = Reconciler(self._biller, self._doubts(standing.first_day), Filter(wanted, {})).breaks
        return next((f"The open break {one.id} touches its spending." for one in breaks if not one.accepted), None)

    def _find_doubts(self, first_day: date) -> Doubts:
        zone = self._settings.zone
        during = times.midnight_ms(first_day, zone), times.hour_end_ms(self._now_ms, zone)
        return Doubts(self._biller.snapshot, self._biller.pricing, during, is_given=False)

    def _report_what_cannot_be_held(self, standing: Standing, own: set[Place]) -> Iterator[Finding]:
        """Names the places in which a budget has lately been spent, and in which its policy can hold nothing."""
        names, policies = set[str](), self._policies_of(standing)
        for usage in (one for one in self._places.usage if _counts_against(standing, one.values.get)):
            places, policy = self._places.places_of(usage), policy_for(policies, [usage.values])
            if places and policy and not any(one in own and _HOLD_OF_KIND[one.kind] in policy.holds for one in places):
                names.add(f"the {places[0].noun} {places[0].name}")
        if names:
            title = _title_of(standing)
            message = f"The budget {title} is used up, and its new work cannot be held in {some_of(sorted(names))}."
            remedy = (
                f"A place is held only if all of its work, also in the last {LOOK_BACK_DAYS} days, is that budget's. "
                "Give the budget a namespace, a queue or an account of its own, and check the policy's `hold`."
            )
            yield Finding("budget_not_held", "warning", title, message, remedy)


def _month_at(now_ms: int, settings: Settings) -> str:
    return times.month_name(times.local_date(now_ms, settings.zone))


def _is_used_up(standing: Standing) -> bool:
    return bool(standing.row["spent"] >= standing.row["budget"])


def _counts_against(standing: Standing, value_of: ValueOf) -> bool:
    team, department = standing.row["team"], standing.row["department"]
    if team and value_of("team") != team:
        return False
    if department and department not in levels_of(value_of("department_path")):
        return False
    return matches(standing.budget.match, value_of)


def _title_of(standing: Standing) -> str:
    name, holder = standing.row["name"], standing.row["team"] or standing.row["department"]
    return f"of {holder}" if name == holder else f"{name!r} of {holder}" if holder else repr(name)


def _identify(standing: Standing) -> dict[str, str]:
    """Returns what tells one budget of one holder and period from all others."""
    return {key: str(standing.row[key]) for key in ("name", "team", "department", "from", "until") if standing.row[key]}
