"""Makes the report of `gpuledger inference`."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from fnmatch import fnmatchcase
from fractions import Fraction
from functools import cache
from typing import Any, cast

from gpuledger.analysis.inference import findings as inference_findings
from gpuledger.analysis.inference.calls import Offering, Offerings
from gpuledger.analysis.inference.counters import months_with_counters
from gpuledger.analysis.inference.figures import ApiPrice, RowMaker
from gpuledger.analysis.inference.pieces import Piece, cut_by_caller, cut_by_pod
from gpuledger.analysis.inference.served import Portion, Served
from gpuledger.analysis.usage.findings import require_signal
from gpuledger.analysis.usage.team_scope import Teams
from gpuledger.billing.pricing.lookup.key_lookup import format_time_key
from gpuledger.billing.pricing.pricer import Biller
from gpuledger.billing.rules.apportion import apportion
from gpuledger.core import times
from gpuledger.core.findings import Finding
from gpuledger.core.times import Interval
from gpuledger.model.keys import TIME_KEYS
from gpuledger.model.results.inference import CALLER_KEYS, OTHER_TEAMS, InferenceReport, InferenceRow

Globs = tuple[tuple[str, tuple[str, ...]], ...]
_KEYS_IN_ANY_CASE = ("model", "gpu_model")


@dataclass(frozen=True)
class InferenceLayout:
    """The keys of the rows, the conditions that they must meet, and the API's price to set beside them."""

    by: tuple[str, ...]
    wanted: Globs = ()
    unwanted: Globs = ()
    api_price: ApiPrice | None = None

    @property
    def keys(self) -> list[str]:
        return list(dict.fromkeys([*self.by, *(key for key, _ in (*self.wanted, *self.unwanted))]))

    def admits(self, values: Mapping[str, str | None]) -> bool:
        def fits(key: str, globs: Sequence[str]) -> bool:
            value = values[key] or ""
            if key in _KEYS_IN_ANY_CASE:
                value, globs = value.lower(), [glob.lower() for glob in globs]
            return any(value == glob or (bool(value) and fnmatchcase(value, glob)) for glob in globs)

        return all(fits(*one) for one in self.wanted) and not any(fits(*one) for one in self.unwanted)


def build_inference_report(
    biller: Biller, during: Interval, layout: InferenceLayout, teams: Teams = None
) -> InferenceReport:
    """Returns the report. With `teams`, it has only the models that those teams run and the calls that they made."""
    settings, keys = biller.pricing.settings, layout.keys
    unit = next((key for key in ("hour", "day") if key in keys), None)
    time_values = cache(lambda at_ms: {key: format_time_key(key, at_ms, settings.zone) for key in TIME_KEYS})
    admits = cache(lambda values: layout.admits(dict(zip(keys, values, strict=True))))
    groups: dict[tuple[str | None, ...], list[Piece]] = {}
    shown: list[Portion] = []
    findings: list[Finding] = []
    unserved = Counter[str]()
    months = months_with_counters(biller.snapshot, settings, during)
    for month in months:
        served = Served(biller, month, unit)
        offerings = Offerings(served, calls_by_step=teams is not None or any(key in CALLER_KEYS for key in keys))
        unserved.update(offerings.unserved)
        for offering in offerings:
            is_shown = False
            for piece in _cut(offering, keys, teams):
                known = piece.values | time_values(piece.step_ms)
                if admits(values := tuple(map(known.get, keys))):
                    groups.setdefault(values[: len(layout.by)], []).append(piece)
                    is_shown = True
            if is_shown:
                shown += (one for one in offering.portions if teams is None or (one.usage and one.usage.team in teams))
                findings += inference_findings.find_disagreement(offering, served) if teams is None else ()
    require_signal([portion.usage for portion in shown if portion.usage])
    findings += inference_findings.find_doubts(shown)
    findings += inference_findings.describe_unserved(unserved) if teams is None else ()
    if not groups:
        findings.append(_explain_no_rows(has_counters=bool(months)))
    maker = RowMaker(settings, layout.api_price)
    joined = {key: maker.join(groups[key]) for key in sorted(groups, key=lambda key: [one or "" for one in key])}
    shares = apportion([sum((one.spent.cost or Fraction() for one in own), Fraction()) for own in joined.values()])
    rows = [
        dict(zip(layout.by, key, strict=True)) | dict(maker.make(own, units))
        for (key, own), units in zip(joined.items(), shares, strict=True)
    ]
    return InferenceReport(
        start=times.to_datetime(during[0]),
        end=times.to_datetime(during[1]),
        currency=settings.currency,
        output_weight=settings.inference.output_weight,
        by=list(layout.by),
        rows=cast(list[InferenceRow], sorted(rows, key=_rank)),
        totals=maker.make(maker.join([piece for own in joined.values() for piece in own]), sum(shares)),
        findings=findings,
    )


def _cut(offering: Offering, keys: Sequence[str], teams: Teams) -> Iterator[Piece]:
    """Yields the pieces that the teams may see, without the names of any other team's callers or pods."""
    by_caller = any(key in CALLER_KEYS for key in keys)
    if not by_caller:
        yield from (one for one in cut_by_pod(offering) if teams is None or one.values.get("team") in teams)
    if teams is None:
        yield from cut_by_caller(offering) if by_caller else ()
        return
    for piece in cut_by_caller(offering):
        is_own_model, is_own_call = piece.values["team"] in teams, piece.values["caller_team"] in teams
        if is_own_call and not is_own_model:
            yield piece._replace(values=piece.values | {"team": None})
        elif is_own_model and by_caller:
            is_of_others = piece.values["caller"] and not is_own_call
            hidden = dict.fromkeys(CALLER_KEYS if is_of_others else (), OTHER_TEAMS)
            yield piece._replace(values=piece.values | hidden)


def _rank(row: Mapping[str, Any]) -> tuple[object, ...]:
    """Orders rows by time, and then with the costliest first."""
    hour = datetime.fromisoformat(row["hour"]) if "hour" in row else None
    return row.get("month"), row.get("day"), hour, -(row["cost"] or 0), -row["held_gpu_hours"]


def _explain_no_rows(has_counters: bool) -> Finding:
    if has_counters:
        return Finding(
            "no_match", "warning", "where", "Nothing that was served matches.", "Check the period and filter."
        )
    remedy = "Have Prometheus scrape the inference servers, and ingest this period again."
    return Finding("empty_period", "warning", "period", "The ledger has no token counters in this period.", remedy)
