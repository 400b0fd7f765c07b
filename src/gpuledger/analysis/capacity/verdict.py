"""Puts a plan into words: whether GPUs are short or wasted, what to do, by when, and what that is worth."""

from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import date
from decimal import Decimal

from gpuledger.core.findings import counted
from gpuledger.core.formatting import money, number, percent
from gpuledger.model.results.capacity import ACTIONS, Action, Forecast, Plan, PlanRow, Verdict

# These are parts of the held time. Less waiting is the scheduler's own delay, and less idling is normal.
_WAITING_THAT_MATTERS = 0.01
_IDLING_THAT_MATTERS = 0.1
_UNSIZED = "Work waited, and for how many GPUs is not known. So neither is whether there are enough."
_STATES: dict[Action, str] = {
    "buy": "short of GPUs",
    "reclaim": "wasting GPUs",
    "schedule": "waiting beside free GPUs",
    "repair": "waiting beside GPUs out of service",
    "unknown": "no verdict",
    "keep": "enough",
}
_ADVICE: dict[Action, str] = {
    "reclaim": "Reclaim before you buy.",
    "schedule": "Look at the scheduling before you buy.",
    "repair": "Bring those back before you buy.",
    "keep": "Nothing to buy where there is a verdict.",
}


def decide_verdict(plan: Plan, currency: str, headroom: float) -> Verdict:
    action, headline = _decide(plan)
    # More demand can overturn any other verdict, but only strengthens the case for buying.
    if action not in ("buy", "unknown") and _has_unsized_waiting(plan):
        action, headline = "unknown", _UNSIZED
    return Verdict(action, headline, list(_reasons(plan, currency, headroom)))


def decide_overall_verdict(whole: Plan, rows: Sequence[PlanRow], currency: str, headroom: float) -> Verdict:
    """Returns the most urgent verdict of the rows, since one model's spare GPUs do not serve another's queue."""
    deciding = [row for row in rows if row.verdict.action != "unknown"]
    if len(rows) <= 1 or not deciding:
        return decide_verdict(whole, currency, headroom)
    action = min((row.verdict.action for row in deciding), key=ACTIONS.index)
    if action == "keep" and any(map(_has_unsized_waiting, rows)):
        return Verdict("unknown", _UNSIZED, list(_describe_period(whole, currency)))
    kinds = [row for row in rows if row.capacity_gpus or row.peak_held_gpus or not row.observed_hours]
    counts = Counter(row.verdict.action for row in kinds)
    states = [f"{state} in {counts[own]}" for own, state in _STATES.items() if counts[own]]
    if action == "keep" and len(states) == 1:
        return Verdict(action, _enough(rows) + _name_missing_forecasts(kinds), list(_describe_period(whole, currency)))
    states[0] += f" of {len(kinds)} groups"
    summary = ", ".join(states)
    if action == "buy":
        advice = f"Buy {_describe_purchase([row.forecast for row in rows if row.verdict.action == action])}."
    else:
        advice = _ADVICE[action]
    if action in ("buy", "keep"):
        advice += _name_missing_forecasts(kinds)
    return Verdict(action, f"{summary[0].upper()}{summary[1:]}. {advice}", list(_describe_period(whole, currency)))


def _name_missing_forecasts(rows: Sequence[PlanRow]) -> str:
    """Returns the sentence that names the groups which a number of GPUs leaves out, the one that waits most first."""
    ranked = sorted(rows, key=lambda row: -(row.mean_waiting_gpus or 0))
    lacking = [row for row in ranked if not row.forecast]
    if len(lacking) in (0, len(rows)):
        return ""
    waits = " (where work waits most)" if lacking[0] is ranked[0] and ranked[0].mean_waiting_gpus else ""
    others = f" and {counted(len(lacking) - 1, 'other group')}" if lacking[1:] else ""
    return f" That leaves out {lacking[0].name}{waits}{others}, with no forecast yet."


def _decide(plan: Plan) -> tuple[Action, str]:
    if not plan.observed_hours:
        return "unknown", "Nothing is known about this period."
    reclaim, forecast = plan.reclaim, plan.forecast
    held_hours = (plan.mean_held_gpus or 0) * plan.observed_hours
    if plan.capacity_gpus is None:
        return "unknown", "The number of GPUs is not known, so neither is whether there are enough."
    causes: dict[Action, float] = {
        "reclaim": reclaim.reclaimable_gpu_hours or 0,
        "schedule": reclaim.beside_free_gpu_hours or 0,
        "repair": reclaim.beside_unavailable_gpu_hours or 0,
        "buy": reclaim.short_gpu_hours or 0,
    }
    cause = max(causes, key=causes.__getitem__) if sum(causes.values()) > _WAITING_THAT_MATTERS * held_hours else None
    fills_up = bool(forecast and forecast.meets_capacity_on and forecast.gpus_to_add)
    if cause == "reclaim":
        return "reclaim", "Wasting GPUs: work waited while others sat idle. Reclaim before you buy."
    if cause == "schedule":
        return "schedule", "Work waited while GPUs were free. Look at quotas, placement and fragments before you buy."
    if cause == "repair":
        return "repair", "Work waited while GPUs were drained, cordoned or down. Bring them back before you buy."
    if fills_up and forecast and forecast.gpus_to_add_after_reclaim == 0:
        return (
            "reclaim",
            f"Full by {forecast.meets_capacity_on}, unless idle GPUs are reclaimed. Those would be enough.",
        )
    if fills_up or (cause == "buy" and not forecast):
        return "buy", f"{'Out of' if cause else 'Running out of'} GPUs. Buy {_describe_purchase([forecast])}."
    doubt = _doubt(plan, held_hours)
    if (reclaim.idle_gpu_hours or 0) > _IDLING_THAT_MATTERS * held_hours:
        state = "Many GPUs" if cause or doubt else "Enough GPUs, but many"
        return "reclaim", f"{state} are held and idle. Reclaim them."
    if cause:
        return "keep", "Work waited in bursts that the usual week does not have. Nothing to buy yet."
    return ("unknown", doubt) if doubt else ("keep", _enough([plan]))


def _has_unsized_waiting(plan: Plan) -> bool:
    return plan.unsized_waiting_hours > _WAITING_THAT_MATTERS * plan.observed_hours


def _doubt(plan: Plan, held_hours: float) -> str | None:
    """Returns why it cannot be said that there are enough GPUs, or None if it can."""
    if plan.reclaim.waiting_gpu_hours is None and plan.hours_at_ceiling:
        return "The GPUs were all held at times, and whether work waited for them is not known."
    if (plan.reclaim.unmatched_gpu_hours or 0) > _WAITING_THAT_MATTERS * held_hours:
        return "Work waited, but for which GPUs is not known."
    return None


def _enough(plans: Sequence[Plan]) -> str:
    if any(plan.forecast and plan.forecast.gpus_to_add for plan in plans):
        return "Enough GPUs, though with less than the headroom to spare. Nothing to buy yet."
    return "Enough GPUs. Nothing to buy."


def _describe_purchase(forecasts: Sequence[Forecast | None]) -> str:
    known = [one for one in forecasts if one and one.meets_capacity_on and one.gpus_to_add]
    if not known:
        return "more, once there is enough history to say how many"
    least, most = sum(one.gpus_to_add_at_least or 0 for one in known), sum(one.gpus_to_add or 0 for one in known)
    queued = any(one.gpus_to_add_at_least != (one.gpus_to_add_after_reclaim or one.gpus_to_add) for one in known)
    condition = "nothing is to wait" if queued else "none are reclaimed"
    due, first_day = min((one.meets_capacity_on or date.max, one.days[0].day) for one in known)
    when = "now" if (due - first_day).days < 7 else f"by {due}"
    if not least:
        return f"up to {counted(most, 'GPU')} {when}, but only if {condition}"
    rest = f", or up to {most:,} if {condition}" if least < most else ""
    at_least = "at least " if len(known) < len(forecasts) else ""
    return f"{at_least}{counted(least, 'GPU')} {when}{rest}"


def _reasons(plan: Plan, currency: str, headroom: float) -> Iterator[str]:
    yield from _describe_period(plan, currency)
    if not (forecast := plan.forecast):
        return
    until = forecast.days[-1].day
    if forecast.meets_capacity_on:
        yield f"Demand is forecast to meet capacity on {forecast.meets_capacity_on}."
    elif plan.capacity_gpus is not None:
        maybe = f", though it may on {forecast.may_meet_capacity_on}" if forecast.may_meet_capacity_on else ""
        yield f"Demand is not forecast to meet capacity by {until}{maybe}."
    more = f": {forecast.gpus_to_add:,} more" if forecast.gpus_to_add else ""
    if forecast.gpus_to_add_after_reclaim not in (None, forecast.gpus_to_add):
        more += f", or {forecast.gpus_to_add_after_reclaim:,} if all idle ones are reclaimed"
    yield f"{percent(headroom)} headroom over all demand, until {until}, takes {forecast.gpus_needed:,} GPUs{more}."


def _describe_period(plan: Plan, currency: str) -> Iterator[str]:
    def worth(cost: Decimal | None) -> str:
        return f", worth {money(cost, currency)}" if cost else ""

    if not plan.observed_hours:
        return
    reclaim = plan.reclaim
    of = "" if plan.mean_capacity_gpus is None else f" of {gpus(plan.mean_capacity_gpus)}"
    full = f" They were at the ceiling for {number(plan.hours_at_ceiling)} hours." if plan.hours_at_ceiling else ""
    mean, peak = gpus(plan.mean_held_gpus), gpus(plan.peak_held_gpus)
    yield f"{mean}{of} GPUs were held on average, and {peak} at the peak.{full}"
    if plan.capacity_gpus and abs(plan.capacity_gpus - (plan.mean_capacity_gpus or 0)) >= 1:
        yield f"The capacity observed changed during the period, and ended at {counted(plan.capacity_gpus, 'GPU')}."
    if reclaim.waiting_gpu_hours:
        causes = (
            (reclaim.reclaimable_gpu_hours, "beside held, idle GPUs"),
            (reclaim.beside_free_gpu_hours, "beside free ones"),
            (reclaim.beside_unavailable_gpu_hours, "beside ones out of service"),
            (
                reclaim.short_gpu_hours,
                "with none to be had" if reclaim.idle_gpu_hours is not None else "with none free",
            ),
            (reclaim.unmatched_gpu_hours if plan.capacity_gpus else 0, "for GPUs of no known model or number"),
        )
        said = ", ".join(
            f"{percent(hours / reclaim.waiting_gpu_hours)} {cause}"
            for hours, cause in causes
            if hours and hours >= reclaim.waiting_gpu_hours / 200
        )
        yield f"Work waited for {gpus(reclaim.waiting_gpu_hours)} GPU-hours{': ' if said else ''}{said}."
    if _has_unsized_waiting(plan):
        yield f"For {number(plan.unsized_waiting_hours)} hours, work of unknown size waited."
    if reclaim.idle_gpu_hours:
        yield f"Held GPUs were idle for {gpus(reclaim.idle_gpu_hours)} GPU-hours in all{worth(reclaim.idle_cost)}."
    elif reclaim.idle_gpu_hours is None and plan.mean_held_gpus:
        yield "No card's activity was soundly read, so held GPUs may have been idle. Measure that before you buy."
    if reclaim.reclaimable_gpu_hours:
        yield (
            f"Reclaiming them would have met a demand of {_format_gpu_count(reclaim.reclaimable_gpus)} "
            f"while work waited: {gpus(reclaim.reclaimable_gpu_hours)} GPU-hours{worth(reclaim.reclaimable_cost)}."
        )


def _format_gpu_count(value: float | None) -> str:
    return f"{gpus(value)} GPU{'' if gpus(value) == '1' else 's'}"


def gpus(value: float | None) -> str:
    return number(value, 0 if (value or 0) >= 100 else 1).removesuffix(".0")
