"""Stores a repair as an ingest, so that it can be listed and retracted like any other evidence."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from gpuledger.core.actor import user_name
from gpuledger.core.findings import some_of
from gpuledger.ledger.store import Store, Transaction
from gpuledger.model.evidence import Kind, Span, Subject, pairs
from gpuledger.model.readings import Batch
from gpuledger.model.settings.schema import Settings
from gpuledger.pipeline.ingest.commit import IngestWriter, Window


class RepairedNode(NamedTuple):
    cluster: str
    name: str
    is_known_to_scheduler: bool


def store_repair(
    store: Store,
    settings: Settings,
    nodes: Sequence[RepairedNode],
    gpu: str,
    note: str,
    at_ms: int,
    clock: Callable[[], int],
) -> None:
    """Stores the repair of some nodes, or of one card, with a line in the log for each node."""
    span = Span("repair", pairs(gpu=gpu, by=user_name(), note=note), "", at_ms, at_ms, 0)
    batches = {node.cluster: Batch(node.cluster) for node in nodes}
    for node in nodes:
        # Metering reads a node's own facts. But a fact under an exporter's host name would make that a second node.
        batches[node.cluster].facts[Subject(Kind.NODE if node.is_known_to_scheduler else Kind.HEALTH, node.name)] = [
            span
        ]

    def add_to_log(transaction: Transaction) -> None:
        for node in nodes:
            transaction.records.add_to_log(clock(), user_name(), "repair", node.name, f"{gpu}: {note}" if gpu else note)

    writer = IngestWriter(store, settings, f"repair of {some_of(node.name for node in nodes)}", "", clock)
    # It says nothing of who held what, so it covers no time.
    writer.commit(Window(batches.values(), (at_ms, at_ms), on_commit=add_to_log))
    writer.finish()
