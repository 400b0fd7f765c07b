"""The results of ingests, maintenance and reports on usage. Each one's JSON is what `--format json` prints."""

from datetime import datetime
from decimal import Decimal
from typing import Any, Literal

from msgspec import Struct, field

from gpuledger.core.findings import Finding
from gpuledger.model.measures import REPORT_COLUMNS, PricedMeasures
from gpuledger.model.results.base import Result, describe_basis
from gpuledger.model.results.reconciliation import ReconciledPart
from gpuledger.model.results.rows import (
    BudgetRow,
    ComparisonRow,
    ComparisonTotals,
    GapRow,
    HoldingRow,
    JobCard,
    JobRun,
    JobTotals,
    QueueMeasures,
    QueueRow,
    ReportRow,
    ReportTotals,
    RuleRow,
    SampleRow,
)
from gpuledger.model.results.waste import WasteFinding

BUDGET_NOTE = (
    "Spending is not a statement's total: it counts late data and credits in the month that they are for, "
    "and a statement has them in the month that posts them."
)


class Ingest(Result, frozen=True, kw_only=True):
    """One read of one source."""

    id: int
    source: str
    status: Literal["complete", "incomplete", "retracted"]
    start: datetime = field(name="from")
    end: datetime = field(name="to")
    samples: int
    dropped_samples: int
    job_records: int
    ran_at: datetime
    user: str


class IngestResult(Result, frozen=True, kw_only=True):
    ingest: Ingest
    clusters: list[str]
    cards: int
    findings: list[Finding]
    has_health: bool = False
    """Whether the source had health verdicts or outages."""
    has_token_counters: bool = False


class Holder(Struct, frozen=True, order=True):
    namespace: str | None
    workload: str


class Slice(Struct, frozen=True, kw_only=True):
    id: str
    profile: str
    share: float
    readings: dict[str, float | None]
    holders: list[Holder]


class Card(Struct, frozen=True, kw_only=True):
    uuid: str
    cluster: str
    node: str | None
    gpu_model: str | None
    power_watts: float | None
    readings: dict[str, float | None]
    slices: list[Slice]
    holders: list[Holder]


class ServedModel(Result, frozen=True, kw_only=True):
    """What a server's counters of one model and caller stand at. A figure that the server lacks is None."""

    cluster: str
    namespace: str
    pod: str
    model: str
    dialect: str
    layer: str
    role: str | None
    caller: str | None
    engines: int
    input_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None
    requests: int | None = None
    failed_requests: int | None = None
    received_requests: int | None = None
    running: int | None = None
    waiting: int | None = None
    prefill_seconds: float | None = None
    decode_seconds: float | None = None
    first_token_seconds: float | None = None
    """This and the next two are sums over all requests."""
    request_seconds: float | None = None
    queue_seconds: float | None = None
    process_start_time_seconds: float | None = None


class Inspection(Result, frozen=True, kw_only=True):
    """The GPUs, holders and served models in one scrape."""

    samples: int
    dropped_samples: int
    cards: list[Card]
    models: list[ServedModel]
    findings: list[Finding]


class Compaction(Result, frozen=True, kw_only=True):
    files_before: int
    files_after: int
    bytes_before: int
    bytes_after: int
    expired_samples: int
    findings: list[Finding]


class SharedLedger(Result, frozen=True, kw_only=True):
    """A ledger whose catalog is in PostgreSQL, as it was created or moved."""

    url: str
    """The catalog's URL, without its user and password."""
    location: str
    """Where the ledger's files are."""
    files: int
    bytes: int


class Backup(Result, frozen=True, kw_only=True):
    """A backup that was made, or restored from."""

    folder: str
    taken_at: datetime
    files: int
    bytes: int
    copied_files: int
    findings: list[Finding]


class Verification(Result, frozen=True, kw_only=True):
    ok: bool
    files: int
    findings: list[Finding]


class Report(Result, frozen=True, kw_only=True):
    """What each holder held, used and owes over a period."""

    start: datetime = field(name="from")
    end: datetime = field(name="to")
    model: str
    currency: str
    provisional: bool
    """Whether the costs include part of a pool whose month is still running."""
    rates: list[Decimal]
    """The prices of a billed GPU-hour."""
    service_unit_rates: list[Decimal]
    by: list[str]
    rows: list[ReportRow]
    omitted_rows: int
    totals: ReportTotals
    findings: list[Finding]
    reconciliation: ReconciledPart | None = None
    statement_note: str | None = None
    """For a report of one month, how its cost relates to that month's statement."""

    @property
    def basis(self) -> str:
        """What the usage was billed by, in words."""
        return describe_basis(self.model, bool(self.rates), bool(self.service_unit_rates))

    def to_arrow(self) -> Any:
        """Returns the rows as a `pyarrow.Table`."""
        import pyarrow as pa

        from gpuledger.core.money import minor_digits

        types = dict.fromkeys(self.by, pa.string()) | dict.fromkeys(REPORT_COLUMNS, pa.float64())
        types["cost"] = pa.decimal128(38, minor_digits(self.currency))
        return pa.Table.from_pylist(self.rows, pa.schema(types))


class QueueReport(Result, frozen=True, kw_only=True):
    """How long work waited for GPUs over a period."""

    start: datetime = field(name="from")
    end: datetime = field(name="to")
    by: list[str]
    objective_seconds: float
    rows: list[QueueRow]
    totals: QueueMeasures
    findings: list[Finding]


class Job(Result, frozen=True, kw_only=True):
    """What one workload held, used and cost."""

    workload: str
    owner: str | None
    """The owner whose pods these are, such as `PyTorchJob/llama`. It is None if a pod or a job was asked for."""
    namespace: str | None
    cluster: str
    team: str | None
    model: str
    basis: str
    """What the workload was billed by, in words."""
    currency: str
    runs: list[JobRun]
    cards: list[JobCard]
    totals: JobTotals
    findings: list[Finding]
    user: str | None = None
    """Who ran the workload. If its runs have several users, they are joined by commas, as are several names."""
    job_name: str | None = None
    waste: list[WasteFinding] = field(default_factory=list)
    """What the waste checks find in this workload."""


class Comparison(Result, frozen=True, kw_only=True):
    """Each team's bill under the four billing models."""

    start: datetime = field(name="from")
    end: datetime = field(name="to")
    model: str
    """The billing model in force, which the others are set against."""
    currency: str
    rows: list[ComparisonRow]
    totals: ComparisonTotals
    findings: list[Finding]


class BudgetReport(Result, frozen=True, kw_only=True):
    month: str
    currency: str
    rows: list[BudgetRow]
    findings: list[Finding]


class Explanation(Result, frozen=True, kw_only=True):
    """How the amount of a statement's line, a team or a workload comes about."""

    subject: str
    start: datetime = field(name="from")
    end: datetime = field(name="to")
    currency: str
    line: dict[str, Any] | None
    totals: PricedMeasures
    steps: list[str]
    """How the amount comes about, in sentences."""
    rules: list[RuleRow]
    holdings: list[HoldingRow]
    cards: list[ReportRow]
    hours: list[ReportRow]
    gaps: list[GapRow]
    samples: list[SampleRow] | None
    omitted: dict[str, int]
    findings: list[Finding]
