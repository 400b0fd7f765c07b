"""Checks the settings by themselves, and then against the usage in the ledger. Nothing is stored."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from datetime import date
from glob import escape
from itertools import count
from pathlib import Path
from typing import Any

from gpuledger.billing.pricing.lookup.exported_metadata import find_unseen_keys
from gpuledger.billing.pricing.pool_findings import find_double_costs
from gpuledger.billing.pricing.reader import Pricing
from gpuledger.billing.rules.rules import UNMAPPED, model_matches
from gpuledger.core import formatting, times
from gpuledger.core.documents.suggestions import suggestion
from gpuledger.core.documents.toml import format_value
from gpuledger.core.errors import InputError
from gpuledger.core.findings import Finding, counted, some_of
from gpuledger.core.globs import globs_in
from gpuledger.core.progress import Progress
from gpuledger.core.times import HOUR_US, Interval
from gpuledger.ledger.settings_history import require_same_books
from gpuledger.ledger.store import Snapshot, Store
from gpuledger.model.results.settings import RuleUse, SettingsCheck
from gpuledger.model.settings.file import error_in
from gpuledger.model.settings.schema import Settings
from gpuledger.pipeline.derive.metered_reading import MeteredReader
from gpuledger.setup.load import LoadedSettings
from gpuledger.setup.matches import RuleUsage, all_hours
from gpuledger.setup.policy_matches import PolicyCondition, find_unmatched_budgets, find_unmatched_conditions

SECTIONS = ("rate", "pool", "asset", "cloud_node", "team", "cost_centre", "reservation", "budget")
# Each hint costs a search through all names.
_MOST_HINTS = 100
_OWN_SETTINGS = "The ledger's settings"
# From a section and a position in it, this returns an entry's file and line, and the entry's name.
Locate = Callable[[str, int], tuple[str, str]]


def check(store: Store, path: Path | None, now_ms: int, progress: Progress) -> SettingsCheck:
    """Checks a settings file or, with no path, the ledger's own settings."""
    loaded = LoadedSettings(path) if path else None
    findings = [*loaded.errors, *loaded.remarks()] if loaded else []
    with store.read() as snapshot:
        settings = loaded.settings if loaded else snapshot.records.current_settings()
        fixed = list(_check_against_closed_months(snapshot, settings, loaded)) if settings and loaded else []
    findings += fixed
    rows: list[RuleUse] = []
    if settings and not fixed and (hours := all_hours(store, settings)):
        (during,) = hours
        with MeteredReader().read(store, settings, hours, progress) as snapshot:
            pricing = Pricing(settings, "held", None, now_ms)
            usage = RuleUsage(snapshot, pricing, during, progress)
            unmatched = find_unmatched_conditions(snapshot, pricing, during)
            findings += find_unseen_keys(snapshot, settings, during)
        review = _Review(settings, usage, during, loaded.locate if loaded else _locate_in_ledger(settings))
        rows = list(review.rows())
        findings += review.findings(
            already_reported={one.subject for one in findings if one.code == "rule_never_applies"}
        )
        findings += map(review.describe_unmatched, unmatched)
    elif settings and not fixed:
        message = "The ledger has no data, so the rules were not tried on any."
        findings.append(Finding("nothing_to_match", "info", store.name, message, "Ingest some, and check again."))
    ok = all(finding.severity != "error" for finding in findings)
    return SettingsCheck(ok=ok, file=str(path) if path else None, rows=rows, findings=findings)


def _locate_in_ledger(settings: Settings) -> Locate:
    return lambda section, n: (_OWN_SETTINGS, settings.team[n].place if section == "team" else f"{section}[{n + 1}]")


def _check_against_closed_months(snapshot: Snapshot, settings: Settings, loaded: LoadedSettings) -> Iterator[Finding]:
    """Yields an error if the settings change the currency or the zone, which a closed month has fixed."""
    try:
        require_same_books(snapshot.records, settings)
    except InputError as error:
        message, _, remedy = str(error).partition(". ")
        yield error_in(loaded.where(("currency" if "currency" in message else "timezone",)), message + ".", remedy)


class _Review:
    """Turns what each entry of the settings matched into the rows and findings of `gpuledger check`."""

    def __init__(self, settings: Settings, usage: RuleUsage, during: Interval, locate: Locate) -> None:
        self._settings, self._usage, self._locate = settings, usage, locate
        self._days = times.local_date(during[0], settings.zone), times.local_date(during[1] - 1, settings.zone)

    def rows(self) -> Iterator[RuleUse]:
        for section, position, entry in self._entries():
            place, says = self._locate(section, position)[1], _summarize(section, entry)
            taken = self._usage.taken.get((section, position))
            for name, time_us in sorted(taken.items(), key=lambda item: (-item[1], item[0])) if taken else [(None, 0)]:
                yield RuleUse(section=section, rule=place, says=says, matched=name, gpu_hours=time_us / HOUR_US)

    def findings(self, already_reported: set[str]) -> Iterator[Finding]:
        yield from self._find_unused_entries(already_reported)
        for section, position, entry in self._entries():
            if section in ("rate", "pool", "asset") and entry.gpu_model:
                yield from self._find_wide_glob(section, position, entry.gpu_model)
            if section == "rate" and not entry.price and not entry.match:
                message = "prices usage at 0, whoever has it."
                remedy = "Put the price in, unless this usage is meant to be free."
                yield Finding("zero_rate", "warning", *self._about(section, position, message), remedy)
            if months := self._usage.empty_pool_months.get((section, position)):
                about = self._about(section, position, f"has no usage to be divided over in {some_of(months)}.")
                yield Finding("pool_without_usage", "warning", *about, "Check its dates and conditions.")
        for position, glob in find_unmatched_budgets(self._settings):
            about = self._about("policy", position, f"is for the budget {glob!r}, which fits none that can hold work.")
            remedy = "Check its spelling. A budget of the whole fleet or of a whole cluster holds nothing."
            yield Finding("rule_matches_nothing", "warning", *about, remedy)
        yield from find_double_costs(self._usage.supplies)
        yield from self._find_unknown_spread_teams()
        yield from self._find_uncovered_usage()

    def describe_unmatched(self, condition: PolicyCondition) -> Finding:
        says = " ".join(f"{key}={'|'.join(globs_in(globs))}" for key, globs in condition.match.items())
        verb = "exempts" if condition.key == "exempt" else "is for"
        about = self._about("policy", condition.position, f"{verb} {says}, which fits nothing in the ledger.")
        teams = globs_in(condition.match.get("team", []))
        hint = next((suggestion(team, self._usage.teams) for team in teams if team not in self._usage.teams), "")
        remedy = f"{hint}Check its spelling, and that a source gives its keys."
        return Finding("rule_matches_nothing", "warning", *about, remedy)

    def _entries(self) -> Iterator[tuple[str, int, Any]]:
        return ((name, n, entry) for name in SECTIONS for n, entry in enumerate(getattr(self._settings, name)))

    def _about(self, section: str, position: int, predicate: str) -> tuple[str, str]:
        """Returns the subject and the message of a finding about one entry."""
        where, place = self._locate(section, position)
        return where, f"{where}: {place if place.startswith(f'{section}[') else 'This row'} {predicate}"

    def _find_unused_entries(self, already_reported: set[str]) -> Iterator[Finding]:
        """Yields a finding for each entry that matches no usage, except those at the places in `already_reported`."""
        csv_lines: dict[str, list[int]] = {}
        hinted = count()
        for section, position, entry in self._entries():
            taken = self._usage.taken.get((section, position))
            if taken is not None and (any(taken.values()) or section in ("reservation", "cloud_node")):
                continue
            where, place = self._locate(section, position)
            if where in already_reported or (section, position) in self._usage.empty_pool_months:
                continue
            if not place.startswith(f"{section}[") and section != "budget":
                name, _, line = place.rpartition(" line ")
                lines = csv_lines.setdefault(name, [])
                if section == "team":
                    lines.append(int(line))
            elif self._is_outside_the_data(entry):
                yield self._not_tried(section, position, entry)
            else:
                hint = self._hint(section, entry) if next(hinted) < _MOST_HINTS else ""
                remedy = f"{hint}Check its spelling and dates, and whether another entry wins."
                about = self._about(
                    section, position, f"({_summarize(section, entry)}) applies to nothing in the ledger."
                )
                yield Finding("rule_matches_nothing", "warning", *about, remedy)
        for name, lines in csv_lines.items():
            if lines:
                listed = ", ".join(map(str, lines[:10])) + (", ..." if len(lines) > 10 else "")
                message = f"In {name}, nothing in the ledger goes to {counted(len(lines), 'row')} (line {listed})."
                yield Finding("rule_matches_nothing", "warning", name, message, "Check their spelling and dates.")

    def _not_tried(self, section: str, position: int, entry: Any) -> Finding:
        about = self._about(section, position, "is for a time with no usage to bill in the ledger.")
        remedy = f"The data runs from {self._days[0]} to {self._days[1]}."
        if section != "pool":
            return Finding("rule_not_tried", "info", *about, remedy)
        is_to_come = (times.first_day(entry.month) if entry.month else entry.start or date.min) > self._days[1]
        return Finding("pool_without_usage", "info" if is_to_come else "warning", *about, remedy)

    def _is_outside_the_data(self, entry: Any) -> bool:
        first_day = max(self._days[0], self._settings.books_start or date.min)
        if month := getattr(entry, "month", None):
            return not times.month_name(first_day) <= month <= times.month_name(self._days[1])
        return (entry.start or date.min) > self._days[1] or (entry.until or date.max) <= first_day

    def _hint(self, section: str, entry: Any) -> str:
        if section == "rate" and not any(model_matches(entry.gpu_model, name) for name in self._usage.models):
            return f"The ledger's models are {some_of(self._usage.models, 8)}. "
        if section == "team":
            globs = [glob for own in entry.match.values() for glob in globs_in(own)]
            unclaimed = [value for key, value in self._usage.without_rule if key in entry.match]
            return next(filter(None, (suggestion(glob, unclaimed) for glob in globs[:3])), "")
        team = entry.team if section in ("cost_centre", "budget") else None
        return suggestion(team, self._usage.teams) if team and team not in self._usage.teams else ""

    def _find_wide_glob(self, section: str, position: int, glob: str) -> Iterator[Finding]:
        taken = [name for name, time_us in self._usage.taken.get((section, position), {}).items() if time_us]
        if unintended := _unintended_models(glob.lower(), taken, list(self._usage.models)):
            about = self._about(section, position, f"has the glob {glob!r}, which also takes {some_of(unintended)}.")
            remedy = "If that is not meant, write the model's whole name, or give that model an entry of its own."
            yield Finding("glob_matches_more", "warning", *about, remedy)

    def _find_unknown_spread_teams(self) -> Iterator[Finding]:
        known = {*self._usage.teams, *(rule.name for rule in self._settings.team)}
        for position, rule in enumerate(self._settings.team):
            for name in sorted(rule.spread.keys() - known) if isinstance(rule.spread, dict) else ():
                known.add(name)
                about = self._about("team", position, f"spreads cost onto {name!r}, a team with no usage and no rule.")
                remedy = f"{suggestion(name, self._usage.teams)}It gets a bill all the same."
                yield Finding("spread_to_unknown_team", "warning", *about, remedy)

    def _find_uncovered_usage(self) -> Iterator[Finding]:
        """Yields findings about usage that has no price, no team rule or no cost centre."""
        usage, settings = self._usage, self._settings
        if usage.unpriced and (settings.rate or settings.pool or settings.asset or settings.cloud_node):
            remedy = "Add a [[rate]] for each, or check the dates and matches of those that there are."
            yield Finding(
                "unpriced_usage", "warning", "rate", f"No rate applies to {_format_hours(usage.unpriced)}.", remedy
            )
        elif usage.unpriced:
            message = f"There are no prices, so reports have no cost for {_format_hours(usage.unpriced)}."
            yield Finding("unpriced_usage", "info", "rate", message, "Add a [[rate]] or a [[pool]].")
        unmapped = Counter({own: time_us for own, time_us in usage.without_rule.items() if settings.team or not own[0]})
        if unmapped:
            key, value = unmapped.most_common(1)[0][0]
            match = {key: escape(value)} if key else {"cluster": "*"}
            remedy = f"Add a [[team]] with a name and match = {format_value(match)}, and so on. `close` needs that."
            named = {" ".join(own).strip() or UNMAPPED: time_us for own, time_us in unmapped.items()}
            yield Finding("unmapped_usage", "warning", "team", f"No team rule matches {_format_hours(named)}.", remedy)
        if settings.department and usage.without_department:
            message = f"There is no department for {_format_hours(usage.without_department)}."
            remedy = "List each in the `teams` of a [[department]]."
            if any(entry.from_slurm for entry in settings.department):
                remedy += " Slurm's accounts are read by `gpuledger ingest sacct`, and are in no saved file."
            yield Finding("no_department", "warning", "department", message, remedy)
        if settings.cost_centre and usage.without_cost_centre:
            message = f"There is no cost centre for {_format_hours(usage.without_cost_centre)}."
            yield Finding("no_cost_centre", "warning", "cost_centre", message, "Add a [[cost_centre]] for each.")


def _unintended_models(glob: str, taken: list[str], models: list[str]) -> set[str]:
    """Returns the models that a glob takes although it seems to name another, as `*a10*` takes the A100.

    An L40S is such a model for `*l40*` only in a fleet that also has the L40.
    """
    unintended = set()
    for word in re.findall(r"[a-z]+\d+[a-z]*", re.sub(r"\[.*?\]", "?", glob)):
        if not re.search(rf"\*{word}|{word}\*", glob) or f"{word}?" in glob or f"{word}[" in glob:
            continue
        named = {name for name in models if re.search(rf"(?<![a-z0-9]){word}(?![a-z0-9])", name.lower())}
        unintended |= {name for name in taken if name not in named and (named or re.search(rf"{word}\d", name.lower()))}
    return unintended


def _format_hours(times_us: Mapping[str, int], most: int = 8) -> str:
    ordered = sorted(times_us.items(), key=lambda item: (-item[1], item[0]))
    named = [f"{name} ({formatting.number(time_us / HOUR_US)} GPU-hours)" for name, time_us in ordered[:most]]
    return ", ".join(named) + (f" and {len(ordered) - most:,} more" if len(ordered) > most else "")


def _summarize(section: str, entry: Any) -> str:
    """Summarizes an entry in a few words."""
    conditions = {key: getattr(entry, key, None) for key in ("gpu_model", "cluster", "month", "nodes", "owner")}
    conditions |= {"name": entry.name} if section == "reservation" else {"team": getattr(entry, "team", None)}
    conditions |= entry.conditions if section == "budget" else getattr(entry, "match", {})
    parts = [f"{key}={'|'.join(globs_in(value))}" for key, value in conditions.items() if value]
    parts += [f"{key} {day}" for key, day in (("from", entry.start), ("until", entry.until)) if day]
    if section == "team":
        gives = entry.name or f"named by {entry.name_from}"
    elif section == "cost_centre":
        gives = entry.name or ", ".join(f"{name} {percent:f}%" for name, percent in entry.split.items())
    elif section == "reservation":
        gives = entry.team or "its owner"
    elif section == "rate":
        gives = f"{entry.price:,f}{'' if entry.per_service_unit is None else ' a service unit'}"
    elif section == "budget" and entry.amount is None:
        gives = f"{entry.gpu_hours:,g} GPU-hours" if entry.gpu_hours else f"{entry.service_units:,.10g} service units"
    elif section == "asset":
        gives = f"{entry.price:,f} over {counted(entry.life_months, 'month')}"
    elif section == "cloud_node":
        gives = f"{entry.per_hour:,f} a node-hour"
    else:
        gives = f"{entry.amount:,f}"
    return f"{' '.join(parts) or 'all'}: {gives}"
