"""The calls of `Ledger` that find waste, and accept it."""

from collections.abc import Iterable
from datetime import date

from gpuledger.api.arguments import Price, Where, check_limit, parse_checks, parse_rate, parse_where
from gpuledger.api.base import LedgerBase
from gpuledger.billing.pricing.keys import split_list
from gpuledger.core import times
from gpuledger.core.errors import InputError
from gpuledger.core.period import Period
from gpuledger.model.keys import WASTE_KEYS
from gpuledger.model.results.waste import WasteAcceptance, WasteReport


class WasteChecks(LedgerBase):
    def waste(
        self,
        period: Period | None = None,
        *,
        where: Where = (),
        rate: Price | None = None,
        checks: str | Iterable[str] = (),
        limit: int | None = None,
    ) -> WasteReport:
        """Returns what was wasted, by whom, and what it was worth at the price of a held GPU-hour."""
        from gpuledger.api.queries.planning import WasteQuery

        check_limit(limit)
        codes, conditions, price = parse_checks(checks), parse_where(where, WASTE_KEYS), parse_rate(rate)
        return self._ask(WasteQuery(self._period_or_all(period), conditions, price)).report(codes, limit)

    def accept_waste(
        self, ids: str | Iterable[str], period: Period | None = None, *, until: str | date, reason: str
    ) -> list[WasteAcceptance]:
        """Takes findings out of the totals and the notifications, for waste that ends before the day `until`.

        The ids are looked for in the period. Either all of them are accepted, or none is.
        """
        from gpuledger.analysis.waste import acceptance
        from gpuledger.books.close import check_reason

        ids, reason, now_ms = list(dict.fromkeys(split_list(ids))), check_reason(reason), self._clock.now_ms()
        expiry = acceptance.check_expiry(until, times.local_date(now_ms, self._settings.zone))
        report = self.waste(period)
        known = {finding.id: finding for finding in (*report.findings, *report.accepted)}
        if unknown := [finding_id for finding_id in ids if finding_id not in known]:
            raise InputError(f"There is no finding {unknown[0]!r} in the period. `gpuledger waste` lists their ids.")
        with self._writing() as transaction:
            return [acceptance.accept(transaction, known[one], expiry, reason, now_ms) for one in ids]

    def withdraw_waste_acceptance(self, finding_id: str, *, reason: str) -> WasteAcceptance:
        """Counts an accepted finding again."""
        from gpuledger.analysis.waste import acceptance
        from gpuledger.books.close import check_reason

        reason, now_ms = check_reason(reason), self._clock.now_ms()
        with self._writing() as transaction:
            return acceptance.withdraw(transaction, finding_id, reason, now_ms)
