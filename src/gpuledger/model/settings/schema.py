"""The settings, as values. Every field has a default, so that everything works with no settings file."""

from datetime import date
from decimal import Decimal
from typing import Annotated, Literal, get_args
from zoneinfo import ZoneInfo

from msgspec import Meta, Struct, field

from gpuledger.core.times import parse_duration_ms
from gpuledger.model.keys import BOOKING_KEYS, keys_of_rule
from gpuledger.model.metrics import Signal
from gpuledger.model.settings.sections.actions import Actions, Policy
from gpuledger.model.settings.sections.budgets import Budget
from gpuledger.model.settings.sections.capacity import Planning, Quota
from gpuledger.model.settings.sections.costs import Asset, CloudNode, Energy, Idle, Pool
from gpuledger.model.settings.sections.departments import Department
from gpuledger.model.settings.sections.export import Export
from gpuledger.model.settings.sections.faults import Faults
from gpuledger.model.settings.sections.fractions import Dialect
from gpuledger.model.settings.sections.inference import Inference
from gpuledger.model.settings.sections.schedule import Notify, Schedule, Source
from gpuledger.model.settings.sections.service import Service
from gpuledger.model.settings.sections.service_units import UsageFactor
from gpuledger.model.settings.sections.token_counters import TokenDialect
from gpuledger.model.settings.sections.waste import Waste
from gpuledger.model.settings.types import Dated, Match, Name, Ratio

BillingModel = Literal["held", "active", "effective", "blend"]
BILLING_MODELS: tuple[BillingModel, ...] = get_args(BillingModel)
DateOrder = Literal["dmy", "mdy"]
DATE_ORDERS: tuple[DateOrder, ...] = get_args(DateOrder)
BillingSignal = Literal["occupancy", "sm_activity", "activity"]
LabelRole = Literal["card", "node", "gpu_model", "cluster", "namespace", "pod", "pod_uid", "job"]
Calibration = Annotated[float, Meta(ge=0.001, le=1000)]
# This leaves out whatever could add a second address or a header to a mail.
ADDRESS_PATTERN = r"^[^@\s,;:<>()\[\]\\\"]+@[\w.-]+\Z"
Address = Annotated[str, Meta(pattern=ADDRESS_PATTERN, description="a mail address, such as ann@example.org")]
Percentages = dict[Name, Decimal]

TEAM_MATCH_KEYS = keys_of_rule("team")
RATE_MATCH_KEYS = keys_of_rule("rate")
BUDGET_MATCH_KEYS = keys_of_rule("budget")
COST_CENTRE_MATCH_KEYS = tuple(key for key in RATE_MATCH_KEYS if key not in ("team", *BOOKING_KEYS))


class TeamRule(Dated, frozen=True, kw_only=True):
    """A rule that names the team that pays for some usage. The first rule that matches and is in force wins.

    A rule has exactly one of `name`, `name_from` and `csv`.
    """

    name: Name | None = None
    """The team that pays for the usage that the rule matches."""
    name_from: Name | None = None
    """A match key, such as `label:team`, whose value names the team. The rule applies where it has a value."""
    csv: Name | None = None
    """The path of a CSV file, from the settings' folder. Each of its rows becomes a rule in this one's place."""
    match: Match = {}
    """A glob or a list of globs for each key, such as `namespace` or `account`. All keys must match."""
    spread: Literal["cost", "even", "tokens"] | Percentages | None = None
    """Moves this usage's cost onto the other teams.

    It is `cost` (in proportion to their own), `even`, `tokens` (to the callers of each served model), or a table of
    percentages that add up to 100.
    """
    email: tuple[Address, ...] = ()
    """The addresses that the team's statement may be mailed to. A team has those of all the rules with its `name`."""
    place: str = ""
    """Where the rule was written, such as `team[2]` or `teams.csv line 7`. A file cannot set this."""


class CostCentre(Dated, frozen=True, kw_only=True):
    """Where a team's cost is booked. The first entry that matches and is in force at the time of use wins.

    An entry has either `name` or `split`.
    """

    team: Name
    """A glob of the teams that the entry is for."""
    match: Match = {}
    """Globs that limit the entry to some of the team's usage, such as that of one `account`."""
    name: Name | None = None
    """The cost centre that takes all of the cost."""
    split: Percentages = {}
    """Several cost centres, each with its percentage of the cost. The percentages add up to 100."""


class Reservation(Dated, frozen=True, kw_only=True):
    """Nodes whose free time is charged to a team. An entry has exactly one of `nodes`, `name` and `owner`."""

    nodes: Name | None = None
    """The reserved nodes, as a Slurm host list. It needs `team`."""
    name: Name | None = None
    """A glob of the names of Slurm's own reservations."""
    owner: Name | None = None
    """A glob of owners in the inventory, whose nodes are reserved."""
    team: Name | None = None
    """The team that pays. By default it is the nodes' owner, or the one team of a Slurm reservation's accounts."""
    cluster: Name | None = None
    """A glob that limits the entry to some clusters."""


class Rate(Dated, frozen=True, kw_only=True):
    """The price of a GPU-hour.

    Rates with the same `match` form a group, which stands where its first rate does. The first group that applies
    wins, and rates with no `match` come last. Within a group, a `gpu_model` wins, and then the latest `from`. A
    rate with a narrower `match` wins over an earlier group in the same way.
    """

    name: Name | None = None
    """What the rate is called on the lines of a statement."""
    per_gpu_hour: Decimal | None = None
    """The price of one hour of a whole card, in the settings' currency."""
    per_service_unit: Decimal | None = None
    """The price of one service unit, in place of `per_gpu_hour`. Such a rate applies only to Slurm's jobs."""
    gpu_model: Name | None = None
    """A glob of GPU models, in any letter case, with hyphens or spaces. Without it, the rate is for every model."""
    match: Match = {}
    """Globs that limit the rate to some usage. The keys are a team rule's, `qos` and `priority_class`."""

    @property
    def price(self) -> Decimal:
        """Whichever price the rate has."""
        return next(price for price in (self.per_gpu_hour, self.per_service_unit) if price is not None)


class BillingChange(Struct, frozen=True, kw_only=True):
    """A change to `[billing]` from one month on. Whatever it leaves out stays as it was."""

    start: date = field(name="from")
    """The first day of the month in which the change takes effect."""
    model: BillingModel | None = None
    """The new `billing.model`."""
    signal: BillingSignal | None = None
    """The new `billing.signal`."""
    calibration: Calibration | None = None
    """The new `billing.calibration`."""
    floor: Ratio | None = None
    """The new `billing.floor`."""
    min_coverage: Ratio | None = None
    """The new `billing.min_coverage`."""
    idle: Idle | None = None
    """The new `billing.idle`."""


class Billing(Struct, frozen=True, kw_only=True):
    """Which hours are billed, and who pays for idle capacity."""

    model: BillingModel = "held"
    """The hours that are billed: held, active or effective hours, or a blend."""
    signal: BillingSignal = "occupancy"
    """The reading from which effective hours are computed."""
    calibration: Calibration = 1.0
    """The value of the signal that counts as full use."""
    floor: Ratio = 0.5
    """The fraction of a blend that is held hours."""
    min_coverage: Ratio = 0.95
    """Reports warn when less than this fraction of the held time was measured."""
    tolerance: Ratio = 0.005
    """The fraction of the held hours that may be in doubt when a month is closed."""
    idle: Idle = "shared"
    """With `shared`, teams pay all of a pool. With `platform`, they pay only for their part of the capacity."""
    change: tuple[BillingChange, ...] = ()
    """Changes to these settings, each from a month on."""


class InventoryEntry(Dated, frozen=True, kw_only=True):
    """Nodes that have the same GPUs. The inventory gives capacity where there is no telemetry."""

    nodes: Name
    """The nodes, as a Slurm host list such as `gpu[01-32]`."""
    gpu_model: Name
    """The model of their GPUs. A node with two models has two entries."""
    gpus_per_node: Annotated[int, Meta(ge=1, le=1024)]
    """How many cards of that model each node has."""
    cluster: Name | None = None
    """The nodes' cluster. By default it is the cluster that has most of them."""
    rack: Name | None = None
    """The rack that the nodes are in."""
    owner: Name | None = None
    """Who owns the nodes. An owner is billed only through a `[[reservation]]`."""
    shards_per_gpu: Annotated[int, Meta(ge=1)] | None = None
    """How many of Slurm's `gres/shard` make one GPU."""
    mps_per_gpu: Annotated[int, Meta(ge=1)] | None = None
    """How many of Slurm's `gres/mps` make one GPU. Without it, 100 do."""


class JobTable(Struct, frozen=True, kw_only=True):
    """The defaults for reading job tables."""

    columns: dict[str, Name] = {}
    """For each standard column, the name that your tables give it, as with `--column`."""
    date_order: DateOrder | None = None
    """Whether the day or the month comes first in a date such as 01/02/2026."""


class Queue(Struct, frozen=True, kw_only=True):
    """The target for how long jobs wait."""

    objective: str = "10m"
    """The longest wait for a start that counts as on time."""


class SiteMetric(Struct, frozen=True, kw_only=True):
    """A metric of the site's own that gives one of the signals."""

    name: Annotated[str, Meta(pattern=r"^[a-zA-Z_:][a-zA-Z0-9_:.]*$")]
    """The metric's name in Prometheus."""
    signal: Signal
    """The signal that the metric measures."""
    scale: Annotated[float, Meta(gt=0, le=1e12)] = 1.0
    """The factor that turns the metric's values into the signal's unit, such as 0.01 for a percentage."""


class Telemetry(Struct, frozen=True, kw_only=True):
    """How the site's metrics are read."""

    max_gap: str = "5m"
    """The longest gap between two samples that still counts as continuous, from 1m to 1h.

    It should be at least twice the scrape interval.
    """
    settle: str = "15m"
    """How far back an ingest that resumes reads again, for samples that arrived late."""
    exporter_pods: tuple[Name, ...] = ()
    """Globs of further pods that are GPU exporters, and so are not taken for the holders of cards."""
    trusted_namespaces: tuple[Name, ...] = ()
    """Namespaces whose monitors are believed, also for the time when the stack marked their series as a tenant's."""
    gpu_resources: tuple[Name, ...] = ()
    """Further Kubernetes resources that are GPUs, such as `example.org/h100`."""
    annotations: tuple[Name, ...] = ()
    """Further annotations to store, in which `*` stands for any text. Those that a rule names are stored anyway."""
    user_from: tuple[Name, ...] = ()
    """Keys such as `label:owner` that name a pod's user. They are tried before JupyterHub's and Kubeflow's."""
    amd_prefixes: tuple[Annotated[str, Meta(pattern=r"^[a-zA-Z0-9_:]+$")], ...] = ()
    """Further prefixes that the metric names of AMD's exporter may have."""
    labels: dict[LabelRole, Name | list[Name]] = {}
    """For a role such as `node` or `pod`, the site's own labels. They are tried before the usual ones."""
    metric: tuple[SiteMetric, ...] = ()
    """Metrics of the site's own, each of which gives a signal."""
    dialect: tuple[Dialect, ...] = ()
    """Further names by which pods ask for a fraction of a card."""
    inference: tuple[TokenDialect, ...] = ()
    """Further metrics that count tokens, and further labels that name their model or caller."""

    @property
    def max_gap_ms(self) -> int:
        return parse_duration_ms(self.max_gap)

    def labels_for(self, role: LabelRole) -> tuple[str, ...]:
        names = self.labels.get(role, [])
        return (names,) if isinstance(names, str) else tuple(names)


class Retention(Struct, frozen=True, kw_only=True):
    """How long the ledger keeps its evidence."""

    samples: str | None = None
    """How long the samples of closed months are kept, from 1d to 100y. Without it, they are kept for ever."""


class Settings(Struct, frozen=True, kw_only=True):
    """Everything that a settings file can hold."""

    currency: Annotated[str, Meta(pattern=r"^[A-Z]{3}$", description="three capital letters, such as USD")] = "USD"
    """An ISO 4217 code, or XXX for units of your own. It cannot change once a month is closed."""
    timezone: str = "UTC"
    """The zone of days and months, such as Europe/Berlin. It cannot change once a month is closed."""
    books_start: date | None = None
    """Nothing before this day is billed."""
    billing: Billing = Billing()
    """Which hours are billed, and who pays for idle capacity."""
    telemetry: Telemetry = Telemetry()
    """How the site's metrics are read."""
    retention: Retention = Retention()
    """How long the ledger keeps samples."""
    rate: tuple[Rate, ...] = ()
    """The prices of a GPU-hour."""
    usage_factor: tuple[UsageFactor, ...] = ()
    """The usage factors of Slurm's QOSs, where they were not read from Slurm."""
    pool: tuple[Pool, ...] = ()
    """The monthly costs that are divided over usage."""
    asset: tuple[Asset, ...] = ()
    """The hardware that you own."""
    energy: Energy = Energy()
    """What the GPUs' energy costs."""
    cloud_node: tuple[CloudNode, ...] = ()
    """The prices of nodes that are paid for by the hour."""
    team: tuple[TeamRule, ...] = ()
    """The rules that name the team that pays, in the order in which they are tried."""
    department: tuple[Department, ...] = ()
    """The departments above the teams."""
    cost_centre: tuple[CostCentre, ...] = ()
    """Where each team's cost is booked."""
    reservation: tuple[Reservation, ...] = ()
    """The nodes whose free time is charged to a team."""
    budget: tuple[Budget, ...] = ()
    """The limits that spending is compared with."""
    inventory: tuple[InventoryEntry, ...] = ()
    """The fleet's nodes and their GPUs."""
    model_aliases: dict[Name, Name | list[Name]] = {}
    """For the name that a GPU model should go by, the globs that mean that model, in any letter case."""
    slices_per_card: dict[Name, Annotated[int, Meta(ge=1, le=64)]] = {}
    """For a glob of GPU models, how many MIG slices or CPX partitions make one card."""
    inference: Inference = Inference()
    """How tokens divide the cost of served models."""
    job_table: JobTable = JobTable()
    """The defaults for reading job tables."""
    queue: Queue = Queue()
    """The target for how long jobs wait."""
    export: Export = Export()
    """The settings for statements, the journal and the warehouse."""
    quota: tuple[Quota, ...] = ()
    """The number of GPUs that each team is entitled to."""
    planning: Planning = Planning()
    """The settings for capacity planning."""
    waste: Waste = Waste()
    """The thresholds of the waste checks."""
    faults: Faults = Faults()
    """What is refunded after a hardware fault."""
    service: Service = Service()
    """The settings of the web service."""
    source: tuple[Source, ...] = ()
    """The sources that the schedule ingests."""
    schedule: Schedule = Schedule()
    """When and how the scheduled tasks run."""
    notify: tuple[Notify, ...] = ()
    """The receivers of notifications."""
    policy: tuple[Policy, ...] = ()
    """The rules that warn, and then act."""
    actions: Actions = Actions()
    """The safeguards that all policies share."""

    @property
    def zone(self) -> ZoneInfo:
        return ZoneInfo(self.timezone)
