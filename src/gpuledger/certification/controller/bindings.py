"""What the ledger remembers of each Certification object.

A binding is stored in the transaction that creates its run, so a kill can neither lose a run nor start it twice. An
object's status only ever follows from its binding and the run's record.
"""

from datetime import datetime

from msgspec import Struct, field

from gpuledger.certification.runs import REFUSED_KIND, WITHDRAWN_KIND
from gpuledger.core.times import to_datetime
from gpuledger.ledger.store import Store, Transaction
from gpuledger.model.results.certification import STATE_KIND, Certification, Reason

_KIND = "certification-object"


class Binding(Struct, frozen=True, kw_only=True):
    """One object's latest run, or why it had none. It is stored as JSON, so it may only gain fields with defaults."""

    uid: str
    namespace: str
    name: str
    cluster_uid: str
    """Several clusters may share a ledger, and each controller minds only its own."""
    decided_ms: int | None = None
    """When the object was last started, refused or skipped."""
    run: str | None = None
    nodes: list[str] | None = None
    """The free nodes that a schedule chose for the run."""
    left_out: dict[str, str] = field(default_factory=dict)
    """The nodes of the target that a schedule did not choose, each with the reason."""
    refusal: Reason | None = None
    skipped: str | None = None
    """Why the schedule's last time passed without a run."""


class TestedNode(Struct):
    name: str
    verdict: str | None = None
    verdict_at: datetime | None = None


class RunSummary(Struct):
    """The part of a run's record that says which nodes it has, so that its jobs need not be decoded."""

    id: str
    name: str
    status: str
    cluster: str
    nodes: list[TestedNode]


def read_bindings(store: Store, cluster_uid: str) -> dict[str, Binding]:
    with store.read() as snapshot:
        return {uid: one for uid, one in snapshot.state.all(_KIND, Binding).items() if one.cluster_uid == cluster_uid}


def read_record(store: Store, run_id: str) -> Certification | None:
    with store.read() as snapshot:
        return snapshot.state.get(STATE_KIND, run_id, Certification)


def read_runs(store: Store, cluster: str) -> list[RunSummary]:
    """Returns all runs on a cluster, whoever started them."""
    with store.read() as snapshot:
        return [run for run in snapshot.state.all(STATE_KIND, RunSummary).values() if run.cluster == cluster]


def save(transaction: Transaction, binding: Binding) -> None:
    """Stores a binding. One that was refused counts as a failed certification in the metrics."""
    transaction.state.put(_KIND, binding.uid, binding)
    if not binding.refusal or binding.decided_ms is None:
        transaction.state.remove(REFUSED_KIND, binding.uid)
        return
    decided = to_datetime(binding.decided_ms)
    record = Certification(
        id=binding.uid,
        name=binding.name,
        namespace=binding.namespace,
        cluster="",
        launcher="kubernetes",
        status="inconclusive",
        started=decided,
        updated=decided,
    )
    transaction.state.put(REFUSED_KIND, binding.uid, record)


def forget(transaction: Transaction, binding: Binding) -> None:
    """Removes a deleted object's binding and its series. The records of its runs stay."""
    transaction.state.remove(_KIND, binding.uid)
    transaction.state.remove(REFUSED_KIND, binding.uid)
    if binding.run:
        transaction.state.put(WITHDRAWN_KIND, binding.run, True)
