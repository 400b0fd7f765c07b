"""Gives a cluster another name. Data that still carries the old name goes on into the same cluster (rule 6)."""

from gpuledger.core.actor import user_name
from gpuledger.core.errors import InputError, did_you_mean
from gpuledger.core.findings import some_of
from gpuledger.ledger import cases
from gpuledger.ledger.catalog.files import Catalog
from gpuledger.ledger.catalog.revision import RENAMED
from gpuledger.ledger.reassignments import follow_rename
from gpuledger.ledger.store import Store


def rename_cluster(store: Store, old: str, new: str, now_ms: int) -> None:
    with store.read() as snapshot:
        _id_to_rename(snapshot.catalog, old, new)
    with store.write() as transaction:
        cluster_id = _id_to_rename(transaction.catalog, old, new)
        transaction.catalog.rename_cluster(cluster_id, new)
        transaction.state.put(RENAMED, str(cluster_id), new)
        follow_rename(transaction, old, new)
        cases.follow_rename(transaction, old, new)
        # A close looks for this entry, since the new name may match other rates, pools or teams.
        transaction.records.add_to_log(now_ms, user_name(), "rename", new, f"from {old}")


def _id_to_rename(catalog: Catalog, old: str, new: str) -> int:
    names = catalog.clusters()
    ids = {name: cluster_id for cluster_id, name in names.items()}
    if old not in ids:
        raise InputError(f"The ledger has no cluster {old!r}.{did_you_mean(old, ids)} It has {some_of(ids) or 'none'}.")
    if not new.strip():
        raise InputError("A cluster's name cannot be empty.")
    if new in ids:
        raise InputError(
            f"The ledger has a cluster {new!r} already. To join the two, retract the ingests of {old!r} and repeat "
            f"them with --cluster {new}."
        )
    former_owner = catalog.cluster_ids().get(new)
    if former_owner not in (None, ids[old]):
        raise InputError(
            f"{new!r} is a former name of the cluster {names[former_owner]!r}, and data that carries it still goes "
            "there. Choose another name."
        )
    return ids[old]
