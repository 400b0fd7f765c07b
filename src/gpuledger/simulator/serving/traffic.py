"""Simulates the calls: who asked which model for how many tokens, and which processes answered.

Time is cut into *steps* of half a scrape interval, so that the two scrapers of a pair see different counts.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gpuledger.simulator import noise
from gpuledger.simulator.noise import Floats, Integers
from gpuledger.simulator.serving.story import Model, Process, ServingSpec, Story
from gpuledger.simulator.spec import DAY, HOUR

STEPS_IN_A_TICK = 2
NOBODY = -1
OUTSIDE_MODEL = "gpt-4o-mini"
_PEAK_SECOND = 14 * HOUR
_MODELS_OF_A_TEAM = 2

Counts = NDArray[np.int32]


@dataclass(frozen=True)
class Calls:
    """One caller's calls of one model. Each array has one element for each step.

    `gateway`, `prefill` and `engine` give the process that took the step's calls, by its position among the story's
    gateways or the model's processes, or NOBODY. `engine` is the one that wrote the answers.
    """

    team: str | None
    model: Model | None
    """None is a model of an outside provider."""
    requests: Counts
    input_tokens: Counts
    cached_tokens: Counts
    output_tokens: Counts
    gateway: Counts
    prefill: Counts
    engine: Counts


def step_at(spec: ServingSpec, second: int) -> int:
    """Returns the first step that begins at or after a second."""
    return -(-second * STEPS_IN_A_TICK // spec.scrape_seconds)


def demand_at(spec: ServingSpec, seconds: Integers) -> Floats:
    """Returns the demand as a part of the day's peak."""
    angle = 2 * np.pi * ((spec.clock.start_seconds + seconds - _PEAK_SECOND) % DAY) / DAY
    return 0.6 + 0.4 * np.cos(angle)


def simulate_calls(story: Story) -> Iterator[Calls]:
    spec, called = story.spec, [model for model in story.models if model.is_called]
    gateways = _Balancer(spec, story.gateways, ("both",))
    for position, model in enumerate(called):
        pools = _Balancer(spec, model.processes, ("prefill",)), _Balancer(spec, model.processes, ("both", "decode"))
        gpus = sum(seat.gpus for seat in model.seats)
        teams = [
            team for number, team in enumerate(spec.teams) if (position - number) % len(called) < _MODELS_OF_A_TEAM
        ]
        for team in teams:
            yield _draw_calls(spec, team, model, gpus / len(teams), gateways, pools)
        if position == 0:
            # One key belongs to no team, and one client goes round the gateway.
            yield _draw_calls(spec, None, model, gpus * 0.1, gateways, pools)
            yield _draw_calls(spec, None, model, gpus * 0.02, None, pools)
    yield _draw_calls(spec, spec.teams[0], None, 0.2, gateways, None)


class _Balancer:
    """Sends each step's calls to one of the processes that are ready."""

    def __init__(self, spec: ServingSpec, processes: Sequence[Process], roles: tuple[str, ...]) -> None:
        step_count = spec.clock.ticks * STEPS_IN_A_TICK
        ready_steps = [
            np.arange(step_at(spec, one.ready), min(step_at(spec, one.end), step_count) if one.role in roles else 0)
            for one in processes
        ]
        steps, numbers = np.concatenate(ready_steps), np.arange(len(processes)).repeat(list(map(len, ready_steps)))
        self.ready_count: Integers = np.bincount(steps, minlength=step_count)
        # The processes that are ready in one step follow those of the step before.
        self._ready = np.append(numbers[steps.argsort(kind="stable")], NOBODY)
        self._first_of_step = self.ready_count.cumsum() - self.ready_count

    def choose(self, stream: int) -> Counts:
        steps = np.arange(len(self.ready_count))
        rank = (noise.uniform(stream, steps) * self.ready_count).astype(np.int64)
        return np.where(self.ready_count > 0, self._ready[self._first_of_step + rank], NOBODY).astype(np.int32)


def _draw_calls(
    spec: ServingSpec,
    team: str | None,
    model: Model | None,
    requests_a_second: float,
    gateways: _Balancer | None,
    pools: tuple[_Balancer, _Balancer] | None,
) -> Calls:
    steps = np.arange(spec.clock.ticks * STEPS_IN_A_TICK)
    streams = (noise.key(spec.seed, team, model and model.name, bool(gateways), number) for number in range(16))
    nobody = np.full(len(steps), NOBODY, np.int32)
    gateway = gateways.choose(next(streams)) if gateways else nobody
    prefill, engine = (pool.choose(next(streams)) for pool in pools) if pools else (nobody, nobody)
    # A call fails, and counts nowhere, while a pool that it needs has no process.
    is_answered = np.ones(len(steps), np.bool_)
    for balancer in (gateways, *(pools or ())):
        if balancer and balancer.ready_count.any():
            is_answered &= balancer.ready_count > 0

    # Each caller has its own habits: how often it calls, how long its prompts and answers are, and what it repeats.
    often, prompt, answer, repeated = noise.uniform(next(streams), np.arange(4)).tolist()
    step_seconds = spec.scrape_seconds / STEPS_IN_A_TICK
    expected = (
        requests_a_second * (0.5 + often) * step_seconds * demand_at(spec, (steps * step_seconds).astype(np.int64))
    )
    requests = np.where(is_answered, np.floor(expected * 2 * noise.uniform(next(streams), steps) + 0.5), 0)
    inputs = np.rint(requests * (400 + 2600 * prompt) * noise.wobble(next(streams), steps, 0.3))
    cached = np.floor(inputs * 0.6 * repeated * noise.wobble(next(streams), steps, 0.3))
    outputs = np.rint(requests * (100 + 500 * answer) * noise.wobble(next(streams), steps, 0.3))
    counts = [one.astype(np.int32) for one in (requests, inputs, cached, outputs)]
    return Calls(team, model, counts[0], counts[1], counts[2], counts[3], gateway, prefill, engine)
