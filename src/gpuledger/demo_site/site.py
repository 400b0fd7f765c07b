"""Simulates the demo's clusters, and saves what their Prometheus, sacct and administrator would have written.

A Slurm cluster has run since the start of last month, and three Kubernetes clusters for the last few days.
"""

from collections.abc import Iterator
from datetime import timedelta
from importlib.resources import files
from itertools import chain
from pathlib import Path
from zoneinfo import ZoneInfo

from gpuledger.core import times
from gpuledger.core.period import Period
from gpuledger.core.times import DAY_MS, HOUR_MS, rfc3339, to_datetime
from gpuledger.demo_site.certification import certify_simulated
from gpuledger.ledger.store import Store
from gpuledger.model.settings.schema import Settings
from gpuledger.simulator import (
    FleetSpec,
    ServingSpec,
    SlurmSpec,
    WasteSpec,
    simulate,
    simulate_serving,
    simulate_slurm,
    simulate_waste,
    write_api_reply,
)

LATE_CLUSTER = "simulated-lab"
_SLURM_CLUSTER = "simulated-slurm"
_BAD_NODE, _BAD_LINK_GBS = "gpu001", 96.0
_RECENT_DAYS = 3
_DAYS_IN_A_FILE = 10


def write_settings(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    (path := folder / "gpuledger.toml").write_bytes((files("gpuledger.demo_site") / "demo.toml").read_bytes())
    return path


class DemoSite:
    """The demo's simulated clusters, which write their files into `folder`."""

    def __init__(self, folder: Path, seed: int, now_ms: int) -> None:
        self._folder, self._seed, utc = folder, seed, ZoneInfo("UTC")
        self._end_ms = now_ms - now_ms % DAY_MS
        self._recent_ms = self._end_ms - _RECENT_DAYS * DAY_MS
        self.last_month = times.month_after(times.month_name(times.local_date(now_ms, utc)), -1)
        self._start_ms = times.midnight_ms(times.first_day(self.last_month), utc)
        self.recent = Period(start=rfc3339(self._recent_ms), end=rfc3339(self._end_ms))
        hours = (self._end_ms - self._start_ms) // HOUR_MS
        self._slurm = simulate_slurm(SlurmSpec(to_datetime(self._start_ms), hours, seed, 2, 120, _SLURM_CLUSTER))

    def sources(self) -> Iterator[tuple[Path, float]]:
        """Yields each file to ingest, with the fraction of the work that precedes it.

        A file of samples is deleted before the next is written.
        """
        recent, slurm, seed = to_datetime(self._recent_ms), self._slurm, self._seed
        mixed = simulate(FleetSpec(recent, _RECENT_DAYS * 24, seed, scrape_seconds=120, cluster="simulated-k8s"))
        research = simulate_waste(WasteSpec(recent, seed, cluster="simulated-dev"))
        serving = simulate_serving(
            ServingSpec(recent, _RECENT_DAYS * 24, seed, 120, scrapers=1, cluster="simulated-llm")
        )
        slurm.write_sacct(path := self._folder / "simulated.sacct")
        yield path, 0
        windows = [
            *times.cut_at_multiples(self._start_ms, self._recent_ms, _DAYS_IN_A_FILE * DAY_MS),
            *times.cut_at_multiples(self._recent_ms, self._end_ms, DAY_MS),
        ]
        for done, (start_ms, end_ms) in enumerate(windows):
            clusters = (slurm, mixed, research, serving) if start_ms >= self._recent_ms else (slurm,)
            path = self._folder / f"simulated-{rfc3339(start_ms)[:10]}.json"
            write_api_reply(chain.from_iterable(cluster.series(start_ms, end_ms) for cluster in clusters), path)
            yield path, done / len(windows)
            path.unlink()

    def certify(self, store: Store, settings: Settings) -> None:
        """Stores three certifications: a node passes, fails two days later while still in use, and passes after its
        repair.
        """
        sound = {
            node.name: (node.model.name, 470.0 if "H100" in node.model.name else 235.0) for node in self._slurm.nodes
        }
        faulty = sound | {_BAD_NODE: (sound[_BAD_NODE][0], _BAD_LINK_GBS)}
        for hours_ago, nodes in ((94, sound), (46, faulty), (33, {_BAD_NODE: sound[_BAD_NODE]})):
            certify_simulated(store, settings, self._folder, _SLURM_CLUSTER, nodes, self._end_ms - hours_ago * HOUR_MS)

    def late_jobs(self) -> Path:
        """Writes a spreadsheet of jobs that turns up after last month was closed, and returns its path."""
        day = times.first_day(self.last_month) + timedelta(days=9)
        rows = [
            f"screen-{n},chemistry,4,{day + timedelta(n)}T08:00,{day + timedelta(n)}T20:00,A100,0.7" for n in (1, 2)
        ]
        path = self._folder / "simulated-lab.csv"
        path.write_text("\n".join(["job,team,gpus,start,end,gpu_model,utilization", *rows, ""]), encoding="utf-8")
        return path
