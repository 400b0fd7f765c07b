"""The public Python API. Each command is a thin shell over one call here.

`Ledger` is put together from one class for each subject. Those that only read ask the queries in `api/queries`.
"""

import os
import tempfile
from pathlib import Path

from gpuledger.api.actions import Acting
from gpuledger.api.base import PathLike, settings_in
from gpuledger.api.capacity import CapacityPlanning
from gpuledger.api.certification import Certifying
from gpuledger.api.costs import HardwareCosts
from gpuledger.api.departments import Departments
from gpuledger.api.exports import Exports
from gpuledger.api.faults import Faults
from gpuledger.api.inference import Serving
from gpuledger.api.ingest import Ingests
from gpuledger.api.maintenance import Maintenance
from gpuledger.api.reassignments import Reassigning
from gpuledger.api.reconciliation import Reconciling
from gpuledger.api.reports import Usage
from gpuledger.api.setup import Setup
from gpuledger.api.shared_ledger import SharedLedgers
from gpuledger.api.statements import Books
from gpuledger.api.tokens import Tokens
from gpuledger.api.waste import WasteChecks
from gpuledger.core.clock import DEFAULT_CLOCK
from gpuledger.core.connection import Connection
from gpuledger.core.errors import InputError
from gpuledger.core.progress import Progress, quietly
from gpuledger.ledger.store import Store
from gpuledger.model.results.usage import Inspection, Report


class Ledger(
    Ingests,
    Maintenance,
    Usage,
    Books,
    Departments,
    Reassigning,
    Reconciling,
    Exports,
    CapacityPlanning,
    HardwareCosts,
    Serving,
    WasteChecks,
    Acting,
    Setup,
    Faults,
    Tokens,
    Certifying,
    SharedLedgers,
):
    """A ledger, and the settings to read it with. Between calls it holds only idle connections, if it is shared.

    `path` is a folder or a postgresql:// URL: by default $GPULEDGER_LEDGER, or else the user's data folder.
    `config` is by default $GPULEDGER_CONFIG, or else `gpuledger.toml` in the current folder if there is one.
    `clock` is for tests, which give it a `Clock` that stands still.
    """


def inspect(source: PathLike, *, config: PathLike | None = None, connection: Connection | None = None) -> Inspection:
    """Returns what one scrape holds.

    The source is a file, an exporter's page or a server, and no ledger is involved.
    """
    from gpuledger.pipeline.ingest.inspect import inspect_file, inspect_url
    from gpuledger.sources.http import is_url

    if isinstance(source, str) and is_url(source):
        return inspect_url(source, connection or Connection(), settings_in(config), DEFAULT_CLOCK.now_ms())
    return inspect_file(Path(source), settings_in(config))


def demo(*, keep: PathLike | None = None, seed: int = 1, progress: Progress | None = None) -> Report:
    """Returns last month's chargeback of a simulated fleet.

    Its ledger is thrown away, unless `keep` names a new folder for it.
    """
    from gpuledger.demo_site.site import DemoSite
    from gpuledger.demo_site.story import tell_story

    if keep and not Store(os.fspath(keep)).folder:
        raise InputError("Simulated data goes only into a new folder. Name one; `gpuledger move` can share it later.")
    if keep and Path(keep).exists() and (not Path(keep).is_dir() or any(Path(keep).iterdir())):
        raise InputError(f"{keep} is not an empty folder. Simulated data goes only into a new ledger; name another.")
    with tempfile.TemporaryDirectory(prefix="gpuledger-demo-") as scratch:
        site = DemoSite(Path(scratch), seed, DEFAULT_CLOCK.now_ms())
        folder = Path(keep or Path(scratch, "ledger")).expanduser()
        return tell_story(site, Ledger(folder, config=site.write_settings(folder)), progress or quietly)


def draft_inventory(*, cluster: str | None = None) -> str:
    """Returns `[[inventory]]` entries for the settings file, made from what `sinfo` prints."""
    from gpuledger.setup.slurm import inventory_text

    return inventory_text(cluster)


def write_slurm_hooks(folder: PathLike, *, health: bool = False) -> list[Path]:
    """Writes the prolog and epilog that keep dcgm-exporter's job-mapping files, and returns their paths.

    With `health`, it also writes the script that checks a node and drains it.
    """
    from gpuledger.setup.slurm import write_hooks

    return write_hooks(Path(folder), health)
