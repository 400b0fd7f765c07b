"""The controller's life: it campaigns for the lease, and reconciles while it holds it."""

import logging
import threading
from collections.abc import Callable

from gpuledger.certification.controller.election import Election
from gpuledger.certification.controller.objects import Objects
from gpuledger.certification.controller.reconciler import Reconciler, Site
from gpuledger.core.errors import GpuLedgerError
from gpuledger.sources.kubernetes.client import ApiServer

_TURNS_A_LEASE = 5
_TIMEOUT_SECONDS = 30
_log = logging.getLogger("gpuledger.controller")


def run_controller(
    site: Site, context: str | None, lease_namespace: str, lease_seconds: int, stop: threading.Event
) -> None:
    """Runs until `stop` is set. The tests' jobs go on after that, and the next leader takes them up."""
    server = ApiServer(context, timeout_seconds=_TIMEOUT_SECONDS)
    election = Election(server, lease_namespace, lease_seconds)
    reconciler = Reconciler(site, Objects(server), election.is_leader)

    def reconcile_if_leading() -> None:
        if election.is_leader():
            reconciler.reconcile()

    seconds = lease_seconds / _TURNS_A_LEASE
    # A pass can wait long for the ledger, and the lease must be renewed meanwhile.
    threading.Thread(target=_repeat, args=(reconcile_if_leading, seconds, stop), name="passes", daemon=True).start()
    try:
        _repeat(election.campaign, seconds, stop)
    finally:
        stop.set()
        election.resign()


def _repeat(work: Callable[[], None], seconds: float, stop: threading.Event) -> None:
    """Outlasts any failure. The controller shares the service's pod, which would be out of service if it ended."""
    last_error = ""
    while not stop.is_set():
        try:
            work()
            last_error = ""
        except GpuLedgerError as error:
            if str(error) != last_error:
                _log.warning("%s It will be tried again.", error)
            last_error = str(error)
        except Exception:  # noqa: BLE001 - logged
            _log.exception("The controller failed, and will try again.")
        stop.wait(seconds)
