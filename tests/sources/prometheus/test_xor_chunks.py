import os
import random
import struct
from itertools import accumulate, pairwise

import numpy as np
import pytest

from gpuledger.sources.prometheus.remote_read.messages import ChunkedSeries
from gpuledger.sources.prometheus.remote_read.reader import decode_series
from gpuledger.sources.prometheus.remote_read.xor_chunks import decode_chunks
from tests.sources.prometheus.chunks import decode, encode

ROUNDS = 20 * int(os.environ.get("PROPERTY_SEEDS", 30))
STALE, NAN = 0x7FF0000000000002, 0x7FF8000000000001
# The changes of step on both sides of each code's range.
EDGES = [sign * 2**power + nudge for power in (13, 16, 19, 40) for sign in (1, -1) for nudge in (-1, 0, 1)]


def bits_of(value):
    return int.from_bytes(struct.pack(">d", value))


def decoded(chunks):
    offsets, times_ms, values = decode_chunks(chunks, 10**7)
    samples = list(zip(times_ms.tolist(), values.view(np.uint64).tolist(), strict=True))
    return [samples[start:stop] for start, stop in pairwise(offsets.tolist())]


def random_samples(chance, longest):
    count, calm = chance.randrange(longest + 1), chance.random()
    changes = [0 if chance.random() < calm else chance.choice([1, -1, 3, *EDGES]) for _ in range(count)]
    times = accumulate(accumulate(changes, initial=2**50), initial=chance.choice([0, -5, 1_750_000_000_000]))
    values = [chance.getrandbits(64)]
    for _ in range(count):
        fresh = chance.choice(
            [chance.getrandbits(64), bits_of(chance.randrange(100)), values[-1] ^ 1, STALE, 2**63 + 1]
        )
        values.append(values[-1] if chance.random() < calm else fresh)
    return list(zip(times, values, strict=False))[:count]


def test_a_chunk_worked_out_on_paper():
    # Three samples, from time 1 (2 as a zigzag) with the value 1.0, and a step of 10.
    head = bytes([0, 3, 2]) + struct.pack(">d", 1.0) + bytes([10])
    # The same value. Then the same step, and a new run of one bit after twelve, which makes 1.5.
    codes = "0" + "0" + "11" + "01100" + "000001" + "1"
    assert decoded([head + int(codes, 2).to_bytes(2)]) == [[(1, bits_of(1)), (11, bits_of(1)), (21, bits_of(1.5))]]


def test_chunks_of_any_length_side_by_side_give_their_samples():
    chance = random.Random(1)
    series = [random_samples(chance, chance.choice([3, 3, 3, 3, 3, 3, 3, 3, 3, 130])) for _ in range(7000)]
    series += series[:50]
    assert decoded([encode(samples) for samples in series]) == series


def test_a_damaged_chunk_gives_what_a_plain_decoder_gives_or_is_refused():
    chance, refused = random.Random(2), 0
    neighbour = random_samples(random.Random(3), 9)
    for _ in range(ROUNDS):
        chunk = bytearray(encode(random_samples(chance, 12)))
        for _ in range(chance.randrange(1, 4)):
            chunk[chance.randrange(len(chunk))] ^= 1 << chance.randrange(8)
        chunk = bytes(chunk[: chance.choice([None, None, chance.randrange(len(chunk))])])
        try:
            expected = decode(chunk)
        except ValueError:
            refused += 1
            with pytest.raises(ValueError, match="a chunk"):
                decoded([chunk, encode(neighbour)])
        else:
            assert decoded([chunk, encode(neighbour)]) == [expected, neighbour], chunk
    assert ROUNDS / 5 < refused < ROUNDS * 4 / 5


def test_chunks_that_claim_too_many_samples_are_refused_before_they_are_decoded():
    with pytest.raises(ValueError, match="over 100,000 samples"):
        decode_chunks([b"\xff\xff"] * 2, 100_000)


def test_overlapping_chunks_are_merged_and_only_the_staleness_marker_is_dropped():
    late = [(30, bits_of(3)), (40, NAN), (50, STALE)]
    early = [(10, bits_of(1)), (30, bits_of(3)), (35, bits_of(4))]
    found = [
        ChunkedSeries({"a": "1"}, [encode(late), encode(early)]),
        ChunkedSeries({"a": "2"}, [encode([(10, STALE)])]),
        ChunkedSeries({"a": "3"}, []),
    ]
    [(labels, times_ms, values)] = decode_series(found)
    assert (labels, times_ms.tolist()) == ({"a": "1"}, [10, 30, 35, 40])
    np.testing.assert_array_equal(values, [1, 3, 4, np.nan])
