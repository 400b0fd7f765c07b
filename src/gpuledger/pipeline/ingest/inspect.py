"""Shows what one scrape holds, read as an ingest would read it. Of a longer recording, it shows the last scrape."""

import io
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from msgspec.structs import replace

from gpuledger.analysis.usage.findings import missing_signal
from gpuledger.core.connection import Connection
from gpuledger.core.errors import InputError, SourceError
from gpuledger.core.findings import Finding, some_of
from gpuledger.core.times import SECOND_MS
from gpuledger.metering.exporter_pods import ExporterPods
from gpuledger.metering.labels import holder_named
from gpuledger.model.counters import UNKNOWN
from gpuledger.model.evidence import NAMELESS_HOST, Origin
from gpuledger.model.hardware import slice_share
from gpuledger.model.metrics import DCGM_BLANKS, PER_HOLDER_METRICS, Signal
from gpuledger.model.reservation_pods import SHOW_TENANTS, is_reservation_name
from gpuledger.model.results.usage import Card, Holder, Inspection, Slice
from gpuledger.model.settings.schema import Settings
from gpuledger.sources.exporters import amd, dcgm
from gpuledger.sources.exporters.normalise import Normaliser
from gpuledger.sources.formats.detect import Document
from gpuledger.sources.http import HttpClient, Refused
from gpuledger.sources.inference.counters import counter_without
from gpuledger.sources.inference.fetch import find_counter_names
from gpuledger.sources.inference.scrape import TokenScrape
from gpuledger.sources.prometheus.client import Prometheus
from gpuledger.sources.prometheus.fetch_plan import LiveSource
from gpuledger.sources.samples import Samples

_READINGS = {
    Signal.UTILIZATION: "utilization_ratio",
    Signal.ENGINE_ACTIVITY: "engine_activity_ratio",
    Signal.SM_ACTIVITY: "sm_activity_ratio",
    Signal.OCCUPANCY: "occupancy_ratio",
    Signal.MEMORY_BANDWIDTH: "memory_bandwidth_ratio",
    Signal.MEMORY_USED: "memory_used_mib",
    Signal.TEMPERATURE: "temperature_celsius",
}
# Series of one scrape have one time; saved replies of several metrics are a moment apart.
_SAME_SCRAPE_MS = 4 * SECOND_MS


class _Row(NamedTuple):
    origin: Origin
    signal: Signal | None
    time_ms: int
    value: float


def inspect_file(path: Path, settings: Settings) -> Inspection:
    normaliser = Normaliser(settings.telemetry)
    if path.is_file():
        return _inspect_document(str(path), lambda document: document.read_file(path), normaliser)
    # A pipe can be read only once.
    document = _document(str(path), normaliser)
    return _inspection(document.read_file(path), normaliser, document)


def inspect_url(url: str, connection: Connection, settings: Settings, now_ms: int) -> Inspection:
    """Inspects an exporter's page, or the newest samples on a server."""
    normaliser = Normaliser(settings.telemetry)
    with closing(HttpClient(url, connection)) as client:
        if client.address.endswith("/metrics"):
            page = client.get(client.address)
        else:
            try:
                return _inspect_server(url, connection, normaliser, now_ms)
            except Refused as as_server:
                page = _page(client, as_server)
        if connection.selector:
            raise InputError(f"--selector narrows a server's queries, and {client.address} is a page. Leave it out.")
        return _inspect_document(client.address, lambda document: document.read(io.BytesIO(page)), normaliser)


def _document(where: str, normaliser: Normaliser) -> Document:
    return Document(where, lambda name: _may_be_gpu(name, normaliser) or _is_of_tokens(name, normaliser))


def _inspect_document(where: str, read: Callable[[Document], Iterable[Samples]], normaliser: Normaliser) -> Inspection:
    document = _document(where, normaliser)
    found = _inspection(read(document), normaliser, document)
    if found.cards:
        return found
    # All of an inference server's page counts, as all of an exporter's does.
    return replace(found, samples=sum(map(len, read(Document(where, lambda _: True)))))


def _inspect_server(url: str, connection: Connection, normaliser: Normaliser, now_ms: int) -> Inspection:
    with closing(Prometheus(url, connection)) as server:
        lately = now_ms - normaliser.telemetry.max_gap_ms, now_ms
        counters = find_counter_names(server, normaliser.counters.labels.vocabulary, lately)
        source = LiveSource(server, normaliser, counter_names=counters)
        samples = Samples.concatenate([source.read_gpus(lately), source.read_counters(lately)])
    if not len(samples):
        raise normaliser.no_gpu_series(f"{server.name}, in the last {normaliser.telemetry.max_gap},")
    return _inspection([samples], normaliser, Document(server.name, normaliser.wants))


def _page(client: HttpClient, as_server: SourceError) -> bytes:
    """Returns the page at the address or at its /metrics. If there is neither, it raises the error `as_server`."""
    for address in (client.address, client.address + "/metrics"):
        try:
            return client.get(address)
        except Refused:
            continue
    raise as_server


def _may_be_gpu(name: str, normaliser: Normaliser) -> bool:
    """Returns whether a GPU exporter may have this metric. Even one that the ledger does not keep shows a card."""
    return normaliser.name_case.metric(name) in normaliser.metrics or dcgm.is_dcgm(name) or amd.may_be_amd(name)


def _inspection(batches: Iterable[Samples], normaliser: Normaliser, document: Document) -> Inspection:
    by_card: dict[tuple[str, str], list[_Row]] = {}
    count, in_all, tokens = 0, 0, TokenScrape(normaliser.telemetry)
    for batch in batches:
        is_gpu = [not _is_of_tokens(labels["__name__"], normaliser) for labels in batch.labels]
        samples = batch.only_series(is_gpu)
        count, in_all = count + len(samples), in_all + len(batch)
        for cluster, part in normaliser.by_cluster(batch.only_series([not one for one in is_gpu])):
            tokens.add(cluster, part)
        for cluster, row in _last_rows(samples, normaliser):
            by_card.setdefault((cluster, row.origin.card), []).append(row)
    if not (models := tokens.models()) and not by_card:
        raise normaliser.no_gpu_series(document.where, document.metric_names)
    origins = {row.origin for rows in by_card.values() for row in rows}
    exporters = ExporterPods(normaliser.telemetry, frozenset(o.pod_family for o in origins if o.exporter_pod))
    exporters.find_tenants_in_scrape(origins)
    cards = [_card(cluster, rows, exporters) for (cluster, _), rows in by_card.items()]
    cards.sort(key=lambda card: (card.cluster, card.node or ""))
    findings = [*normaliser.tally.findings(document.where), *_findings(cards, origins, exporters, document.where)]
    if any(one.model == UNKNOWN for one in models):
        findings.append(
            counter_without("model", {one.dialect for one in models if one.model == UNKNOWN}, document.where)
        )
    dropped = normaliser.tally.dropped.total()
    return Inspection(
        samples=in_all if models else count, dropped_samples=dropped, cards=cards, findings=findings, models=models
    )


def _is_of_tokens(name: str, normaliser: Normaliser) -> bool:
    return normaliser.counters.reads(name) or TokenScrape.shows(name)


def _last_rows(samples: Samples, normaliser: Normaliser) -> Iterator[tuple[str, _Row]]:
    """Yields the cluster and the last sample of each GPU series."""
    for cluster, part in normaliser.by_cluster(samples):
        found, in_units = normaliser.gpu_series(part)
        for index, series in found.items():
            last = part.offsets[index + 1] - 1
            signal = None if series.metric in PER_HOLDER_METRICS else series.signal
            yield cluster, _Row(series.origin, signal, int(part.times_ms[last]), float(in_units[last]))
        for labels, times_ms, values in part:
            is_exporters = dcgm.is_dcgm(labels["__name__"]) or amd.is_amd(labels)
            if is_exporters and labels["__name__"] not in normaliser.metrics and (origin := normaliser.origin(labels)):
                if math.isnan(values[-1]) or any(blank <= values[-1] <= blank + 3 for blank in map(float, DCGM_BLANKS)):
                    normaliser.tally.dropped[labels["__name__"]] += 1
                yield cluster, _Row(origin, None, int(times_ms[-1]), math.nan)


def _card(cluster: str, rows: list[_Row], exporters: ExporterPods) -> Card:
    newest_ms = max(row.time_ms for row in rows)
    rows = [row for row in rows if row.time_ms >= newest_ms - _SAME_SCRAPE_MS]
    origin = max((row.origin for row in rows), key=lambda origin: origin.gpu_model)
    by_slice: dict[tuple[str, str], list[_Row]] = {}
    for row in rows:
        by_slice.setdefault((row.origin.slice_id, row.origin.slice_profile), []).append(row)
    own_rows = by_slice.pop(("", ""), [])
    slices = [
        Slice(
            id=slice_id,
            profile=profile,
            share=slice_share(profile, origin.gpu_model),
            readings=_readings([row for row in own if row.signal != Signal.UTILIZATION]),
            holders=_holders(own, exporters),
        )
        for (slice_id, profile), own in by_slice.items()
    ]
    return Card(
        uuid=origin.card,
        cluster=cluster,
        node=None if origin.host.startswith(NAMELESS_HOST) else origin.host,
        gpu_model=origin.gpu_model or None,
        power_watts=_mean(rows, Signal.POWER),
        readings=_readings(own_rows) | {_READINGS[Signal.TEMPERATURE]: _mean(rows, Signal.TEMPERATURE)},
        slices=slices,
        holders=_holders(rows, exporters),
    )


def _readings(rows: list[_Row]) -> dict[str, float | None]:
    # Beside a row for the whole device, a pod's row is only that pod's processes.
    whole = [row for row in rows if not row.origin.replica]
    return {
        name: _mean(whole if _mean(whole, signal) is not None else rows, signal) for signal, name in _READINGS.items()
    }


def _mean(rows: list[_Row], signal: Signal) -> float | None:
    values = [row.value for row in rows if row.signal == signal and not math.isnan(row.value)]
    return round(fmean(values), 9) if values else None


def _holders(rows: list[_Row], exporters: ExporterPods) -> list[Holder]:
    named = {workload[:2] for row in rows if (workload := holder_named(row.origin, exporters))}
    return [Holder(namespace or None, name) for namespace, name in sorted(named)]


def _findings(cards: list[Card], origins: set[Origin], exporters: ExporterPods, where: str) -> Iterator[Finding]:
    holders = {(holder.namespace, holder.workload) for card in cards for holder in card.holders}
    if reserving := {"/".join(filter(None, holder)) for holder in holders if any(map(is_reservation_name, holder))}:
        message = f"{some_of(reserving)} reserves GPUs for fractional sharing. An exporter does not show the tenants."
        yield Finding("reservation_pod", "info", some_of(reserving), message, f"To bill them: {SHOW_TENANTS}")
    if own_pods := {origin.pod for origin in origins if origin.pod and exporters.named_in(origin)}:
        message = f"The `pod` label names the exporter itself ({some_of(own_pods)}), which is never a holder."
        yield Finding("exporter_pod_label", "info", where, message, "Nothing to do.")
    without_occupancy = {
        card.gpu_model
        for card in cards
        if all(own[_READINGS[Signal.OCCUPANCY]] is None for own in (card.readings, *(s.readings for s in card.slices)))
    }
    if without_occupancy:
        yield missing_signal(Signal.OCCUPANCY, without_occupancy)
