from contextlib import nullcontext

import pytest

from gpuledger.actions import registry


@pytest.fixture
def use_lever(monkeypatch):
    """Has commands and the schedule use a lever in place of the real ones."""
    return lambda lever: monkeypatch.setattr(registry, "open_levers", lambda *_, **__: nullcontext([lever]))
