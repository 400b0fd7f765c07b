"""What the cases of this benchmark share: a ledger, the names to ask about, and the ways to time and to list them."""

import gc
import os
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from benchmarks.fleets.copies import copy_name
from benchmarks.fleets.kubernetes_fleet import MONTH, KubernetesFleet
from benchmarks.fleets.kubernetes_ledger import kubernetes_ledger, settings_of
from benchmarks.fleets.large_ledger import large_copy
from benchmarks.harness.commands import Cost
from benchmarks.harness.errors import BenchmarkError
from gpuledger import Ledger
from gpuledger.core.times import HOUR_MS
from gpuledger.simulator.teams import VISION


@dataclass(frozen=True)
class Site:
    """A copy of a fleet's ledger. Files that a case writes go beside it."""

    fleet: KubernetesFleet
    folder: Path
    config: Path

    month = MONTH
    team = f"{VISION.namespace}-{copy_name(0)}"
    user = f"user1-{copy_name(0)}"

    def open(self) -> Ledger:
        return Ledger(self.folder, config=self.config)

    @contextmanager
    def copy(self) -> Iterator["Site"]:
        """Yields a site that a case may write to."""
        with large_copy(self.folder) as (folder, config):
            config.write_text(self.config.read_text())
            yield Site(self.fleet, folder, config)

    @property
    def out(self) -> Path:
        """A folder for what a case writes."""
        (folder := self.folder.with_name("out")).mkdir(exist_ok=True)
        return folder

    @property
    def node(self) -> str:
        """A node that had a fault."""
        return self.fleet.faults[0].node

    @cached_property
    def pod(self) -> str:
        """The first pod of the team that ran in the month."""
        pods = self.fleet.copied.world.schedule.pods
        pod = next(one for one in pods if one.namespace == VISION.namespace and one.slots and one.scheduled > 86400)
        return f"{self.team}/{pod.name}-{copy_name(0)}"

    @cached_property
    def line(self) -> str:
        """The id of a line of the team's statement."""
        return self.open().statement(MONTH, team=self.team).lines[0].id

    @property
    def next_hour(self) -> Path:
        """A saved reply with the hour after the ledger's last."""
        start_ms = self.fleet.day_ms(self.fleet.days)
        self.fleet.write_copies(start_ms, start_ms + HOUR_MS, path := self.out / "next-hour.json")
        return path

    @property
    def new_rate(self) -> Path:
        """A settings file in which one rate is another."""
        (path := self.out / "new-rate.toml").write_text(self.config.read_text().replace('"3.50"', '"3.40"'))
        return path

    def fill(self, template: str) -> str:
        """Replaces each name in braces, such as `{team}`, with that attribute."""
        return template.replace("{", "{0.").format(self)


class Case(NamedTuple):
    name: str
    run: Callable[[Site], Cost]


@contextmanager
def open_site(fleet: KubernetesFleet) -> Iterator[Site]:
    with large_copy(kubernetes_ledger(fleet)) as (folder, config):
        config.write_text(settings_of(fleet))
        yield Site(fleet, folder, config)


def time_call(call: Callable[[], object]) -> Cost:
    """Times a call in this process, and counts the CPU time of any workers. Its memory is not known."""
    gc.collect()
    started, cpu_seconds = time.perf_counter(), sum(os.times()[:4])
    call()
    return Cost(time.perf_counter() - started, 0, sum(os.times()[:4]) - cpu_seconds)


def require_all(kind: str, in_code: Collection[str], timed: Iterable[str], left_out: Iterable[str]) -> None:
    """Fails unless each thing that the code has is either timed or left out by name."""
    if wrong := sorted({*in_code} ^ {*timed, *left_out}):
        raise BenchmarkError(f"The {kind} in benchmarks/wide differ from those in the code: {', '.join(wrong)}.")
