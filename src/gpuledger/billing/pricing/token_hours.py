"""Reads a ledger's tokens by the hour, with each counted once (rule 20)."""

from collections.abc import Iterator

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from gpuledger.billing.pricing.token_sums import count_tokens, token_fingerprint
from gpuledger.core.times import BEGINNING_MS, FOREVER_MS, HOUR_MS, Interval, hour_start_ms
from gpuledger.ledger.catalog import expiry
from gpuledger.ledger.catalog.files import FileKind
from gpuledger.ledger.storage import parquet
from gpuledger.ledger.store import Snapshot
from gpuledger.metering.pods.object_labels import by_key
from gpuledger.metering.tokens.once import ServerHours, count_once
from gpuledger.model.counters import DECODE, ENGINE, PREFILL, SUMMED, TOKEN_SCHEMA, Figure, Server, TokenHours
from gpuledger.model.evidence import Kind, Span, Subject
from gpuledger.model.hardware import label_key
from gpuledger.model.pod_attributes import MODEL_LABEL, ROLE_LABEL
from gpuledger.model.settings.schema import Settings


def has_tokens(snapshot: Snapshot, interval: Interval = (BEGINNING_MS, FOREVER_MS)) -> bool:
    """Tells, from the catalog alone, whether any UTC day that the interval touches has token counters."""
    return bool(snapshot.catalog.files(FileKind.TOKENS, interval))


def token_hours(snapshot: Snapshot, settings: Settings, interval: Interval) -> TokenHours:
    """Returns the sums of the zone's hours that begin in the interval."""
    servers: dict[tuple[int, str], int] = {}
    tables = []
    for cluster_id, table in _stored_sums(snapshot, settings, (interval[0], interval[1] + HOUR_MS)):
        column = pc.dictionary_encode(table["server"].combine_chunks())
        numbers = [servers.setdefault((cluster_id, text), len(servers)) for text in column.dictionary.to_pylist()]
        tables.append(table.drop_columns("server").append_column("server", pa.array(numbers).take(column.indices)))
    if not tables:
        return TokenHours(TOKEN_SCHEMA.empty_table(), TOKEN_SCHEMA.empty_table())
    rows = pa.concat_tables(tables)
    slots_ms, slot = np.unique(rows["slot_ms"].to_numpy(), return_inverse=True)
    hour_ms = np.array([hour_start_ms(start_ms, settings.zone) for start_ms in slots_ms.tolist()])[slot]
    rows = rows.append_column("hour_ms", pa.array(hour_ms)).filter((hour_ms >= interval[0]) & (hour_ms < interval[1]))
    names = [*(figure.value for figure in SUMMED), "seen_ms"]
    if (slots_ms % HOUR_MS).any():
        rows = rows.group_by(["hour_ms", "server"], use_threads=False).aggregate([(name, "sum") for name in names])
        rows = rows.rename_columns([name.removesuffix("_sum") for name in rows.column_names])
    counts_tokens = pc.or_(pc.is_valid(rows[Figure.INPUT.value]), pc.is_valid(rows[Figure.OUTPUT.value]))
    return count_once(
        ServerHours(
            _with_pod_labels(snapshot, [(own, msgspec.json.decode(text, type=Server)) for own, text in servers]),
            rows["server"].to_numpy(),
            rows["hour_ms"].to_numpy(),
            {name: rows[name].fill_null(0).to_numpy() for name in names},
            counts_tokens.to_numpy(),
        )
    )


def _stored_sums(snapshot: Snapshot, settings: Settings, during: Interval) -> Iterator[tuple[int, pa.Table]]:
    """Yields each day's sums with its cluster's id. A day that other rules or another zone made is counted again."""
    for entry in snapshot.catalog.files(FileKind.TOKENS, during):
        if entry.fingerprint != token_fingerprint(entry.start_ms, settings.zone) and expiry.unexpired(
            snapshot, [entry]
        ):
            table = count_tokens(snapshot, entry.cluster_id, entry.interval, settings.zone)
        else:
            table = parquet.table_from_bytes(snapshot.content(entry), ["server"])
        if len(table):
            yield entry.cluster_id, table


def _with_pod_labels(snapshot: Snapshot, servers: list[tuple[int, Server]]) -> list[tuple[str, Server]]:
    """Gives each engine the role and the model of its pod's labels, where its counters name none."""
    names = snapshot.catalog.clusters()
    wanted: dict[int, set[Subject]] = {}
    for cluster_id, server in servers:
        if server.layer == ENGINE and not (server.role and server.model):
            wanted.setdefault(cluster_id, set()).add(_pod_of(server))
    labels = {
        (cluster_id, pod): _latest_labels(spans)
        for cluster_id, pods in wanted.items()
        for pod, spans in snapshot.index(cluster_id).facts_about(pods).items()
    }
    completed = []
    for cluster_id, server in servers:
        own = labels.get((cluster_id, _pod_of(server)), {}) if server.layer == ENGINE else {}
        role, model = own.get(label_key(ROLE_LABEL), ""), own.get(label_key(MODEL_LABEL), "")
        role = role if role in (PREFILL, DECODE) else ""
        completed.append((names[cluster_id], replace(server, role=server.role or role, model=server.model or model)))
    return completed


def _pod_of(server: Server) -> Subject:
    return Subject(Kind.POD, f"{server.namespace}/{server.pod}")


def _latest_labels(spans: list[Span]) -> dict[str, str]:
    in_order = sorted((span.last_ms, span.detail) for span in spans if span.fact == "labels")
    return {key: value for _, detail in in_order for key, value in by_key(detail).items()}
