"""Stores and looks up the findings of waste that an admin has decided to live with for a time."""

import hashlib
from datetime import date
from zoneinfo import ZoneInfo

from msgspec.structs import replace

from gpuledger.core import times
from gpuledger.core.actor import user_name
from gpuledger.core.errors import InputError
from gpuledger.ledger.store import Snapshot, Transaction
from gpuledger.model.results.waste import WasteAcceptance, WasteFinding

# A kind of state in the catalog. Each value is named by its finding's id.
_ACCEPTED = "accepted-waste"
_MOST_DAYS = 366


def id_of(finding: WasteFinding) -> str:
    """Returns an id that stays the same from one period to the next, and when an owner replaces its pods.

    Acceptances are stored under these ids, so their parts must not change.
    """
    # A team's finding has a cluster only in those periods in which the team used just one.
    cluster = None if finding.team and not finding.workload else finding.cluster
    parts = finding.code, finding.team, cluster, finding.namespace, finding.owner or finding.subject
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:10]


class AcceptedWaste:
    """The acceptances that a ledger has."""

    def __init__(self, snapshot: Snapshot, zone: ZoneInfo) -> None:
        self._by_id, self._zone = snapshot.state.all(_ACCEPTED, WasteAcceptance), zone

    def mark(self, finding: WasteFinding) -> WasteFinding:
        """Returns the finding with its id, and with its acceptance unless the waste went on past the expiry."""
        finding_id = id_of(finding)
        acceptance = self._by_id.get(finding_id)
        if acceptance and not _ends_by(finding, acceptance.until, self._zone):
            acceptance = None
        return replace(finding, id=finding_id, acceptance=acceptance)


def _ends_by(finding: WasteFinding, until: date, zone: ZoneInfo) -> bool:
    return finding.end is not None and times.to_ms(finding.end) <= times.midnight_ms(until, zone)


def check_expiry(until: str | date, today: date) -> date:
    try:
        day = date.fromisoformat(str(until))
    except ValueError:
        raise InputError(f"The expiry {until!r} is not a date. Write it as 2027-01-01.") from None
    if not 0 < (day - today).days <= _MOST_DAYS:
        raise InputError(f"The expiry must be from 1 to {_MOST_DAYS} days after today, which is {today}.")
    return day


def accept(transaction: Transaction, finding: WasteFinding, until: date, reason: str, now_ms: int) -> WasteAcceptance:
    """Stores an acceptance of a finding. A repeat replaces the expiry and the reason."""
    acceptance = WasteAcceptance(
        id=id_of(finding),
        code=finding.code,
        subject=f"{finding.namespace}/{finding.owner}" if finding.owner else finding.subject,
        until=until,
        reason=reason,
        user=user_name(),
        at=times.to_datetime(now_ms - now_ms % times.SECOND_MS),
    )
    transaction.state.put(_ACCEPTED, acceptance.id, acceptance)
    detail = f"{acceptance.code} of {acceptance.subject} until {until}: {reason}"
    transaction.records.add_to_log(now_ms, acceptance.user, "accept", acceptance.id, detail)
    return acceptance


def withdraw(transaction: Transaction, finding_id: str, reason: str, now_ms: int) -> WasteAcceptance:
    acceptance = transaction.state.get(_ACCEPTED, finding_id, WasteAcceptance)
    if acceptance is None:
        raise InputError(f"No waste is accepted under the id {finding_id!r}. `gpuledger log` lists the acceptances.")
    transaction.state.remove(_ACCEPTED, finding_id)
    transaction.records.add_to_log(now_ms, user_name(), "withdraw", finding_id, reason)
    return acceptance
