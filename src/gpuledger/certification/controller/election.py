"""Elects one leader among the controllers of a cluster, through a Lease.

No clocks are compared. A lease is free once this process has seen it stay unchanged for the lease's whole length.
"""

import logging
import secrets
import socket
from contextlib import suppress
from datetime import UTC, datetime
from time import monotonic
from typing import Any

from gpuledger.core.errors import SourceError
from gpuledger.sources.kubernetes.client import ApiServer, Outdated

LEASE_NAME = "gpuledger-controller"
# A leader that cannot renew stops this far into the lease, well before another may take it.
_TRUSTED_SHARE = 2 / 3
_log = logging.getLogger("gpuledger.controller")


class Election:
    """One candidate. Call `campaign` several times within each lease, from one thread."""

    def __init__(self, server: ApiServer, namespace: str, lease_seconds: int) -> None:
        self.identity = f"{socket.gethostname()}_{secrets.token_hex(4)}"
        self._server, self._namespace, self._lease_seconds = server, namespace, lease_seconds
        self._leases = f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases"
        self._path = f"{self._leases}/{LEASE_NAME}"
        self._seen_version, self._seen_at = "", 0.0
        self._leads_until = 0.0

    def is_leader(self) -> bool:
        return monotonic() < self._leads_until

    def campaign(self) -> None:
        """Renews the lease, or takes it if it is free."""
        began = monotonic()
        lease = self._server.send("GET", self._path)
        if lease and not self._can_take(lease):
            self._leads_until = 0.0
            return
        try:
            self._write(lease)
        except Outdated:
            return
        if not self.is_leader():
            _log.info("Leading as %s.", self.identity)
        self._leads_until = began + _TRUSTED_SHARE * self._lease_seconds

    def resign(self) -> None:
        """Frees the lease, so that a standby need not wait for it to run out."""
        self._leads_until = 0.0
        with suppress(SourceError):
            lease = self._server.send("GET", self._path)
            if lease and lease["spec"].get("holderIdentity") == self.identity:
                self._server.send("PUT", self._path, lease | {"spec": lease["spec"] | {"holderIdentity": ""}})

    def _can_take(self, lease: dict[str, Any]) -> bool:
        holder, version = lease["spec"].get("holderIdentity"), lease["metadata"]["resourceVersion"]
        if not holder or holder == self.identity:
            return True
        if version != self._seen_version:
            if not self._seen_version:
                _log.info("Standing by while %s leads.", holder)
            self._seen_version, self._seen_at = version, monotonic()
        seconds: int = lease["spec"].get("leaseDurationSeconds", self._lease_seconds)
        return monotonic() - self._seen_at > seconds

    def _write(self, lease: dict[str, Any] | None) -> None:
        """Puts this candidate's name on the lease, or raises `Outdated` if another was quicker."""
        now = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%S.%fZ}"
        spec = {"holderIdentity": self.identity, "leaseDurationSeconds": self._lease_seconds, "renewTime": now}
        if lease:
            written = self._server.send("PUT", self._path, lease | {"spec": spec})
        else:
            written = self._server.send("POST", self._leases, {"metadata": {"name": LEASE_NAME}, "spec": spec})
        if written is None:
            raise SourceError(f"The lease cannot be written. Check that the namespace {self._namespace} exists.")
