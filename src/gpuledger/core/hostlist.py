"""Expands Slurm's host lists, such as `gpu[01-03,7],login`, and compresses names into them."""

import re
from collections.abc import Iterable
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import lru_cache
from itertools import groupby, product

MOST_HOSTS = 200_000
# This limits all the lists of one file together. A node may be in several, for other dates or other GPUs.
MOST_HOSTS_A_FILE = 2_000_000
LONGEST_NAME = 255
_NAME = re.compile(r"(?:[^\[\],\s]++|\[[0-9,-]++\])++")
_RANGE = re.compile(r"(\d{1,12})(?:-(\d{1,12}))?")
_CACHE_BYTES, _BYTES_PER_STRING = 128 * 2**20, 64

# The ranges in one pair of brackets, each with the width to which its numbers are padded.
_Ranges = list[tuple[range, int]]


class _Expansions(dict[str, tuple[str, ...]]):
    """A cache of expanded lists. It is bounded by size in memory, since a short list may name very many hosts."""

    _bytes = 0

    def __missing__(self, hostlist: str) -> tuple[str, ...]:
        names: list[str] = []
        for parts, ranges in _parse(hostlist)[0]:
            choices = [[part] for part in parts]
            choices[1::2] = [[f"{n:0{width}}" for numbers, width in bracket for n in numbers] for bracket in ranges]
            names += map("".join, product(*choices))
        if self._bytes > _CACHE_BYTES:
            self.clear()
            self._bytes = 0
        self._bytes += len(hostlist) + sum(map(len, names)) + _BYTES_PER_STRING * (len(names) + 3)
        hosts = self[hostlist] = tuple(dict.fromkeys(names))
        return hosts


_EXPANSIONS = _Expansions()


def expand(hostlist: str) -> tuple[str, ...]:
    """Returns the names in a host list, each once. It raises ValueError, with the cause, for an invalid list."""
    return _EXPANSIONS[hostlist]


def count(hostlist: str) -> int:
    """Counts the names in a host list without expanding it, so a repeated name counts again.

    It raises as `expand` does.
    """
    return _parse(hostlist)[1]


def too_many(hostlists: Iterable[str]) -> bool:
    """Returns whether the lists of one file together pass their limit. An invalid list is not counted."""
    total = 0
    for hostlist in hostlists:
        with suppress(ValueError):
            total += count(hostlist)
    return total > MOST_HOSTS_A_FILE


def compress(hosts: Iterable[str]) -> str:
    """Returns a host list that names these hosts."""
    numbered: dict[tuple[str, int], list[int]] = {}
    plain = []
    for host in sorted(set(hosts)):
        if match := re.fullmatch(r"(.*?)([0-9]{1,12})", host):
            numbered.setdefault((match[1], len(match[2])), []).append(int(match[2]))
        else:
            plain.append(host)
    for (prefix, width), numbers in numbered.items():
        # Consecutive numbers all differ from their positions by the same amount.
        runs = [[n for _, n in run] for _, run in groupby(enumerate(numbers), lambda item: item[1] - item[0])]
        ranges_text = ",".join("-".join(f"{n:0{width}}" for n in sorted({run[0], run[-1]})) for run in runs)
        plain.append(f"{prefix}[{ranges_text}]" if len(numbers) > 1 else prefix + ranges_text)
    return ",".join(sorted(plain))


def short_name(name: str) -> str:
    """Returns a node's name in lower case and without its domain, which is what sources agree on.

    An IP address stays.
    """
    first = name.partition(".")[0].lower()
    return name if first.isdecimal() else first


def is_host_list(pattern: str) -> bool:
    """Tells a host list from a glob. As a glob, `gpu[01-32]` would match `gpu2` and not `gpu01`, which nobody means."""
    return bool(re.search(r"\[[\d,-]*(\d\d|,)[\d,-]*\]", pattern)) and not re.search(r"[*?]", pattern)


def node_fits(node: str, pattern: str) -> bool:
    """Tells whether a node's name fits a glob, or is in a host list."""
    listed = _short_names_in(pattern)
    return fnmatchcase(node, pattern) if listed is None else short_name(node) in listed


@lru_cache(maxsize=1024)
def _short_names_in(pattern: str) -> frozenset[str] | None:
    """Returns None if the pattern is not a valid host list."""
    with suppress(ValueError):
        return frozenset(map(short_name, expand(pattern))) if is_host_list(pattern) else None
    return None


def _parse(hostlist: str) -> tuple[list[tuple[list[str], list[_Ranges]]], int]:
    """Returns the parsed names of a host list, and the number of hosts.

    A parsed name has its parts, in which plain text and the contents of brackets alternate, and the ranges of each
    bracket.
    """
    if _NAME.sub("", hostlist).strip(", \t"):
        raise ValueError(f"{hostlist[:60]!r} is not a host list such as gpu[01-32]")
    names, total = [], 0
    for name in _NAME.findall(hostlist):
        parts = name.replace("]", "[").split("[")
        ranges = [_parse_ranges(part) for part in parts[1::2]]
        length, hosts = sum(map(len, parts[::2])), 1
        for bracket in ranges:
            length += max(max(width, len(str(numbers[-1]))) for numbers, width in bracket)
            hosts = min(hosts * sum(len(numbers) for numbers, _ in bracket), MOST_HOSTS + 1)
        if (total := total + hosts) > MOST_HOSTS:
            raise ValueError(f"{hostlist[:60]!r} names over {MOST_HOSTS:,} hosts")
        if length > LONGEST_NAME:
            raise ValueError(f"{hostlist[:60]!r} has a name of over {LONGEST_NAME} characters")
        names.append((parts, ranges))
    return names, total


def _parse_ranges(text: str) -> _Ranges:
    ranges = []
    for part in text.split(","):
        match = _RANGE.fullmatch(part)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise ValueError(f"[{text[:60]}] is not a list of rising ranges such as [01-32,40]")
        ranges.append((range(int(match[1]), int(match[2] or match[1]) + 1), len(match[1])))
    return ranges
