"""The commands, each as a whole process."""

import shlex
from collections.abc import Iterator
from functools import partial
from typing import Any

import typer

from benchmarks.harness.commands import Cost, run_on
from benchmarks.wide.site import Case, Site, require_all
from gpuledger import cli

_READING = (
    "act",
    "act log --month {month}",
    "act saved --month {month}",
    "budget --month {month}",
    "capacity --month {month}",
    "certify credits --month {month}",
    "certify history",
    "changes --month {month}",
    "check {config}",
    "compare --month {month}",
    "departments --month {month}",
    "explain --team {team} --month {month}",
    "explain --workload {pod} --samples",
    "export csv --month {month} --view workloads --out {out}/workloads.csv",
    "export focus --month {month} --out {out}/focus.csv",
    "export xlsx --month {month} --out {out}/month.xlsx",
    "faults --month {month}",
    "inference --month {month} --by model,caller_team",
    "ingests",
    "init --out -",
    "job {pod}",
    "log",
    "queue --month {month}",
    "rates --month {month}",
    "reconcile --month {month}",
    "reliability --month {month}",
    "report --month {month}",
    "report --month {month} --by owner --format csv",
    "report --month {month} --by user,label:project",
    "report --month {month} --by workload --format csv",
    "schedule",
    "statement {month}",
    "token list",
    "verify",
    "waste --month {month}",
)
_WRITING = (
    "apply {new_rate}",
    "backup {out}/backup",
    "close {month} --force --reason Timing",
    "compact",
    "credit --team {team} --amount 10 --month {month} --reason Timing",
    "ingest {next_hour}",
    "reassign {pod} --team search --reason Timing",
)
_NO_LEDGER = ("agent", "nvml_monitor", "demo", "doctor", "health", "inspect", "inventory", "slurm-hooks")
_LEFT_OUT = (
    *_NO_LEDGER,
    *("certify isolate", "certify read", "stack render", "stack size"),
    # These need a scheduler, a certification, an enforced policy or PostgreSQL.
    *(
        "certify run",
        "certify cancel",
        "certify controller",
        "certify report",
        "act snooze",
        "act undo",
        "create",
        "move",
    ),
    # These are timed as methods, or by what they serve.
    *("act reset", "rename-cluster", "repair", "restore", "retract", "token create", "token revoke", "serve"),
)
# Such a command has worked, and has found something.
_STATUSES = (0, 1)


def list_cases() -> list[Case]:
    names = list(_names_under(typer.main.get_command(cli.app)))
    timed = (
        max((name for name in names if f"{line} ".startswith(f"{name} ")), default=line) for line in _READING + _WRITING
    )
    require_all("commands", names, timed, _LEFT_OUT)
    cases = [Case(f"gpuledger {line}", partial(_run, line)) for line in _READING]
    return cases + [Case(f"gpuledger {line}", partial(_run_on_a_copy, line)) for line in _WRITING]


def _names_under(group: Any) -> Iterator[str]:
    for name, command in group.commands.items():
        is_group = hasattr(command, "commands")
        if not is_group or command.invoke_without_command:
            yield name
        if is_group:
            yield from (f"{name} {own}" for own in _names_under(command))


def _run(line: str, site: Site) -> Cost:
    return run_on(site.folder, site.config, *map(site.fill, shlex.split(line)), statuses=_STATUSES)


def _run_on_a_copy(line: str, site: Site) -> Cost:
    with site.copy() as own:
        return _run(line, own)
