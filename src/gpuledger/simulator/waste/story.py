"""The script of three days in a small cluster: each kind of waste, and a harmless "twin" that looks like it.

Times are minutes since the start.
"""

from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Literal, NamedTuple

from gpuledger.simulator.hardware import H100, GpuModel

HOUR, DAY, DAYS = 60, 1440, 3
END = DAYS * DAY
L40S = GpuModel("NVIDIA L40S", 46068, 35.0, 350.0)
L4 = GpuModel("NVIDIA L4", 23034, 16.0, 72.0)
RATES = {H100.name: "3.50", L40S.name: "1.20", L4.name: "0.48"}
"""A cheaper card can only be found at rates that differ, as these do."""
NODES = {"train-01": (H100, 8), "train-02": (H100, 8), "serve-01": (L40S, 2), "serve-02": (L4, 2), "spare-01": (L4, 1)}
CLOUD_NODES = {"burst-01": (L40S, 2), "burst-02": (L40S, 2)}
CLOUD_PER_HOUR = "2.40"
"""An idle cloud node can only be found if the settings say that it is paid for by the hour."""
CORDONED = "spare-01"
_TEAMS = ("assistants", "translation", "forecasting")

Span = tuple[int, int]


@dataclass(frozen=True)
class Job:
    """A workload. It uses the first `working` of its cards, except in its `pauses`, which count from its own start."""

    name: str
    """The name has the form `namespace/pod`, and is empty for work outside the scheduler."""
    node: str
    cards: tuple[int, ...]
    start: int
    minutes: int
    activity: float = 0.85
    occupancy: float = 0.55
    memory_mib: int = 61_000
    pauses: tuple[Span, ...] = ()
    working: int = 8
    extra_celsius: int = 0
    replica: int | None = None
    """The replica of a time-sliced card that the pod holds. Only the exporter's labels name such a pod."""
    spinning: tuple[int, ...] = ()
    """The cards that wait in a collective whenever they do not work, and so read as fully busy."""
    owner: str = ""
    """The Kubernetes Job that the pod belongs to."""
    last_phase: Literal["Succeeded", "Failed"] | None = None
    tokens_per_second: int | None = None
    """What the pod's inference engine serves, if it has one."""


class Fault(NamedTuple):
    kind: Literal["outage", "stuck_counters", "no_utilization", "frozen"]
    node: str
    cards: tuple[int, ...]
    during: Span


class Planted(NamedTuple):
    """A finding that must be made, with the default thresholds."""

    code: str
    subject: str
    """A workload, team, node or cluster; or `node/index` for a card."""
    gpu_hours: float


class Twin(NamedTuple):
    """Harmless behaviour that a careless check would report under the code `resembles`."""

    resembles: str
    subject: str
    because: str


@dataclass(frozen=True)
class Story:
    jobs: tuple[Job, ...] = ()
    faults: tuple[Fault, ...] = ()
    planted: tuple[Planted, ...] = ()
    twins: tuple[Twin, ...] = ()
    lives: tuple[tuple[str, Span], ...] = ()
    """When each cloud node exists. The other nodes always do."""

    def __add__(self, other: "Story") -> "Story":
        return Story(
            self.jobs + other.jobs,
            self.faults + other.faults,
            self.planted + other.planted,
            self.twins + other.twins,
            self.lives + other.lives,
        )


def build_story(start: datetime, cluster: str) -> Story:
    """Returns the whole script.

    All but the steady training happens at night, so it does not matter which days are weekdays.
    """
    evening = 17 * HOUR
    first_nights = _idling(evening) + _bad_data(evening) + _sizes(DAY + evening) + _cards(DAY + evening)
    last_night = _failures(2 * DAY + evening) + _models(2 * DAY + evening) + _cloud(2 * DAY + evening)
    return _days(start, cluster) + first_nights + last_night


def _days(start: datetime, cluster: str) -> Story:
    day = next(number for number in range(DAYS) if (start + timedelta(days=number)).weekday() < 5) * DAY
    quiet, short_lull, night = (day + 10 * HOUR, day + 13 * HOUR), (day + 15 * HOUR, day + 16 * HOUR), (HOUR, 5 * HOUR)
    edges = [0, *night, *quiet, *short_lull, END]
    runs = [
        (at, min(at + 5 * HOUR, end))
        for begin, end in zip(edges[::2], edges[1::2], strict=True)
        for at in range(begin, end, 5 * HOUR)
    ]
    jobs = tuple(
        Job(f"{_TEAMS[number % 3]}/pretrain-{number:02}", "train-01", tuple(range(8)), at, end - at)
        for number, (at, end) in enumerate(runs)
    )
    return Story(
        jobs,
        planted=(
            Planted("unheld_card", "serve-02", END / HOUR),
            Planted("quiet_business_hours", cluster, 0),
            Planted("fleet_occupancy", cluster, 0),
        ),
        twins=(
            Twin("unheld_card", CORDONED, "it is cordoned"),
            Twin("unheld_card", "train-02", "its cards are held every night"),
            Twin("quiet_business_hours", "", "one lull lasts an hour, and the other is at night"),
        ),
    )


def _idling(at: int) -> Story:
    node, short = "train-02", tuple((minute, minute + 25) for minute in range(20, 200, 30))
    jobs = (
        Job("assistants/sft-llama-70b", node, tuple(range(8)), at, 3 * HOUR, working=1),
        Job("assistants/notebook-rlhf-0", node, (0,), at + 3 * HOUR, 5 * HOUR, working=0),
        Job("translation/backtranslate", node, (1,), at + 3 * HOUR, 4 * HOUR, pauses=((100, 140),)),
        Job("translation/eval-wmt", node, (2,), at + 3 * HOUR, 4 * HOUR, pauses=short),
        Job("forecasting/retrain-daily", node, (3, 4), at + 3 * HOUR, 4 * HOUR, pauses=((0, 50),)),
        Job("forecasting/backtest", node, (5, 6), at + 3 * HOUR, 5 * HOUR, pauses=((210, 300),)),
        Job("forecasting/ensemble", node, (7,), at + 3 * HOUR, 4 * HOUR, pauses=((0, 15), (220, 240))),
    )
    return Story(
        jobs,
        planted=(
            Planted("one_gpu_of_many", jobs[0].name, 7 * 3),
            Planted("held_idle", jobs[1].name, 5),
            Planted("held_idle", jobs[2].name, 40 / HOUR),
            Planted("idle_start", jobs[4].name, 2 * 50 / HOUR),
            Planted("idle_tail", jobs[5].name, 2 * 90 / HOUR),
        ),
        twins=(
            Twin("held_idle", jobs[3].name, "its pauses are many, but short"),
            Twin("idle_start", jobs[6].name, "it loads for a quarter of an hour"),
            Twin("idle_tail", jobs[6].name, "it saves for twenty minutes"),
        ),
    )


def _bad_data(evening: int) -> Story:
    node, at = "train-02", evening + 8 * HOUR
    jobs = (
        Job("assistants/distill", node, (0, 1), at, 4 * HOUR),
        Job("translation/align-corpus", node, (2,), at, 4 * HOUR),
        Job("genomics/fold-proteins", node, (3, 4, 5), at, 6 * HOUR),
        Job("forecasting/score-stores", "serve-01", (0, 1), at, 4 * HOUR, memory_mib=38_000, pauses=((0, 10),)),
    )
    faults = (
        Fault("outage", node, (1,), (at + 10, at + 230)),
        Fault("stuck_counters", node, (2, 3, 4, 5), (at, at + 6 * HOUR)),
        Fault("no_utilization", node, (2,), (at, at + 6 * HOUR)),
        Fault("frozen", "serve-01", (0, 1), (at + 5, at + 125)),
    )
    return Story(
        jobs,
        faults,
        planted=(Planted("frozen_telemetry", "serve-01", 0),),
        twins=(
            Twin("one_gpu_of_many", jobs[0].name, "its second card was not scraped"),
            Twin("held_idle", jobs[1].name, "its counters stuck at 0, while it drew full power"),
            Twin("low_team_efficiency", "genomics", "its occupancy stuck at 0"),
            Twin("idle_start", jobs[3].name, "the readings froze before it began to work"),
            Twin("frozen_telemetry", node, "idle cards read 0 for hours, but their power moves"),
        ),
    )


def _sizes(at: int) -> Story:
    node = "train-02"
    jobs = (
        Job("assistants/embed-api", node, (0,), at, 7 * HOUR, 0.09, 0.04, memory_mib=5_200),
        Job("assistants/rerank-api", node, (1,), at, 7 * HOUR, 0.09, 0.04, memory_mib=58_000),
        Job("translation/tokenize", node, (2,), at, 7 * HOUR, memory_mib=4_100),
        Job("translation/langid-api", "serve-01", (0,), at, 10 * HOUR, 0.3, 0.2, memory_mib=9_000),
        Job("translation/speech-api", "serve-01", (1,), at, 10 * HOUR, 0.3, 0.2, memory_mib=31_000),
        Job("robotics/policy-search", node, (4, 5, 6, 7), at, 6 * HOUR, 0.6, 0.12),
    )
    return Story(
        jobs,
        planted=(
            Planted("fits_smaller_slice", jobs[0].name, 7 * 6 / 7),
            Planted("fits_cheaper_card", jobs[3].name, 10 * (1 - float(RATES[L4.name]) / float(RATES[L40S.name]))),
            Planted("low_team_efficiency", "robotics", 0),
        ),
        twins=(
            Twin("fits_smaller_slice", jobs[1].name, "it needs the memory"),
            Twin("fits_smaller_slice", jobs[2].name, "it needs the compute"),
            Twin("fits_cheaper_card", jobs[4].name, "it needs the memory"),
        ),
    )


def _cards(evening: int) -> Story:
    node, at = "train-02", evening + 8 * HOUR
    jobs = (
        Job("", node, (0, 1), at, 2 * HOUR),
        Job("", "serve-02", (0,), at, 4, memory_mib=600),
        Job("assistants/dpo-sweep", node, (2,), at, 3 * HOUR, extra_celsius=22),
        Job("assistants/smoke-test", node, (3,), at, 6, extra_celsius=22),
        Job("translation/batch-decode", node, (4,), at, HOUR, 0.7, memory_mib=30_000, replica=0),
        Job("forecasting/what-if", node, (4,), at, HOUR, 0.7, memory_mib=30_000, replica=1),
        Job("translation/glossary-api", node, (5,), at, HOUR, 0.35, 0.3, memory_mib=30_000, replica=0),
        Job("forecasting/alerts-api", node, (5,), at, HOUR, 0.35, 0.3, memory_mib=30_000, replica=1),
        Job("assistants/long-context", node, (6,), at, 3 * HOUR, 1.2),
        Job("translation/ocr", "serve-02", (0,), DAY + 4 * HOUR, HOUR, memory_mib=19_000),
    )
    return Story(
        jobs,
        planted=(
            Planted("busy_without_holder", node, 0),
            Planted("hot_card", f"{node}/2", 0),
            Planted("shared_gpu_saturated", jobs[4].name, 0),
            Planted("shared_gpu_saturated", jobs[5].name, 0),
        ),
        twins=(
            Twin("busy_without_holder", "serve-02", "a health check runs for four minutes"),
            Twin("hot_card", f"{node}/3", "it is hot for six minutes"),
            Twin("shared_gpu_saturated", jobs[6].name, "the card has room for both"),
            Twin("shared_gpu_saturated", jobs[8].name, "it has the card to itself"),
        ),
    )


def _failures(at: int) -> Story:
    node, stalled = "train-02", ((2 * HOUR, 5 * HOUR),)
    jobs = (
        Job("assistants/pretrain-moe", node, (0, 1), at, 5 * HOUR, pauses=stalled, spinning=(0, 1)),
        Job("translation/eval-on-rank-0", node, (2, 3), at, 2 * HOUR, working=1, spinning=(3,)),
        Job("forecasting/own-device", node, (6,), at + 5 * HOUR, HOUR, working=0),
        Job("", node, (7,), at + 5 * HOUR, HOUR),
    )

    def in_turn(name: str, card: int, last_phase: Literal["Succeeded", "Failed"]) -> tuple[Job, ...]:
        pod = Job(name, node, (card,), at, 25, working=0, owner=name.partition("/")[2], last_phase=last_phase)
        return tuple(replace(pod, name=f"{name}-{number}", start=at + 30 * number) for number in range(8))

    return Story(
        jobs + in_turn("forecasting/finetune", 6, "Failed") + in_turn("translation/export", 7, "Succeeded"),
        planted=(
            Planted("hung_job", jobs[0].name, 2 * 3),
            Planted("crash_loop", "forecasting/Job/finetune", 8 * 25 / HOUR),
            Planted("maybe_wrong_card", jobs[2].name, 0),
        ),
        twins=(
            Twin("hung_job", jobs[1].name, "one rank waits, and the other works"),
            Twin("hung_job", "assistants/long-context", "it is fully busy, at full power"),
            Twin("crash_loop", "translation/Job/export", "its short pods succeed"),
            Twin("held_idle", jobs[2].name, "it works on a card that it was not given"),
        ),
    )


def _models(at: int) -> Story:
    jobs = (
        Job("assistants/old-chat", "serve-01", (0,), at, 4 * HOUR, memory_mib=40_000, working=0, tokens_per_second=0),
        Job("assistants/chat", "serve-01", (1,), at, 4 * HOUR, memory_mib=40_000, tokens_per_second=2),
    )
    return Story(
        jobs,
        planted=(Planted("idle_model", jobs[0].name, 4),),
        twins=(Twin("idle_model", jobs[1].name, "it serves little, but steadily"),),
    )


def _cloud(at: int) -> Story:
    jobs = (
        Job("forecasting/render", "burst-01", (0, 1), at, 2 * HOUR, memory_mib=40_000),
        Job("translation/transcribe", "burst-02", (0,), at, 4 * HOUR, memory_mib=40_000),
    )
    return Story(
        jobs,
        planted=(Planted("idle_cloud_node", "burst-01", 2 * 3),),
        twins=(Twin("idle_cloud_node", "burst-02", "one of its cards is held, and it goes soon after that ends"),),
        lives=(("burst-01", (at, at + 5 * HOUR)), ("burst-02", (at, at + 4 * HOUR + 10))),
    )
