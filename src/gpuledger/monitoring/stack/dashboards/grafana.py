"""Builds Grafana's JSON model with its own SDK, and adds what the SDK leaves out: ids, refIds and legends."""

import json
from itertools import count
from string import ascii_uppercase
from typing import Any

from grafana_foundation_sdk.builders import (
    bargauge,
    common,
    dashboard,
    gauge,
    heatmap,
    loki,
    prometheus,
    stat,
    table,
    timeseries,
)
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common as styles
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.heatmap import HeatmapColorMode
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

from gpuledger.monitoring.stack.dashboards.layout import LABELS_ONLY, MONEY, Dashboard, Kind, Panel, Variable
from gpuledger.monitoring.stack.options import DATASOURCE_UID
from gpuledger.monitoring.stack.rules.promql import without_tenants_series

_TAG = "gpuledger"
_SOURCE = styles.DataSourceRef(type_val="prometheus", uid="${datasource}")
_LOGS = styles.DataSourceRef(type_val="loki", uid="${logs}")
# A series whose name ends in one of these words has that colour, and so has the word in a table's column `status`.
_COLOURS = {
    "red": ("failed", "error", "critical", "down", "unavailable"),
    "orange": ("warning", "unknown", "drain"),
    "green": ("succeeded", "success", "validated"),
    "blue": ("in_progress", "requeue"),
}
# Grafana would put a table's columns in alphabetical order.
_COLUMNS = """
    instance cluster namespace certification workflow job workload node gpu GPU_I_PROFILE GPU_I_ID device port check
    status cause action xid part nccl_test message_size_bytes Value UUID
"""
_HEIGHTS = {Kind.STAT: 4}
_HEIGHT = 8
# This is enough for one point an hour over a month.
_MOST_POINTS = 800
_Builder = stat.Panel | gauge.Panel | bargauge.Panel | table.Panel | timeseries.Panel | heatmap.Panel


def json_model(name: str, board: Dashboard, timezone: str) -> dict[str, Any]:
    others = dashboard.DashboardLink("GPU dashboards").type(model.DashboardLinkType.DASHBOARDS).tags([_TAG])
    provisioned = model.VariableOption(text="Prometheus", value=DATASOURCE_UID)
    built = (
        dashboard.Dashboard(board.title)
        .uid(f"{_TAG}-{name}")
        .description(board.about)
        .tags([_TAG])
        .timezone("utc" if timezone == "UTC" else timezone)
        .time(board.since, "now")
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .link(others.as_dropdown(True))
        .with_variable(dashboard.DatasourceVariable("datasource").type("prometheus").current(provisioned))
    )
    if any(panel.from_logs for panels in board.rows.values() for panel in panels):
        built.with_variable(dashboard.DatasourceVariable("logs").type("loki"))
    for variable in board.variables:
        built.with_variable(_variable(variable))
    ids = count(1)
    for title, panels in board.rows.items():
        built.with_row(dashboard.Row(title).id(next(ids)))
        for panel in panels:
            built.with_panel(_panel(panel).id(next(ids)))
    plain: dict[str, Any] = json.loads(JSONEncoder().encode(built.build()))
    for listed in plain["templating"]["list"]:
        # The SDK gives every variable these, and the schema has them for none of our kinds.
        for key in ("auto", "auto_min", "auto_count"):
            del listed[key]
    return plain


def _variable(variable: Variable) -> dashboard.QueryVariable:
    query = f"label_values({without_tenants_series(variable.values_from)}, {variable.name})"
    built = (
        dashboard.QueryVariable(variable.name)
        .datasource(_SOURCE)
        .query(query)
        .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(model.VariableSort.NATURAL_ASC)
        .multi(variable.several)
    )
    if variable.several and variable.starts_with_all:
        # `.*` also matches series that lack the label, as most sites' do for `cluster`.
        built.include_all(True).all_value(".*").current(model.VariableOption(text="All", value="$__all"))
    return built


def _panel(panel: Panel) -> _Builder:
    built = _visualisation(panel)
    built.title(panel.title).datasource(_LOGS if panel.from_logs else _SOURCE).span(panel.width)
    built.height(panel.height or _HEIGHTS.get(panel.kind, _HEIGHT))
    if panel.about:
        built.description(panel.about)
    if panel.if_empty:
        built.no_value(panel.if_empty)
    if panel.since:
        built.time_from(panel.since)
    if panel.step:
        built.interval(panel.step)
    if not panel.is_instant:
        built.max_data_points(_MOST_POINTS)
    _format_values(built, panel)
    _colour(built, panel)
    queries = {panel.title: panel.queries} if isinstance(panel.queries, str) else panel.queries
    for ref_id, (legend, expr) in zip(ascii_uppercase, queries.items(), strict=False):
        built.with_target(_query(panel, expr).ref_id(ref_id).legend_format(legend))
    return built


def _query(panel: Panel, expr: str) -> prometheus.Dataquery | loki.Dataquery:
    if panel.from_logs:
        return loki.Dataquery().datasource(_LOGS).expr(expr).query_type("instant" if panel.is_instant else "range")
    query = prometheus.Dataquery().datasource(_SOURCE).expr(without_tenants_series(expr))
    query.format(PromQueryFormat.TABLE if panel.kind == Kind.TABLE else PromQueryFormat.TIME_SERIES)
    return query.instant() if panel.is_instant else query.range()


def _format_values(built: _Builder, panel: Panel) -> None:
    built.unit(LABELS_ONLY if panel.kind == Kind.TABLE else panel.unit)
    if (decimals := 2 if panel.unit.startswith(MONEY) else panel.decimals) is not None:
        built.decimals(decimals)
    if panel.kind not in (Kind.TABLE, Kind.STAT) and panel.unit != "celsius":
        built.min(0)
    if panel.unit == "percent" or panel.kind == Kind.GAUGE:
        built.max(100)


def _colour(built: _Builder, panel: Panel) -> None:
    def steps(usual: str, red_from: float | None) -> dashboard.ThresholdsConfig:
        red = [] if red_from is None else [model.Threshold(value=red_from, color="red")]
        return (
            dashboard.ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE).steps([model.Threshold(color=usual), *red])
        )

    if panel.is_instant:
        # Grafana's default turns any figure above 80 red.
        built.thresholds(steps("blue", panel.warn_above))
    if panel.is_failure:
        built.color_scheme(dashboard.FieldColor().mode(model.FieldColorModeId.SHADES).fixed_color("red"))
    legends = "" if isinstance(panel.queries, str) else " ".join(panel.queries)
    if panel.kind == Kind.TABLE:
        return
    for colour, words in _COLOURS.items():
        if "{{status}}" in legends or "{{result}}" in legends or set(words) & set(legends.split()):
            # A count of no failures is not itself a failure.
            is_count = panel.is_instant and colour in ("red", "orange")
            counted = {
                "mode": "absolute",
                "steps": [{"color": "text", "value": None}, {"color": colour, "value": 1e-9}],
            }
            style = {"thresholds": counted} if is_count else {"color": {"mode": "fixed", "fixedColor": colour}}
            built.override_by_regexp(f"/(^| )({'|'.join(words)})$/", _properties(style))


def _properties(values: dict[str, Any]) -> list[model.DynamicConfigValue]:
    return [model.DynamicConfigValue(id_val=name, value=value) for name, value in values.items()]


def _coloured_words(words: dict[str, tuple[str, str]]) -> dict[str, Any]:
    """Returns the properties of a column that shows a word in a colour for each of some values."""
    options = {value: {"text": word, "color": colour} for value, (word, colour) in words.items()}
    return {"mappings": [{"type": "value", "options": options}], "custom.cellOptions": {"type": "color-text"}}


def _visualisation(panel: Panel) -> _Builder:
    last = common.ReduceDataOptions().calcs(["lastNotNull"])
    match panel.kind:
        case Kind.STAT:
            return stat.Panel().reduce_options(last).graph_mode(styles.BigValueGraphMode.NONE)
        case Kind.GAUGE:
            return gauge.Panel().reduce_options(last)
        case Kind.RANKING:
            ranking = bargauge.Panel().reduce_options(last).orientation(styles.VizOrientation.HORIZONTAL).min(0)
            # Left to itself, Grafana fills the panel with a few bars' text, and cuts their names off.
            ranking.text(common.VizTextDisplayOptions().title_size(12).value_size(18))
            return ranking.display_mode(styles.BarGaugeDisplayMode.BASIC)
        case Kind.TABLE:
            return _table(panel)
        case Kind.HEATMAP:
            return _heatmap()
        case _:
            return _over_time(panel)


def _table(panel: Panel) -> table.Panel:
    """Builds a table in which only the value has the panel's unit, since labels such as `gpu` are columns too."""
    column = next(iter(panel.queries)) if isinstance(panel.queries, dict) else panel.title
    hidden = {"Time": True, "Value": panel.unit == LABELS_ONLY}
    order = {name: place for place, name in enumerate(_COLUMNS.split())}
    tidy = {"excludeByName": hidden, "indexByName": order, "renameByName": {"Value": column}}
    built = table.Panel().with_transformation(model.DataTransformerConfig(id_val="organize", options=tidy))
    # A blank cell would otherwise repeat what the empty panel says.
    built.override_by_field_type("string", _properties({"noValue": "-"}))
    statuses = {word: (word, colour) for colour, words in _COLOURS.items() for word in words}
    built.override_by_name("status", _properties(_coloured_words(statuses)))
    states = _coloured_words({str(value): look for value, look in panel.states.items()}) if panel.states else {}
    return built.override_by_name(column, _properties({"unit": panel.unit} | states))


def _heatmap() -> heatmap.Panel:
    """Builds a heatmap with a row for each series, coloured by percent."""
    colours = heatmap.HeatmapColorOptions().mode(HeatmapColorMode.SCHEME).scheme("Viridis").steps(20).min(0).max(100)
    return (
        heatmap.Panel()
        .calculate(False)
        .rows_frame(heatmap.RowsHeatmapOptions().layout(styles.HeatmapCellLayout.UNKNOWN))
        .color(colours)
        # By default a 0 is hidden, and an idle GPU would look like one that was not measured.
        .filter_values(heatmap.FilterValueRange().le(-1))
        .cell_values(heatmap.CellValues().unit("percent"))
        .cell_gap(0)
        .tooltip(heatmap.HeatmapTooltip().mode(styles.TooltipDisplayMode.SINGLE))
        .show_legend()
    )


def _over_time(panel: Panel) -> timeseries.Panel:
    legend = common.VizLegendOptions().show_legend(True).display_mode(styles.LegendDisplayMode.LIST)
    built = timeseries.Panel().legend(legend.placement(styles.LegendPlacement.BOTTOM))
    built.tooltip(common.VizTooltipOptions().mode(styles.TooltipDisplayMode.MULTI).sort(styles.SortOrder.DESCENDING))
    if panel.kind != Kind.LINES:
        built.stacking(common.StackingConfig().mode(styles.StackingMode.NORMAL)).fill_opacity(60)
    if panel.kind == Kind.BARS:
        built.draw_style(styles.GraphDrawStyle.BARS).bar_alignment(styles.BarAlignment.AFTER)
    elif panel.step:
        # A long chart has only one point at first, and that makes no line.
        built.show_points(styles.VisibilityMode.ALWAYS).point_size(3)
    return built
