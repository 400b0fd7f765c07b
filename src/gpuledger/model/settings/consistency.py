"""Checks that settings of the right types also make sense, alone and together.

Each table is judged by as much of it as could be read, so that one error hides no other.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import date
from decimal import Decimal
from fractions import Fraction
from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

from gpuledger.core.documents.suggestions import either, suggestion
from gpuledger.core.documents.toml import KeyPath, format_path
from gpuledger.core.documents.validation import InvalidValue, Table, error_at
from gpuledger.core.errors import InputError
from gpuledger.core.globs import globs_in
from gpuledger.core.hostlist import MOST_HOSTS_A_FILE, count, expand, is_host_list, too_many
from gpuledger.core.money import CURRENCY_CODES, minor_digits
from gpuledger.core.times import parse_duration_ms
from gpuledger.model.keys import NODE_LABEL_PREFIX, is_prefixed, list_for_help, suggest_prefixed
from gpuledger.model.settings import schema as settings
from gpuledger.model.settings.cost_checks import find_overlapping_assets
from gpuledger.model.settings.sections.actions import Policy
from gpuledger.model.settings.sections.budgets import LIMIT_KEYS, Budget, TopUp
from gpuledger.model.settings.sections.costs import Asset, CloudNode, EnergyChange, Pool
from gpuledger.model.settings.types import Dated
from gpuledger.model.settings.validation import HIGHEST_AMOUNT, SettingsValidator

Errors = Iterator[InvalidValue]


def find_inconsistencies(validator: SettingsValidator) -> Errors:
    """Yields the errors that the type of no single field could show."""
    for struct, tables in validator.tables.items():
        for table in tables:
            if issubclass(struct, Dated):
                yield from _check_dates(table)
            if struct in _CHECKS:
                yield from _CHECKS[struct](table)
    currency = validator.top.values.get(
        "currency", None if "currency" in validator.top.given else settings.Settings().currency
    )
    for table in (*validator.tables.get(Pool, ()), *validator.tables.get(Budget, ())):
        if currency in CURRENCY_CODES and "amount" in table.values:
            yield from _check_decimals(table, currency)
    for table in validator.tables.get(TopUp, ()):
        budget = next(one for one in validator.tables[Budget] if one.path == table.path[:2])
        if currency in CURRENCY_CODES and "amount" in budget.values and "add" in table.values:
            yield from _check_decimals(table, currency, "add")
    yield from _check_platform_idle(validator)
    yield from _check_policy_names(validator.tables.get(Policy, ()))
    for table in validator.tables.get(Asset, ()):
        for key in sorted({"price", "residual", "monthly"} & table.values.keys()):
            if currency in CURRENCY_CODES:
                yield from _check_decimals(table, currency, key)
    yield from _check_cost_overlaps(validator.tables)
    yield from _check_inventory_overlaps(validator.tables.get(settings.InventoryEntry, ()))


def zone_remedy(name: str) -> str | None:
    """Returns advice for a name that is not a time zone, or None if it is one."""
    try:
        ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        return suggestion(name, sorted(available_timezones())) + "Use a name such as Europe/Berlin."
    return None


def _check_top(table: Table) -> Errors:
    if (zone := table.values.get("timezone")) is not None and (remedy := zone_remedy(zone)):
        yield table.error("timezone", f"{zone!r} is not a time zone", remedy)
    if (code := table.values.get("currency")) and code not in CURRENCY_CODES:
        common = ("USD", "EUR", "GBP", "JPY", "CHF", "CNY", "INR", "CAD", "AUD")
        hint = suggestion(code, common) or suggestion(code, CURRENCY_CODES)
        remedy = f"{hint}Use a code of ISO 4217, or XXX for units of your own."
        yield table.error("currency", f"{code!r} is not a currency", remedy)


def _check_telemetry(table: Table) -> Errors:
    for key in table.values.get("user_from", ()):
        if not (is_prefixed(key) and key.startswith(("label:", "annotation:", "namespace_label:"))):
            yield table.error(
                "user_from", f"cannot have {key!r}", "Use label:KEY, annotation:KEY or namespace_label:KEY."
            )
    yield from _check_duration(table, "max_gap", "1m", "1h")
    yield from _check_duration(table, "settle", "0s", "24h")


def _check_retention(table: Table) -> Errors:
    yield from _check_duration(table, "samples", "1d", "100y")


def _check_team(table: Table) -> Errors:
    yield from _require_exactly_one(table, "name", "name_from", "csv")
    yield from _check_match(table, settings.TEAM_MATCH_KEYS)
    if key := table.values.get("name_from"):
        yield from _check_match_key((*table.path, "name_from"), key, settings.TEAM_MATCH_KEYS, "cannot be")
    if "email" in table.given and table.given & {"name_from", "csv"}:
        yield table.error("email", "needs a team's `name`", "In a CSV, give the addresses in a column called email.")
    if isinstance(spread := table.values.get("spread"), dict):
        yield from _check_percentages(table, "spread")
        if (name := table.values.get("name")) in spread:
            yield table.error("spread", f"names {name!r}, the rule's own team", "Name the other teams only.")


def _check_rate(table: Table) -> Errors:
    yield from _require_exactly_one(table, "per_gpu_hour", "per_service_unit")
    yield from _check_match(table, settings.RATE_MATCH_KEYS)


def _check_platform_idle(validator: SettingsValidator) -> Errors:
    """Yields an error if pools are to be divided by capacity, which has hours, and weighted by service units."""
    tables = [table for own in validator.tables.values() for table in own]
    by_capacity = next((table for table in tables if table.values.get("idle") == "platform"), None)
    for table in validator.tables.get(settings.Rate, ()) if by_capacity else ():
        if "per_service_unit" in table.values:
            problem = 'cannot go with idle = "platform", since idle capacity has no service units'
            yield table.error("per_service_unit", problem, "Price GPU-hours, or let the teams share the idle cost.")


def _check_cost_centre(table: Table) -> Errors:
    yield from _require_exactly_one(table, "name", "split")
    yield from _check_match(table, settings.COST_CENTRE_MATCH_KEYS)
    if "split" in table.values:
        yield from _check_percentages(table, "split")


def _check_scope(table: Table) -> Errors:
    yield from _check_host_list(table)
    for key in table.values.get("match", {}):
        if key != "node" and not key.startswith(NODE_LABEL_PREFIX):
            remedy = "Put it beside `match`." if key in ("cluster", "gpu_model") else "Use node or node_label:KEY."
            yield error_at((*table.path, "match", key), "says nothing of a node", remedy)
            return
    yield from _check_match(table, ("node",))


def _check_asset(table: Table) -> Errors:
    yield from _check_scope(table)
    yield from _require_whole_months(table, "an asset is written down by whole months")
    if "from" not in table.given:
        yield table.error("from", "is missing", "Give the first day of the first month of the asset's life.")
    if table.values.get("residual", 0) > table.values.get("price", HIGHEST_AMOUNT):
        yield table.error("residual", "is more than the price", "Give the value that is left at the end of the life.")


def _check_pool(table: Table) -> Errors:
    yield from _check_scope(table)
    if "month" in table.given and table.given & {"from", "until"}:
        yield table.error("month", "cannot go with `from` or `until`", "Give one month, or the dates of several.")
    else:
        yield from _require_whole_months(table, "a pool is for whole months")


def _check_reservation(table: Table) -> Errors:
    yield from _require_exactly_one(table, "nodes", "name", "owner")
    yield from _check_host_list(table)
    if "nodes" in table.given and "team" not in table.given:
        yield table.error("team", "is missing", "Name the team that pays for these nodes.")


def _check_budget(table: Table) -> Errors:
    yield from _require_exactly_one(table, *LIMIT_KEYS, "csv")
    yield from _check_match(table, settings.BUDGET_MATCH_KEYS)
    if table.values.get("amount") == 0:
        yield table.error("amount", "cannot be 0", "Give more than zero, or remove the budget.")
    if {"team", "department"} <= table.given:
        yield table.error(None, "has `team` and `department`", "For each team of a department, put it in `match`.")
    if "csv" in table.given:
        if "top_up" in table.given:
            yield table.error("top_up", "cannot go with `csv`", "Give the top-up a row in the file.")
        return
    if table.values.get("per") == "period" and not {"from", "until"} <= table.given:
        yield table.error("per", "is a period with no start or no end", "Give both `from` and `until`.")
    elif table.values.get("carry_over") and "from" not in table.given:
        yield table.error("carry_over", "needs the budget's first month", "Give `from`.")
    for number, top_up in enumerate(table.struct.top_up if table.struct else (), 1):
        path = (*table.path, "top_up", number)
        if not table.struct.in_force(top_up.on):
            yield error_at((*path, "on"), "is not among the budget's days", "Check it, or top up another budget.")
        if top_up.to and not table.struct.is_for(top_up.to):
            yield error_at((*path, "to"), f"{top_up.to!r} does not have this budget", "Check it, or leave it out.")


def _check_policy(table: Table) -> Errors:
    yield from _check_match(table, settings.BUDGET_MATCH_KEYS)
    for number, match in enumerate(table.values.get("exempt", ()), 1):
        for key in match:
            path = (*table.path, "exempt", number)
            yield from _check_match_key(path, key, settings.BUDGET_MATCH_KEYS, "cannot match on")


def _check_policy_names(tables: Sequence[Table]) -> Errors:
    firsts: dict[str, Table] = {}
    for table in tables:
        if (name := table.values.get("name")) and firsts.setdefault(name, table) is not table:
            yield table.error("name", f"is also that of {format_path(firsts[name].path)}", "Give each its own.")


_CHECKS: dict[Any, Callable[[Table], Errors]] = {
    settings.Settings: _check_top,
    settings.Telemetry: _check_telemetry,
    settings.Retention: _check_retention,
    settings.Queue: lambda table: _check_duration(table, "objective", "0s", "1y"),
    settings.BillingChange: lambda table: _require_whole_months(table, "billing changes with the month"),
    settings.Rate: _check_rate,
    settings.InventoryEntry: lambda table: _check_host_list(table),
    settings.TeamRule: _check_team,
    settings.CostCentre: _check_cost_centre,
    Pool: _check_pool,
    Asset: _check_asset,
    CloudNode: _check_scope,
    EnergyChange: lambda table: _require_whole_months(table, "the price of energy changes with the month"),
    settings.Reservation: _check_reservation,
    Budget: _check_budget,
    Policy: _check_policy,
}


def _check_dates(table: Table) -> Errors:
    if table.values.get("until", date.max) <= table.values.get("from", date.min):
        remedy = "`until` is not included, and must come after `from`."
        yield InvalidValue((*table.path, "until"), f"{format_path(table.path)} is never in force.", remedy)


def _require_exactly_one(table: Table, *keys: str) -> Errors:
    given = [f"`{key}`" for key in keys if key in table.values]
    if len(given) > 1:
        yield table.error(None, f"has {' and '.join(given)}", "Keep one of them.")
    elif not table.given & set(keys):
        yield table.error(None, f"has no {either(f'`{key}`' for key in keys)}", "Add one of them.")


def _require_whole_months(table: Table, reason: str) -> Errors:
    for key in ("from", "until"):
        if (day := table.values.get(key)) and day.day != 1:
            following = f"{day.year + day.month // 12}-{day.month % 12 + 1:02}-01"
            remedy = f"Use {day:%Y-%m}-01 or {following}."
            if key == "until":
                remedy += " `until` is not included."
            yield table.error(key, f"is not the first of a month, and {reason}", remedy)


def _check_match(table: Table, keys: Sequence[str]) -> Errors:
    for key, globs in table.values.get("match", {}).items():
        path = (*table.path, "match", key)
        for error in _check_match_key(path[:-1], key, keys, "cannot match on"):
            is_rates_model = key == "gpu_model" and table.path[0] == "rate"
            yield InvalidValue(path, error.message, "Put it beside `match`." if is_rates_model else error.remedy)
        if not any(globs_in(globs)):
            yield error_at(path, "is empty, so the rule can never match", "Give a name or a glob, or remove the key.")
        for hosts in filter(is_host_list, globs_in(globs)) if key == "node" else ():
            try:
                count(hosts)
            except ValueError as cause:
                yield error_at(path, f"cannot be read: {cause}", "Write a glob, or a host list as Slurm does.")


def _check_match_key(path: KeyPath, key: str, keys: Sequence[str], verb: str) -> Errors:
    if key not in keys and not (is_prefixed(key) and re.fullmatch(r"\S+", key)):
        hint = f"Did you mean {meant!r}? " if (meant := suggest_prefixed(key)) else suggestion(key, keys)
        yield error_at(path, f"{verb} {key!r}", f"{hint}Use {list_for_help(keys)}.")


def _check_percentages(table: Table, key: str) -> Errors:
    shares = table.values[key].values()
    if sum(map(Fraction, shares)) != 100:
        yield table.error(key, f"adds up to {sum(shares, Decimal(0)):f}", "Give percentages that add up to 100.")


def _check_duration(table: Table, key: str, lowest: str, highest: str) -> Errors:
    if (text := table.values.get(key)) is None:
        return
    try:
        if not parse_duration_ms(lowest) <= parse_duration_ms(text) <= parse_duration_ms(highest):
            yield table.error(key, "is out of range", f"Use {lowest} to {highest}.")
    except InputError:
        yield table.error(key, f"{text!r} is not a duration", 'Write a number and a unit, such as "10m".')


def _check_decimals(table: Table, currency: str, key: str = "amount") -> Errors:
    amount, digits = table.values[key], minor_digits(currency)
    # 120.000 is a whole number of cents, but much of the world means 120000 by it.
    if (Fraction(amount) * 10**digits).denominator != 1 or (amount.as_tuple().exponent == -3 and digits < 3):
        remedy = f"Write it with {f'at most {digits}' if digits else 'no'} decimals, and no thousands separator."
        yield table.error(key, f"{amount:f} has more decimals than {currency} has", remedy)


def _check_host_list(table: Table) -> Errors:
    try:
        if "nodes" in table.values and not count(table.values["nodes"]):
            yield table.error("nodes", "names no node", "Write a host list such as gpu[01-32].")
    except ValueError as error:
        yield table.error("nodes", f"cannot be read: {error}", "Write it as Slurm does.")


def _check_cost_overlaps(tables: Mapping[Any, Sequence[Table]]) -> Errors:
    """Yields an error for each pair of assets that would pay for the same GPUs at the same time."""
    entries = [table for kind in (Pool, Asset, CloudNode) for table in tables.get(kind, ())]
    if too_many(table.values.get("nodes", "") for table in entries):
        yield entries[-1].error(None, f"and those before it name over {MOST_HOSTS_A_FILE:,} nodes", "Check them.")
        return
    assets = [table for table in tables.get(Asset, ()) if table.struct and not any(_check_host_list(table))]
    for first, second, node in find_overlapping_assets([table.struct for table in assets]):
        problem = f"and {format_path(assets[first].path)} are both for {node or 'the same GPUs'}"
        remedy = "Narrow one of them, or give it an `until`. Equipment that several assets share can be a [[pool]]."
        yield assets[second].error(None, problem, remedy)


def _check_inventory_overlaps(tables: Sequence[Table]) -> Errors:
    """Yields an error for each pair of inventory entries that declare the same GPUs at the same time."""
    if too_many(table.values.get("nodes", "") for table in tables):
        yield tables[-1].error(None, f"and those before it name over {MOST_HOSTS_A_FILE:,} nodes", "Check them.")
        return
    earlier: dict[tuple[str, str], list[Table]] = {}
    for table in tables:
        if not (entry := table.struct) or any(_check_host_list(table)):
            continue
        clashes = {}
        for node in expand(entry.nodes):
            others = earlier.setdefault((node, entry.gpu_model), [])
            if other := next((other for other in others if _overlap(entry, other.struct)), None):
                clashes[other.path] = node
            else:
                others.append(table)
        for path, node in clashes.items():
            yield table.error(None, f"and {format_path(path)} both count {node}", "Give one an `until`.")


def _overlap(entry: settings.InventoryEntry, other: settings.InventoryEntry) -> bool:
    """Returns whether two inventory entries can be in force in the same cluster on the same day."""
    later_start = max(entry.start or date.min, other.start or date.min)
    one_cluster = None in (entry.cluster, other.cluster) or entry.cluster == other.cluster
    return one_cluster and entry.in_force(later_start) and other.in_force(later_start)
