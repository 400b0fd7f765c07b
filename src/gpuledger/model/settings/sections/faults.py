"""The settings for what hardware faults are refunded."""

from msgspec import Struct

from gpuledger.core.times import parse_duration_ms
from gpuledger.model.settings.sections.schedule import check_duration


class Faults(Struct, frozen=True, kw_only=True):
    """What is refunded after a hardware fault."""

    lost_work: str = "24h"
    """How much of a job's time before the fault that ended it counts as lost, from 0s to 30d."""

    def __post_init__(self) -> None:
        check_duration(self, "lost_work", "0s", "30d")

    @property
    def lost_work_ms(self) -> int:
        return parse_duration_ms(self.lost_work)
