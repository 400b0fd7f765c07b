"""Scheduler records in columns: the form in which sources, the ledger and metering pass Slurm runs and table rows."""

import re
from collections.abc import Mapping
from enum import IntFlag
from functools import lru_cache

import msgspec
import pyarrow as pa

# These columns are stored: they may only be added to. Text is "" where there is none, and a time is null.
RUN_SCHEMA = pa.schema(
    [
        # "" for Slurm; otherwise the name of the job table.
        ("table", pa.string()),
        # The id as users know it: 12, 12_3, 12_[4-9], 12+1.
        ("job", pa.string()),
        # JobIDRaw where there is one, and otherwise `job` again.
        ("raw_id", pa.string()),
        ("submitted_ms", pa.int64()),
        # When the job began to wait: null while it is held, and the time of submission if the source has no other.
        ("eligible_ms", pa.int64()),
        # This is null if the job has not started.
        ("start_ms", pa.int64()),
        # Until when the run has held its GPUs. For a job that never started, when it left the queue, or null.
        ("end_ms", pa.int64()),
        ("finished", pa.bool_()),
        ("time_limit_ms", pa.int64()),
        # One word, as Slurm spells it: COMPLETED, CANCELLED, PENDING.
        ("state", pa.string()),
        ("user", pa.string()),
        ("account", pa.string()),
        # The team that a job table names.
        ("team", pa.string()),
        ("partition", pa.string()),
        ("qos", pa.string()),
        ("reservation", pa.string()),
        # A Slurm host list.
        ("nodes", pa.string()),
        # The GPUs that the job was given, or else those that it asks for, as `gres_text` writes them.
        ("gres", pa.string()),
        # How many jobs the record stands for: more than 1 for the waiting rest of an array.
        ("tasks", pa.int64()),
        # The utilization that a job table gives, as a ratio x 10,000, or null.
        ("utilization", pa.int64()),
        # Files of format 1 lack the columns from here on, and `with_all_columns` fills them in.
        # For how long the run was suspended, which `end_ms` leaves out.
        ("suspended_ms", pa.int64()),
        # The bits of `RunDoubt`, or null.
        ("doubts", pa.int64()),
        # The period that was given for a job table. The table replaces no stored row outside that period.
        ("listed_from_ms", pa.int64()),
        ("listed_until_ms", pa.int64()),
        # These, and `reservation`, are null where the source does not have the column.
        ("job_name", pa.string()),
        ("wckey", pa.string()),
        # The `billing` count of the run's AllocTRES, over all its nodes.
        ("billing", pa.int64()),
    ]
)

# A record that lacks one of these is no correction of it, so another record of the run supplies it.
OPTIONAL_COLUMNS = ("reservation", "job_name", "wckey", "billing")


class RunDoubt(IntFlag):
    """What a record leaves in doubt. It is stored with the record, so it goes when a better record takes its place."""

    # The GPUs are those that the job asked for, since the source does not say which it got.
    REQUESTED_ONLY = 1
    # The record lists no resources at all, neither those that the job got nor those that it asked for.
    NO_RESOURCES = 2
    # A table's row has no end, and no state that says that the job was still running.
    NO_END = 4
    # The record went on into what was then the future, and was cut. Its time limit is the length that it claimed.
    CUT_AT_NOW = 8
    # A table's header says percent, and its values look like ratios.
    AMBIGUOUS_SCALE = 16
    # Another run of the job is this one in another time zone. Only current records have this bit, and never evidence.
    IN_TWO_ZONES = 32
    # The record is from a file of format 1, which does not say whether its source told which GPUs the job got.
    NOT_RECORDED = 64
    # The run ended over a day past its time limit, as one does that Slurm lost and closed much later.
    PAST_LIMIT = 128
    # The run starts while a run of its job from another ingest goes on. This bit too is only on current records.
    OVERLAPS = 256
    # The run was suspended, and Slurm does not say when.
    SUSPENDED = 512


def with_all_columns(runs: pa.Table) -> pa.Table:
    """Adds the columns that an older file lacks, each in its place."""
    for position, column in enumerate(RUN_SCHEMA):
        if column.name not in runs.column_names:
            value = RunDoubt.NOT_RECORDED.value if column.name == "doubts" else None
            runs = runs.add_column(position, column, pa.repeat(pa.scalar(value, column.type), len(runs)))
    return runs


def with_values(runs: pa.Table, **columns: object) -> pa.Table:
    """Returns the runs with other values in some columns."""
    for name, values in columns.items():
        position = runs.schema.get_field_index(name)
        is_arrow = isinstance(values, pa.Array | pa.ChunkedArray)
        runs = runs.set_column(position, name, values if is_arrow else pa.array(values, runs.schema[position].type))
    return runs


# The A10G and the T4G are whole cards, whose memory may follow their name.
_PROFILE = re.compile(
    r"[_.-]?(?:mig[_.-])?(?:\d{1,9}c\.)?(?<!\d)(?!(?<=a)10g|(?<=t)4g)(\d{1,9}g)[._-]?(\d{1,9}gb)\S*", re.IGNORECASE
)
# After the name of a card that has no MIG, as in gtx1060_3g, such an ending is its memory.
_NAMES_A_SLICE = re.compile(r"(?<![a-z])mig(?![a-z])|(^|([abh][1-8]00|a30)(.*[_.-])?)[1-4]g(?![a-z])", re.IGNORECASE)

# A kind ("gpu", "shard" or "mps"), a type or model ("" if untyped), and a count over all nodes.
Gres = tuple[str, str, float]


def gres_text(counts: Mapping[tuple[str, str], float]) -> str:
    """Returns the `gres` column's text for counts by kind and type, or "" if there are none.

    The counts must have each device only once.
    """
    entries = sorted((kind, name, float(count)) for (kind, name), count in counts.items() if count)
    return msgspec.json.encode(entries).decode() if entries else ""


@lru_cache(maxsize=65536)
def gres_in(text: str) -> tuple[Gres, ...]:
    """Parses the text of the `gres` column."""
    return msgspec.json.decode(text, type=tuple[Gres, ...]) if text else ()


def profile_of(gres_type: str) -> str:
    """Returns the MIG profile in a type such as `a100_1g.10gb`, or "" if the type has none."""
    match = _PROFILE.search(gres_type)
    return f"{match[1]}.{match[2]}".lower() if match else ""


def is_unsized_slice(gres_type: str) -> bool:
    """Tells whether a type names a MIG slice without its whole profile, as `a100_3g` and `a100-mig` do."""
    return not profile_of(gres_type) and bool(_NAMES_A_SLICE.search(gres_type))


def without_profile(gres_type: str) -> str:
    return _PROFILE.sub("", gres_type)
