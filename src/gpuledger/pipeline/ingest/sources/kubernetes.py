"""The Kubernetes API server as a source. It has no history, so a read covers only the time that was watched."""

from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING, Self

from msgspec import json

from gpuledger.core.errors import InputError, SourceError
from gpuledger.core.findings import Finding
from gpuledger.core.source_names import KUBERNETES, kubernetes_source
from gpuledger.core.times import Interval
from gpuledger.model.evidence import DEFAULT_CLUSTER, Facts
from gpuledger.model.readings import Batch
from gpuledger.pipeline.ingest.checkpoints import Checkpoint
from gpuledger.pipeline.ingest.commit import Committed, Window
from gpuledger.pipeline.ingest.encode import Staging
from gpuledger.pipeline.ingest.sources.protocol import AddressedSource, IngestContext, IngestRequest, ReadPlan
from gpuledger.pipeline.workers import Workers
from gpuledger.sources.kubernetes.namespaces import CLUSTER_IDENTITY

if TYPE_CHECKING:
    from gpuledger.sources.kubernetes.watcher import Seen

# This kind of state holds the position of each resource's watch, by source, server and given cluster.
_POSITIONS = "kubernetes-positions"


class KubernetesSource(AddressedSource):
    """A read commits all that the watcher has seen. The schedule starts the watcher, and reads again and again."""

    uses_workers = False

    def __init__(
        self, context: IngestContext, kube_context: str | None, kubeconfig: Path | None, timeout_seconds: float
    ) -> None:
        # The client is slow to import, and most sites have no use for it.
        from gpuledger.sources.kubernetes.client import ApiServer
        from gpuledger.sources.kubernetes.feed import Position
        from gpuledger.sources.kubernetes.watcher import Watcher

        super().__init__(context)
        self._server = ApiServer(kube_context, kubeconfig, timeout_seconds)
        self._key = json.encode([self.name, self._server.address, context.cluster or ""]).decode()
        with context.store.read() as snapshot:
            positions = snapshot.state.get(_POSITIONS, self._key, dict[str, Position]) or {}
        self.watcher = Watcher(self._server, context.settings, context.clock, positions)

    @staticmethod
    def recognises(address: str | Path) -> bool:
        return address == KUBERNETES

    @classmethod
    def open(cls, context: IngestContext, request: IngestRequest) -> Self:
        return cls(context, request.kube_context, None, request.connection.timeout_seconds)

    @property
    def name(self) -> str:
        return kubernetes_source(self._server.context)

    def close(self) -> None:
        self._server.close()

    def plan_read(self, period: Interval | None) -> ReadPlan:
        if period:
            raise InputError(
                "The Kubernetes API server has no history, so it cannot be read for a period. Leave the period out, "
                "and ingest the past from the Prometheus that scrapes kube-state-metrics."
            )
        self.context.progress(f"Reading {self.name}", 0)
        self.watcher.read_once()
        return self.plan_round(Checkpoint())

    def plan_round(self, checkpoint: Checkpoint) -> ReadPlan:
        now_ms = self.context.clock()
        return ReadPlan((now_ms, now_ms + 1))

    def windows(self, plan: ReadPlan, workers: Workers, staging: Staging) -> Generator[Window, None, None]:
        seen = self.watcher.collect()
        if not seen.positions:
            raise self.watcher.failure() or SourceError(" ".join(map(_in_words, self.watcher.findings())))
        if not self.context.cluster:
            self._refuse_another_cluster(seen.facts)
        first, *later = seen.watched or [plan.period]
        yield Window([Batch(self.context.cluster or DEFAULT_CLUSTER, facts=seen.facts)], first)
        # These only record which time was read.
        yield from (Window([], interval) for interval in later)
        self._store_positions(seen)
        self.watcher.release()

    def conclude(self, plan: ReadPlan, committed: Committed) -> list[Finding]:
        if failure := self.watcher.failure():
            raise SourceError(f"{failure}. All that was seen until then is in the ledger.")
        findings = self.watcher.findings()
        # Without its pods nothing is billed, which cron and the service's alerts have to notice.
        if any(finding.severity == "error" for finding in findings):
            raise SourceError(" ".join(map(_in_words, findings)))
        return findings

    def _store_positions(self, seen: "Seen") -> None:
        """Stores where to resume. After a kill just before this, some changes are seen twice, which does no harm."""
        with self.context.store.write() as transaction:
            transaction.state.put(_POSITIONS, self._key, seen.positions)

    def _refuse_another_cluster(self, facts: Facts) -> None:
        """Raises if the data that names no cluster came from the API server of a different cluster (rule 6)."""
        with self.context.store.read() as snapshot:
            cluster_id = snapshot.catalog.cluster_ids().get(DEFAULT_CLUSTER)
            known = {span.detail for span in snapshot.index(cluster_id).spans(CLUSTER_IDENTITY)} if cluster_id else None
        if known and any(span.detail not in known for span in facts.get(CLUSTER_IDENTITY, ())):
            raise InputError(
                f"{self._server.address} is not the Kubernetes cluster that the ledger has under no name, and their "
                f"nodes and pods would be mixed up. Name this one with --cluster. If it takes the other's place, pass "
                f"--cluster {DEFAULT_CLUSTER}."
            )


def _in_words(finding: Finding) -> str:
    return f"{finding.message} {finding.remedy}"
