"""Ties hardware health to the books: certifications become evidence, and proposed credits become real ones."""

from collections.abc import Callable, Sequence

from gpuledger.billing.pricing.pricer import Biller
from gpuledger.billing.pricing.reader import Pricing
from gpuledger.books.corrections.credits import add_credit
from gpuledger.books.corrections.fault_credits import propose_credits, references_to
from gpuledger.core import times
from gpuledger.core.errors import InputError
from gpuledger.core.formatting import number
from gpuledger.core.hostlist import short_name
from gpuledger.core.times import MINUTE_MS, Interval, to_ms
from gpuledger.ledger.store import Snapshot, Store, Transaction
from gpuledger.metering.nodes.fleet import hosts_in
from gpuledger.model.evidence import DEFAULT_CLUSTER, TESTS, Facts, Kind, Span, Subject, pairs
from gpuledger.model.readings import Batch
from gpuledger.model.results.certification import Certification
from gpuledger.model.results.statements import Credit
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


def accept_credits(transaction: Transaction, pricing: Pricing, period: Interval, ids: Sequence[str]) -> list[Credit]:
    """Credits what is still due of each proposal, so a repeat adds nothing. The id `all` means all in the period."""
    proposals = {row.id: row for row in propose_credits(Biller(transaction, pricing), period).rows}
    if unknown := [one for one in ids if one != "all" and one not in proposals]:
        raise InputError(f"No credit {unknown[0]!r} is proposed. `gpuledger certify credits` lists them.")
    added = []
    for row in (row for row in proposals.values() if "all" in ids or row.id in ids):
        if row.due:
            since = times.rfc3339(to_ms(row.start), pricing.settings.zone)
            reason = f"{number(row.held_gpu_hours)} GPU-hours on {row.node or row.gpu} after {row.cause}, from {since}"
            reference = f"{row.id}/{len(references_to(row.id, transaction.records.credits())) + 1}"
            hardware = {"gpu": [row.gpu]} if row.gpu else {"node": [row.node or ""]}
            usage = {"cluster": [row.cluster], **hardware, "workload": row.workloads}
            added.append(add_credit(transaction, pricing, row.team, -row.due, reason, row.month, reference, usage))
    return added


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
            detail = pairs(passed=str(int(node.verdict == "passed")), certification=record.id, reason=reason)
            spans.append(Span("verdict", detail, "", at_ms, at_ms, 0))
        if spans:
            facts[Subject(Kind.NODE, names.get(node.name, node.name))] = spans
    for job in (job for workflow in record.workflows for job in workflow.jobs):
        during = to_ms(job.submitted or record.started), to_ms(job.ended or record.updated) + _AROUND_A_TEST_MS
        for known_as in job.workloads:
            namespace, _, name = known_as.rpartition("/")
            facts.setdefault(TESTS, []).append(Span("test", pairs(namespace=namespace, name=name), "", *during, 0))
    return facts
