"""What a round of policies is given: the ledger, the clock, and its ways to the sources, schedulers and people."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from gpuledger.actions.notices import Messenger
from gpuledger.actions.protocols import Lever, PolicyKind
from gpuledger.core.findings import Finding
from gpuledger.core.times import Interval
from gpuledger.ledger.store import Snapshot, Store
from gpuledger.model.settings.schema import Settings


@dataclass(frozen=True)
class Surroundings:
    """All that a round touches."""

    store: Store
    settings: Settings
    clock: Callable[[], int]
    kinds: Mapping[str, PolicyKind]
    levers: Sequence[Lever]
    messenger: Messenger
    open_metered: Callable[[Sequence[Interval]], AbstractContextManager[Snapshot]]
    """Opens a snapshot whose usage in the intervals is true to the settings."""
    read_newest: Callable[[], Sequence[Finding]]
    """Reads the sources up to the present, and returns a finding for each that failed."""
    require_lead: Callable[[], None]
    """Raises if this process is stopping, or if another has taken over. It is called before each outward step."""
    doubt_settings: Callable[[], str | None] = lambda: None
    """Says why the round's policies may no longer be what the admin wants, or returns None."""
    read_newest_telemetry: Callable[[], Sequence[Finding]] = list
    """Does what `read_newest` does, but only for the sources that can show a fault."""
    folder: Path = Path()
    """Relative paths in the settings start here."""
