"""Stands in for Prometheus's rule manager over past time, and for Grafana's requests."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping

import msgspec
import numpy as np

from gpuledger.simulator import Series
from gpuledger.simulator.scrape import STALE_NAN_BITS
from tests.testbed import Server, remote_write

# With a head that spans years, Prometheus takes a rule's results long after the samples that they came from.
TAKES_OLD_SAMPLES = ("--storage.tsdb.min-block-duration=1000d", "--storage.tsdb.max-block-duration=1000d")
ALL = {"cluster": ".*", "node": ".*", "gpu": ".*", "instance": ".*", "model": ".*"}


class _Line(msgspec.Struct):
    metric: dict[str, str]
    values: list[tuple[float, float]] = []
    value: tuple[float, float] | None = None


class _Data(msgspec.Struct):
    result: list[_Line]


class _Reply(msgspec.Struct):
    data: _Data


# Only slices have the first two, and only some of Slurm's exporters count nodes by partition.
_OPTIONAL_LABELS = {"GPU_I_ID", "GPU_I_PROFILE", "partition"}


def ask(server: Server, expr: str, seconds: int | range) -> list[Series]:
    """At one Unix time, or at each of a range."""
    if isinstance(seconds, range):
        path, form = "query_range", {"start": seconds[0], "end": seconds[-1], "step": seconds.step}
    else:
        path, form = "query", {"time": seconds}
    reply = server.client.post(f"{server.url}/api/v1/{path}", data={"query": expr} | form, timeout=900)
    if not reply.is_success:
        raise RuntimeError(f"{reply.text[:500]} for {expr[:500]}")
    found = []
    for line in msgspec.json.decode(reply.content, type=_Reply, strict=False).data.result:
        points = np.array(line.values or [line.value])
        found.append(Series(line.metric, np.rint(points[:, 0] * 1000).astype(np.int64), points[:, 1].copy()))
    return found


def recorded(server: Server, rule: Mapping[str, str], seconds: range) -> Iterator[Series]:
    """Results that differ only in their name, as those of `a or b` can over time, are one recorded series."""
    parts: dict[frozenset, list[Series]] = {}
    for line in ask(server, rule["expr"], seconds):
        parts.setdefault(frozenset((line.labels | {"__name__": rule["record"]}).items()), []).append(line)
    for labels, lines in parts.items():
        times_ms = np.concatenate([line.times_ms for line in lines])
        order = times_ms.argsort()
        assert np.diff(times_ms[order]).all(), f"{rule['record']} has two results with the same labels"
        yield Series(dict(labels), times_ms[order], np.concatenate([line.values for line in lines])[order])


def ended(series: Series, step_ms: int, last_ms: int) -> Series:
    """With a staleness marker at each evaluation that no longer finds it."""
    ends = np.flatnonzero(np.diff(series.times_ms, append=last_ms + step_ms) > step_ms)
    times_ms = np.insert(series.times_ms, ends + 1, series.times_ms[ends] + step_ms)
    bits = np.insert(series.values.view(np.int64), ends + 1, STALE_NAN_BITS)
    return Series(series.labels, times_ms, bits.view(np.float64))


def write(server: Server, lines: Iterable[Series]) -> None:
    """To a server that takes old samples, and so needs no cutting into hours."""
    for body in remote_write.requests(lines):
        server.client.post(f"{server.url}/api/v1/write", content=body, headers=remote_write.HEADERS).raise_for_status()


def backfill(server: Server, rules: Iterable[Mapping[str, str]], seconds: range) -> None:
    for rule in rules:
        if "record" in rule:
            lines = recorded(server, rule, seconds)
            write(server, (ended(line, seconds.step * 1000, seconds[-1] * 1000) for line in lines))


def panels_of(dashboard: Mapping) -> dict[str, dict]:
    return {panel["title"]: panel for panel in dashboard["panels"] if panel["type"] != "row"}


def step_seconds(panel: Mapping, start: int, end: int) -> int:
    least = {"1h": 3600, "1d": 86400, "2m": 120, None: 30}[panel.get("interval")]
    return max(least, math.ceil((end - start) / panel.get("maxDataPoints", 800)))


def draw(server: Server, panel: Mapping, start: int, end: int, **variables: str) -> list[list[Series]]:
    """The answer to each of a panel's queries."""
    step = step_seconds(panel, start, end)
    own = {"__range": f"{end - start}s", "__interval": f"{step}s", "__rate_interval": f"{4 * step}s"}
    own["__to"] = str(end * 1000)
    # Grafana rounds both ends down to a whole step.
    steps = range(start // step * step, end + 1, step)
    return [
        ask(server, filled(target["expr"], variables | own), end if target["instant"] else steps)
        for target in panel["targets"]
    ]


def without_data(server: Server, board: Mapping, start: int, end: int, **variables: str) -> list[str]:
    """Each empty query, as its panel's title and its letter.

    A query also counts as empty if it has no number, or lacks a label that its legend needs.
    """
    empty = []
    for title, panel in panels_of(board).items():
        for target, lines in zip(panel["targets"], draw(server, panel, start, end, **ALL | variables), strict=True):
            named = set(re.findall(r"{{(\w+)}}", target["legendFormat"])) - _OPTIONAL_LABELS
            if not any(np.isfinite(line.values).any() and named <= set(line.labels) for line in lines):
                empty.append(f"{title} {target['refId']}")
    return empty


def filled(expr: str, variables: Mapping[str, str]) -> str:
    return re.sub(r"\$([a-z_]+)", lambda used: variables[used[1]], expr)
