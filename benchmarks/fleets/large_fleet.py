"""A Slurm cluster of 4,096 GPUs and 200 teams, made in arrays, since the simulator is too slow at this size.

Its cards are cut into lanes of 1 to 16, and each lane runs its jobs in turn. Jobs start and end on a sample.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import msgspec
import numpy as np

START = np.datetime64("2026-09-01T00:00:00")
NODES, CARDS_A_NODE, TEAMS = 512, 8, 200
GPUS = NODES * CARDS_A_NODE
TICK_SECONDS = 300
"""Between samples."""
TICKS_A_DAY = 86400 // TICK_SECONDS
CLUSTER = "hpc"


@dataclass(frozen=True)
class Model:
    name: str
    partition: str
    nodes: int
    memory_mib: int
    peak_watts: int


MODELS = (
    Model("NVIDIA H100 80GB HBM3", "h100", 256, 81_000, 700),
    Model("NVIDIA A100-SXM4-80GB", "a100", 192, 81_000, 400),
    Model("NVIDIA L40S", "l40s", 64, 46_000, 350),
)
_MODEL_OF_CARD = [model for model in MODELS for _ in range(model.nodes * CARDS_A_NODE)]
# The lanes of every 16 nodes.
_LANE_GPUS = [16] + [8] * 4 + [4] * 6 + [2] * 12 + [1] * 32
_HEADER = (
    "JobID|JobIDRaw|Cluster|JobName|User|Account|Partition|QOS|State|Submit|Eligible|Start|End|ElapsedRaw|"
    "TimelimitRaw|NodeList|ReqTRES|AllocTRES\n"
)
_FIRST_JOB_ID = 1_000_000


@dataclass(frozen=True)
class Jobs:
    """One element a job. Those that start at or after `ticks` are still waiting, and the others have ended."""

    ticks: int
    first_card: np.ndarray
    gpus: np.ndarray
    working_gpus: np.ndarray
    """The rest of its GPUs are held and idle."""
    start_tick: np.ndarray
    end_tick: np.ndarray
    wait_seconds: np.ndarray
    team: np.ndarray
    activity_ratio: np.ndarray
    memory_ratio: np.ndarray

    @property
    def held_gpu_hours(self) -> np.ndarray:
        return self.gpus * (self.end_tick - self.start_tick).clip(0) * TICK_SECONDS / 3600


def team_name(number: int) -> str:
    return f"team-{number:03}"


def account_name(number: int) -> str:
    return f"lab{number:03}"


def model_of(card: int) -> Model:
    return _MODEL_OF_CARD[card]


def jobs_of(days: int) -> Jobs:
    random, ticks = np.random.default_rng(0), days * TICKS_A_DAY
    lane_gpus = np.tile(_LANE_GPUS, GPUS // sum(_LANE_GPUS))
    shape = 40 + 4 * days, len(lane_gpus)
    lengths = np.ceil(random.lognormal(4.4, 1.05, shape)).clip(1, 7 * TICKS_A_DAY).astype(int)
    pauses = random.exponential(14, shape).astype(int)
    # From before the start, so that the first hours are like any others.
    ends = (lengths + pauses).cumsum(axis=0) - 4 * TICKS_A_DAY
    starts, waits = (ends - lengths).clip(0), random.lognormal(6.5, 1.6, shape).astype(int)
    kept = (ends > 0) & (starts * TICK_SECONDS - waits < ticks * TICK_SECONDS)
    gpus, count = np.broadcast_to(lane_gpus, shape)[kept], kept.sum()
    habit = random.random(count)
    return Jobs(
        ticks=ticks,
        first_card=np.broadcast_to(lane_gpus.cumsum() - lane_gpus, shape)[kept],
        gpus=gpus,
        working_gpus=np.select([habit < 0.05, habit < 0.09], [0, 1], gpus),
        start_tick=starts[kept],
        end_tick=ends[kept].clip(max=ticks),
        wait_seconds=waits[kept],
        team=(TEAMS * random.random(count) ** 2).astype(int),
        activity_ratio=0.1 + 0.88 * random.beta(3, 1.5, count),
        memory_ratio=random.uniform(0.04, 0.97, count),
    )


def sacct_lines(jobs: Jobs) -> Iterator[str]:
    yield _HEADER
    moments = jobs.start_tick * TICK_SECONDS, jobs.end_tick * TICK_SECONDS
    times = (np.datetime_as_string(START + at).tolist() for at in (moments[0] - jobs.wait_seconds, *moments))
    numbers = (column.tolist() for column in (moments[1] - moments[0], jobs.first_card, jobs.gpus, jobs.team))
    for index, (submit, start, end, elapsed, card, gpus, team) in enumerate(zip(*times, *numbers, strict=True)):
        job, first, last = _FIRST_JOB_ID + index, card // CARDS_A_NODE, (card + gpus - 1) // CARDS_A_NODE
        nodes = f"gpu{first:03}" if first == last else f"gpu[{first:03}-{last:03}]"
        tres = f"cpu={12 * gpus},gres/gpu={gpus},mem={96 * gpus}G,node={last - first + 1}"
        who = f"user{team:03}{'abcde'[index % 5]}|{account_name(team)}|{model_of(card).partition}|normal"
        state = "COMPLETED" if index % 9 else "FAILED"
        run = f"{state}|{submit}|{submit}|{start}|{end}|{elapsed}|10080|{nodes}|{tres}|{tres}"
        waiting = f"PENDING|{submit}|{submit}|Unknown|Unknown|0|10080|None assigned|{tres}|"
        yield f"{job}|{job}|{CLUSTER}|train-{index % 977}|{who}|{run if elapsed > 0 else waiting}\n"


def telemetry_reply(jobs: Jobs, day: int) -> bytes:
    """One day of dcgm-exporter's series, as the query API returns them."""
    first_tick = day * TICKS_A_DAY
    holders, working = np.full((GPUS, TICKS_A_DAY), -1), np.zeros((GPUS, TICKS_A_DAY), bool)
    starts, ends = ((ticks - first_tick).clip(0, TICKS_A_DAY) for ticks in (jobs.start_tick, jobs.end_tick))
    for job in np.flatnonzero(starts < ends):
        card, during = jobs.first_card[job], slice(starts[job], ends[job])
        holders[card : card + jobs.gpus[job], during] = job
        working[card : card + jobs.working_gpus[job], during] = True
    readings = _readings(jobs, holders, working, np.random.default_rng([1, day]))
    stays: dict[tuple[int, int], list[slice]] = {}
    for card, own in enumerate(holders):
        for start, end in pairwise([0, *(np.flatnonzero(np.diff(own)) + 1).tolist(), TICKS_A_DAY]):
            stays.setdefault((card, int(own[start])), []).append(slice(start, end))
    seconds = START.astype(int) + (first_tick + np.arange(TICKS_A_DAY)) * TICK_SECONDS
    result = []
    for metric, (steps, decimals) in readings.items():
        samples = _spelled(seconds, steps, decimals)
        for (card, job), during in stays.items():
            values = b"".join(samples[card, ticks].tobytes() for ticks in during).translate(None, b"\0")
            result.append({"metric": _labels(card, job, metric), "values": msgspec.Raw(b"[%s]" % values[:-1])})
    return msgspec.json.encode({"status": "success", "data": {"resultType": "matrix", "result": result}})


def _spelled(seconds: np.ndarray, steps: np.ndarray, decimals: int) -> np.ndarray:
    """Each sample as `[time,"value"],`, padded with zero bytes."""
    times = np.array([b'[%d,"' % second for second in seconds.tolist()])
    values = np.array([b'%g"],' % (step / 10**decimals) for step in range(steps.max() + 1)])
    samples = np.empty(steps.shape, [("time", times.dtype), ("value", values.dtype)])
    samples["time"], samples["value"] = times, values[steps]
    return samples


def _readings(
    jobs: Jobs, holders: np.ndarray, working: np.ndarray, random: np.random.Generator
) -> dict[str, tuple[np.ndarray, int]]:
    """By metric: whole numbers, and how many of their digits are decimals."""
    memory_mib, peak_watts = np.array([(model.memory_mib, model.peak_watts) for model in _MODEL_OF_CARD]).T[..., None]
    activity = (working * jobs.activity_ratio[holders] * random.uniform(0.85, 1.15, holders.shape)).clip(0, 1)
    load = 0.1 + 0.85 * activity + random.uniform(0, 0.02, holders.shape)
    readings = {
        "DCGM_FI_DEV_GPU_UTIL": (100 * activity, 0),
        "DCGM_FI_PROF_SM_OCCUPANCY": (activity * (0.4 + 0.4 * jobs.memory_ratio[holders]), 3),
        "DCGM_FI_DEV_FB_USED": (working * jobs.memory_ratio[holders] * memory_mib, 0),
        "DCGM_FI_DEV_POWER_USAGE": (load * peak_watts, 1),
        "DCGM_FI_DEV_GPU_TEMP": (26 + 50 * load + random.uniform(0, 4, holders.shape), 0),
    }
    return {name: (np.rint(values * 10**places).astype(int), places) for name, (values, places) in readings.items()}


def _labels(card: int, job: int, metric: str) -> dict[str, str]:
    node, index = divmod(card, CARDS_A_NODE)
    labels = {
        "__name__": metric,
        "cluster": CLUSTER,
        "Hostname": f"gpu{node:03}",
        "gpu": str(index),
        "UUID": f"GPU-{node:08x}-0000-4000-8000-{index:012x}",
        "modelName": model_of(card).name,
    }
    return labels | {"hpc_job": str(_FIRST_JOB_ID + job)} if job >= 0 else labels
