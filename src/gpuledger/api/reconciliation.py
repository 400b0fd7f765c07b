"""The calls of `Ledger` that check the sources against one another, and accept the breaks between them."""

from datetime import date

from gpuledger.api.arguments import Price, Where, one_of, parse_rate, parse_where
from gpuledger.api.base import LedgerBase
from gpuledger.api.queries.usage import ReconciliationQuery
from gpuledger.billing.pricing.pricer import Biller
from gpuledger.books.reconciliation import acceptance
from gpuledger.books.reconciliation.breaks import month_of_break
from gpuledger.books.reconciliation.reconciler import reconcile_month
from gpuledger.core.errors import InputError, did_you_mean
from gpuledger.core.hostlist import expand
from gpuledger.core.period import Period, parse_month
from gpuledger.model.results.reconciliation import BREAK_CODES, Acceptance, Reconciliation


class Reconciling(LedgerBase):
    def reconcile(
        self, period: Period | None = None, *, where: Where = (), rate: Price | None = None
    ) -> Reconciliation:
        """Finds the breaks in a period, or with no period in all that was ingested."""
        price, conditions = parse_rate(rate), parse_where(where)
        return self._ask(ReconciliationQuery(self._period_or_all(period), conditions, price))

    def accept_breaks(self, ids: str | list[str], *, reason: str) -> list[Acceptance]:
        """Accepts breaks as large as they are now. Either all of them are accepted, or none is."""
        from gpuledger.books.close import check_reason

        ids, reason = [ids] if isinstance(ids, str) else list(dict.fromkeys(ids)), check_reason(reason)
        months = sorted({_month_in(break_id) for break_id in ids})
        pricing = self._pricing()
        with self._writing(*(self._whole_hours(Period(month=month)) for month in months)) as transaction:
            biller = Biller(transaction, pricing)
            known = {one.id: one for month in months for one in reconcile_month(biller, month).breaks}
            if unknown := [break_id for break_id in ids if break_id not in known]:
                raise InputError(f"There is no break {unknown[0]!r}. `gpuledger reconcile` lists those that there are.")
            return [acceptance.accept_break(transaction, known[one], reason, pricing.now_ms) for one in ids]

    def accept_code(
        self, code: str, *, until: str | date, reason: str, nodes: str | None = None, cluster: str | None = None
    ) -> Acceptance:
        """Accepts every break of one code on some nodes, or in one cluster, that ends before the day `until`."""
        from gpuledger.books.close import check_reason

        chosen, reason = one_of(BREAK_CODES, code, "--accept"), check_reason(reason)
        assert chosen
        if not nodes and not cluster:
            raise InputError(f"Say where {code} is accepted, with --nodes or --cluster.")
        try:
            expand(nodes or "")
        except ValueError as error:
            raise InputError(f"--nodes {error}.") from None
        try:
            end = date.fromisoformat(str(until))
        except ValueError:
            raise InputError(f"--until {until!r} is not a date. Write it as 2027-01-01.") from None
        now_ms = self._clock.now_ms()
        with self._writing() as transaction:
            if cluster and cluster not in (names := transaction.catalog.clusters().values()):
                raise InputError(f"The ledger has no cluster {cluster!r}.{did_you_mean(cluster, names)}")
            what = acceptance.CodeOnNodes(chosen, cluster or None, nodes or None, end)
            return acceptance.accept_code(transaction, what, reason, now_ms)

    def withdraw_acceptance(self, acceptance_id: str, *, reason: str) -> Acceptance:
        """Opens again the breaks that an acceptance covered. Statements that were closed under it keep it."""
        from gpuledger.books.close import check_reason

        reason = check_reason(reason)
        now_ms = self._clock.now_ms()
        with self._writing() as transaction:
            return acceptance.withdraw(transaction, acceptance_id, reason, now_ms)


def _month_in(break_id: str) -> str:
    try:
        return parse_month(month_of_break(break_id))
    except InputError:
        raise InputError(
            f"{break_id!r} is neither a break's id, such as 2026-11-9c478eac12, nor a code."
            f"{did_you_mean(break_id, BREAK_CODES)} `gpuledger reconcile` lists both."
        ) from None
