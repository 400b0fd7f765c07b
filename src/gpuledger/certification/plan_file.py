"""Reads a plan and its catalogs, and checks all of it. Every error is reported at once."""

import re
import tomllib
from collections.abc import Iterable, Iterator, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct, structs

from gpuledger.certification import placeholders
from gpuledger.certification.logs.job import check_profile
from gpuledger.certification.plan import Category, Launching, Plan
from gpuledger.certification.verdicts.judging import check_thresholds
from gpuledger.core import hostlist
from gpuledger.core.documents import toml
from gpuledger.core.documents.field_types import FieldType
from gpuledger.core.documents.suggestions import suggestion
from gpuledger.core.documents.toml import KeyPath, format_path
from gpuledger.core.documents.validation import InvalidValue, Validator
from gpuledger.core.errors import InputError, did_you_mean
from gpuledger.core.times import parse_duration_ms
from gpuledger.model.settings.file import limited_content

Table = dict[str, Any]
_MERGED = ("values", "env", "thresholds")
# These take the place of needed values that are wrong, so that the rest of the plan can still be checked.
_STAND_IN_NAME = "plan"
_STAND_IN_CATEGORY: Table = {"use": "command", "name": "test", "command": ["true"], "values": {}}


class _Top(Struct, kw_only=True):
    """A plan's file, before its categories are merged with the catalog and the defaults."""

    name: str = _STAND_IN_NAME
    cluster: str = "default"
    deadline: str = "24h"
    catalogs: list[str] = msgspec.field(default_factory=list)
    target: Table = msgspec.field(default_factory=dict)
    launcher: Table = msgspec.field(default_factory=dict)
    health: Table = msgspec.field(default_factory=dict)
    defaults: Table = msgspec.field(default_factory=dict)
    category: list[Table] = msgspec.field(default_factory=list)


class _PlanValidator(Validator):
    unknown_key_problem = "is not a key of a plan"
    invalid_value_problem = "is wrong"

    def describe_remedy(self, value: object, types: Sequence[FieldType], path: KeyPath) -> str:
        if choices := types[0].choices:
            return f"{suggestion(str(value), choices)}Use one of {', '.join(choices)}."
        return super().describe_remedy(value, types, path)

    def add_messages(self, path: KeyPath, messages: Iterable[str]) -> None:
        """Adds errors about the table at `path`. Each message starts with one of its keys, and holds its own remedy."""
        prefix = f"{format_path(path)}." if path else ""
        self.errors += (InvalidValue(path, prefix + message, "") for message in messages)


def read_plan(path: Path) -> Plan:
    """Returns the plan in a file, or raises one InputError that lists all of its errors."""
    plan, errors = check_plan({"name": path.stem} | _read_document(path), path.parent)
    if errors:
        raise InputError("\n".join([f"The plan {path} cannot run, and nothing was launched.", *errors]))
    return plan


def check_plan(document: Table, folder: Path) -> tuple[Plan, list[str]]:
    """Returns the plan in a parsed document, and its errors. A plan that has errors must not be run."""
    validator = _PlanValidator()
    plan = _build_plan(validator.read_table(document, _Top).struct, folder, validator)
    return plan, [f"{error.message} {error.remedy}".rstrip() for error in validator.errors]


def names_of(nodes: str | list[str]) -> list[str]:
    return list(hostlist.expand(nodes)) if isinstance(nodes, str) else nodes


def _read_document(path: Path) -> Table:
    try:
        content = limited_content(path)
    except ValueError as error:
        raise InputError(f"Cannot read {path}: {error}. Check the path.") from None
    try:
        return toml.parse(toml.decode(content))
    except ValueError as error:
        raise InputError(f"{path} is not valid TOML in UTF-8: {error}. Correct that.") from None


def _build_plan(top: _Top, folder: Path, validator: _PlanValidator) -> Plan:
    catalog = tomllib.loads(files("gpuledger.certification").joinpath("catalog.toml").read_text(encoding="utf-8"))
    for name in top.catalogs:
        try:
            catalog |= _read_document(folder / name)
        except InputError as error:
            validator.add_messages((), [f"catalogs: {error}"])
    written = {key: getattr(top, key) for key in ("name", "cluster", "deadline", "target", "launcher", "health")}
    plan = structs.replace(Plan(name=_STAND_IN_NAME), **validator.read_table(written, Plan).values)
    validator.add_messages((), _check_plan(plan))
    if not top.category:
        message = f'There is no test. Add [[category]] with use = "NAME", one of {", ".join(catalog)}.'
        validator.add_messages((), [message])
    return structs.replace(plan, categories=_build_categories(top, plan, catalog, validator))


def _build_categories(top: _Top, plan: Plan, catalog: Table, validator: _PlanValidator) -> list[Category]:
    """Lays each [[category]] over the plan's defaults and its entry in the catalog, and checks the result."""
    categories: list[Category] = []
    for number, written in enumerate(top.category, 1):
        path, use = ("category", number), str(written.get("use", ""))
        if not isinstance(catalog.get(use), dict):
            hint = f"{did_you_mean(use, catalog)} Use one of {', '.join(catalog)}."
            validator.add_messages(path, [f"use {use!r} is not in the catalog.{hint}"])
            validator.read_table(_STAND_IN_CATEGORY | written | {"use": _STAND_IN_CATEGORY["use"]}, Category, path)
            continue
        names_taken = {category.name for category in categories}
        name = f"{plan.name[:30]}-{use[:28]}"
        if name in names_taken:
            name += f"-{number}"
        table = validator.read_table(_merge_layers({"name": name}, catalog[use], top.defaults, written), Category, path)
        category = _drop_unused_defaults(table.struct or Category(**table.values | _STAND_IN_CATEGORY), written)
        if table.struct:
            if category.name in names_taken:
                validator.add_messages(path, [f"name {category.name!r} is used twice. Give each its own."])
            categories.append(category)
        validator.add_messages(path, _check_category(category, plan.launcher))
    return categories


def _merge_layers(*layers: Table) -> Table:
    """Merges tables, of which later ones win. The tables under the keys in _MERGED are merged key by key."""
    merged: Table = {}
    for layer in layers:
        for key, value in layer.items():
            is_merged = key in _MERGED and isinstance(value, dict) and isinstance(merged.get(key), dict)
            merged[key] = merged[key] | value if is_merged else value
    return merged


def _drop_unused_defaults(category: Category, written: Table) -> Category:
    """Drops the inherited values that a category has no use for, so that they are not reported as errors."""
    wanted = {
        *placeholders.names_in(category.command),
        *(written["values"] if isinstance(written.get("values"), dict) else ()),
    }
    size = category.nodes_per_job if category.scale == "full" or "nodes_per_job" in written else None
    values = {name: value for name, value in category.values.items() if name in wanted}
    return structs.replace(category, values=values, nodes_per_job=size)


def _check_plan(plan: Plan) -> Iterator[str]:
    launcher, target = plan.launcher, plan.target
    yield from _check_duration("deadline", plan.deadline)
    lists = {"nodes": target.nodes or [], **{f"racks.{rack}": nodes for rack, nodes in target.racks.items()}}
    if hostlist.too_many(nodes for nodes in lists.values() if isinstance(nodes, str)):
        yield f"target names over {hostlist.MOST_HOSTS_A_FILE:,} nodes. Check its host lists."
        return
    for key, nodes in lists.items():
        try:
            odd = [name for name in names_of(nodes) if not name.isprintable() or re.search(r"^-|^$|,", name)]
        except ValueError as error:
            yield f"target.{key}: {error}. For other names, write a list."
        else:
            if odd:
                yield f"target.{key} has {odd[0]!r}. A node's name is printable, has no comma, and starts with no dash."
    if target.racks and target.topology_key:
        yield "target has both racks and topology_key. Keep one."
    if launcher.kind != "kubernetes":
        kubernetes_only = {
            "launcher.pod": launcher.pod,
            "launcher.container": launcher.container,
            "health.conditions": plan.health.conditions,
        }
        yield from (f"{key} is only for Kubernetes. Take it out." for key, value in kubernetes_only.items() if value)
    if launcher.kind in ("local", "ssh") and target.cordoned:
        yield "target.cordoned is only for Slurm and Kubernetes. Take it out."
    if launcher.kind in ("local", "ssh") and (target.labels or target.topology_key):
        yield "Plain hosts have no labels. Choose them with target.nodes, and give target.racks."
    if "\0" in "".join((*launcher.options, *launcher.mpi_options)):
        yield "launcher has an option with a NUL character. Take it out."
    if command := plan.health.command:
        yield from (f"health.command {misuse}" for misuse in placeholders.find_misuses(command))
        if set(placeholders.names_in(command)) != {"node"}:
            yield "health.command needs {node}, and can have no other placeholder."


def _check_category(category: Category, launcher: Launching) -> Iterator[str]:
    for key in ("timeout", "startup_timeout", "stall_grace"):
        yield from _check_duration(key, getattr(category, key))
    yield from (f"command {misuse}" for misuse in placeholders.find_misuses(category.command))
    used = dict.fromkeys(placeholders.names_in(category.command))
    known = [*placeholders.JOB_PLACEHOLDERS, *category.values]
    for name in used:
        if name not in known:
            yield f"command has {{{name}}}, which has no value.{did_you_mean(name, known)} Add it to values."
        elif category.values.get(name) == "":
            yield f"values.{name} is missing. {category.use} has no default for it."
    for name in category.values:
        if name in placeholders.JOB_PLACEHOLDERS:
            yield f"values.{name} is set for each job. Take it out."
        elif name not in used:
            yield f"values.{name} is not in the command.{did_you_mean(name, used)} Use it, or take it out."
    if any("\0" in str(value) for value in (*category.values.values(), *category.env.values())):
        yield "values or env has a NUL character. Take it out."
    if category.nodes_per_job and category.scale != "full":
        yield f'nodes_per_job means nothing at scale = "{category.scale}". Take one of them out.'
    if launcher.kind == "kubernetes" and not category.image:
        yield "image is missing. Kubernetes needs one: set it here, or in [defaults]."
    if category.log != "training" and (category.stall_multiplier or category.max_restarts):
        yield 'log must be "training" for stall_multiplier and max_restarts, which follow steps and checkpoints.'
    if category.log is None:
        if category.thresholds or category.profile:
            yield "log is missing. With thresholds or a profile, say what the command prints: nccl, training or diag."
        return
    try:
        check_thresholds(category.log, category.thresholds)
    except InputError as error:
        yield f"thresholds: {error}"
    try:
        check_profile(category.log, category.profile)
    except InputError as error:
        yield f"profile: {error}"


def _check_duration(key: str, text: str) -> Iterator[str]:
    try:
        if not parse_duration_ms(text):
            yield f"{key} is zero. Give a length of time, such as 30m."
    except InputError as error:
        yield f"{key}: {error}"
