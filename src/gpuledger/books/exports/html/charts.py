"""Makes Plotly figures, as plain dicts, from a capacity report."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any
from zoneinfo import ZoneInfo

from gpuledger.core.html.chart_theme import AMBER, BLUE, GREEN, INK, PURPLE, RED, Figure, faded, figure_of, plain
from gpuledger.model.results.capacity import Heatmap, Plan, PlanRow

_WEEKDAYS = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")
_ROW_PIXELS, _MOST_PIXELS = 14, 640


def supply_and_demand(plan: Plan, zone: str) -> Figure:
    """Returns a chart of the hourly means, with waiting work on top of what was held."""
    x = _clock([hour.hour for hour in plan.hours], zone)
    held, waiting = plan.series("held_gpus"), plan.series("waiting_gpus")
    demand = [None if own is None or more is None else own + more for own, more in zip(held, waiting, strict=True)]
    traces = [
        *_area("held + waiting", x, demand, AMBER, held),
        *_area("held", x, held, BLUE),
        _line("busy", x, plan.series("busy_gpus"), GREEN),
        _line("effective", x, plan.series("effective_gpus"), PURPLE) | {"visible": "legendonly"},
        _line("idle", x, plan.series("idle_gpus"), RED) | {"visible": "legendonly"},
        _line("peak held", x, plan.series("peak_held_gpus"), BLUE, "dot") | {"visible": "legendonly"},
        _line("capacity", x, plan.series("capacity_gpus"), INK, "dash"),
    ]
    return figure_of(traces, 300, xaxis={"type": "date"}, yaxis={"title": {"text": "GPUs"}, "rangemode": "tozero"})


def demand_outlook(plan: Plan, zone: str) -> Figure:
    """Returns a chart of each day's busiest hour: the past demand, and then the forecast with its interval."""
    past: dict[str, float | None] = {}
    hourly = zip(plan.series("held_gpus"), plan.series("waiting_gpus"), strict=True)
    for moment, (held, waiting) in zip(_clock([hour.hour for hour in plan.hours], zone), hourly, strict=True):
        earlier = past.get(moment[:10])
        past[moment[:10]] = earlier if held is None else max(earlier or 0, held + (waiting or 0))
    days = plan.forecast.days if plan.forecast else []
    ahead = [day.day.isoformat() for day in days]
    ends = [next(iter(past)), (ahead or list(past))[-1]]
    interval = f"{plan.forecast.interval_ratio:.0%} interval" if plan.forecast else ""
    traces = [
        *_area(interval, ahead, [day.high_gpus for day in days], PURPLE, [day.low_gpus for day in days]),
        _line("demand", list(past), list(past.values()), BLUE),
        _line("forecast", ahead, [day.peak_gpus for day in days], PURPLE),
        _line("capacity", ends, [plan.capacity_gpus] * 2, RED, "dash"),
    ]
    return figure_of(traces, 250, xaxis={"type": "date"}, yaxis={"title": {"text": "GPUs"}, "rangemode": "tozero"})


def causes_of_waiting(rows: Sequence[PlanRow]) -> Figure:
    causes = (
        ("beside idle GPUs: reclaim", "reclaimable_gpu_hours", AMBER),
        ("beside free GPUs: schedule", "beside_free_gpu_hours", BLUE),
        ("beside GPUs out of service: repair", "beside_unavailable_gpu_hours", PURPLE),
        ("none to be had: buy", "short_gpu_hours", RED),
        ("not known", "unmatched_gpu_hours", INK),
    )
    unplaced = (not (row.gpu_model or row.capacity_gpus or row.peak_held_gpus) for row in rows)
    names = [plain(row.name) + (", no known model" if own else "") for row, own in zip(rows, unplaced, strict=True)]
    traces = [
        {"type": "bar", "orientation": "h", "name": name, "marker": {"color": colour}, "hoverinfo": "x+name"}
        | {"y": names, "x": [getattr(row.reclaim, key) for row in rows]}
        for name, key, colour in causes
    ]
    return figure_of(
        traces,
        110 + 30 * len(rows),
        barmode="stack",
        hovermode="y",
        xaxis={"title": {"text": "GPU-hours waited"}},
        yaxis={"type": "category", "autorange": "reversed"},
    )


def hour_of_week(plan: Plan) -> Figure:
    trace = _grid([f"{hour:02}" for hour in range(24)], _WEEKDAYS, plan.hour_of_week, BLUE)
    trace |= {"hovertemplate": "%{y} %{x}:00: %{z:,.1f} GPUs<extra></extra>"}
    yaxis = {"type": "category", "autorange": "reversed", "showgrid": False}
    return figure_of([trace], 240, hovermode="closest", xaxis={"type": "category", "showgrid": False}, yaxis=yaxis)


def heatmap(grid: Heatmap, zone: str) -> Figure:
    # Given one more x than columns, Plotly takes them for the cells' edges, and otherwise for their middles.
    trace = _grid(_clock([*grid.starts, grid.end], zone), [plain(name) for name in grid.rows], grid.ratios, GREEN)
    trace |= {
        "zmin": 0,
        "zmax": 1,
        "hovertemplate": f"%{{y}}<br>around %{{x}}: %{{z:.0%}} {grid.measure}<extra></extra>",
    }
    trace["colorbar"] |= {"tickformat": ".0%"}
    return figure_of(
        [trace],
        min(_MOST_PIXELS, 110 + _ROW_PIXELS * len(grid.rows)),
        hovermode="closest",
        xaxis={"type": "date", "showgrid": False},
        yaxis={"type": "category", "autorange": "reversed", "showgrid": False, "tickfont": {"size": 10}},
    )


def _clock(moments: Sequence[datetime], zone: str) -> list[str]:
    """Returns the moments as local times, because Plotly knows no time zones."""
    return [f"{moment.astimezone(ZoneInfo(zone)):%Y-%m-%d %H:%M}" for moment in moments]


def _line(name: str, x: Sequence[str], y: Sequence[float | None], colour: str, dash: str = "solid") -> Figure:
    values = [None if value is None else round(value, 2) for value in y]
    mode = "lines" if sum(value is not None for value in y) > 1 else "markers"
    line = {"color": colour, "width": 1.5, "dash": dash}
    return {"type": "scatter", "mode": mode, "name": name, "x": list(x), "y": values, "line": line}


def _area(
    name: str, x: Sequence[str], top: Sequence[float | None], colour: str, bottom: Sequence[float | None] | None = None
) -> list[Figure]:
    """Returns the traces of a filled area.

    Plotly's own fills bridge gaps, which would paint over unknown time. So each run of known values is a closed shape.
    """
    outline: list[tuple[str | None, float | None]] = []
    run: list[int] = []
    for index, value in enumerate([*top, None]):
        if value is not None:
            run.append(index)
        elif run:
            outline += [(x[i], top[i]) for i in run]
            outline += [(x[i], bottom[i] if bottom else 0) for i in reversed(run)] + [(None, None)]
            run = []
    shape = {"type": "scatter", "mode": "none", "name": name, "fill": "toself", "fillcolor": faded(colour, 0.3)}
    shape |= {"legendgroup": name, "hoverinfo": "skip"}
    edge: dict[str, Any] = _line(name, x, top, colour) | {"legendgroup": name, "showlegend": False}
    edge["line"]["width"] = 0.6
    return [{**shape, "x": [at for at, _ in outline], "y": [y and round(y, 2) for _, y in outline]}, edge]


def _grid(x: Sequence[str], y: Sequence[str], z: Sequence[Sequence[float | None]], colour: str) -> Figure:
    return {
        "type": "heatmap",
        "x": list(x),
        "y": list(y),
        "z": [list(row) for row in z],
        "hoverongaps": False,
        # 0 keeps a tint, so that it differs from unknown.
        "colorscale": [[0, faded(INK, 0.18)], [1, faded(colour, 1)]],
        "colorbar": {"thickness": 10, "outlinewidth": 0},
    }
