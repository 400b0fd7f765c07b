"""The command line. Modules here import heavy libraries only inside a command, so that --help is quick."""

import atexit
import gc
import os
import sys
from collections.abc import Iterable
from functools import cache
from importlib import import_module
from itertools import chain
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from gpuledger import __version__
from gpuledger.cli.options import NEEDS_LEDGER
from gpuledger.core.errors import GpuLedgerError, InputError
from gpuledger.core.process import tune_process

# Each command is its module in this package and its name there, so that it can run without the others being loaded.
_SECTIONS = {
    "Start": ("demo.demo", "doctor.doctor", "inspect.inspect"),
    "Get data in": (
        "ingest.ingest",
        "ingests.ingests",
        "ingests.retract",
        "ingests.rename_cluster",
        "slurm.slurm_hooks",
        "agent.agent",
    ),
    "Name teams and prices": ("settings.init", "settings.check", "settings.apply", "rates.rates", "slurm.inventory"),
    "Ask about usage": (
        "report.report",
        "departments.departments",
        "job.job",
        "queue.queue",
        "inference.inference",
        "waste.waste",
        "capacity.capacity",
        "compare.compare",
    ),
    "Keep the books": (
        "reconcile.reconcile",
        "statement.statement",
        "changes.changes",
        "statement.close",
        "statement.credit",
        "reassign.reassign",
        "explain.explain",
        "budget.budget",
        "export.export",
        "statement.log",
    ),
    "Run the service": ("serve.serve", "serve.token", "schedule.schedule", "act.act"),
    "Monitor and certify hardware": (
        "stack.stack",
        "health.health",
        "certify.certify",
        "faults.faults",
        "faults.repair",
        "reliability.reliability",
    ),
    "Look after the ledger": (
        "verify.verify",
        "maintenance.compact",
        "maintenance.backup",
        "maintenance.restore",
        "shared_ledger.create",
        "shared_ledger.move",
    ),
}


def _name_of(command: str) -> str:
    return command.partition(".")[2].replace("_", "-")


_COMMANDS = {_name_of(command): command for command in chain.from_iterable(_SECTIONS.values())}


class _SectionedGroup(TyperGroup):
    """Lists the commands under the job that they are for."""

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except Exception as error:
            # Typer does not export the class of the error for an unknown option.
            if getattr(error, "option_name", None) == "--service":
                raise InputError(NEEDS_LEDGER) from None
            raise

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, self.commands))
        for title, commands in _SECTIONS.items():
            names = map(_name_of, commands)
            rows = [(name.ljust(width), self.commands[name].get_short_help_str(formatter.width)) for name in names]
            with formatter.section(title):
                formatter.write_dl(rows)


def _build_app(names: Iterable[str]) -> typer.Typer:
    app = typer.Typer(
        cls=_SectionedGroup,
        callback=_root,
        no_args_is_help=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )
    for name in names:
        module_name, _, function_name = _COMMANDS[name].partition(".")
        module = import_module(f"{__name__}.{module_name}")
        command = getattr(module, function_name)
        if isinstance(command, typer.Typer):
            app.add_typer(command)
        else:
            # A summary that is given explicitly is wrapped in the list of commands, and not cut short.
            summary = (command.__doc__ or "").partition("\n")[0]
            app.command(short_help=summary, cls=module.NagiosCommand if name == "health" else None)(command)
        if name == "agent":
            app.command("nvml_monitor", hidden=True)(command)
    return app


@cache
def __getattr__(name: str) -> typer.Typer:
    """Gives `app`, which has all the commands."""
    if name != "app":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _build_app(_COMMANDS)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"gpuledger {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """The book of record for a GPU fleet: who held the GPUs, how busy they were, and what each team owes.

    \b
      gpuledger ingest http://localhost:9090 --last 7d
      gpuledger report --last 7d --rate 3.50
    """


def main() -> None:
    tune_process()
    # Or Python would search all its objects for cycles as it exits, which takes a fifth of a second.
    atexit.register(gc.freeze)
    try:
        asked = [name for name in sys.argv[1:2] if name in _COMMANDS]
        _build_app(asked or _COMMANDS)(prog_name="gpuledger")
    except GpuLedgerError as error:
        from gpuledger.core.formatting import printable

        print("Error: " + "\n".join(map(printable, str(error).split("\n"))), file=sys.stderr)
        sys.exit(2)
    except OSError as error:
        print(f"Error: cannot write {error.filename or 'the output'}: {error.strerror}.", file=sys.stderr)
        # Python would try to flush the same output again as it exits.
        os._exit(2)
