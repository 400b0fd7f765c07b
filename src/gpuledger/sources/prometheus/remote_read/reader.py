"""Reads raw samples by remote read, and gives exactly what the query API would have given, or raises.

Two things stand in the way. The stream has no end mark, so each request ends with a query for one series that is known
to exist. And the server adds its external labels to every series that lacks them, so those are taken off again.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from gpuledger.model.readings import offsets_of
from gpuledger.sources.prometheus.remote_read.messages import (
    ChunkedSeries,
    Matcher,
    Query,
    encode_request,
    parse_stream,
)
from gpuledger.sources.prometheus.remote_read.xor_chunks import decode_chunks
from gpuledger.sources.prometheus.selectors import escaped
from gpuledger.sources.samples import Labels, Samples

# Chunks can hold a sample in two bits, so the limit on a reply's bytes is no limit on memory.
MAX_REPLY_SAMPLES = 20_000_000
# Prometheus ends a series with this NaN. The query API leaves it out, and keeps every other NaN.
_STALENESS_MARKER_BITS = 0x7FF0000000000002


@dataclass(frozen=True)
class RemoteReader:
    """What has to be known about a server to read it by remote read."""

    external_labels: frozenset[str]
    """The names of the labels that the server adds. Only names are used, since replicas differ in the values."""
    stored_external_labels: frozenset[str]
    """Those of them that some series also have of their own."""
    end_mark: Labels
    """The labels of a series that has a sample in `end_mark_interval`, as the query API gives them."""
    end_mark_interval: tuple[int, int]

    def encode_request(self, matchers: Sequence[Matcher], start_ms: int, end_ms: int) -> bytes:
        matchers = [self._protect(matcher) for matcher in matchers]
        queries = [Query([*matchers, *self._lack_only(added)], start_ms, end_ms) for added in self._added_labels()]
        end_mark = [self._protect(Matcher(label, "=", value)) for label, value in self.end_mark.items()]
        return encode_request([*queries, Query(end_mark, *self.end_mark_interval)])

    def parse_reply(self, body: bytes) -> Samples:
        """Returns the samples of the reply to `encode_request`, or raises ValueError unless the reply is whole."""
        added_labels = self._added_labels()
        *answers, end_marks = parse_stream(body, len(added_labels) + 1)
        _remove_labels(end_marks, self.external_labels - set(self.end_mark))
        if not any(series.labels == self.end_mark for series in end_marks):
            raise ValueError("the stream ends early, or has labels that the query API does not give")
        for answer, added in zip(answers, added_labels, strict=True):
            _remove_labels(answer, added)
        return decode_series([series for answer in answers for series in answer])

    def _added_labels(self) -> list[frozenset[str]]:
        """Returns, for each query of a read, the external labels that its series do not have of their own.

        A reply does not say which labels were added, so each combination needs a query. Most servers need only one.
        """
        choices = product(*((frozenset(), {label}) for label in sorted(self.stored_external_labels)))
        return [self.external_labels.difference(*own) for own in choices]

    def _lack_only(self, added: frozenset[str]) -> list[Matcher]:
        return [Matcher(label, "=" if label in added else "!=", "") for label in sorted(self.stored_external_labels)]

    def _protect(self, matcher: Matcher) -> Matcher:
        """Makes an equality on an external label a pattern, which the server does not rewrite to match other series."""
        if matcher.operator == "=" and matcher.label in self.external_labels:
            return Matcher(matcher.label, "=~", escaped(matcher.value))
        return matcher


def _remove_labels(answer: Sequence[ChunkedSeries], names: frozenset[str]) -> None:
    for name in names:
        for series in answer:
            series.labels.pop(name, None)


def decode_series(found: Sequence[ChunkedSeries]) -> Samples:
    """Decodes the chunks of series, which may overlap and be in any order."""
    chunks = [chunk for series in found for chunk in series.chunks]
    chunk_offsets, times_ms, values = decode_chunks(chunks, MAX_REPLY_SAMPLES)
    labels = [series.labels for series in found]
    offsets = chunk_offsets[offsets_of([len(series.chunks) for series in found])]
    is_sample = values.view(np.uint64) != _STALENESS_MARKER_BITS
    if Samples.are_in_order(offsets, times_ms):
        return Samples(labels, offsets, times_ms, values).only(is_sample)
    series_index = np.repeat(np.arange(len(labels)), np.diff(offsets))
    return Samples.grouped(labels, series_index[is_sample], times_ms[is_sample], values[is_sample])
