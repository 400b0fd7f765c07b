"""What a test's log measured. These are stored as JSON, so they may only gain fields, with defaults."""

from datetime import datetime
from typing import Literal

from msgspec import Struct, field

LogKind = Literal["nccl", "training", "diag"]
Outcome = Literal["complete", "wrong_values", "error", "truncated"]


class SizeBandwidth(Struct, frozen=True):
    """The out-of-place bandwidth at one message size, as the mean over the log's rows of that size."""

    size_bytes: int
    algbw_gbs: float
    busbw_gbs: float


class LogError(Struct, frozen=True):
    """An error that a log reports, without secrets."""

    message: str
    blames_hardware: bool
    """This is False for a launcher's error, a wrong setting or a program's own bug."""


class Bandwidth(Struct, frozen=True, kw_only=True):
    """One run of one of the nccl-tests."""

    outcome: Outcome
    sizes: list[SizeBandwidth] = field(default_factory=list)
    """The smallest size comes first."""
    test: str | None = None
    ranks: int | None = None
    hosts: list[str] = field(default_factory=list)
    lacks_devices: bool = False
    """Whether the list of devices has gaps. `ranks` then goes by the highest rank, and `hosts` may lack some."""
    groups: int = 1
    """Into how many groups NCCL_TESTS_SPLIT divided the ranks. Each runs the collective by itself."""
    gpu_model: str | None = None
    rows: int = 0
    peak_busbw_gbs: float | None = None
    """The out-of-place bus bandwidth of the best row."""
    peak_at_bytes: int | None = None
    peak_in_place_busbw_gbs: float | None = None
    mean_busbw_gbs: float | None = None
    """The mean over every row, in place and out of place."""
    printed_mean_busbw_gbs: float | None = None
    is_validated: bool | None = None
    wrong_rows: int = 0
    out_of_bounds: int | None = None
    lacks_rows: bool = False
    """Whether rows are garbled, or stop short of the size that the header announces."""
    networks: list[str] = field(default_factory=list)
    """This and `used_tcp` are known only with NCCL_DEBUG=INFO."""
    used_tcp: bool | None = None
    error: LogError | None = None


class Save(Struct, frozen=True):
    """One save of a training checkpoint."""

    step: int | None
    blocking_seconds: float | None


class Goodput(Struct, frozen=True, kw_only=True):
    """How much of a training run's time was productive, and where the rest went."""

    ratio: float | None = None
    avg_tflops_per_gpu: float | None = None
    avg_step_time_seconds: float | None = None
    training_time_seconds: float | None = None
    lost_work_time_seconds: float | None = None
    reschedule_time_seconds: float | None = None
    resume_time_seconds: float | None = None
    checkpoint_save_time_seconds: float | None = None
    warmup_time_seconds: float | None = None
    non_warmup_time_seconds: float | None = None
    last_step: int | None = None
    """The last step of the latest attempt, or None while that attempt has printed no step."""
    last_step_at: datetime | None = None
    is_warm: bool = False
    """Whether the latest attempt has printed a step past its warm-up."""
    steps_a_line: int = 1
    checkpoint_step: int | None = None
    """The step of the last checkpoint that any attempt finished saving."""
    outcome: Outcome = "complete"
    """This is `truncated` if the log stops short of the steps it announces, and `wrong_values` if it ends in NaN."""
    profile: str | None = None
    steps: int = 0
    """How many distinct step numbers the log has."""
    step_lines: int = 0
    first_step: int | None = None
    restarts: int = 0
    restored_step: int | None = None
    save_count: int = 0
    latest_saves: list[Save] = field(default_factory=list)
    startup_time_seconds: float | None = None
    """The time before training first began, which is no part of the training time."""
    slow_step_time_seconds: float | None = None
    overall_ratio: float | None = None
    """The ratio if rescheduling and slow steps also count as lost."""
    avg_step_time_with_warmup_seconds: float | None = None
    error: LogError | None = None


class DiagTest(Struct, frozen=True, kw_only=True):
    """One test of DCGM's diagnostics."""

    name: str
    status: Literal["pass", "skip", "warn", "not_run", "fail"]
    """The worst status of any of the test's devices."""
    category: str | None = None
    host: str | None = None
    devices: list[str] = field(default_factory=list)
    """The devices that failed or warned."""
    messages: list[str] = field(default_factory=list)
    is_setting: bool = False
    """Whether the test found fault only with how the node is set up, such as its persistence mode."""


class Diagnostics(Struct, frozen=True, kw_only=True):
    failed_tests: list[str] = field(default_factory=list)
    outcome: Outcome = "complete"
    tests: list[DiagTest] = field(default_factory=list)
    untested_gpus: list[str] = field(default_factory=list)
    """The GPUs that the report lists, and on which no test of the hardware ran."""
    error: LogError | None = None


class Measurements(Struct, frozen=True, kw_only=True):
    """All that a test's log measured. A part is None if the log has nothing of its kind."""

    bandwidth: Bandwidth | None = None
    goodput: Goodput | None = None
    diagnostics: Diagnostics | None = None
    later_runs: list[Bandwidth] = field(default_factory=list)
    """If a log holds several runs of nccl-tests, the runs after the first."""
    launch_error: str | None = None
    """What kept a test from starting, as mpirun, srun, ssh or the shell last said it. It is no hardware fault."""
    unread: str | None = None
    """Why a part of the log was not read."""

    @property
    def runs(self) -> list[Bandwidth]:
        return [self.bandwidth, *self.later_runs] if self.bandwidth else []
