"""Parses single values of sacct's. The text of each parser's ValueError finishes a sentence about the value."""

import re
from contextlib import suppress

from gpuledger.core import hostlist
from gpuledger.core.times import DAY_MS, HOUR_MS, MINUTE_MS, SECOND_MS
from gpuledger.model.runs import gres_text
from gpuledger.sources.run_options import MAX_GPUS

GPU_KINDS = ("gpu", "shard", "mps")
# A long array range is cut short with dots, and then has no closing bracket in some versions.
JOB_ID = r"[0-9]+(?:_[0-9]+|_\[[0-9a-fA-Fx,:%.-]+\]?|\+[0-9]+)?"
NO_VALUE = frozenset({"", "unknown", "none", "n/a", "invalid", "(null)"})

MOST_GPU_TYPES = 100
# Slurm counts a hundred of mps to a GPU, and may count more shards.
_MOST_UNITS = {"gpu": MAX_GPUS, "shard": 1000 * MAX_GPUS, "mps": 1000 * MAX_GPUS}
_NO_LIMIT = NO_VALUE | {"unlimited", "partition_limit", "infinite"}
# Slurm's 32-bit marks for "not set" and "infinite" start here.
_UNSET = 2**32 - 2
_DURATION = re.compile(r"(?:(?:(\d{1,5})-)?(\d{1,6}):)?(\d\d?):(\d\d)(?:\.\d+)?", re.ASCII)
_COUNT = re.compile(r"(\d{1,12}(?:\.\d+)?)([KMG]?)", re.ASCII | re.IGNORECASE)
_BILLING = re.compile(r"(?:^|,)\s*billing=([^,\s]*)", re.IGNORECASE)
_TASKS = re.compile(r"(\d{1,10})(?:-(\d{1,10})(?::([1-9]\d{0,9}))?)?")
# Some old versions print the number of the gres plugin instead of its name.
_GPU_PLUGIN_ID = "7696487"


def duration_ms(text: str) -> int | None:
    if text.lower() in _NO_LIMIT:
        return None
    match = _DURATION.fullmatch(text)
    if not match:
        raise ValueError("is not a duration such as 1-02:30:00")
    days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
    return days * DAY_MS + hours * HOUR_MS + minutes * MINUTE_MS + seconds * SECOND_MS


def seconds_ms(text: str) -> int | None:
    return _whole_ms(text, SECOND_MS, "seconds")


def minutes_ms(text: str) -> int | None:
    return _whole_ms(text, MINUTE_MS, "minutes")


def _whole_ms(text: str, unit_ms: int, unit: str) -> int | None:
    if text.lower() in _NO_LIMIT:
        return None
    if not (text.isascii() and text.isdigit() and len(text) <= 10):
        raise ValueError(f"is not a whole number of {unit}")
    return int(text) * unit_ms if int(text) < _UNSET else None


def state(text: str) -> str:
    match = re.fullmatch(r"([A-Z_]*)\+?(?: BY \S+)?", text.upper())
    if not match:
        raise ValueError("is not a job state such as COMPLETED")
    return match[1]


def node_count(text: str) -> int:
    if text.lower() in NO_VALUE or text.lower() == "none assigned":
        return 0
    try:
        return hostlist.count(text)
    except ValueError:
        most, longest = hostlist.MOST_HOSTS, hostlist.LONGEST_NAME
        raise ValueError(
            f"is not a list of at most {most:,} hosts of {longest} characters, such as gpu[01-32]"
        ) from None


def tasks(job: str) -> int:
    """Returns how many jobs an id such as 12_[4-9%2] stands for. If sacct cut the range short, those shown count."""
    ranges = job.partition("[")[2].rstrip("]").partition("%")[0]
    if ranges.startswith("0x"):
        with suppress(ValueError):
            return max(1, int(ranges, 16).bit_count())
    found = filter(None, map(_TASKS.fullmatch, ranges.split(",")))
    return max(1, sum(len(range(int(one[1]), int(one[2] or one[1]) + 1, int(one[3] or 1))) for one in found))


def tres(text: str) -> str:
    """Returns the GPUs in a list such as `cpu=8,gres/gpu:a100=4,gres/gpu=4`, in the form of `gres_text`."""
    if text.lower() in NO_VALUE:
        return ""
    if text.endswith("+"):
        raise ValueError("is cut short (run sacct with --parsable2)")
    counts: dict[tuple[str, str], float] = {}
    for entry in text.split(","):
        name, _, count = entry.strip().partition("=")
        if not name or not count:
            raise ValueError("is not a list such as cpu=8,gres/gpu=4")
        kind, _, model = name.partition(":")
        if kind.lower().startswith("gres/") and kind[5:].lower() in GPU_KINDS:
            number = _device_count(count)
            if counts.setdefault((kind[5:].lower(), model), number) != number:
                raise ValueError(f"has two counts for {name[:60]}")
    # The untyped entry is the total, so only what no type accounts for is left of it.
    for kind in {kind for kind, model in counts if not model}:
        typed = sum(count for (other, model), count in counts.items() if other == kind and model)
        counts[kind, ""] = max(0.0, counts[kind, ""] - typed)
    return gres_text(_within_limits(counts))


def billing(text: str) -> int | None:
    """Returns the `billing` count in a list such as `billing=28,cpu=8,node=1`, or None if the list does not give it."""
    if found := _BILLING.search(text):
        # A count with a suffix has been rounded, and a huge one is Slurm's mark for "not set".
        return int(found[1]) if re.fullmatch(r"[0-9]{1,10}", found[1]) and int(found[1]) < _UNSET else None
    # Slurm leaves out every count that is 0. A list without CPUs and nodes is not whole, and so says nothing.
    return 0 if {"cpu", "node"} <= {entry.partition("=")[0].strip() for entry in text.split(",")} else None


def gres_counts(text: str) -> dict[tuple[str, str], float]:
    """Parses a list such as `gpu:v100:2(S:0-1),mps:200`, which sinfo and the AllocGRES of Slurm before 20.11 give."""
    counts: dict[tuple[str, str], float] = {}
    for entry in re.sub(r"\([^()]*\)", "", text).split(","):
        kind, *rest = entry.strip().split(":")
        rest = [part for part in rest if part != "no_consume"]
        kind = "gpu" if kind == _GPU_PLUGIN_ID else kind.lower()
        if kind in GPU_KINDS:
            count = _device_count(rest.pop()) if len(rest) > 1 or (rest and _COUNT.fullmatch(rest[0])) else 1
            key = kind, ":".join(rest)
            counts[key] = counts.get(key, 0) + count
    return _within_limits(counts)


def old_gres(text: str) -> str:
    return gres_text(gres_counts(text))


def _device_count(text: str) -> float:
    if not (match := _COUNT.fullmatch(text)):
        raise ValueError(f"has {text[:20]!r} for a number of GPUs")
    return float(match[1]) * (1 << 10 * " KMG".index(match[2].upper() or " "))


def _within_limits(counts: dict[tuple[str, str], float]) -> dict[tuple[str, str], float]:
    if len(counts) > MOST_GPU_TYPES:
        raise ValueError(f"has over {MOST_GPU_TYPES} types of GPU")
    for kind, most in _MOST_UNITS.items():
        if sum(count for (own, _), count in counts.items() if own == kind) > most:
            raise ValueError(f"has over {most:,} for a number of GPUs")
    return counts
