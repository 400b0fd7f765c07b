"""Says what a reader of `gpuledger inference` must know before trusting its figures."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from gpuledger.analysis.inference.calls import Offering
from gpuledger.analysis.inference.served import Portion, Served
from gpuledger.analysis.usage.findings import hours_text, unpriced_usage
from gpuledger.core.findings import Finding, some_of
from gpuledger.core.formatting import percent
from gpuledger.model.counters import UNKNOWN

NOTABLE_PART = 0.02


def find_missing_counters(portions: Sequence[Portion]) -> Iterator[Finding]:
    """Yields a warning for each model whose pods went unread for longer than they need to start."""
    held_us, unread_us, start_up_us = Counter[str](), Counter[str](), Counter[str]()
    for portion in portions:
        held_us[portion.model] += portion.held_us
        unread_us[portion.model] += round(portion.held_us * (1 - portion.coverage))
        if portion.pod:
            start_up_us[portion.model] += round(portion.held_us * portion.pod.start_up_part)
    for model in sorted(held_us):
        if unread_us[model] - start_up_us[model] > NOTABLE_PART * held_us[model]:
            yield Finding(
                "counters_missing",
                "warning",
                model,
                f"The counters of {model} were not read for {hours_text(unread_us[model])} of the "
                f"{hours_text(held_us[model])} that its pods held ({percent(unread_us[model] / held_us[model])}). "
                "Tokens that were served then may be missing, which makes the others look dearer.",
                "Check that every replica is scraped, and ingest that time again.",
            )


def find_doubts(portions: Sequence[Portion]) -> Iterator[Finding]:
    """Yields the findings about some portions, which tell nothing of any others."""
    yield from (missing := list(find_missing_counters(portions)))
    held_us, served, without_gpus = Counter[str](), Counter[str](), Counter[str]()
    for portion in portions:
        held_us[portion.model] += portion.held_us
        served[portion.model] += portion.tokens.total
        without_gpus[portion.model] += 0 if portion.usage else portion.tokens.total
    for model in sorted((+held_us).keys() - (+served).keys() - {finding.subject for finding in missing}):
        message = f"{model} held {hours_text(held_us[model])} and served nothing, so it has no cost per token."
        yield Finding("idle_model", "warning", model, message, "Scale it to zero, or remove it.")
    if UNKNOWN in held_us:
        yield Finding(
            "model_unknown",
            "warning",
            UNKNOWN,
            f"Some counters name no model, and are shown as {UNKNOWN}.",
            "Name their pods under `pods` in an [[inference.model]].",
        )
    if lacking := +without_gpus:
        yield Finding(
            "tokens_without_gpus",
            "warning",
            some_of(lacking),
            f"{lacking.total():,} tokens of {some_of(lacking)} were counted where no pod is known to have held a GPU. "
            "They are in no cost per token.",
            "Have the scrape add the labels namespace and pod. If other pods do the work, name them under `pods` in "
            "an [[inference.model]].",
        )
    yield from unpriced_usage(list({id(one.usage): one.usage for one in portions if one.usage}.values()))


def find_disagreement(offering: Offering, served: Served) -> Iterator[Finding]:
    if offering.has_unlabelled_prefill:
        yield Finding(
            "pools_not_labelled",
            "warning",
            offering.model,
            f"Some pods of {offering.model} give one token a request, as prefill pods do, and have no role. If they "
            "are prefill pods, the model's input and requests count twice.",
            "Give the pods the label llm-d.ai/role, or have the scrape add `role`, as prefill or decode.",
        )
    if (offering.calls or offering.is_spread) and offering.measure_disagreement(served):
        message = f"In this period, {offering.describe_disagreement()}."
        remedy = "Look for callers that go round the gateway, and for pods or gateways that are not scraped."
        yield Finding("tokens_disagree", "warning", offering.model, message, remedy)


def describe_unserved(tokens: Mapping[str, int]) -> Iterator[Finding]:
    if names := [name for name, count in tokens.items() if count]:
        yield Finding(
            "outside_models",
            "info",
            some_of(names),
            f"A gateway counted {sum(tokens.values()):,} tokens for {some_of(names, 8)}, which no engine in the "
            "ledger served. They are left out.",
            "That is right for an outside provider. For a model of yours, add the name to its `aliases` in an "
            "[[inference.model]].",
        )
