"""Drafts a settings file from the settings in use and the usage in the ledger. As written, it changes no bill.

In the draft, `## ` starts a remark, and `# ` starts a line of an example that is valid once the `# ` is removed.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from glob import escape
from typing import Any

from msgspec import NODEFAULT, Struct

from gpuledger.billing.pricing.reader import Pricing
from gpuledger.core import formatting, times
from gpuledger.core.documents.toml import format_key, format_value
from gpuledger.core.errors import InputError
from gpuledger.core.progress import Progress
from gpuledger.core.times import HOUR_US, Interval
from gpuledger.ledger.catalog.books import without_secrets
from gpuledger.ledger.store import Snapshot, Store
from gpuledger.model.keys import LABEL_PREFIX, NODE_LABEL_PREFIX
from gpuledger.model.settings.file import MAX_BYTES
from gpuledger.model.settings.schema import Settings
from gpuledger.model.settings.validation import writable_fields
from gpuledger.pipeline.derive.metered_reading import MeteredReader
from gpuledger.setup.draft_keys import find_capacity_type_labels, find_team_labels
from gpuledger.setup.matches import all_hours, default_team_key, read_held_usage

_MOST_LISTED = 300
# A first word that says nothing about who it is.
_COMMON_WORDS = ("team", "ns", "prj", "proj", "project", "user", "grp", "group", "lab", "gpu", "dev", "prod", "test")


@dataclass
class _UsageSummary:
    """The held time in the ledger, in microseconds. `by_key` counts only the usage that no team rule matches."""

    models: Counter[str] = field(default_factory=Counter)
    priced_models: set[str] = field(default_factory=set)
    teams: Counter[str] = field(default_factory=Counter)
    by_key: defaultdict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    without_rule_us: int = 0
    team_labels: list[str] = field(default_factory=list)
    by_capacity_type: Counter[tuple[str, str, str]] = field(default_factory=Counter)
    """The time that no rate for a node's label prices, by the label's key, its value and the GPU model."""


def draft(store: Store, settings: Settings, now_ms: int, progress: Progress) -> str:
    """Returns the text of a settings file: the settings in use, and then examples that fit the ledger's usage."""
    summary, origin = (
        _UsageSummary(),
        "The ledger has no data yet. Draft again after an ingest, to see its models and teams here.",
    )
    if during := next(iter(all_hours(store, settings)), None):
        with MeteredReader().read(store, settings, [during], progress) as snapshot:
            summary = _summarize_usage(snapshot, Pricing(settings, "held", None, now_ms), during)
        first, last = (times.local_date(edge_ms, settings.zone) for edge_ms in (during[0], during[1] - 1))
        origin = f"Hours are the GPU-hours held in the ledger, from {first} to {last}."
    month = times.month_name(times.local_date(during[1] - 1 if during else now_ms, settings.zone))
    lines = [
        "## Settings for gpuledger. To use an example, remove the single # from its lines. Then run `gpuledger check`.",
        f"## {origin}",
        "",
        f"currency = {format_value(settings.currency)}",
        f"timezone = {format_value(settings.timezone)}  ## Neither can change once a month is closed.",
        f"books_start = {settings.books_start}" if settings.books_start else f"# books_start = {month}-01",
        *_draft_current_settings(settings),
        *_draft_rates(summary, settings),
        *_draft_teams(summary),
        *_draft_examples(settings, next((team for team, _ in _ranked(summary.teams)), "vision"), month),
    ]
    text = "\n".join(lines) + "\n"
    if len(text.encode()) > MAX_BYTES:
        limit = f"{MAX_BYTES // 2**20} MiB"
        raise InputError(f"The settings in use have too many rules for one file of {limit}. Edit their own files.")
    return text


def _summarize_usage(snapshot: Snapshot, pricing: Pricing, during: Interval) -> _UsageSummary:
    summary = _UsageSummary(team_labels=find_team_labels(snapshot, pricing.settings, during))
    capacity_types = find_capacity_type_labels(snapshot, pricing.settings)
    for usage in read_held_usage(snapshot, pricing, during, ["parent_account", *summary.team_labels, *capacity_types]):
        time_us, model = usage.time_us, usage.gpu_model or ""
        summary.models[model] += time_us
        if usage.rate_rule:
            summary.priced_models.add(model)
        is_priced = usage.rate_rule and any(key.startswith(NODE_LABEL_PREFIX) for key in usage.rate_rule.match)
        if not is_priced and (key := next((key for key in capacity_types if usage.values[key]), "")):
            summary.by_capacity_type[key, usage.values[key] or "", model] += time_us
        summary.teams[usage.team or ""] += time_us
        if not usage.team_rule:
            summary.without_rule_us += time_us
            for key, value in (*usage.values.items(), default_team_key(usage)):
                if value:
                    summary.by_key[key][value] += time_us
    return summary


def _draft_current_settings(settings: Settings) -> Iterator[str]:
    """Yields the lines of the sections that are now in use, without their secrets."""
    sections = {
        key: value for key, value in _non_default_values(without_secrets(settings)).items() if _is_section(value)
    }
    if sections or settings.export.warehouse_url:
        yield from ("", "## The settings now in use.")
    if settings.export.warehouse_url:
        yield "## export.warehouse_url may hold a password, and is left out. Add it again."
    for key, value in sections.items():
        yield from _format_section(key, value)


def _non_default_values(struct: Struct) -> dict[str, Any]:
    """Returns the values that differ from their defaults, by their keys in the file."""
    changed = {}
    for key, known in writable_fields(type(struct)).items():
        default = known.default if known.default_factory is NODEFAULT else known.default_factory()
        if (value := getattr(struct, known.name)) != default:
            changed[key] = value
    return changed


def _is_section(value: object) -> bool:
    return isinstance(value, dict) or _has_structs(value)


def _has_structs(value: object) -> bool:
    return isinstance(value, Struct) or (isinstance(value, tuple) and any(isinstance(one, Struct) for one in value))


def _format_section(name: str, value: Any) -> Iterator[str]:
    for entry in value if isinstance(value, tuple) else [value]:
        pairs = entry if isinstance(entry, dict) else _non_default_values(entry)
        yield ""
        if (place := getattr(entry, "place", name + "[")) and not place.startswith(name + "["):
            yield f"## Copied from {format_value(place)}. A rule with `csv` would follow that file."
        yield f"[[{name}]]" if isinstance(value, tuple) else f"[{name}]"
        yield from _format_pairs({key: item for key, item in pairs.items() if not _has_structs(item)})
        for key, item in pairs.items():
            if _has_structs(item):
                yield from _format_section(f"{name}.{key}", item)


def _format_pairs(pairs: Mapping[str, object]) -> Iterator[str]:
    return (f"{format_key(key)} = {format_value(value)}" for key, value in pairs.items())


def _example(remark: str, header: str, **pairs: object) -> list[str]:
    return ["", f"## {remark}", f"# {header}", *(f"# {line}" for line in _format_pairs(pairs))]


def _ranked(times_us: Mapping[str, int]) -> list[tuple[str, int]]:
    return sorted(times_us.items(), key=lambda item: (-item[1], item[0]))


def _hours(time_us: int) -> str:
    return f"{formatting.number(time_us / HOUR_US)} hours"


def _list_hours(times_us: Mapping[str, int], most: int = _MOST_LISTED) -> Iterator[str]:
    yield from (f"##   {format_value(name)}: {_hours(time_us)}" for name, time_us in _ranked(times_us)[:most])
    if len(times_us) > most:
        yield f"##   and {len(times_us) - most:,} more"


def _draft_rates(summary: _UsageSummary, settings: Settings) -> Iterator[str]:
    yield from ("", "## Rates. Put your own price for a GPU-hour in place of each 0.")
    if summary.priced_models:
        yield "## These models have a rate already:"
        yield from _list_hours({name: summary.models[name] for name in summary.priced_models})
    for (key, value, name), time_us in sorted(summary.by_capacity_type.items())[:_MOST_LISTED]:
        scope = {"match": {key: escape(value)}} | ({"gpu_model": escape(name)} if name else {})
        yield from _example(
            f"{_hours(time_us)} on nodes that are bought this way", "[[rate]]", **scope, per_gpu_hour="0"
        )
    for name, time_us in _ranked(summary.models)[:_MOST_LISTED]:
        if name and name not in summary.priced_models:
            yield from _example(_hours(time_us), "[[rate]]", gpu_model=escape(name), per_gpu_hour="0")
    if "" in summary.models.keys() - summary.priced_models or not (summary.models or settings.rate):
        nameless = f", such as the {_hours(summary.models[''])} that name no model" if "" in summary.models else ""
        yield from _example(f"For all that no other rate is for{nameless}.", "[[rate]]", per_gpu_hour="0")


def _draft_teams(summary: _UsageSummary) -> Iterator[str]:
    yield ""
    yield "## Teams. The first rule that matches wins. With no rules, each namespace or account is a team of its own."
    yield "## Once there is a rule, `close` wants all usage to match one."
    for key in [*summary.team_labels, "parent_account"]:
        if values := summary.by_key.get(key):
            share = formatting.percent(values.total() / (summary.without_rule_us or 1))
            caution = " Any tenant can set it on a pod." if key.startswith(LABEL_PREFIX) else ""
            remark = f"{key} is on {share} of the hours without a rule.{caution}"
            yield from _example(remark, "[[team]]", name_from=key)
            yield from _list_hours(values, 10)
    for key in ("namespace", "team", "account"):
        for stem, names in _group_similar_names(summary.by_key.get(key, {}))[:_MOST_LISTED]:
            globs = sorted({escape(name[: len(stem) + 1]) + ("" if name == stem else "*") for name in names})
            match = {key: globs if len(globs) > 1 else globs[0]}
            yield from _example("Names that start alike.", "[[team]]", name=stem, match=match)
            yield from _list_hours(names, 10)
        if values := summary.by_key.get(key):
            noun = "team of a job table" if key == "team" else key
            yield from _example(f"Every other {noun} keeps its name.", "[[team]]", name_from=key)
            yield from _list_hours(values)
    if not summary.teams:
        yield from _example("By namespace.", "[[team]]", name="vision", match={"namespace": "vision-*"})
    yield from ("", '## A spreadsheet can hold the rules too: a [[team]] with csv = "teams.csv".')


def _group_similar_names(times_us: Mapping[str, int]) -> list[tuple[str, dict[str, int]]]:
    """Groups names by their first distinctive word, and returns the groups of several names, the most used first."""
    families: defaultdict[str, dict[str, int]] = defaultdict(dict)
    for name, time_us in times_us.items():
        found = re.match(rf"((?:{'|'.join(_COMMON_WORDS)})[-_.])?[^-_.]+", name)
        if found and found[0] not in _COMMON_WORDS:
            families[found[0]][name] = time_us
    several = [item for item in families.items() if len(item[1]) > 1]
    return sorted(several, key=lambda item: (-sum(item[1].values()), item[0]))


def _draft_examples(settings: Settings, team: str, month: str) -> Iterator[str]:
    if settings.billing == Settings().billing:
        remark = (
            'Bill held, active, effective or blend hours. With idle = "platform", teams pay no idle part of a pool.'
        )
        yield from _example(remark, "[billing]", model="held", idle="shared")
    if not settings.pool:
        yield from _example("A month's cost to divide over its usage. Put it in.", "[[pool]]", month=month, amount="0")
    if not settings.cost_centre:
        remark = "Where a team's cost is booked. Or divide it: split = { CC-100 = 60, CC-200 = 40 }."
        yield from _example(remark, "[[cost_centre]]", team=escape(team), name="CC-100")
    if not settings.reservation:
        yield from _example(
            "A team pays for the free time of its nodes.", "[[reservation]]", nodes="node[1-4]", team=team
        )
    if not settings.budget:
        yield from _example(
            "For each month, in gpu_hours or an amount.", "[[budget]]", team=escape(team), gpu_hours=1000
        )
    yield from (
        "",
        "## For capacity where there is no telemetry, `gpuledger inventory` drafts [[inventory]] from sinfo.",
    )
