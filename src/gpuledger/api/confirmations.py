"""Previews a decision, and posts it exactly once and exactly as it was previewed. This module is not public.

A preview makes the decision for real, in a transaction that is then rolled back, so it cannot differ from the real
thing. A confirmation makes it again, and commits it together with its receipt only if its terms are still the same.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from copy import copy

from msgspec.structs import replace

from gpuledger.api import Ledger
from gpuledger.api.snapshots import Snapshots
from gpuledger.core import times
from gpuledger.core.actor import acting_as
from gpuledger.ledger.receipts import find_receipt, save_receipt
from gpuledger.model.results.receipts import Effect, Receipt

Decide = Callable[[Ledger], Effect]
# A step outside the ledger cannot be in a transaction. With this lock, the second of two clicks finds the receipt.
_OUTSIDE_STEP = threading.Lock()


class OutOfDate(Exception):
    """The decision would now do something other than what was confirmed, so nothing was posted."""

    def __init__(self, effect: Effect) -> None:
        super().__init__(effect.headline)
        self.effect = replace(effect, secret=None)


class _RollBack(Exception):
    pass


class Confirmations:
    """One person's previews and confirmations. Whoever makes this object has checked that person's rights."""

    def __init__(self, ledger: Ledger, user: str) -> None:
        self._ledger, self._user = ledger, user

    def preview(self, decide: Decide) -> Effect:
        with suppress(_RollBack), self._in_one_transaction() as ledger:
            effect = decide(ledger)
            raise _RollBack
        return replace(effect, secret=None)

    def confirm(self, form: str, key: str, terms: str, decide: Decide) -> Receipt:
        """Posts a decision, unless the confirmation with this key has been. Only the first receipt has a secret."""
        with self._in_one_transaction() as ledger:
            if earlier := _find_receipt(ledger, key):
                return earlier
            logged_before = len(ledger.log())
            if (effect := decide(ledger)).terms != terms:
                raise OutOfDate(effect)
            return self._write_receipt(ledger, form, key, effect, logged_before)

    def confirm_outside(self, form: str, key: str, terms: str, describe: Decide, carry_out: Decide) -> Receipt:
        """Does the same for a step outside the ledger, such as sending mail. `carry_out` must be safe to repeat."""
        with _OUTSIDE_STEP, acting_as(self._user):
            if earlier := self.find_receipt(key):
                return earlier
            if (effect := self.preview(describe)).terms != terms:
                raise OutOfDate(effect)
            logged_before = len(self._ledger.log())
            return self._write_receipt(self._ledger, form, key, carry_out(self._ledger), logged_before)

    def find_receipt(self, key: str) -> Receipt | None:
        return _find_receipt(self._ledger, key)

    @contextmanager
    def _in_one_transaction(self) -> Iterator[Ledger]:
        self._ledger._require_ledger()
        with acting_as(self._user), self._ledger._store.as_one_write() as store:
            ledger = copy(self._ledger)
            ledger._store, ledger._snapshots = store, Snapshots(store, ledger._given)
            yield ledger

    def _write_receipt(self, ledger: Ledger, form: str, key: str, effect: Effect, logged_before: int) -> Receipt:
        receipt = Receipt(
            form=form,
            at=times.to_datetime(ledger._clock.now_ms()),
            user=self._user,
            currency=ledger._settings.currency,
            effect=replace(effect, secret=None),
            logged=[entry for entry in ledger.log()[logged_before:] if entry.user == self._user],
        )
        with ledger._store.write() as transaction:
            save_receipt(transaction, key, receipt)
        return replace(receipt, effect=effect)


def _find_receipt(ledger: Ledger, key: str) -> Receipt | None:
    with ledger._store.read() as snapshot:
        return find_receipt(snapshot, key)
