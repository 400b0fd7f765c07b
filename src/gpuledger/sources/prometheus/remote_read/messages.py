"""The requests and streamed replies of remote read. A reply that is damaged in any way raises ValueError."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import google_crc32c
import pyarrow as pa
from google.protobuf.message import DecodeError

from gpuledger.core.protobuf import MessageTable, define_messages
from gpuledger.sources.samples import Labels

REQUEST_HEADERS = {
    "Content-Encoding": "snappy",
    "Content-Type": "application/x-protobuf",
    "X-Prometheus-Remote-Read-Version": "0.1.0",
}
STREAM_CONTENT_TYPE = "application/x-streamed-protobuf"
_STREAMED_XOR_CHUNKS = 1
_XOR_ENCODING = 1
_OPERATORS = ("=", "!=", "=~", "!~")
_CHECKSUM_BYTES = 4
_MOST_CACHED_LABELS = 2**16
# These are the fields that we use of Prometheus' `prompb` messages.
# A series' labels stay bytes, since the same few come again and again, and need only be decoded once.
_MESSAGES: MessageTable = {
    "Matcher": {"operator": (1, "int32"), "label": (2, "string"), "value": (3, "string")},
    "Query": {"first_ms": (1, "int64"), "last_ms": (2, "int64"), "matchers": (3, ["Matcher"])},
    "Request": {"queries": (1, ["Query"]), "accepted_types": (2, ["int32"])},
    "Label": {"name": (1, "string"), "value": (2, "string")},
    "Chunk": {"encoding": (3, "int32"), "data": (4, "bytes")},
    "Series": {"labels": (1, ["bytes"]), "chunks": (2, ["Chunk"])},
    "Frame": {"series": (1, ["Series"]), "query_index": (2, "int64")},
}


class Matcher(NamedTuple):
    label: str
    operator: str
    value: str


class Query(NamedTuple):
    """A request for the samples in [start, end) of the series that all matchers fit."""

    matchers: Sequence[Matcher]
    start_ms: int
    end_ms: int


class ChunkedSeries(NamedTuple):
    labels: Labels
    chunks: list[bytes]


CLASSES = define_messages(_MESSAGES)


def encode_request(queries: Sequence[Query]) -> bytes:
    request = CLASSES["Request"](accepted_types=[_STREAMED_XOR_CHUNKS])
    for matchers, start_ms, end_ms in queries:
        query = request.queries.add(first_ms=start_ms, last_ms=end_ms - 1)
        for label, operator, value in matchers:
            query.matchers.add(operator=_OPERATORS.index(operator), label=label, value=value)
    return bytes(pa.compress(request.SerializeToString(), "snappy", asbytes=True))


def parse_stream(body: bytes, query_count: int) -> list[list[ChunkedSeries]]:
    """Returns the series of each query. A series that was sent in several frames is joined."""
    answers: list[list[ChunkedSeries]] = [[] for _ in range(query_count)]
    last_index, parse_frame = 0, CLASSES["Frame"].FromString
    try:
        for frame in map(parse_frame, split_frames(body)):
            if not last_index <= (last_index := frame.query_index) < query_count:
                raise ValueError("the queries were not answered in turn")
            answer = answers[last_index]
            for series in frame.series:
                labels = dict(map(_parse_label, series.labels[:]))
                chunks = [chunk.data for chunk in series.chunks[:] if chunk.encoding == _XOR_ENCODING]
                if len(chunks) < len(series.chunks):
                    raise ValueError("a chunk has an encoding other than XOR")
                if answer and answer[-1].labels == labels:
                    answer[-1].chunks.extend(chunks)
                else:
                    answer.append(ChunkedSeries(labels, chunks))
    except DecodeError as error:
        raise ValueError(f"a frame is not a message of remote read: {error}") from None
    return answers


def split_frames(body: bytes) -> Iterator[bytes]:
    """Yields the message of each frame. A frame is a varint for its length, a CRC-32C and the message."""
    at = 0
    while at < len(body):
        length = 0
        for place, byte in enumerate(body[at : at + 5]):
            length |= (byte & 127) << 7 * place
            if byte < 128:
                break
        start = at + place + 1 + _CHECKSUM_BYTES
        at = start + length
        content = body[start:at]
        if at > len(body) or google_crc32c.value(content) != int.from_bytes(body[start - _CHECKSUM_BYTES : start]):
            raise ValueError("a frame is cut short, or has the wrong checksum")
        yield content


@lru_cache(_MOST_CACHED_LABELS)
def _parse_label(encoded: bytes) -> tuple[str, str]:
    label = CLASSES["Label"].FromString(encoded)
    return label.name, label.value
