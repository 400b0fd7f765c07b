"""Reduces the sums of all servers so that each token counts once, though several servers count it (rule 20)."""

import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from gpuledger.model.counters import (
    DECODE,
    ENGINE,
    FRONTEND,
    GATEWAY,
    LAYERS,
    PREFILL,
    TOKEN_COUNTS,
    TOKEN_SCHEMA,
    UNKNOWN,
    Figure,
    Server,
    TokenHours,
)
from gpuledger.model.readings import Ints, Mask

# Triton counts a request under each step of an ensemble. These are the usual names of the steps around the model.
_TRITON_STEP = re.compile(r".*ensemble.*|(pre|post)processing.*|.*_bls")
# Where one pod speaks two dialects, these give way, the last one first.
_SECOND_CHOICES = ("nim", "llm-d-objective", "llm-d-model")


@dataclass(frozen=True)
class ServerHours:
    """The sums of each server in each hour. Each array has one element for each row."""

    servers: list[tuple[str, Server]]
    """Each server, with the name of its cluster."""
    server: Ints
    """The position of the row's server in `servers`."""
    hour_ms: Ints
    sums: dict[str, Ints]
    """The summed figures, and `seen_ms`."""
    counts_tokens: Mask
    """The server had a counter of input or output tokens."""


def count_once(hours: ServerHours) -> TokenHours:
    rows = _Rows(hours)
    is_kept = _without_repeats_in_a_pod(rows)
    is_engine = is_kept & rows.where(lambda server: server.layer == ENGINE)
    sums = _with_pools_once(rows, is_engine)
    # A frontend stands in for the engines of a model only if none of them was scraped.
    of_model = rows.group(lambda cluster, server: (cluster, server.model))
    is_frontend = is_kept & rows.where(lambda server: server.layer == FRONTEND)
    is_served = is_engine | (is_frontend & ~_any_in(of_model, is_engine))
    return TokenHours(rows.table(sums, is_served), rows.table(sums, _choose_callers(rows, is_kept, is_served)))


class _Rows:
    """Applies what is worked out once for each server to all of its rows."""

    def __init__(self, hours: ServerHours) -> None:
        self.hours = hours
        distinct, self._hour = np.unique(hours.hour_ms, return_inverse=True)
        self._hour_count = len(distinct)

    def number(self, of: Callable[[Server], int]) -> Ints:
        return np.array([of(server) for _, server in self.hours.servers], np.int64)[self.hours.server]

    def where(self, test: Callable[[Server], bool]) -> Mask:
        return self.number(test).astype(bool)

    def group(self, key: Callable[[str, Server], Hashable]) -> Ints:
        """Returns a number that is equal for the rows of one hour that have the same key."""
        numbers: dict[Hashable, int] = {}
        own = np.array([numbers.setdefault(key(*one), len(numbers)) for one in self.hours.servers], np.int64)
        return np.asarray(own[self.hours.server] * self._hour_count + self._hour)

    def table(self, sums: dict[str, Ints], chosen: Mask) -> pa.Table:
        server, servers = pa.array(self.hours.server[chosen]), self.hours.servers
        texts = {"cluster": [cluster for cluster, _ in servers]}
        texts |= {name: [getattr(one, name) or UNKNOWN for _, one in servers] for name in ("namespace", "pod", "model")}
        texts |= {name: [getattr(one, name) for _, one in servers] for name in ("role", "layer", "caller")}
        columns = {name: pa.array(values, pa.string()).take(server) for name, values in texts.items()}
        columns |= {name: sums[name][chosen] for name in TOKEN_COUNTS}
        columns |= {
            "hour_ms": self.hours.hour_ms[chosen],
            "prefill_seconds": sums[Figure.PREFILL][chosen] / 1e6,
            "decode_seconds": sums[Figure.DECODE][chosen] / 1e6,
            "seen_seconds": sums["seen_ms"][chosen] / 1e3,
        }
        return pa.table(columns, schema=TOKEN_SCHEMA)


def _any_in(group: Ints, chosen: Mask) -> Mask:
    """Tells, for each row, whether its group has a chosen row."""
    return np.isin(group, group[chosen])


def _lowest_in(group: Ints, rank: Ints, chosen: Mask) -> Mask:
    """Returns the chosen rows that have the lowest rank among the chosen rows of their group."""
    for one in np.unique(rank[chosen])[:-1]:
        chosen = chosen & ~((rank > one) & _any_in(group, chosen & (rank == one)))
    return chosen


def _without_repeats_in_a_pod(rows: _Rows) -> Mask:
    """Returns the rows that are left without a pod's second dialect, and without the steps of Triton's ensembles."""
    is_triton = rows.where(lambda server: server.dialect == "triton")
    is_kept = ~is_triton | rows.hours.counts_tokens
    is_step = rows.where(lambda server: bool(_TRITON_STEP.fullmatch(server.model)))
    of_pod = rows.group(lambda cluster, server: (cluster, server.namespace, server.pod))
    is_kept &= ~(is_triton & is_step & _any_in(of_pod, is_kept & is_triton & ~is_step))
    # Servers with no pod are not known to be one, so each dialect stays.
    of_model = rows.group(lambda cluster, one: (cluster, one.namespace, one.pod or one.dialect, one.model, one.layer))
    dialects = {server.dialect for _, server in rows.hours.servers}
    order = [*sorted(dialects.difference(_SECOND_CHOICES)), *_SECOND_CHOICES]
    return _lowest_in(of_model, rows.number(lambda server: order.index(server.dialect)), is_kept)


def _with_pools_once(rows: _Rows, is_engine: Mask) -> dict[str, Ints]:
    """Returns the sums without what both a prefill pod and a decode pod count.

    Every request reaches a decode pod, and a short one may skip the prefill pods, so the decode pods' counts stand.
    But a decode pod takes the prompt that it was handed for cached, so only the prefill pods' cached tokens count.
    """
    is_prefill = is_engine & rows.where(lambda server: server.role == PREFILL)
    of_model = rows.group(lambda cluster, server: (cluster, server.namespace, server.model))
    is_repeated = is_prefill & _any_in(of_model, is_engine & ~is_prefill)
    was_handed = rows.where(lambda server: server.role == DECODE) & _any_in(of_model, is_prefill)
    left_out: dict[str, Mask] = {
        Figure.INPUT: is_repeated,
        Figure.REQUESTS: is_repeated,
        Figure.OUTPUT: is_prefill,
        Figure.CACHED: was_handed,
    }
    sums = rows.hours.sums
    return sums | {name: np.where(chosen, 0, sums[name]) for name, chosen in left_out.items()}


def _choose_callers(rows: _Rows, is_kept: Mask, is_served: Mask) -> Mask:
    """Returns the rows of the outermost layer that names a caller of the model, or else of the outermost layer."""
    of_layer = rows.group(lambda cluster, server: (cluster, server.model, server.layer))
    has_tokens = rows.hours.sums[Figure.INPUT] + rows.hours.sums[Figure.OUTPUT] > 0
    names_callers = _any_in(of_layer, is_kept & has_tokens & rows.where(lambda server: bool(server.caller)))
    is_outer = rows.where(lambda server: server.layer not in (ENGINE, FRONTEND))
    rank = np.where(names_callers, 0, len(LAYERS)) - rows.number(lambda server: LAYERS.index(server.layer))
    of_model = rows.group(lambda cluster, server: (cluster, server.model))
    chosen = _lowest_in(of_model, rank, is_kept & (names_callers | is_outer))
    # A gateway in a cluster that does not serve the model stands before those that do.
    is_gateway = rows.where(lambda server: server.layer == GATEWAY)
    is_remote = chosen & is_gateway & names_callers & ~_any_in(of_model, is_served)
    return chosen & (is_gateway | ~_any_in(rows.group(lambda _, server: server.model), is_remote))
