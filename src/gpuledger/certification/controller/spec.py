"""Turns a Certification's spec into a plan, and works out when one that has a schedule is due.

A spec is a plan in camelCase. It lacks the keys that would run a command or read a file where the controller runs.
"""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo, available_timezones

from cronsim import CronSim, CronSimError

from gpuledger.certification.controller.objects import Manifest
from gpuledger.certification.plan import Category, Health, Launching, Plan, Target
from gpuledger.certification.plan_file import check_plan
from gpuledger.core.errors import InputError, did_you_mean
from gpuledger.core.times import to_datetime, to_ms


def _spellings(keys: Iterable[str], without: Iterable[str] = ()) -> dict[str, str]:
    """Returns a plan's keys, by their spelling in a spec."""
    return {re.sub(r"_(\w)", lambda found: found[1].upper(), key): key for key in keys if key not in without}


# The definition in the chart has the same keys. They are chosen here too, so that an altered definition opens nothing.
TABLES = {
    "target": _spellings(Target.__struct_fields__),
    "launcher": _spellings(Launching.__struct_fields__, without=("kind", "options", "namespace")),
    "health": _spellings(Health.__struct_fields__, without=("command",)),
    "defaults": _spellings(Category.__struct_fields__, without=("use", "name")),
}
CATEGORY_KEYS = _spellings(Category.__struct_fields__)
_IN_A_SPEC = {key: spelling for keys in TABLES.values() for spelling, key in keys.items()}
# A CronJob takes these too.
_NICKNAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}


def plan_of(certification: Manifest, cluster: str, context: str | None) -> Plan:
    """Returns the plan that a Certification describes, or raises one InputError with all of its errors."""
    metadata, spec = certification["metadata"], certification["spec"]
    document: dict[str, Any] = {table: _respell(spec.get(table, {}), keys) for table, keys in TABLES.items()}
    document |= {"name": metadata["name"], "cluster": cluster, "deadline": spec.get("deadline")}
    document["category"] = _categories(metadata["name"], spec.get("categories", ()))
    options = [f"--context={context}"] if context else []
    document["launcher"] |= {"kind": "kubernetes", "namespace": metadata["namespace"], "options": options}
    plan, errors = check_plan(document, Path())
    if errors:
        raise InputError(" ".join(map(in_words_of_a_spec, errors)))
    return plan


def next_time_ms(certification: Manifest, after_ms: int) -> int:
    """Returns the schedule's first time after an instant, or raises InputError if the schedule is wrong."""
    schedule, zone = certification["spec"]["schedule"], certification["spec"].get("timeZone", "UTC")
    try:
        after = to_datetime(after_ms).astimezone(ZoneInfo(zone))
    except (KeyError, ValueError, OSError):
        hint = did_you_mean(zone, available_timezones())
        raise InputError(f"timeZone {zone!r} is not known.{hint} Give a name such as Europe/Berlin.") from None
    try:
        return to_ms(next(CronSim(_NICKNAMES.get(schedule, schedule), after)))
    except (CronSimError, StopIteration) as error:
        cause = str(error) or "It never comes"
        raise InputError(f"schedule {schedule!r} cannot be used: {cause}. Write it as for cron: '0 2 * * 6'.") from None


def in_words_of_a_spec(message: str) -> str:
    """Rewrites a message about a plan's file with the keys that the author of a Certification wrote."""
    message = re.sub(r"\bcategory\[(\d+)\]", lambda found: f"categories[{int(found[1]) - 1}]", message)
    message = re.sub(r"\[(target|defaults)\]", r"\1", message)
    return re.sub(r"\w+", lambda found: _IN_A_SPEC.get(found[0], found[0]), message)


def _categories(certification: str, written: Iterable[Manifest]) -> list[Manifest]:
    """Names each category as its Workflow will be named, which is unique in the namespace and so in the metrics."""
    categories: list[Manifest] = []
    for number, category in enumerate(written, 1):
        name = f"{certification}-{category.get('name') or category.get('use')}"
        if "name" not in category and any(name == other["name"] for other in categories):
            name += f"-{number}"
        categories.append(_respell(category, CATEGORY_KEYS) | {"name": name})
    return categories


def _respell(table: Manifest, keys: dict[str, str]) -> Manifest:
    return {key: table[spelling] for spelling, key in keys.items() if spelling in table}
