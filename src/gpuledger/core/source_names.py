"""Turns the name under which the ledger knows a source into the command that reads that source again."""

import re

FIRST_INGEST = (
    "Start with `gpuledger ingest http://localhost:9090 --last 7d`, "
    "or on Slurm with `gpuledger ingest sacct --last 7d`."
)
KUBERNETES = "kubernetes"
_IN_CONTEXT = f"{KUBERNETES} context "


def kubernetes_source(context: str | None) -> str:
    """Returns the name of the API server of a kubeconfig's context. Inside a cluster there is no context."""
    return _IN_CONTEXT + context if context else KUBERNETES


def is_kubernetes(source: str) -> bool:
    return source == KUBERNETES or source.startswith(_IN_CONTEXT)


def has_history(source: str) -> bool:
    """Tells whether a source can be asked for any past period, as a server or sacct can."""
    # The API server cannot, although the name of its context may be a URL.
    return source.lower().startswith(("http://", "https://", "sacct"))


def ingest_command(source: str, given_cluster: str) -> list[str]:
    """Returns the words of the command, without a period and without credentials, which are never stored."""
    return ["gpuledger", "ingest", *_words_for(source), *_option("--cluster", given_cluster)]


def _option(flag: str, value: str | None) -> list[str]:
    return [flag, value] if value else []


def _words_for(source: str) -> list[str]:
    """Returns the arguments for a source.

    A file's name is its absolute path; a server's has its tenant and selector.
    """
    if source.startswith("/"):
        return [source]
    if source.startswith(_IN_CONTEXT):
        return [KUBERNETES, "--context", source.removeprefix(_IN_CONTEXT)]
    scope = re.fullmatch(r"(\S+)(?: tenant (.*?))?(?: \{(.*)\})?(?: query \w+)?", source)
    if not scope:
        return source.split()[:1]
    place, tenant, selector = scope.groups()
    return [place, *_option("--tenant", tenant), *_option("--selector", selector)]
