"""The public Python API. Each command is a thin shell over one call here.

`Ledger` is put together from one class for each subject. Those that only read ask the queries in `api/queries`.
"""

import os
import tempfile
from pathlib import Path

from msgspec import structs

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
from gpuledger.core.findings import Finding
from gpuledger.core.formatting import money
from gpuledger.core.period import Period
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
    """Returns the chargeback of a simulated fleet.

    Its ledger is thrown away, unless `keep` names a new folder for it.
    """
    from gpuledger.demo_site import site as simulation

    if keep and not Store(os.fspath(keep)).folder:
        raise InputError("Simulated data goes only into a new folder. Name one; `gpuledger move` can share it later.")
    if keep and Path(keep).exists() and (not Path(keep).is_dir() or any(Path(keep).iterdir())):
        raise InputError(f"{keep} is not an empty folder. Simulated data goes only into a new ledger; name another.")
    progress = progress or quietly
    with tempfile.TemporaryDirectory(prefix="gpuledger-demo-") as scratch:
        site = simulation.DemoSite(Path(scratch), seed, DEFAULT_CLOCK.now_ms())
        folder = Path(keep or Path(scratch, "ledger")).expanduser()
        ledger = Ledger(folder, config=simulation.write_settings(folder))
        for path, done in site.sources():
            progress("Simulating and ingesting", done)
            ledger.ingest(path)
        progress("Certifying nodes, and closing last month", 1)
        site.certify(ledger._store, ledger._settings)
        # Early in a month, the faults that are planted in the last few days lie in the month that is to be closed.
        if planted := [one.id for one in ledger.reconcile(Period(month=site.last_month)).breaks]:
            ledger.accept_breaks(planted, reason="The simulation planted this fault")
        ledger.close(site.last_month)
        ledger.ingest(site.late_jobs(), cluster=simulation.LATE_CLUSTER)
        credits = ledger.accept_credits("all")
        report = ledger.report(site.recent, by="team,cluster")
    of_credits = [
        Finding(
            "simulated_fault",
            "info",
            credit.team,
            f"{credit.team} is credited {money(-credit.amount, credit.currency)} for {credit.reason}.",
            f"It is on the statement of {credit.month}.",
        )
        for credit in credits
    ]
    remedy = "For your own fleet: gpuledger ingest http://localhost:9090 --last 7d"
    message = f"All of this data is simulated. Its books are closed for {site.last_month}, with a late adjustment."
    simulated = Finding("simulated_data", "info", "demo", message, remedy)
    return structs.replace(report, findings=[simulated, *of_credits, *report.findings])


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
