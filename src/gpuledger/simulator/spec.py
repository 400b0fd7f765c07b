"""The options of a simulated fleet, and the simulator's clock.

Schedules count seconds since the start. Telemetry counts ticks: tick n is the n-th scrape interval.
"""

import math
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Literal, get_args

MINUTE = 60
HOUR = 3600
DAY = 86400

NodeKind = Literal["h100", "a100", "mig", "shared"]


@dataclass(frozen=True)
class FleetSpec:
    """The options of a simulated Kubernetes fleet. Equal specs give equal fleets, sample for sample."""

    start: datetime
    hours: int
    seed: int = 1
    nodes: int = 6
    scrape_seconds: int = 30
    replicas: int = 2
    cluster: str | None = None
    cpu_pods_per_gpu_pod: int = 0
    kube_state: bool = True
    occupancy: bool = True
    incidents: bool = True
    node_kinds: tuple[NodeKind, ...] = ()
    job_length: int = 1

    def __post_init__(self) -> None:
        problems = [
            f"{name} must be at least 1, not {getattr(self, name)}"
            for name in ("hours", "nodes", "replicas", "job_length")
            if getattr(self, name) < 1
        ]
        if self.start.utcoffset() != timedelta(0) or self.start.timestamp() % HOUR:
            problems.append(f"start must be a whole hour in UTC, not {self.start.isoformat()}")
        if self.scrape_seconds < 1 or 240 % self.scrape_seconds:
            problems.append(f"scrape_seconds must divide 240, as 15, 30 and 60 do, not {self.scrape_seconds}")
        if self.cpu_pods_per_gpu_pod < 0:
            problems.append(f"cpu_pods_per_gpu_pod must be 0 or more, not {self.cpu_pods_per_gpu_pod}")
        if not set(self.node_kinds) <= set(get_args(NodeKind)):
            problems.append(f"node_kinds must be among {', '.join(get_args(NodeKind))}, not {self.node_kinds}")
        elif self.incidents and self.node_kinds and self.node_kinds[0] != "h100":
            problems.append("incidents need a first node of the kind h100, which is the one that is cordoned")
        if problems:
            raise ValueError("; ".join(problems))

    @property
    def start_seconds(self) -> int:
        """The start, in Unix seconds."""
        return int(self.start.timestamp())

    @property
    def seconds(self) -> int:
        return self.hours * HOUR

    @property
    def ticks(self) -> int:
        return self.seconds // self.scrape_seconds

    @property
    def round_seconds(self) -> int:
        """The length of a scheduling round.

        Holdings and incidents begin and end on a round, so no tick is cut in two.
        """
        return math.lcm(MINUTE, self.scrape_seconds)

    def next_round(self, second: float) -> int:
        """Returns the first scheduling round at or after a second."""
        return math.ceil(second / self.round_seconds) * self.round_seconds

    def tick_at(self, second: int) -> int:
        """Returns the first tick whose scrape sees what happened at a second."""
        return -(-second // self.scrape_seconds)

    def clip(self, start: int, end: int, window: range) -> range:
        """Returns the ticks of a window whose scrapes see something that lasts over the seconds [start, end)."""
        return range(max(self.tick_at(start), window.start), min(self.tick_at(end), window.stop))
