"""Says what could not be judged or priced, so that a report without findings is not taken to mean no waste."""

from collections.abc import Iterator, Sequence

from gpuledger.analysis.usage.findings import hours_text, missing_signal
from gpuledger.analysis.waste.context import CheckContext
from gpuledger.analysis.waste.payers import Payer
from gpuledger.billing.rules import models
from gpuledger.core.findings import Finding, some_of
from gpuledger.model.readings import Ints

# Scrapes and scheduler times never quite line up, nor do two signals.
_NOTABLE_PART = 0.02


def judged_us(context: CheckContext, chosen: Ints) -> int:
    """Returns the time of the chosen groups whose readings were neither missing, doubted nor frozen."""
    measured_us, doubted_us, frozen_us = (
        context.groups[f"{one}_us"][chosen] for one in ("measured", "doubted", "frozen")
    )
    return int((measured_us - doubted_us - frozen_us).clip(0).sum())


def find_coverage_gaps(context: CheckContext, wanted: Ints) -> Iterator[Finding]:
    """Yields a finding for each reason why some time of the wanted groups was not judged or not priced."""
    groups = context.groups
    if not len(wanted):
        if groups.in_period.any():
            yield Finding("no_match", "warning", "where", "No usage matches --where.", "Check its keys and globs.")
        else:
            remedy = "See what was read with `gpuledger ingests`, and ingest this period."
            yield Finding("empty_period", "warning", "period", "The ledger has no usage in this period.", remedy)
        return
    held = wanted[groups.held[wanted]]
    held_us, measured_us, doubted_us = (
        int(groups[name][held].sum()) for name in ("time_us", "measured_us", "doubted_us")
    )
    if held_us - measured_us > held_us * _NOTABLE_PART:
        yield Finding(
            "not_measured",
            "info" if measured_us else "warning",
            "coverage",
            f"{hours_text(held_us - measured_us)} of {hours_text(held_us)} held have no activity reading, "
            "and were not judged.",
            "Ingest an exporter's samples for those times; `gpuledger report --by node` shows where they lack.",
        )
    if doubted_us > held_us * _NOTABLE_PART:
        yield Finding(
            "idle_not_confirmed",
            "info",
            "signals",
            f"{hours_text(doubted_us)} held read as idle, but power or another counter did not agree, "
            "so they were not counted.",
            "Export DCGM_FI_DEV_GPU_UTIL and power, and restart an exporter whose profiling counters stay at 0. "
            "If these cards draw more when idle, set waste.idle_watts.",
        )
    yield from _missing_signals(context, held, groups.payers_of(wanted))
    unpriced = wanted[~groups.priced[wanted]]
    if (lacking := unpriced[groups.held[unpriced] | (groups.counted_us[unpriced] > 0)]).size:
        names = some_of(groups.texts("gpu_model", lacking)) or "GPUs of unknown model"
        yield Finding(
            "unpriced_usage",
            "info",
            names,
            f"There is no rate for {names}, so that waste has hours and no cost.",
            "Pass --rate 3.50 for one price, or add a [[rate]] to the settings.",
        )


def _missing_signals(context: CheckContext, held: Ints, payers: Sequence[Payer]) -> Iterator[Finding]:
    groups = context.groups
    measured = held[groups["sound_activity_us"][held] > 0]

    def models_without(column: str) -> set[str | None]:
        having = groups.texts("gpu_model", held[groups[column][held] > 0])
        return {model for model in groups.texts("gpu_model", measured) if model not in having}

    for terms in {payer.terms.signal: payer.terms for payer in payers}.values():
        if lacking := models_without(f"sound_{terms.signal}_us"):
            yield missing_signal(models.effective_signal(terms), lacking)
    measured = measured[groups.on_card[measured]]
    if lacking := models_without("sound_memory_us"):
        names = some_of(filter(None, lacking))
        yield Finding(
            "no_memory_used",
            "info",
            names,
            f"{names} did not report memory, so no smaller slice or cheaper card was looked for.",
            "Enable DCGM_FI_DEV_FB_USED, or gpu_used_vram, in the exporter's counters.",
        )
