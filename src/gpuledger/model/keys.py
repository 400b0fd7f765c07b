"""The table of keys: everything that usage can be grouped by, filtered on, or matched by a rule in the settings.

The commands' help and checks, the rollups' columns, the settings' `match` and the usage page all read `KEYS`, so a key
is declared here and nowhere else.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache
from typing import Literal, NamedTuple, TypedDict

from gpuledger.model.hardware import label_key

LABEL_PREFIX = "label:"
ANNOTATION_PREFIX = "annotation:"
NAMESPACE_LABEL_PREFIX = "namespace_label:"
NODE_LABEL_PREFIX = "node_label:"

Command = Literal["report", "queue", "waste", "capacity"]
RuleKind = Literal["team", "rate", "budget"]


class Subject(Enum):
    """What a key describes. Free and unknown time has hardware and a time, but no holder."""

    HOLDER = auto()
    HARDWARE = auto()
    TIME = auto()


class Origin(Enum):
    """Where a key's value comes from."""

    COLUMN = auto()
    """The usage column of the same name, which metering writes."""
    WORKLOAD_RECORD = auto()
    """The catalog's record of the workload, as it was at the time of use."""
    DERIVED = auto()
    """Code of its own works the value out, from the key's `columns`, the time and the settings."""


class RollupGrain(Enum):
    """The sets of daily sums in a rollup. The values are stored in the rollups' `grain` column."""

    HOLDERS = "holders"
    WORKLOADS = "workloads"
    NODES = "nodes"


class PageChoice(NamedTuple):
    """A grouping that the usage page offers."""

    noun: str
    keys: str
    """The keys that tell the page's rows apart, written as for `--by`."""


@dataclass(frozen=True)
class Key:
    """One row of the table of keys."""

    name: str
    description: str
    subject: Subject = Subject.HOLDER
    origin: Origin = Origin.COLUMN
    reads: tuple[str, ...] = ()
    """The usage columns that a derived key is worked out from."""
    rollup: RollupGrain | None = None
    """The smallest grain that has the key's columns. With None, a query reads the hourly rows."""
    commands: tuple[Command, ...] = ("report", "queue", "waste")
    """The commands whose `--by` or `--where` accept the key."""
    rules: tuple[RuleKind, ...] = ()
    """The kinds of rule in the settings whose `match` may name the key."""
    page: PageChoice | None = None
    ignores_case: bool = False
    """Whether `--where` matches the key's values in any letter case."""

    @property
    def columns(self) -> tuple[str, ...]:
        """The usage columns that a query must group by to know the key's value."""
        if self.origin is Origin.COLUMN:
            return (self.name,)
        if self.origin is Origin.WORKLOAD_RECORD:
            return ("workload", "uid")
        return self.reads


_ALL_RULES: tuple[RuleKind, ...] = ("team", "rate", "budget")
_ALL_COMMANDS: tuple[Command, ...] = ("report", "queue", "waste", "capacity")

KEYS = (
    Key(
        "team",
        "Who pays. In a team rule, the team that a job table names.",
        origin=Origin.DERIVED,
        reads=("table_team",),
        rollup=RollupGrain.HOLDERS,
        rules=_ALL_RULES,
        page=PageChoice("team", "team"),
    ),
    Key(
        "department",
        "The department that the team was directly in. A condition or a `match` also fits those above it.",
        origin=Origin.DERIVED,
        rollup=RollupGrain.HOLDERS,
        rules=("rate", "budget"),
    ),
    Key(
        "department_path",
        "The team's department with all those above it, such as `science > physics`.",
        origin=Origin.DERIVED,
        rollup=RollupGrain.HOLDERS,
    ),
    Key(
        "cost_centre",
        "Where the cost is booked. Usage that is split over several counts in each by its percentage.",
        origin=Origin.DERIVED,
        rollup=RollupGrain.HOLDERS,
        commands=("report",),
        rules=("rate", "budget"),
    ),
    Key("namespace", "The pod's namespace.", rollup=RollupGrain.HOLDERS, rules=_ALL_RULES),
    Key(
        "workload",
        "The pod's name, or the job's id.",
        rollup=RollupGrain.WORKLOADS,
        page=PageChoice("workload", "cluster,namespace,workload,team"),
    ),
    Key(
        "uid", "The pod's uid, or a run's raw id and start.", rollup=RollupGrain.WORKLOADS, commands=("report", "waste")
    ),
    Key(
        "owner",
        "What the user submitted, such as `PyTorchJob/llama` or `Deployment/web`.",
        origin=Origin.WORKLOAD_RECORD,
        rollup=RollupGrain.WORKLOADS,
        rules=_ALL_RULES,
    ),
    Key(
        "state",
        "The workload's latest known state.",
        origin=Origin.WORKLOAD_RECORD,
        rollup=RollupGrain.WORKLOADS,
        rules=_ALL_RULES,
    ),
    Key(
        "priority_class",
        "The pod's priority class.",
        origin=Origin.WORKLOAD_RECORD,
        rollup=RollupGrain.WORKLOADS,
        rules=("rate", "budget"),
    ),
    Key(
        "cluster",
        "The cluster's name.",
        subject=Subject.HARDWARE,
        origin=Origin.DERIVED,
        reads=("cluster_id",),
        rollup=RollupGrain.HOLDERS,
        commands=_ALL_COMMANDS,
        rules=_ALL_RULES,
    ),
    Key(
        "node",
        "The node's name.",
        subject=Subject.HARDWARE,
        rollup=RollupGrain.NODES,
        rules=_ALL_RULES,
        page=PageChoice("node", "cluster,node"),
    ),
    Key(
        "rack",
        "The node's rack in the inventory.",
        subject=Subject.HARDWARE,
        origin=Origin.DERIVED,
        reads=("node",),
        rollup=RollupGrain.NODES,
        commands=("report", "waste"),
    ),
    Key("gpu", "The card's UUID.", subject=Subject.HARDWARE, commands=("report", "waste")),
    Key(
        "gpu_model",
        "The card's model.",
        subject=Subject.HARDWARE,
        rollup=RollupGrain.HOLDERS,
        commands=_ALL_COMMANDS,
        rules=("budget",),
        page=PageChoice("GPU model", "gpu_model"),
        ignores_case=True,
    ),
    Key(
        "user",
        "The job's user, or the pod's.",
        rollup=RollupGrain.WORKLOADS,
        rules=_ALL_RULES,
        page=PageChoice("user", "user"),
    ),
    Key("account", "The job's account.", rollup=RollupGrain.HOLDERS, rules=_ALL_RULES),
    Key(
        "parent_account",
        "The account above the job's, in Slurm's tree of accounts.",
        origin=Origin.DERIVED,
        reads=("account",),
        rollup=RollupGrain.HOLDERS,
        rules=_ALL_RULES,
    ),
    Key("partition", "The job's partition.", rollup=RollupGrain.HOLDERS, rules=_ALL_RULES),
    Key(
        "queue",
        "The pod's queue in Kueue, KAI, Run:ai or Volcano, or the job's partition.",
        origin=Origin.DERIVED,
        reads=("partition",),
        rollup=RollupGrain.WORKLOADS,
        rules=_ALL_RULES,
    ),
    Key("qos", "The job's quality of service.", rollup=RollupGrain.HOLDERS, rules=("rate", "budget")),
    Key("job_name", "The job's name.", origin=Origin.WORKLOAD_RECORD, rollup=RollupGrain.WORKLOADS, rules=_ALL_RULES),
    Key(
        "reservation",
        "The Slurm reservation that the job ran in.",
        origin=Origin.WORKLOAD_RECORD,
        rollup=RollupGrain.WORKLOADS,
        rules=_ALL_RULES,
    ),
    Key(
        "wckey",
        "The job's workload characterization key.",
        origin=Origin.WORKLOAD_RECORD,
        rollup=RollupGrain.WORKLOADS,
        rules=_ALL_RULES,
    ),
    Key(
        "slice_profile",
        "The slice's profile, such as `1g.10gb`. A whole card has none.",
        subject=Subject.HARDWARE,
        rollup=RollupGrain.HOLDERS,
        commands=("report", "waste"),
        rules=("rate", "budget"),
    ),
    Key("hour", "The hour, in the settings' zone.", subject=Subject.TIME, origin=Origin.DERIVED, commands=("report",)),
    Key(
        "day",
        "The day, in the settings' zone.",
        subject=Subject.TIME,
        origin=Origin.DERIVED,
        rollup=RollupGrain.HOLDERS,
        commands=("report", "queue"),
    ),
    Key(
        "month",
        "The month, in the settings' zone.",
        subject=Subject.TIME,
        origin=Origin.DERIVED,
        rollup=RollupGrain.HOLDERS,
        commands=("report", "queue"),
    ),
    Key(
        "size", "The range of the number of GPUs asked for, such as `2-4`.", origin=Origin.DERIVED, commands=("queue",)
    ),
)


class KeyValues(TypedDict, total=False):
    """The keys that a row of a result may have, for type checkers, which cannot read `KEYS`. Labels come on top."""

    team: str
    department: str | None
    department_path: str | None
    cost_centre: str | None
    namespace: str | None
    workload: str | None
    uid: str | None
    owner: str | None
    state: str | None
    priority_class: str | None
    cluster: str
    node: str | None
    rack: str | None
    gpu: str | None
    gpu_model: str | None
    user: str | None
    account: str | None
    parent_account: str | None
    partition: str | None
    queue: str | None
    qos: str | None
    job_name: str | None
    reservation: str | None
    wckey: str | None
    slice_profile: str | None
    hour: str
    day: str
    month: str
    size: str


# Each of these stands for all keys with its prefix. They are not in `KEYS`, because the names are the site's own.
PREFIXED_KEYS = {
    LABEL_PREFIX: Key(
        f"{LABEL_PREFIX}KEY",
        "A label of the pod, else of the exporter's series, else of the namespace.",
        origin=Origin.WORKLOAD_RECORD,
        rollup=RollupGrain.WORKLOADS,
        rules=_ALL_RULES,
    ),
    ANNOTATION_PREFIX: Key(
        f"{ANNOTATION_PREFIX}KEY",
        "An annotation of the pod, else of the namespace.",
        origin=Origin.WORKLOAD_RECORD,
        rollup=RollupGrain.WORKLOADS,
        rules=_ALL_RULES,
    ),
    NAMESPACE_LABEL_PREFIX: Key(
        f"{NAMESPACE_LABEL_PREFIX}KEY",
        "A label of the namespace, whatever the pod's own labels say.",
        origin=Origin.DERIVED,
        reads=("namespace",),
        rollup=RollupGrain.HOLDERS,
        rules=_ALL_RULES,
    ),
    NODE_LABEL_PREFIX: Key(
        f"{NODE_LABEL_PREFIX}KEY",
        "A label of the node.",
        subject=Subject.HARDWARE,
        origin=Origin.DERIVED,
        reads=("node",),
        rollup=RollupGrain.NODES,
        rules=_ALL_RULES,
    ),
}
PREFIXES = tuple(PREFIXED_KEYS)
_BY_NAME = {key.name: key for key in KEYS}


def key_named(name: str) -> Key:
    """Returns the table's row for a key that has already been checked."""
    return _BY_NAME.get(name) or PREFIXED_KEYS[name.partition(":")[0] + ":"]


def is_prefixed(name: str) -> bool:
    """Tells whether a name is a prefix such as `label:`, followed by the name of a label or an annotation."""
    return name.startswith(PREFIXES) and bool(name.partition(":")[2])


@lru_cache(maxsize=1024)
def stored_name(key: str) -> str:
    """Returns the name under which the label or annotation of a prefixed key is stored."""
    name = label_key(key.partition(":")[2])
    return ANNOTATION_PREFIX + name if key.startswith(ANNOTATION_PREFIX) else name


def suggest_prefixed(text: str) -> str | None:
    """Returns the key that a text such as `Node-Label/pool` was probably meant to be, if it looks like a label's."""
    match = re.fullmatch(r"(?i)(?:(node|namespace|pod)[\W_]*)?(?:lab(?:el|le)|(annotation))s?[\W_]+(\w\S*)\s*", text)
    if not match:
        return None
    whose = (match[1] or "pod").lower()
    return (ANNOTATION_PREFIX if match[2] else LABEL_PREFIX if whose == "pod" else f"{whose}_label:") + match[3]


def keys_of_command(command: Command) -> tuple[str, ...]:
    return tuple(key.name for key in KEYS if command in key.commands)


def keys_of_rule(kind: RuleKind) -> tuple[str, ...]:
    return tuple(key.name for key in KEYS if kind in key.rules)


def columns_for(names: Iterable[str]) -> set[str]:
    """Returns the usage columns that a query must group by to know the values of these keys."""
    return {column for name in names for column in key_named(name).columns}


def list_for_help(names: Iterable[str]) -> str:
    """Returns the keys as a help text or an error lists them, with the labels last."""
    *most, last = *names, *(key.name for key in PREFIXED_KEYS.values())
    return f"{', '.join(most)} or {last}"


# These follow from the team, so they are known only once the team rules have been applied.
BOOKING_KEYS = ("department", "department_path", "cost_centre")
REPORT_KEYS = keys_of_command("report")
QUEUE_KEYS = keys_of_command("queue")
WASTE_KEYS = keys_of_command("waste")
CAPACITY_KEYS = keys_of_command("capacity")
TIME_KEYS = tuple(key.name for key in KEYS if key.subject is Subject.TIME)
# Grouping by any of these gives few rows, and reads only the smallest sums of a rollup.
COARSE_KEYS = frozenset(key.name for key in KEYS if key.rollup is RollupGrain.HOLDERS)
PAGE_CHOICES = {key.name: key.page for key in KEYS if key.page}
