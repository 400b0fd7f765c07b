"""The call of `Ledger` that plans capacity."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from gpuledger.api.arguments import Price, Where, check_headroom, parse_planning_keys, parse_rate, parse_where
from gpuledger.api.base import PathLike
from gpuledger.api.waste import WasteChecks
from gpuledger.core import times
from gpuledger.core.errors import InputError
from gpuledger.core.period import Period
from gpuledger.core.times import DAY_MS, Interval
from gpuledger.model.keys import CAPACITY_KEYS
from gpuledger.model.results.capacity import CapacityReport

_DEFAULT_DAYS, _MOST_DAYS = 90, 1100


class CapacityPlanning(WasteChecks):
    def capacity(
        self,
        period: Period | None = None,
        *,
        by: str | Iterable[str] = CAPACITY_KEYS,
        where: Where = (),
        headroom: float | None = None,
        rate: Price | None = None,
        html: PathLike | None = None,
    ) -> CapacityReport:
        """Returns supply, demand, a forecast, and whether to buy or reclaim.

        The default period is the ledger's last 90 days.

        `html` names a file to write the report to, with charts.
        """
        from gpuledger.api.queries.planning import CapacityQuery

        where = where if isinstance(where, str | Mapping) else list(where)
        conditions = parse_where(where)
        keys, headroom, price = parse_planning_keys(by, conditions), check_headroom(headroom), parse_rate(rate)
        start, end = map(times.to_datetime, self._planning_period(period))
        report = self._ask(CapacityQuery(Period(start=start, end=end), keys, conditions, headroom, price))
        if html is not None:
            from gpuledger.books.exports.html.capacity_page import TOP_FINDINGS, write_capacity_page

            waste = self.waste(Period(start=report.start, end=report.end), where=where, rate=rate, limit=TOP_FINDINGS)
            write_capacity_page(Path(html).expanduser(), report, waste)
        return report

    def _planning_period(self, period: Period | None) -> Interval:
        start_ms, end_ms = self._interval(period)
        if not period:
            return max(start_ms, times.hour_start_ms(end_ms - _DEFAULT_DAYS * DAY_MS, self._settings.zone)), end_ms
        if end_ms - start_ms > _MOST_DAYS * DAY_MS:
            raise InputError(
                f"The period has {(end_ms - start_ms) // DAY_MS:,} days, and capacity shows every hour of at most "
                f"{_MOST_DAYS:,}. Give a shorter one; the forecast reads earlier history by itself."
            )
        return start_ms, end_ms
