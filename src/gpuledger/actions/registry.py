"""The kinds of policy and the levers that the engine knows."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from gpuledger.actions.idle import IdlePolicies
from gpuledger.actions.protocols import Lever, PolicyKind
from gpuledger.ledger.store import Store
from gpuledger.model.settings.schema import Settings

# By the `when` of a policy.
KINDS: dict[str, PolicyKind] = {
    "idle": IdlePolicies(),
}


@contextmanager
def open_levers(store: Store, settings: Settings, folder: Path) -> Iterator[Sequence[Lever]]:
    """Yields the levers of the settings' sources, for one round. The first that handles a subject is used.

    Relative paths in the settings start in `folder`. A lever connects only when it is first used.
    """
    yield []
