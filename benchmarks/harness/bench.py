"""What the benchmarks of one run share."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.fleets.datasets import Dataset
from benchmarks.harness.progress import say


@dataclass
class Bench:
    datasets: dict[str, Dataset]
    repeat: int
    against: Path | None = None
    """The command of another build, to compare with."""
    only: Sequence[str] = ()
    """Globs that choose among the cases of `wide`."""

    def interleaved(self, tasks: Mapping[str, Callable[[], Any]]) -> Iterable[list[Any]]:
        """Each task's results. Every other round is backwards, so that a drifting machine favours no task."""
        results: dict[str, list[Any]] = {name: [] for name in tasks}
        for number in range(self.repeat):
            for name in list(tasks)[:: -1 if number % 2 else 1]:
                say(f"Round {number + 1} of {self.repeat}: {name}")
                results[name].append(tasks[name]())
        return results.values()
