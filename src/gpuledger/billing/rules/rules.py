"""Applies the settings' dated rules: which team pays, and at which rate (rule 13)."""

import re
from collections.abc import Callable, Hashable, Sequence
from datetime import date
from fnmatch import fnmatchcase

from gpuledger.core.hostlist import is_host_list, node_fits
from gpuledger.model.departments import levels_of
from gpuledger.model.hardware import normalize_model_name
from gpuledger.model.settings.rate_order import choose_rate, rate_order
from gpuledger.model.settings.schema import Rate, Settings, TeamRule
from gpuledger.model.settings.types import Match

UNMAPPED = "(unmapped)"
# A function that gives the value of a key, such as `namespace` or `label:project`, for the usage in question.
ValueOf = Callable[[str], str | None]


def matches(match: Match, value_of: ValueOf) -> bool:
    """Tells whether every key of a rule's `match` fits one of its globs. An absent value fits nothing."""
    for key, globs in match.items():
        values = levels_of(value_of("department_path")) if key == "department" else [value_of(key)]
        fits = node_fits if key == "node" else fnmatchcase
        if not any(value is not None and fits(value, glob) for value in values for glob in as_list(globs)):
            return False
    return True


def model_matches(glob: str | None, gpu_model: str | None) -> bool:
    """Tells whether a glob fits a model. A node's label has hyphens where the exporter's name has spaces."""
    return any(fnmatchcase(spell(gpu_model or ""), spell(glob or "*")) for spell in (str.lower, normalize_model_name))


class Rules:
    """The settings' team rules and rates, indexed to be asked many times."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._rate_order = rate_order(settings.rate)
        self._team_index = _MatchIndex([rule.match for rule in settings.team])
        self._rate_index = _MatchIndex([settings.rate[position].match for position in self._rate_order])
        self._rate_found: dict[tuple[tuple[int, ...], str | None, date, bool], Rate | None] = {}
        names_from = (rule.name_from for rule in settings.team if rule.name_from)
        self.keys = {*self._team_index.keys, *self._rate_index.keys, *names_from}
        """The keys that the rules ask about."""
        edges = (
            day for rule in (*settings.team, *settings.rate, *settings.cloud_node) for day in (rule.start, rule.until)
        )
        self.dates = {day for day in (*edges, settings.books_start) if day}
        """The days on which a rule starts or ends."""

    def team(self, day: date, value_of: ValueOf) -> tuple[str, TeamRule | None]:
        """Returns the team that pays, and the rule that named it, if any. Here the key `team` is a job table's."""
        for position in self._team_index.matching(value_of):
            rule = self._settings.team[position]
            if rule.in_force(day) and (name := value_of(rule.name_from) if rule.name_from else rule.name):
                return name, rule
        return value_of("namespace") or value_of("team") or value_of("account") or UNMAPPED, None

    def rule_naming(self, team: str, day: date) -> TeamRule | None:
        """Returns the first rule that names a team on a day, which says whether the team's cost is spread."""
        return next((rule for rule in self._settings.team if rule.name == team and rule.in_force(day)), None)

    def rate(self, day: date, value_of: ValueOf, is_slurm_run: bool = False) -> Rate | None:
        """Returns the rate that applies to some usage on a day, or None. Only Slurm's runs have service units."""
        positions, model = self._rate_index.matching(value_of), value_of("gpu_model")
        case = positions, model, day, is_slurm_run
        if case not in self._rate_found:
            rates = self._settings.rate

            def applies(position: int) -> bool:
                rate = rates[position]
                has_unit = is_slurm_run or rate.per_service_unit is None
                return has_unit and rate.in_force(day) and model_matches(rate.gpu_model, model)

            self._rate_found[case] = choose_rate(rates, filter(applies, (self._rate_order[one] for one in positions)))
        return self._rate_found[case]


def classify_values(settings: Settings, key: str) -> Callable[[str | None], Hashable]:
    """Returns a function that gives two values of a key the same class only if no rule tells them apart."""
    if any(rule.name_from == key for rule in settings.team):
        return lambda value: value
    all_matches = [entry.match for entries in (settings.team, settings.rate, settings.cost_centre) for entry in entries]
    index = _MatchIndex([{key: match[key]} for match in all_matches if key in match])
    beginnings = tuple(_literal_beginning(key, glob) for match in all_matches for glob in as_list(match.get(key, [])))
    # Pods have very many values, of which most begin as no glob does.
    return lambda value: index.matching(lambda _: value) if value and value.startswith(beginnings) else ()


class _MatchIndex:
    """Finds the rules that match some usage, without trying every rule.

    Each rule is filed under the literal beginnings of the globs of one of its keys.
    """

    def __init__(self, all_matches: Sequence[Match]) -> None:
        self._matches = all_matches
        self.keys = sorted({key for match in all_matches for key in match})
        if "department" in self.keys:
            self.keys.append("department_path")
        self._always = [position for position, match in enumerate(all_matches) if not match]
        self._by_prefix: dict[tuple[str, str], list[int]] = {}
        self._found: dict[tuple[str | None, ...], tuple[int, ...]] = {}
        for position, match in enumerate(all_matches):
            prefixes = ([(key, _literal_beginning(key, glob)) for glob in as_list(match[key])] for key in match)
            for prefix in max(prefixes, key=lambda own: min((len(text) for _, text in own), default=0), default=[]):
                self._by_prefix.setdefault(prefix, []).append(position)
        self._prefix_lengths = {(key, len(text)) for key, text in self._by_prefix}

    def matching(self, value_of: ValueOf) -> tuple[int, ...]:
        """Returns the positions of the rules that match, in order."""
        values = tuple(map(value_of, self.keys))
        if values not in self._found:
            known = dict(zip(self.keys, values, strict=True))
            prefixes = ((key, value[:length]) for key, length in self._prefix_lengths if (value := known[key]))
            likely = {*self._always, *(one for prefix in prefixes for one in self._by_prefix.get(prefix, ()))}
            self._found[values] = tuple(one for one in sorted(likely) if matches(self._matches[one], known.get))
        return self._found[values]


def _literal_beginning(key: str, glob: str) -> str:
    # A host list may have several names, and matches them in any letter case. A department may be any level of a path.
    return "" if is_host_list(glob) or key == "department" else re.split(r"[*?\[]", glob)[0]


def as_list(globs: str | list[str]) -> list[str]:
    return [globs] if isinstance(globs, str) else globs
