"""The retirement of bad memory pages, which cards before Ampere do."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import pynvml as nvml  # type: ignore[import-untyped]

from gpuledger.agent.health.node import Node
from gpuledger.agent.health.verdicts import Fault, Outcome
from gpuledger.model.health import Action, Check, Status


class Pages(NamedTuple):
    single_bit: int
    double_bit: int
    pending: int


def read_card(handle: Any) -> Pages:
    return Pages(
        len(nvml.nvmlDeviceGetRetiredPages(handle, nvml.NVML_PAGE_RETIREMENT_CAUSE_MULTIPLE_SINGLE_BIT_ECC_ERRORS)),
        len(nvml.nvmlDeviceGetRetiredPages(handle, nvml.NVML_PAGE_RETIREMENT_CAUSE_DOUBLE_BIT_ECC_ERROR)),
        nvml.nvmlDeviceGetRetiredPagesPendingStatus(handle),
    )


def check(node: Node) -> Outcome:
    most = node.settings.most_retired_pages
    passed = f"No retirement is pending, and no GPU has retired over {most} pages for one cause."
    return node.judge_cards(Check.RETIRED_PAGES, partial(_find_faults, most), passed)


def _find_faults(most: int, pages: Pages) -> Iterator[Fault]:
    evidence = f"Pages retired: {pages.double_bit} for double-bit errors, {pages.single_bit} for single-bit ones."
    if max(pages.single_bit, pages.double_bit) > most:
        yield Fault("too_many_pages", Status.CRITICAL, Action.REPLACE, f"Over {most} retired pages", evidence)
    if pages.pending:
        yield Fault("retirement_pending", Status.CRITICAL, Action.RESET_GPU, "A bad page waits to be retired", evidence)
