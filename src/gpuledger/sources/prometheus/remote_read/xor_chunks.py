"""Decodes Prometheus' XOR chunks. A chunk that is not whole raises ValueError, and never gives made-up samples.

A chunk holds its number of samples, its first time and value, and the step to its second time. After that, a sample
is two codes of varying length: one for how the step changed, and one for which bits of the value changed.

The codes of one chunk can only be read in turn. So thousands of chunks are read side by side, and each NumPy
operation advances them all. Only the changes are noted, and running sums then turn them into samples.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpuledger.model.readings import Floats, Ints, Mask, gather_groups, offsets_of

Words = NDArray[np.uint64]

# The arrays of this many chunks stay in the processor's cache.
_CHUNKS_AT_ONCE = 8192
_COUNT_BYTES = 2
_LONGEST_VARINT_BYTES = 10
# A time code's first four bits give the length of its prefix, and of the number that follows the prefix.
_TIME_PREFIX_BITS = np.array([1] * 8 + [2] * 4 + [3] * 2 + [4, 4], np.uint64)
_TIME_NUMBER_BITS = np.array([0] * 8 + [14] * 4 + [17] * 2 + [20, 64], np.uint64)
# A sample with the same step and value as the last is two zero bits.
# This table gives how many such samples any 16 bits begin with.
_REPEATS_IN_16_BITS = (16 - np.frexp(np.arange(2**16))[1].astype(np.int64)) // 2


class Decoded(NamedTuple):
    """The samples of some chunks. Chunk `i` has those at `offsets[i]:offsets[i + 1]`."""

    offsets: Ints
    times_ms: Ints
    values: Floats


def decode_chunks(chunks: Sequence[bytes], most_samples: int) -> Decoded:
    # Series of one target often have the very same chunks, above all those of kube-state-metrics.
    numbers: dict[bytes, int] = {}
    number_of_chunk = np.array([numbers.setdefault(chunk, len(numbers)) for chunk in chunks], np.int64)
    distinct = list(numbers)
    headers = b"".join([chunk[:_COUNT_BYTES] for chunk in distinct])
    if len(headers) < _COUNT_BYTES * len(distinct):
        raise ValueError("a chunk has no header")
    counts = np.frombuffer(headers, ">u2").astype(np.int64)
    if counts[number_of_chunk].sum() > most_samples:
        raise ValueError(f"the chunks have over {most_samples:,} samples")
    bounds = offsets_of(counts)
    times_ms, value_bits = np.zeros(bounds[-1], np.int64), np.zeros(bounds[-1], np.uint64)
    for first in range(0, len(distinct), _CHUNKS_AT_ONCE):
        stop = min(first + _CHUNKS_AT_ONCE, len(distinct))
        own = slice(bounds[first], bounds[stop])
        _Decoder(distinct[first:stop], counts[first:stop], times_ms[own], value_bits[own]).decode()
    offsets, index = gather_groups(number_of_chunk, bounds)
    return Decoded(offsets, times_ms.take(index), value_bits.take(index).view(np.float64))


@dataclass
class _Cursors:
    """The place that has been reached in each chunk that still has samples to read."""

    bit: Words
    end_bit: Words
    sample: Ints
    """The index of the chunk's next sample among those of all chunks."""
    last_sample: Ints
    changed_bits: Words
    """The length of the run of bits in which the values change. A value code may set a new run."""
    trailing_bits: Words
    """The number of bits after that run."""

    def keep(self, wanted: Mask) -> None:
        for field in fields(self):
            setattr(self, field.name, getattr(self, field.name)[wanted])


class _Decoder:
    """Decodes one batch of chunks into two arrays, which must be filled with zeros."""

    def __init__(self, chunks: Sequence[bytes], counts: Ints, times_ms: Ints, value_bits: Words) -> None:
        self._times_ms, self._value_bits = times_ms, value_bits
        stream = b"".join([*chunks, bytes(16)])
        self._words = np.frombuffer(stream, ">u8", len(stream) // 8).astype(np.uint64)
        edges, offsets = offsets_of([len(chunk) for chunk in chunks]).astype(np.uint64), offsets_of(counts)
        self._at = _Cursors(
            bit=8 * (edges[:-1] + _COUNT_BYTES),
            end_bit=8 * edges[1:],
            sample=offsets[:-1].copy(),
            last_sample=offsets[1:] - 1,
            changed_bits=np.full(len(chunks), 64, np.uint64),
            trailing_bits=np.zeros(len(chunks), np.uint64),
        )
        self._firsts = offsets[:-1][counts > 0]

    def decode(self) -> None:
        at = self._at
        at.keep(at.sample <= at.last_sample)
        zigzag = self._read_varints()
        first_times_ms = (zigzag >> 1).view(np.int64) ^ -(zigzag & 1).view(np.int64)
        self._value_bits[at.sample] = self._peek(at.bit)
        at.bit += 64
        self._finish_sample()
        self._times_ms[at.sample] = self._read_varints().view(np.int64)
        self._read_value_codes(self._peek(at.bit))
        while self._finish_sample():
            # One word has room for the repeats, an unchanged step and the start of a value code.
            upcoming = self._peek(at.bit)
            self._skip_repeats(upcoming)
            self._read_time_codes(upcoming)
            self._read_value_codes(upcoming)
        self._sum_changes(first_times_ms)

    def _finish_sample(self) -> bool:
        """Moves on to the next sample, and tells whether any chunk has one."""
        at = self._at
        if (at.bit > at.end_bit).any():
            raise ValueError("a chunk ends before its last sample")
        at.sample += 1
        if not (goes_on := at.sample <= at.last_sample).all():
            at.keep(goes_on)
        return len(at.sample) > 0

    def _advance(self, upcoming: Words, bits: Words | np.uint64) -> None:
        self._at.bit += bits
        upcoming <<= bits

    def _skip_repeats(self, upcoming: Words) -> None:
        at = self._at
        repeats = _REPEATS_IN_16_BITS.take((upcoming >> 48).view(np.int64))
        np.minimum(repeats, at.last_sample - at.sample, out=repeats)
        at.sample += repeats
        self._advance(upcoming, 2 * repeats.view(np.uint64))

    def _read_time_codes(self, upcoming: Words) -> None:
        """Reads `0` for the same step, which nearly every sample has, or else a prefix and the change of step."""
        at = self._at
        changed = np.flatnonzero(upcoming.view(np.int64) < 0)
        prefixes = (upcoming[changed] >> 60).view(np.int64)
        self._advance(upcoming, np.uint64(1))
        if len(changed):
            start = at.bit[changed] + _TIME_PREFIX_BITS.take(prefixes) - 1
            length = _TIME_NUMBER_BITS.take(prefixes)
            numbers = self._peek(start) >> (64 - length)
            # The numbers above the middle of their range are negative. For 64 bits, the shift gives 0, as it should.
            size = np.uint64(1) << length
            numbers -= size * (numbers > size >> 1)
            self._times_ms[at.sample[changed]] = numbers.view(np.int64)
            at.bit[changed] = start + length
            upcoming[changed] = self._peek(start + length)

    def _read_value_codes(self, code: Words) -> None:
        """Reads `0` for the same value, `10` and the changed bits, or `11`, a new run of bits, and the changed bits."""
        at = self._at
        has_changed = code >> 63
        at.bit += has_changed + 1
        if len(new_run := np.flatnonzero(code >> 62 == 3)):
            run = code[new_run]
            # Five bits give the bits before the run, and six give its length, where 0 stands for 64.
            leading, length = (run >> 57) & 31, (((run >> 51) - 1) & 63) + 1
            if (leading + length > 64).any():
                raise ValueError("a chunk has a value of over 64 bits")
            at.changed_bits[new_run], at.trailing_bits[new_run] = length, 64 - leading - length
            at.bit[new_run] += 11
        length = at.changed_bits * has_changed
        self._value_bits[at.sample] = self._peek(at.bit) >> (64 - length) << at.trailing_bits
        at.bit += length

    def _read_varints(self) -> Words:
        at = self._at
        numbers, goes_on = np.zeros(len(at.bit), np.uint64), np.ones(len(at.bit), np.uint64)
        for shift in range(0, 7 * _LONGEST_VARINT_BYTES, 7):
            byte = (self._peek(at.bit) >> 56) * goes_on
            numbers |= (byte & 127) << shift
            at.bit += 8 * goes_on
            goes_on[:] = byte >> 7
            if not goes_on.any():
                return numbers
        raise ValueError("a chunk has a time of over 64 bits")

    def _peek(self, bit: Words) -> Words:
        """Returns the 64 bits that begin at each of the given places."""
        index, shift = (bit >> 6).view(np.int64), bit & 63
        words: Words = self._words.take(index, mode="clip")
        words <<= shift
        words |= self._words[1:].take(index, mode="clip") >> (64 - shift)
        return words

    def _sum_changes(self, first_times_ms: Ints) -> None:
        """Turns the changes into samples. Each chunk's first entry undoes the chunk before it, so one pass does all."""
        if not len(firsts := self._firsts):
            return
        times_ms, value_bits = self._times_ms, self._value_bits
        times_ms[firsts[1:]] -= np.add.reduceat(times_ms, firsts)[:-1]
        np.cumsum(times_ms, out=times_ms)
        times_ms[firsts] = first_times_ms
        times_ms[firsts[1:]] -= np.add.reduceat(times_ms, firsts)[:-1]
        np.cumsum(times_ms, out=times_ms)
        value_bits[firsts[1:]] ^= np.bitwise_xor.reduceat(value_bits, firsts)[:-1]
        np.bitwise_xor.accumulate(value_bits, out=value_bits)
