"""Stores reassignments. One that is undone is kept, since a closed statement may rest on it."""

from msgspec.structs import replace

from gpuledger.ledger.store import Snapshot, Transaction
from gpuledger.model.results.reassignments import Reassignment

# A kind of state in the catalog. Each value is named by its reassignment's id.
_REASSIGNED = "reassignment"


def all_reassignments(snapshot: Snapshot) -> list[Reassignment]:
    """Returns every reassignment that was ever made, oldest first."""
    return sorted(snapshot.state.all(_REASSIGNED, Reassignment).values(), key=lambda one: one.id)


def reassignments_in_force(snapshot: Snapshot) -> tuple[Reassignment, ...]:
    return tuple(one for one in all_reassignments(snapshot) if one.undone is None)


def reassignments_at_close(snapshot: Snapshot, month: str) -> tuple[Reassignment, ...]:
    """Returns the reassignments that were in force when a month was closed."""
    earlier_closes = list(snapshot.records.closed()).index(month)
    return tuple(
        one
        for one in all_reassignments(snapshot)
        if one.made.closes_before <= earlier_closes
        and (one.undone is None or one.undone.closes_before > earlier_closes)
    )


def save_reassignment(transaction: Transaction, reassignment: Reassignment) -> None:
    transaction.state.put(_REASSIGNED, str(reassignment.id), reassignment)


def follow_rename(transaction: Transaction, old: str, new: str) -> None:
    """Gives the reassignments a cluster's new name. They cannot go by its id, which a retraction frees for another."""
    for reassignment in all_reassignments(transaction):
        if reassignment.cluster == old:
            save_reassignment(transaction, replace(reassignment, cluster=new))
