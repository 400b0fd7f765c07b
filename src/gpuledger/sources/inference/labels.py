"""Says what a token counter's labels mean, and keeps nothing else of them.

A gateway's labels hold mail addresses, IP addresses and keys. No label is stored but for the namespace, the pod, the
model, the role and the caller, and nothing that a client sent has a digest of its own.
"""

import hashlib
import ipaddress
import re
from functools import lru_cache

from gpuledger.model.counters import (
    DECODE,
    DIALECTS_WITH_FIXED_LABELS,
    ENGINE,
    GATEWAY,
    OUTSIDE,
    PREFILL,
    CounterSeries,
    Figure,
    Server,
)
from gpuledger.model.settings.schema import Telemetry
from gpuledger.sources.inference.dialects import PROCESS_START, plain_name, vocabulary_for
from gpuledger.sources.samples import Labels, first_label

_MODEL_LABELS = ("model_name", "model")
_ROLE_LABELS = ("engine_type", "llm_d_ai_role", "llm_isvc_role", "role", "dynamo_component")
# These differ between two scrapes of one process.
_STREAM_LABEL = re.compile(r"job|service|endpoint|prometheus|(.*_)?replica(__)?")
# A scrape adds these too, or copies them from the pod. None tells two counters of one process apart.
_TARGET_LABEL = re.compile(
    r"__name__|(exported_)?(instance|namespace|pod|container|node|cluster)|pod_name|app|pod_template_hash"
    r"|controller_revision_hash|(kubernetes|k8s|helm|llm_d_ai)_.*|.*_(io|sh)_.*"
)
# The servers with fixed labels write none but these. Ray adds the capitalised ones.
_OF_SERVERS = (
    *(*_MODEL_LABELS, "engine", "finished_reason", "method", "ReplicaId", "WorkerId"),
    *("version", "request_type", "status", "error_type", "exported_endpoint", "priority"),
    *("response_metric_type", "api_surface"),
)
# LiteLLM writes the first for a label that it lacks. The llm-d router writes the others.
_NO_VALUE, _NO_CALLER = "None", ("default-flow", "other")
_MAIL_OR_KEY = re.compile(r"(@|%40)[\w-]+(\.[\w-]+)*\.[a-z]{2,}|^(sk-|bearer )|[0-9a-f]{64}", re.IGNORECASE)
_IP_V4 = re.compile(r"(?<![\w.])\d{1,3}(\.\d{1,3}){3}(?![\w.])")
# LiteLLM puts the protocol before the name of a model that is hosted.
_PROTOCOL = re.compile(r"^(hosted_vllm|openai|nvidia_nim|triton)/")
# LiteLLM reaches a site's own servers through these providers.
_OWN_PROVIDERS = (
    *("hosted_vllm", "vllm", "openai", "text-completion-openai", "custom_openai", "openai_like", "litellm_proxy"),
    *("nvidia_nim", "triton", "huggingface", "ollama", "ollama_chat"),
)
# The provider `openai` is OpenAI itself for these models.
_OPENAI_MODEL = re.compile(r"(openai/)?(ft:)?(gpt-(?!oss)|o\d|chatgpt-|text-embedding-|dall-e|tts-1|whisper-1|omni-).*")


class LabelReader:
    """Turns the labels of token counters into the series that the ledger stores."""

    def __init__(self, telemetry: Telemetry) -> None:
        self.vocabulary = vocabulary_for(telemetry.inference)
        self._pod_labels = (*telemetry.labels_for("pod"), "exported_pod", "pod", "kubernetes_pod_name", "k8s_pod_name")
        usual = "exported_namespace", "namespace", "kubernetes_namespace", "k8s_namespace_name"
        self._namespace_labels = (*telemetry.labels_for("namespace"), *usual)
        self._of_target = {*self._pod_labels, *self._namespace_labels, *telemetry.labels_for("cluster")}

    def series(self, labels: Labels) -> CounterSeries | None:
        """Returns None for a series that is no token counter."""
        namespace, pod = first_label(labels, self._namespace_labels), first_label(labels, self._pod_labels)
        address = first_label(labels, ("exported_instance", "instance"))
        target = f"{namespace}/{pod}:{address.partition(':')[2].rpartition(':')[2]}" if pod else _digest(address)
        if plain_name(labels["__name__"]) == PROCESS_START:
            return CounterSeries(target, Figure.STARTED, target, "", Server())
        if (meaning := self.vocabulary.meaning(labels)) is None:
            return None
        dialect, layer = meaning.dialect, meaning.dialect.layer or ENGINE
        model = _first_public(labels, (*dialect.model_labels, *_MODEL_LABELS))
        # Any program may have a metric of this name.
        if meaning.family == "request_success" and not model:
            return None
        caller = _first_public(labels, dialect.caller_labels)
        role = role_among([labels.get(name, "") for name in _ROLE_LABELS]) if layer == ENGINE else ""
        if layer == GATEWAY:
            model, role = _read_provider(model, labels.get("api_provider", ""))
        server = Server(namespace, pod, model, role, layer, "" if caller in _NO_CALLER else caller, dialect.name)
        known_as_own = (*dialect.model_labels, *dialect.caller_labels, meaning.label)
        # Dynamo's own label has this name, unless the scrape has moved it out of the way.
        if meaning.family == "dynamo_frontend_requests" and "exported_endpoint" not in labels:
            known_as_own += ("endpoint",)
        of_stream, own = _sort_names(tuple(labels), known_as_own)
        told_apart = [f"{name}={labels[name]}" for name in own if labels[name] and name not in self._of_target]
        stream = _digest(*(labels[name] for name in of_stream))[:8]
        foreign = [pair for pair in told_apart if pair.partition("=")[0] not in (*_OF_SERVERS, *known_as_own)]
        variant = _digest(*foreign)[:8] if foreign and dialect.name in DIALECTS_WITH_FIXED_LABELS else ""
        key = _digest(meaning.family, target, *told_apart)
        return CounterSeries(key, meaning.figure, target, stream, server, variant)


def _read_provider(model: str, provider: str) -> tuple[str, str]:
    """Returns the model and the role of a gateway's counter.

    An outside provider goes before the model's name, since it may offer the very model that the fleet serves.
    """
    if not model or provider in ("", _NO_VALUE, *_OWN_PROVIDERS):
        return _PROTOCOL.sub("", model), OUTSIDE if _OPENAI_MODEL.fullmatch(model) else ""
    return f"{provider}/{model.removeprefix(f'{provider}/')}", OUTSIDE


def role_among(values: list[str]) -> str:
    return next((value.lower() for value in values if value.lower() in (PREFILL, DECODE)), "")


@lru_cache(maxsize=1024)
def _sort_names(names: tuple[str, ...], known_as_own: tuple[str, ...]) -> tuple[list[str], list[str]]:
    """Returns the names of the labels that tell streams apart, and of those that tell counters apart."""
    others = set(names).difference(known_as_own)
    of_stream = sorted(filter(_STREAM_LABEL.fullmatch, others))
    of_target = {name for name in others if _TARGET_LABEL.fullmatch(name)}
    return of_stream, sorted(set(names).difference(of_stream, of_target))


def _first_public(labels: Labels, names: tuple[str, ...]) -> str:
    values = (labels.get(name, "") for name in names)
    return next((value for value in values if value and value != _NO_VALUE and not _is_private(value)), "")


@lru_cache(maxsize=4096)
def _is_private(value: str) -> bool:
    """Tells whether a value looks like a mail address, an IP address or a key. A client can send one as its name."""
    try:
        ipaddress.ip_address(value)
    except ValueError:
        # A model's path may hold the checksum of its revision.
        return bool(_IP_V4.search(value) or (_MAIL_OR_KEY.search(value) and not value.startswith("/")))
    return True


def _digest(*parts: str) -> str:
    return hashlib.blake2b("\0".join(parts).encode(errors="replace"), digest_size=8).hexdigest()
