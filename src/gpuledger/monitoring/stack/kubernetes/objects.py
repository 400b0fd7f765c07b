"""The parts that Kubernetes objects, Helm values and the commands for them have in common."""

from typing import Any

from gpuledger.monitoring.stack.context import SERVICE_SECRET, RenderContext
from gpuledger.monitoring.stack.documents import Document, given, quantity, to_camel_case
from gpuledger.monitoring.stack.fleet import RemoteWrite
from gpuledger.monitoring.stack.forwarding import remote_write
from gpuledger.monitoring.stack.rendering import Rendering

# The operator mounts the secrets that a Prometheus names in this folder.
SECRETS = "/etc/prometheus/secrets"
# Dashboards are too large for the annotation in which a plain apply keeps a copy.
APPLY = "apply --server-side --filename manifests/"
COMMUNITY_CHARTS = ("prometheus-community", "https://prometheus-community.github.io/helm-charts")
_SERIES_A_CORE = 250_000


def manifest(api: str, kind: str, name: str, namespace: str, labels: dict[str, str] | None = None) -> Document:
    labels = {"app.kubernetes.io/part-of": "gpuledger-stack", **(labels or {})}
    return {"apiVersion": api, "kind": kind, "metadata": {"name": name, "namespace": namespace, "labels": labels}}


def config_map(name: str, namespace: str, data: dict[str, str], **labels: str) -> Document:
    return manifest("v1", "ConfigMap", name, namespace, labels) | {"data": data}


def volume_claim(context: RenderContext, size: str) -> Document:
    resources = {"requests": {"storage": size}}
    own = given(storageClassName=context.fleet.kubernetes.storage_class)
    return {"spec": {**own, "accessModes": ["ReadWriteOnce"], "resources": resources}}


def server_resources(context: RenderContext) -> Document:
    size = context.size
    cores = min(8, 1 + size.series // size.shards // _SERIES_A_CORE)
    return {
        "requests": {"cpu": str(cores), "memory": quantity(size.memory_request_bytes)},
        "limits": {"memory": quantity(size.memory_limit_bytes)},
    }


def authorization(secret: str) -> Document:
    return {"authorization": {"credentials": {"name": secret, "key": "token"}}}


def operator_remote_write(context: RenderContext, remote: RemoteWrite) -> Document:
    entry: Document = to_camel_case(remote_write(context, remote))
    return entry | (authorization(remote.token_secret) if remote.token_secret else {})


def escape_templates(value: Any) -> Any:
    """Escapes values that a chart runs through `tpl`, where {{ would start a template."""
    if isinstance(value, dict):
        return {key: escape_templates(own) for key, own in value.items()}
    if isinstance(value, list):
        return [escape_templates(item) for item in value]
    return value.replace("{", "{{`{`}}") if isinstance(value, str) and "{{" in value else value


def add_repository(name: str, url: str) -> str:
    return f"helm repo add {name} {url} --force-update"


def create(what: str, tool: str = "kubectl") -> str:
    """Returns a command that creates an object, and is safe to repeat."""
    return f"{tool} create {what} --dry-run=client --output yaml | {tool} apply --server-side --filename -"


def ask_for_secret(out: Rendering, name: str, namespace: str, text: str, *keys: str, tool: str = "kubectl") -> None:
    """Adds a step that creates a Secret from files, since other users can see a command's arguments."""
    files = " ".join(f'--from-file={key}="$SECRETS/{name}/{key}"' for key in keys)
    out.step(
        f"Put {text} in `$SECRETS/{name}/`, with no line break at the end. Then:",
        create(f"secret generic {name} --namespace {namespace} {files}", tool),
    )


def ask_for_token(out: Rendering, name: str, namespace: str, tool: str = "kubectl") -> None:
    whose = "the service's `GPULEDGER_METRICS_TOKEN`" if name == SERVICE_SECRET else "the store's bearer token"
    ask_for_secret(out, name, namespace, f"{whose} as `token`", "token", tool=tool)
