"""Replies of the Prometheus query API, live or saved. Samples are parsed in bulk, never one by one."""

import msgspec
import numpy as np

from gpuledger.core.errors import SourceError
from gpuledger.model.readings import gather_groups, offsets_of
from gpuledger.sources.prometheus.reply_values import Points, extract_sample_lists, points_in
from gpuledger.sources.samples import Labels, Samples


class _Series(msgspec.Struct, gc=False):
    metric: Labels = {}
    values: msgspec.Raw = msgspec.Raw(b"")
    value: msgspec.Raw = msgspec.Raw(b"")


class _Data(msgspec.Struct, rename="camel"):
    result_type: str
    result: list[_Series] | None = None


class _Stats(msgspec.Struct, rename="camel"):
    series_fetched: str | int | None = None


class _Reply(msgspec.Struct, rename="camel"):
    status: str
    data: _Data | None = None
    error: str = ""
    warnings: list[str] | None = None
    is_partial: bool | None = None
    stats: _Stats | None = None


_DECODER = msgspec.json.Decoder(_Reply)
# Prometheus also uses warnings for remarks on a query, and older Thanos for a time that none of its stores has.
_HARMLESS_WARNINGS = ("PromQL info", "PromQL warning", "No StoreAPIs matched", "No store matched")


class Incomplete(SourceError):
    """A reply that is cut short, or says that it is partial. Asking again may give all of it."""


class _SeriesReply(msgspec.Struct, rename="camel"):
    data: list[Labels] | None
    warnings: list[str] | None = None
    is_partial: bool | None = None


def parse_reply(body: bytes, where: str, *, nan_is_stale: bool = False) -> Samples:
    """Parses a reply, or several with one on each line. It raises SourceError unless each is whole."""
    outline, lists = extract_sample_lists(body)
    try:
        replies = _replies(outline)
        texts: dict[bytes, int] = {}
        numbers = [[texts.setdefault(_text_of(one), len(texts)) for one in _result(reply, where)] for reply in replies]
        counts, seconds, values = _points([lists.get(text, text) for text in texts], where)
    except msgspec.ValidationError as error:
        raise SourceError(
            f"{where} is JSON, but not a vector or matrix from the Prometheus query API ({error}). "
            "Use the whole reply of /api/v1/query."
        ) from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Incomplete(f"{where} is truncated or damaged JSON ({error}). Fetch it again.") from None
    bounds, times_ms = offsets_of(counts), np.rint(seconds * 1000).astype(np.int64)
    in_order = Samples.are_in_order(bounds, times_ms)
    parts = []
    for reply, own in zip(replies, numbers, strict=True):
        labels = [_labels_of(series) for series in _result(reply, where)]
        offsets, index = gather_groups(np.array(own, np.int64), bounds)
        if in_order:
            samples = Samples(labels, offsets, times_ms[index], values[index])
        else:
            series = np.repeat(np.arange(len(own)), np.diff(offsets))
            samples = Samples.grouped(labels, series, times_ms[index], values[index])
        # VictoriaMetrics shows the marker that ends a series as NaN. It is no reading, and must not name a holder.
        if nan_is_stale or reply.is_partial is not None or (reply.stats and reply.stats.series_fetched is not None):
            samples = samples.only(~np.isnan(samples.values))
        parts.append(samples)
    return Samples.concatenate(parts)


def parse_series(body: bytes, where: str) -> list[Labels]:
    """Parses a reply of /api/v1/series."""
    try:
        reply = msgspec.json.decode(body, type=_SeriesReply)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Incomplete(f"{where} is not a whole list of series ({error}). Fetch it again.") from None
    _require_whole(reply, where)
    return reply.data or []


def _require_whole(reply: _Reply | _SeriesReply, where: str) -> None:
    warnings = [warning for warning in reply.warnings or [] if not warning.startswith(_HARMLESS_WARNINGS)]
    if reply.is_partial or warnings:
        raise Incomplete(
            f"{where} is partial: {'; '.join(warnings)[:300] or 'the server set isPartial'}. "
            "A bill from it would be too low. Try again when all of the server's stores answer."
        )


def _replies(body: bytes) -> list[_Reply]:
    try:
        return [_DECODER.decode(body)]
    except msgspec.DecodeError as error:
        if "trailing" not in str(error):
            raise
        return _DECODER.decode_lines(body)


def _result(reply: _Reply, where: str) -> list[_Series]:
    if reply.status != "success" or reply.data is None:
        raise SourceError(f"{where} holds an error in place of data: {reply.error[:300] or reply.status}. Query again.")
    _require_whole(reply, where)
    return reply.data.result or []


def _text_of(series: _Series) -> bytes:
    return bytes(series.values) or b"[%b]" % bytes(series.value).removeprefix(b"null")


def _labels_of(series: _Series) -> Labels:
    labels = series.metric
    return labels if all(labels.values()) else {name: value for name, value in labels.items() if value}


def _points(texts: list[bytes], where: str) -> Points:
    try:
        points = points_in(texts)
    except (msgspec.ValidationError, ValueError) as error:
        if type(error) is msgspec.DecodeError:
            raise
        cause = str(error)[:200]
        raise SourceError(f"{where} has a sample that is not a time and a number ({cause}). Fetch it again.") from None
    if not 0 <= points.seconds.min(initial=0) <= points.seconds.max(initial=0) <= 1e15:
        raise SourceError(f"{where} has a sample whose time is impossible. Fetch it again.")
    return points
