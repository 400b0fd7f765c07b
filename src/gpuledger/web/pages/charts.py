"""The charts of usage, as Plotly dicts, each with the table that stands in for it. Unknown is a gap, never 0."""

import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from decimal import Decimal
from itertools import accumulate
from operator import itemgetter
from typing import Any

from gpuledger.analysis.usage.timeline import LEAST_STEP_GPU_HOURS
from gpuledger.core import formatting
from gpuledger.core.html.chart_theme import AMBER, BLUE, GREEN, INK, PURPLE, RED, Figure, base_layout, faded, plain
from gpuledger.core.times import HOUR_MS
from gpuledger.model.results.service import Timeline
from gpuledger.model.results.usage import Report
from gpuledger.web.tables.columns import Column, Kind

BUSY, HELD, WAITING, OVER, UNAVAILABLE, FREE = GREEN, BLUE, AMBER, RED, PURPLE, faded(INK, 0.35)
_NAME_COLOURS = (
    *("#2f7f9e", "#d98cc3", "#b08968", "#4c5fd5", "#8fb358", "#f2b457"),
    *("#6cc5a8", "#58b4e8", "#e9806e", "#a3b1f7", "#8e6bd1", "#c2527a"),
)
_NAMED_IN_A_CHART, _LONGEST_LABEL, _MOST_DAYS_AHEAD = 7, 36, 800

Value = float | Decimal | None


@dataclass(frozen=True)
class Series:
    name: str
    values: Sequence[Value]
    colour: str
    style: str = "bar"
    """The style is "bar", or one of Plotly's kinds of line: solid, dot or dash."""


@dataclass(frozen=True)
class Chart:
    """A figure, with its legend and the table of its values."""

    figure: Figure
    legend: Sequence[Series] = ()
    columns: Sequence[Column] = ()
    rows: Sequence[Any] = ()


def colours_of(names: Iterable[str]) -> dict[str, str]:
    """Returns a colour for each of the first few names.

    A name has the same colour in every period, unless an earlier name in the same chart has that colour too.
    """
    colours: dict[str, str] = {}
    for name in list(names)[:_NAMED_IN_A_CHART]:
        own = zlib.crc32(name.encode(errors="replace")) % len(_NAME_COLOURS)
        colours[name] = next(one for one in _NAME_COLOURS[own:] + _NAME_COLOURS if one not in colours.values())
    return colours


def over_time(
    moments: Sequence[str], series: Sequence[Series], unit: str, *, height: int = 260, stacked: bool = True
) -> Chart | None:
    """Draws series over time, or returns None if no value is known. `unit` is "%" for ratios."""
    known = [one for one in series if any(value is not None for value in one.values)]
    if not known:
        return None
    # The length of a moment's text tells whether it is "2026-11", "2026-11-02" or an hour.
    step = {7: "month", 10: "day"}.get(len(moments[0]), "hour")
    xaxis = {
        "type": "date",
        "showgrid": False,
        "nticks": 8,
        "tickangle": 0,
        "ticklabelstandoff": 4,
    } | _TIME_AXES[step]
    if step != "hour" and len(moments) <= 4:
        xaxis["tickvals"] = list(moments)
    yaxis: Figure = {"rangemode": "tozero", "fixedrange": True, "nticks": 6, "ticklabelstandoff": 6}
    if unit == "%":
        yaxis |= {"tickformat": ".0%", "hoverformat": ".1%", "range": [0, 1.03]}
    else:
        yaxis |= {"title": {"text": plain(unit), "standoff": 8, "font": {"size": 12}}, "hoverformat": ",.2f"}
        yaxis |= {"separatethousands": True}
    layout = base_layout(height, xaxis=xaxis, yaxis=yaxis) | {
        "margin": {"l": 4, "r": 12, "t": 8, "b": 8},
        "showlegend": False,
        "barmode": "stack" if stacked else "overlay",
        "bargap": 0.22 if len(moments) < 100 else 0,
    }
    figure = {"data": [_trace(moments, one, step) for one in known], "layout": layout}
    columns = [Column(step, step.capitalize(), value=itemgetter(0))]
    columns += (_column_of(one, place, unit) for place, one in enumerate(known, 1))
    return Chart(figure, known, columns, list(zip(moments, *(one.values for one in known), strict=True)))


def _column_of(series: Series, place: int, unit: str) -> Column:
    """A name is followed by its unit, so that a team which is called `day` has a column of its own."""
    is_money = all(isinstance(value, Decimal) for value in series.values if value is not None)
    kind: Kind = "percent" if unit == "%" else "money" if is_money else "number"
    title = series.name if unit == "%" else f"{series.name} ({unit})"
    return Column(title, title, kind, value=itemgetter(place), missing="-")


_TIME_AXES: dict[str, Figure] = {
    "hour": {"hoverformat": "%-d %b %H:%M"},
    "day": {"hoverformat": "%a %-d %b", "tickformat": "%-d %b"},
    "month": {"hoverformat": "%B %Y", "tickformat": "%b %Y"},
}


def _trace(moments: Sequence[str], series: Series, step: str) -> Figure:
    name = series.name if len(series.name) <= _LONGEST_LABEL else series.name[: _LONGEST_LABEL - 1] + "…"
    values = [None if value is None else round(float(value), 4) for value in series.values]
    trace: Figure = {"name": plain(name), "x": list(moments), "y": values}
    if step == "hour":
        trace |= {"xperiod": HOUR_MS, "xperiodalignment": "middle"}
    if series.style == "bar":
        return trace | {"type": "bar", "marker": {"color": series.colour, "line": {"width": 0}}}
    # A line cannot show a value that stands between two gaps.
    padded = [None, *values, None]
    sizes = [6 if padded[at] is None and padded[at + 2] is None else 0 for at in range(len(values))]
    alone = any(size and value is not None for size, value in zip(sizes, values, strict=True))
    trace |= {"mode": "lines+markers", "marker": {"size": sizes, "opacity": 1}} if alone else {"mode": "lines"}
    return trace | {"type": "scatter", "line": {"color": series.colour, "width": 2, "dash": series.style}}


def step_of(report: Report) -> str:
    days = (report.end - report.start).days
    return "hour" if days < 3 else "day" if days < 190 else "month"


def stacked_usage(report: Report, measure: str, colours: Mapping[str, str], zone: str) -> Chart | None:
    """Draws a report that is grouped by a time key and one more.

    Names that have no colour are summed as "all others".
    """
    step, key = report.by
    sums: dict[str | None, dict[str, Any]] = {name: {} for name in (*colours, None)}
    rows: Sequence[Mapping[str, Any]] = report.rows
    held: dict[str, float] = {}
    for row in rows:
        if row[measure] is not None:
            own = sums[row[key] if row[key] in colours else None]
            moment = local_time(row[step], zone) if step == "hour" else row[step]
            own[moment] = own.get(moment, 0) + row[measure]
            held[moment] = held.get(moment, 0) + row["held_gpu_hours"]
    moments = sorted([moment for moment, hours in held.items() if hours >= LEAST_STEP_GPU_HOURS] or held)
    series = [
        Series(name or "all others", [own.get(moment) for moment in moments], colours[name] if name else FREE)
        for name, own in sums.items()
    ]
    return over_time(moments, series, report.currency if measure == "cost" else "GPU-hours", height=255)


def local_time(moment: datetime | str, zone: str) -> str:
    """Returns the local time as text, since Plotly knows no zones."""
    return formatting.moment(moment, zone)


def burn(budget: Mapping[str, Any], currency: str) -> Chart | None:
    """Draws a budget's spending so far, and from there a straight line to the forecast."""
    daily = {one["day"]: one["spent"] for one in budget["days"] if one["spent"]}
    if not daily:
        return None
    until = min(budget["until"], max(daily) + timedelta(_MOST_DAYS_AHEAD))
    days = [budget["from"] + timedelta(n) for n in range((until - budget["from"]).days)]
    past = [day for day in days if day <= max(daily)]
    # Credits belong to no day, and count from the start.
    credits = budget["spent"] - sum(daily.values())
    spent = list(accumulate((daily.get(day, 0) for day in past), initial=credits))[1:]
    ahead = len(days) - len(past)
    forecast: list[Value] = [None] * len(days)
    if ahead and budget["forecast"] not in (None, budget["spent"]):
        rise = float(budget["forecast"] - budget["spent"]) / ((budget["until"] - past[-1]).days - 1)
        forecast[len(past) - 1 :] = [float(spent[-1]) + rise * n for n in range(ahead + 1)]
    series = [
        Series("spent", [*spent, *[None] * ahead], HELD, "solid"),
        Series("forecast", forecast, HELD, "dot"),
        Series("budget", [budget["budget"]] * len(days), OVER, "dash"),
    ]
    unit = {"money": currency, "gpu_hours": "GPU-hours", "service_units": "service units"}[budget["unit"]]
    return over_time([day.isoformat() for day in days], series, unit, height=200)


def timeline_charts(timeline: Timeline, zone: str) -> dict[str, Chart | None]:
    # When clocks go back, an hour is shown once: its two bars would stack to twice the GPUs.
    points = {local_time(point.at, zone)[: None if timeline.step == "hour" else 10]: point for point in timeline.points}
    moments = list(points)

    def series(name: str, measure: str, colour: str, style: str = "solid", scale: float = 1) -> Series:
        values = (getattr(point, measure) for point in points.values())
        return Series(name, [None if value is None else value / scale for value in values], colour, style)

    def small(unit: str, *lines: Series) -> Chart | None:
        return over_time(moments, lines, unit, height=170)

    states = (("free", FREE), ("unavailable", UNAVAILABLE), ("unknown", "#566074"))
    unheld = [
        one for one in (series(name, f"{name}_gpus", colour, "bar") for name, colour in states) if any(one.values)
    ]
    gpus = [series("held", "held_gpus", HELD, "bar"), *unheld]
    if timeline.totals.busy_gpus is not None:
        gpus.append(series("busy", "busy_gpus", BUSY, "solid" if unheld else "bar"))
    return {
        "gpus": over_time(moments, gpus, "GPUs", stacked=bool(unheld)),
        "utilization": small(
            "%",
            series("utilization", "utilization_ratio", BUSY),
            series("SM occupancy", "occupancy_ratio", UNAVAILABLE),
        ),
        "memory": small(
            "GiB",
            series("mean", "memory_mean_mib_per_gpu", HELD, scale=1024),
            series("peak", "memory_peak_mib", HELD, "dot", 1024),
        ),
        "temperature": small(
            "°C",
            series("mean", "temperature_mean_celsius", OVER),
            series("peak", "temperature_peak_celsius", OVER, "dot"),
        ),
        "power": small("W", series("mean", "power_mean_watts_per_gpu", WAITING)),
    }
