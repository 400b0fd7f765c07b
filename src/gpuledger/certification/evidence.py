"""Stores finished certifications in the ledger, as evidence."""

from collections.abc import Callable

from gpuledger.core.hostlist import short_name
from gpuledger.core.times import MINUTE_MS, to_ms
from gpuledger.ledger.store import Snapshot, Store
from gpuledger.metering.nodes.fleet import hosts_in
from gpuledger.model.evidence import DEFAULT_CLUSTER, TESTS, Facts, Kind, Span, Subject, pairs
from gpuledger.model.fault_areas import areas_failed, areas_tested
from gpuledger.model.readings import Batch
from gpuledger.model.results.certification import Certification
from gpuledger.model.settings.schema import Settings
from gpuledger.pipeline.ingest.commit import IngestWriter, Window

# A scheduler's record of a job starts before the engine sees it run, and ends after.
_AROUND_A_TEST_MS = 10 * MINUTE_MS


def store_certification(store: Store, settings: Settings, record: Certification, clock: Callable[[], int]) -> None:
    """Stores a finished certification as an ingest, so that it can be repeated and retracted like any other."""
    with store.read() as snapshot:
        cluster, names = _names_in_ledger(snapshot, record)
    if facts := _facts(record, names):
        writer = IngestWriter(store, settings, f"certification {record.id}", cluster, clock)
        at_ms = to_ms(record.updated)
        # It says nothing of who held what, so it covers no time.
        writer.commit(Window([Batch(cluster, facts=facts)], (at_ms, at_ms)))
        writer.finish()


def _names_in_ledger(snapshot: Snapshot, record: Certification) -> tuple[str, dict[str, str]]:
    """Returns the ledger's name for the certification's cluster, and its names for the tested nodes.

    A plan that names no cluster means the cluster that has most of its nodes.
    """
    known = {}
    for cluster_id, name in snapshot.catalog.clusters().items():
        index = snapshot.index(cluster_id)
        nodes = [
            *sorted(hosts_in(index.facts_of_kind(Kind.CARD))),
            *(one.name for one in index.facts_of_kind(Kind.NODE)),
        ]
        by_short_name = {short_name(node): node for node in nodes}
        known[name] = {one.name: own for one in record.nodes if (own := by_short_name.get(short_name(one.name)))}
    cluster = record.cluster
    if not known.get(cluster):
        others = [name for name, nodes in known.items() if nodes and DEFAULT_CLUSTER in (name, cluster)]
        cluster = max(others, key=lambda name: len(known[name]), default=cluster)
    return cluster, known.get(cluster, {})


def _facts(record: Certification, names: dict[str, str]) -> Facts:
    """Returns when each node was under test, each node's verdict, and which workloads were the tests."""
    facts: Facts = {}
    for node in record.nodes:
        spans = [
            Span("out_of_service", pairs(state="certification", since_ms=str(start)), "", start, to_ms(span.end), 0)
            for span in node.under_test
            if (start := to_ms(span.start)) < to_ms(span.end)
        ]
        if node.verdict in ("passed", "failed") and node.verdict_at:
            reason, at_ms = "; ".join(one.message for one in node.reasons), to_ms(node.verdict_at)
            has_passed = node.verdict == "passed"
            areas = (areas_tested if has_passed else areas_failed)(record.workflows, node.name)
            detail = pairs(
                passed=str(int(has_passed)),
                certification=record.id,
                reason=reason,
                areas=" ".join(areas),
                since_ms=str(min((span.first_ms for span in spans), default=at_ms)),
            )
            spans.append(Span("verdict", detail, "", at_ms, at_ms, 0))
        if spans:
            facts[Subject(Kind.NODE, names.get(node.name, node.name))] = spans
    for job in (job for workflow in record.workflows for job in workflow.jobs):
        during = to_ms(job.submitted or record.started), to_ms(job.ended or record.updated) + _AROUND_A_TEST_MS
        for known_as in job.workloads:
            namespace, _, name = known_as.rpartition("/")
            facts.setdefault(TESTS, []).append(Span("test", pairs(namespace=namespace, name=name), "", *during, 0))
    return facts
