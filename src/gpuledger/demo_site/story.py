"""The demo's story, which is the same on any day.

The month before last is closed, and one of its jobs was then moved to another team. Last month is ready to be closed.
In it, H100s became cheaper, a policy was tried on idle notebooks, a node failed its certification while jobs ran on it,
and someone worked outside Slurm.
"""

from decimal import Decimal
from typing import TYPE_CHECKING

from msgspec.structs import replace

from gpuledger.core.actor import acting_as
from gpuledger.core.findings import Finding
from gpuledger.core.formatting import listed, money
from gpuledger.core.period import Period
from gpuledger.core.progress import Progress
from gpuledger.core.times import HOUR_MS, to_datetime
from gpuledger.demo_site.cases import stopped_notebooks
from gpuledger.demo_site.certification import certify_simulated
from gpuledger.demo_site.site import BAD_NODE, SLURM_CLUSTER, DemoSite
from gpuledger.ledger.cases import save_case
from gpuledger.model.results.usage import Report

if TYPE_CHECKING:
    from gpuledger.api import Ledger

_BAD_LINK_GBS = 96.0
_HOURS_TO_REPAIR = 13


def tell_story(site: DemoSite, ledger: "Ledger", progress: Progress) -> Report:
    """Fills an empty ledger, and returns last month's chargeback with notes on what there is to see."""
    with acting_as("the demo"):
        # The verdicts come first, since each would have all the usage after it metered again.
        _certify(site, ledger)
        ledger.ingest(site.write_sacct())
        for path, done in site.write_samples():
            progress("Simulating and ingesting", done)
            ledger.ingest(path)
        ledger.ingest(site.write_health_checks())
        with ledger._store.write() as transaction:
            for case in stopped_notebooks(site, ledger._settings.policy[0]):
                save_case(transaction, case)
        progress("Closing a month", 1)
        ledger.close(site.first_month)
        job = site.moved.request
        ledger.reassign(job.job, team="teaching", reason="It was a demonstration for a course", cluster=SLURM_CLUSTER)
    last_month = Period(month=site.last_month)
    report = ledger.report(last_month, by="team,cluster")
    message = f"All of this data is simulated. {site.first_month} is closed, and {site.last_month} is ready to close."
    remedy = "For your own fleet: gpuledger ingest http://localhost:9090 --last 7d"
    simulated = Finding("simulated_data", "info", "demo", message, remedy)
    return replace(report, findings=[simulated, _note_refunds(ledger, last_month), *report.findings])


def _certify(site: DemoSite, ledger: "Ledger") -> None:
    """Has a node pass a certification, later fail one while it is in use, and pass again after its repair."""
    sound = {node.name: (node.model.name, 470.0 if "H100" in node.model.name else 235.0) for node in site.slurm.nodes}
    faulty = sound | {BAD_NODE: (sound[BAD_NODE][0], _BAD_LINK_GBS)}
    failed_ms = site.at_ms(site.hurt.start)
    for at_ms, nodes in (
        (site.day_ms(site.first_month, 2), sound),
        (failed_ms, faulty),
        (failed_ms + _HOURS_TO_REPAIR * HOUR_MS, {BAD_NODE: sound[BAD_NODE]}),
    ):
        certify_simulated(ledger._store, ledger._settings, site.folder, SLURM_CLUSTER, nodes, at_ms)
    repaired = to_datetime(failed_ms + (_HOURS_TO_REPAIR - 1) * HOUR_MS)
    ledger.repair(BAD_NODE, note="Reseated an NVLink bridge", cluster=SLURM_CLUSTER, at=repaired)


def _note_refunds(ledger: "Ledger", month: Period) -> Finding:
    proposed = ledger.proposed_credits(month)
    due = money(sum((row.due for row in proposed.rows if row.due), Decimal()), proposed.currency)
    teams = listed(sorted({row.team for row in proposed.rows}))
    message = f"{BAD_NODE} failed a certification while in use, so {due} is due to {teams}."
    remedy = f"See `gpuledger certify credits --month {month.month}`."
    return Finding("simulated_fault", "info", BAD_NODE, message, remedy)
