"""All that a check may look at in one round."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from gpuledger.agent.health.cards import Driver, is_unsupported
from gpuledger.agent.health.history import CounterHistory
from gpuledger.agent.health.kernel_log import LoggedFaults
from gpuledger.agent.health.settings import HealthSettings, Places
from gpuledger.agent.health.verdicts import Fault, Outcome
from gpuledger.model.health import Check

# Links and Fabric Manager need some minutes after a boot, and a node must not be drained for that.
START_MS = 10 * 60_000


@dataclass(frozen=True)
class Node:
    settings: HealthSettings
    places: Places
    now_ms: int
    boot_ms: int
    deadline: float
    """The end of the round's time, on the monotonic clock."""
    counters: dict[str, CounterHistory]
    """What earlier rounds saw of the ports' counters. The check of InfiniBand brings it up to date."""
    ending_job: int | None
    """The Slurm job whose epilog this is."""
    driver: Driver
    log: LoggedFaults

    @property
    def is_starting(self) -> bool:
        return self.now_ms - self.boot_ms < START_MS

    def values(self, check: Check) -> list[Any]:
        """Returns what a check read from each card that answered and has the feature."""
        return [card.values[check] for card in self.driver.cards if card.values.get(check) is not None]

    def judge_cards(self, check: Check, find_faults: Callable[[Any], Iterable[Fault]], passed: str) -> Outcome:
        """Applies `find_faults` to what a check read from each card, and says which cards could not be read."""
        if not self.driver.cards:
            return Outcome(unread=[self.driver.unread or "The NVIDIA driver lists no GPU."])
        faults, unread, seen = [], [], set()
        for card in self.driver.cards:
            if card.values.get(check) is not None:
                found = find_faults(card.values[check])
                faults += [replace(fault, part=card.address, gpu_uuid=card.uuid) for fault in found]
                seen |= {name for name in (card.address, card.uuid, f"GPU {card.index}") if name}
            elif check in card.errors:
                if not is_unsupported(card.errors[check]):
                    unread.append(f"GPU {card.index} cannot be read ({card.errors[check]}).")
            elif check not in card.values:
                unread.append(f"GPU {card.index} does not answer.")
        return Outcome(faults, unread, passed if self.values(check) else None, seen)
