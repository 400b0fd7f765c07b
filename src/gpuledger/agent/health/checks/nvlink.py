"""Whether each GPU's NVLinks are up.

NVML does not say which links should be. A card in a PCIe slot may have no bridge, and then all its links are down. So
a card is held to the settings, or else to the other cards of its model.
"""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import pynvml as nvml  # type: ignore[import-untyped]

from gpuledger.agent.health.cards import if_supported
from gpuledger.agent.health.node import Node
from gpuledger.agent.health.verdicts import Fault, Outcome
from gpuledger.model.health import Action, Check, Status


class Links(NamedTuple):
    model: str
    up: list[int]
    down: list[int]


def read_card(handle: Any) -> Links | None:
    mode = if_supported(nvml.nvmlDeviceGetMigMode, handle)
    if mode and mode[0] == nvml.NVML_DEVICE_MIG_ENABLE:
        # MIG turns the links off.
        return None
    links = Links("", [], [])
    with suppress(UnicodeDecodeError):
        links = links._replace(model=nvml.nvmlDeviceGetName(handle))
    # A number past the card's last link is an invalid argument.
    with suppress(nvml.NVMLError_InvalidArgument):
        for link in range(nvml.NVML_NVLINK_MAX_LINKS):
            if (state := if_supported(nvml.nvmlDeviceGetNvLinkState, handle, link)) is not None:
                (links.up if state == nvml.NVML_FEATURE_ENABLED else links.down).append(link)
    return links if links.up or links.down else None


def check(node: Node) -> Outcome:
    cards: list[Links] = node.values(Check.NVLINK)
    outcome = node.judge_cards(Check.NVLINK, partial(_find_faults, node.settings.nvlinks, cards), "The links are up.")
    is_wired = node.settings.nvlinks or any(card.up for card in cards)
    return outcome if is_wired else Outcome(unread=outcome.unread)


def _find_faults(expected: int | None, cards: list[Links], links: Links) -> Iterator[Fault]:
    most = max(len(card.up) for card in cards if card.model == links.model)
    if expected is not None:
        status = Status.CRITICAL if len(links.up) < expected else None
    elif links.up and len(links.up) < most:
        status = Status.CRITICAL
    else:
        # This may be how the node was built, which only the setting can tell.
        status = Status.WARNING if most and links.down else None
    if status:
        total = expected or max(most, len(links.up) + len(links.down))
        evidence = f"Links that are down: {', '.join(map(str, links.down)) or 'none that the driver lists'}."
        yield Fault("link_down", status, Action.REBOOT, f"{len(links.up)} of {total} NVLinks are up", evidence)
