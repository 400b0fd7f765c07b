"""The calls of `Ledger` that report on usage, on waits and on one workload."""

from collections.abc import Iterable

from gpuledger.api.arguments import (
    Price,
    Where,
    check_limit,
    parse_by,
    parse_model,
    parse_rate,
    parse_sort,
    parse_where,
)
from gpuledger.api.base import LedgerBase
from gpuledger.api.queries.usage import QueueQuery, ReportQuery
from gpuledger.core import times
from gpuledger.core.period import Period
from gpuledger.model.keys import QUEUE_KEYS
from gpuledger.model.results.usage import Job, QueueReport, Report


class Usage(LedgerBase):
    def report(
        self,
        period: Period | None = None,
        *,
        by: str | Iterable[str] = "team",
        where: Where = (),
        model: str | None = None,
        rate: Price | None = None,
        sort: str | Iterable[str] = (),
        limit: int | None = None,
    ) -> Report:
        """Returns the usage and cost of a period, or with no period of all that was ingested."""
        keys = parse_by(by)
        query = ReportQuery(
            by=keys,
            where=parse_where(where),
            limit=check_limit(limit),
            model=parse_model(model),
            rate=parse_rate(rate),
            sort=parse_sort(sort, keys),
            period=self._period_or_all(period),
        )
        return self._ask(query)

    def queue(
        self,
        period: Period | None = None,
        *,
        by: str | Iterable[str] = "team",
        where: Where = (),
        objective: str | None = None,
    ) -> QueueReport:
        """Returns how long work waited for GPUs. `objective` is the longest acceptable wait, such as "10m"."""
        keys, conditions = parse_by(by, QUEUE_KEYS), parse_where(where, QUEUE_KEYS)
        objective_ms = times.parse_duration_ms(objective) if objective else None
        return self._ask(QueueQuery(self._period_or_all(period), keys, conditions, objective_ms))

    def job(
        self,
        name: str,
        period: Period | None = None,
        *,
        cluster: str | None = None,
        model: str | None = None,
        rate: Price | None = None,
    ) -> Job:
        """Reports on one workload, by default over its whole life.

        `name` is `[namespace/]name`, a uid or an owner's name.
        """
        from gpuledger.api.queries.workloads import FindWorkloadQuery, JobQuery

        return self._ask(JobQuery(FindWorkloadQuery(name, cluster), period, parse_model(model), parse_rate(rate)))
