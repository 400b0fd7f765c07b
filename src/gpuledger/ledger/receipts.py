"""Stores the receipts of decisions. None is ever removed, so that no confirmation can be posted again later."""

from gpuledger.ledger.store import Snapshot, Transaction
from gpuledger.model.results.receipts import Receipt

# This is a kind of state in the catalog. A receipt is named by the key of its confirmation.
_RECEIPT = "receipt"


def find_receipt(snapshot: Snapshot, key: str) -> Receipt | None:
    return snapshot.state.get(_RECEIPT, key, Receipt)


def save_receipt(transaction: Transaction, key: str, receipt: Receipt) -> None:
    transaction.state.put(_RECEIPT, key, receipt)
