"""Describes a dashboard as plain values, which `grafana.py` turns into Grafana's model."""

from dataclasses import KW_ONLY, dataclass, replace
from enum import Enum, auto


class Kind(Enum):
    STAT = auto()
    GAUGE = auto()
    RANKING = auto()
    TABLE = auto()
    LINES = auto()
    STACKED = auto()
    BARS = auto()
    HEATMAP = auto()


_AT_AN_INSTANT = (Kind.STAT, Kind.GAUGE, Kind.RANKING, Kind.TABLE)


@dataclass(frozen=True)
class Panel:
    kind: Kind
    title: str
    unit: str
    """One of Grafana's unit ids, or LABELS_ONLY."""
    queries: str | dict[str, str]
    """One query, or several by their legends."""
    about: str = ""
    _: KW_ONLY
    width: int = 12
    """The width in Grafana's grid, which has 24 columns."""
    height: int | None = None
    step: str = ""
    """The shortest step between points."""
    warn_above: float | None = None
    """A figure is red from this value on."""
    is_failure: bool = False
    """Whether all that a chart shows is a failure, and so is red."""
    states: dict[int, tuple[str, str]] | None = None
    """The word and the colour that stand for each value."""
    decimals: int | None = None
    since: str = ""
    """The panel's own period, such as 24h, in place of the dashboard's."""
    if_empty: str = ""
    """What the panel says when it has no data: what to turn on, or that nothing has happened."""
    from_logs: bool = False
    """Whether its queries are LogQL, for Loki."""

    @property
    def is_instant(self) -> bool:
        return self.kind in _AT_AN_INSTANT


@dataclass(frozen=True)
class Variable:
    name: str
    values_from: str
    """The choices are the values that the label `name` has in this selector's series."""
    several: bool = True
    starts_with_all: bool = True


@dataclass(frozen=True)
class Dashboard:
    title: str
    about: str
    since: str
    variables: tuple[Variable, ...]
    rows: dict[str, list[Panel]]


# A table with this unit has no column for its value, which is always 1.
LABELS_ONLY = "string"
MONEY = "currency:financial:"
NEEDS_SERVICE = "Needs gpuledger serve, and its first read of a [[source]]"
NEEDS_PRICE = "Needs gpuledger serve, a [[rate]], and a first read of a [[source]]"
NEEDS_AGENT = "Needs the agent: kubernetes.health_checks or bare_metal.agent"
CLUSTER = Variable("cluster", "fleet:gpus:count")
IN_CLUSTER = 'cluster=~"$cluster"'


def once(expr: str, *labels: str) -> str:
    """Counts each series once, since a store that both servers of an HA pair write to has two copies."""
    return f"max by ({', '.join(('cluster', *labels))}) ({expr})"


def ahead(selector: str, operation: str = "last") -> str:
    """Returns the last value, or another summary, of the step that begins at each point of a chart.

    Grafana rounds a chart's end down to a whole step. If a point looked back, the newest data would not be shown, and a
    month's chart would stay empty for the first hour.
    """
    return f"{operation}_over_time({selector}[$__interval] offset -$__interval)"


def with_running_step(past: str, running: str, step_seconds: int) -> str:
    """Returns `running` at a chart's last point, and `past` at the others.

    `running` should have `@ end()`, so that it is worked out once and not for each point.
    """
    last = f"$__to / 1000 - {step_seconds}"
    return f"({past} and on () vector(time()) <= {last}) or ({running} and on () vector(time()) > {last})"


def money(currency: str) -> str:
    """Returns the unit that has separators, and does not round to thousands."""
    return f"{MONEY}{currency} "


def if_empty(text: str, *panels: Panel) -> list[Panel]:
    """Gives the text to those of the panels that have none of their own."""
    return [replace(panel, if_empty=panel.if_empty or text) for panel in panels]
