"""Finds the values in a fleet's description that cannot work. Every check runs, so one message can list them all."""

import re
from collections.abc import Iterator

from msgspec import structs

from gpuledger.core.documents.toml import KeyPath
from gpuledger.core.documents.validation import InvalidValue, error_at
from gpuledger.core.hostlist import MOST_HOSTS, MOST_HOSTS_A_FILE, expand, too_many
from gpuledger.monitoring.stack.context import RenderContext
from gpuledger.monitoring.stack.documents import duration, quantity
from gpuledger.monitoring.stack.fleet import Fleet, seconds
from gpuledger.monitoring.stack.forwarding import tenant_of
from gpuledger.monitoring.stack.sizing import DAY_SECONDS, HOUR_SECONDS

# PromQL forgets a series after 5 minutes, so that one missed scrape must fit in that.
_LONGEST_INTERVAL_SECONDS = 120
_LONGEST_RETENTION_SECONDS = 100 * 365 * DAY_SECONDS
_NETWORK_FILE_SYSTEMS = re.compile(r"nfs|azurefile|filestore|(^|[-.])(efs|smb|cifs)($|[-.])")
_TAKEN_LABELS = ("cluster", "region", "prometheus", "prometheus_replica", "job", "instance", "namespace", "pod", "node")
_LONGEST_RELEASE = 53
_HOST = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]*")


def validate_fleet(context: RenderContext, rendering: bool) -> list[InvalidValue]:
    """Returns the errors in a description. With `rendering`, it also checks what sizing alone does not need."""
    fleet = context.fleet
    times, hosts = list(_check_times(fleet)), list(_check_hosts(fleet))
    # Sizing needs a valid interval and valid hosts, so defaults stand in for bad ones while the sizes are checked.
    usable = fleet if not hosts else structs.replace(fleet, hosts=())
    usable = usable if fleet.gpu_interval_seconds else structs.replace(usable, scrape_interval=None)
    context = RenderContext(usable, context.target, context.settings, context.today, measured=context.measured)
    errors = [*times, *hosts, *_check_sizes(context), *_check_names(fleet), *_check_remote_writes(fleet)]
    if rendering:
        errors += [
            *_check_shards(context),
            *(_check_kubernetes(context) if context.target == "kubernetes" else _check_bare_metal(context)),
        ]
    return errors


def _check_times(fleet: Fleet) -> Iterator[InvalidValue]:
    interval = fleet.gpu_interval_seconds
    if not 0 < interval <= _LONGEST_INTERVAL_SECONDS:
        yield error_at(("scrape_interval",), f"is {duration(interval)}", "Use 10s to 2m; 15s and 60s are usual.")
    elif not 0 < fleet.timeout_seconds <= interval:
        problem = f"is {duration(fleet.timeout_seconds)}, and the scrape interval is {duration(interval)}"
        yield error_at(("scrape_timeout",), problem, "Make it above 0 and no longer than the interval.")
    # Each row has a key, its duration, the least that the duration may be, and why.
    limits: list[tuple[KeyPath, str, int, str]] = [
        (("retention",), fleet.retention, 6 * HOUR_SECONDS, "three blocks"),
        (("prometheus", "out_of_order_window"), fleet.prometheus.out_of_order_window, 0, "none"),
    ]
    if thanos := fleet.thanos:
        limits += [
            (("thanos", "raw"), thanos.raw, 2 * DAY_SECONDS, "or blocks go before they are downsampled"),
            (("thanos", "five_minutes"), thanos.five_minutes, 14 * DAY_SECONDS, "for the same step to 1h"),
            (("thanos", "one_hour"), thanos.one_hour, 14 * DAY_SECONDS, "the length of such a block"),
        ]
    for path, value, least, reason in limits:
        if not least <= seconds(value) <= _LONGEST_RETENTION_SECONDS:
            yield error_at(path, f"is {value}", f"Use at least {duration(least)} ({reason}), and at most 100y.")


def _check_hosts(fleet: Fleet) -> Iterator[InvalidValue]:
    if too_many(own for hosts in fleet.hosts for own in (hosts.nodes, hosts.addresses or "")):
        yield error_at(("hosts",), f"names over {MOST_HOSTS_A_FILE:,} nodes", "Describe each cluster apart.")
        return
    seen: set[str] = set()
    for number, hosts in enumerate(fleet.hosts, 1):
        try:
            nodes, addresses = expand(hosts.nodes), expand(hosts.addresses or hosts.nodes)
        except ValueError as error:
            yield error_at(("hosts", number), f"cannot be read: {error}", "Correct the list.")
            continue
        if not nodes or len(nodes) != len(addresses):
            problem = f"has {len(nodes)} nodes and {len(addresses)} addresses"
            yield error_at(("hosts", number), problem, "Give at least one node, and one address for each.")
        if not all(map(_HOST.fullmatch, addresses)):
            yield error_at(("hosts", number), "has an address that is no host name", "Give `addresses`, with no port.")
        if twice := seen.intersection(nodes):
            yield error_at(("hosts", number, "nodes"), f"repeats {min(twice)!r}", "List each node once.")
        seen.update(nodes)
        if len(seen) > MOST_HOSTS:
            yield error_at(("hosts",), f"names over {MOST_HOSTS:,} nodes", "Describe each cluster apart.")
            return


def _check_sizes(context: RenderContext) -> Iterator[InvalidValue]:
    size = context.size
    if size.retention_size_bytes >= size.volume_bytes:
        problem = f"is {quantity(size.retention_size_bytes)}B, on a volume of {quantity(size.volume_bytes)}B"
        yield error_at(("prometheus", "retention_size"), problem, "Make it at most 80% of the volume.")
    if size.memory_limit_bytes < size.memory_request_bytes:
        problem = f"is below the request of {quantity(size.memory_request_bytes)}B"
        yield error_at(("prometheus", "memory_limit"), problem, "Raise it, or lower prometheus.memory_request.")


def _check_names(fleet: Fleet) -> Iterator[InvalidValue]:
    if fleet.tenant_namespaces != ".+":
        yield from _check_pattern(("tenant_namespaces",), fleet.tenant_namespaces)
    for name in fleet.prometheus.external_labels:
        if name in _TAKEN_LABELS:
            remedy = "Set it at the top of the file." if name in ("cluster", "region") else "Choose another name."
            yield error_at(("prometheus", "external_labels", name), "is a label with a meaning of its own", remedy)
    if _NETWORK_FILE_SYSTEMS.search(fleet.kubernetes.storage_class or ""):
        problem = "names a network file system, on which Prometheus corrupts its data"
        yield error_at(("kubernetes", "storage_class"), problem, "Use local NVMe, or else block storage.")
    if len(fleet.kubernetes.release) > _LONGEST_RELEASE:
        yield error_at(("kubernetes", "release"), "is too long for Helm", f"Use {_LONGEST_RELEASE} characters at most.")


def _check_pattern(path: KeyPath, pattern: str) -> Iterator[InvalidValue]:
    # Arrow and Prometheus both use RE2's syntax. Python's `re` accepts patterns that RE2 refuses.
    import pyarrow as pa
    import pyarrow.compute as pc

    try:
        for whole in (pattern, f"^(?:{pattern})$"):
            pc.match_substring_regex(pa.array([""]), whole)
    except pa.ArrowInvalid:
        yield error_at(path, "is not a regular expression that Prometheus takes", "Write it as 'tenant-.*'.")


def _check_remote_writes(fleet: Fleet) -> Iterator[InvalidValue]:
    for number, remote in enumerate(fleet.remote_write, 1):
        path = ("remote_write", number)
        for position, pattern in enumerate(remote.keep, 1):
            yield from _check_pattern((*path, "keep", position), pattern)
        if remote.tenant and remote.kind not in ("mimir", "thanos"):
            remedy = "Leave it out. A VictoriaMetrics cluster takes its tenant in the address."
            yield error_at((*path, "tenant"), f"has no header in {remote.kind}", remedy)
        elif (tenant := tenant_of(fleet, remote)) and not re.fullmatch(r"[A-Za-z0-9!_.*'()-]{1,150}", tenant):
            problem = (
                "is no tenant's name" if remote.tenant else "is needed, as the cluster's name cannot be a tenant's"
            )
            yield error_at((*path, "tenant"), problem, "Use letters, digits, hyphens and underscores.")
        if any((other.url, other.tenant) == (remote.url, remote.tenant) for other in fleet.remote_write[: number - 1]):
            yield error_at(path, "repeats an earlier one", "Give each address and tenant once.")


def _check_shards(context: RenderContext) -> Iterator[InvalidValue]:
    fleet, shards, path = context.fleet, context.size.shards, ("prometheus", "shards")
    if shards == 1 or (fleet.kubernetes.existing and not fleet.prometheus.shards):
        return
    count = f"is {shards}" if fleet.prometheus.shards else f"comes to {shards}, for {context.size.series:,} series"
    if context.target == "kubernetes" and fleet.kubernetes.flavour != "chart":
        yield error_at(path, f"{count}, and only the chart's operator can shard", "Set it to 1, or use the chart.")
    elif not (fleet.thanos or fleet.remote_write):
        remedy = "Add [thanos] or a [[remote_write]], or set it to 1."
        yield error_at(path, f"{count}, and there is no query layer to join the shards", remedy)
    if fleet.federation and len(fleet.federation.addresses) < shards:
        yield error_at(("federation", "addresses"), f"has too few for {shards} shards", "Give one for each.")


def _check_kubernetes(context: RenderContext) -> Iterator[InvalidValue]:
    fleet, flavour = context.fleet, context.fleet.kubernetes.flavour
    if flavour != "chart":
        if fleet.kubernetes.existing:
            yield error_at(("kubernetes", "existing"), f"is for the chart, and not for {flavour}", "Leave it out.")
        if fleet.thanos:
            yield error_at(("thanos",), f"cannot be rendered for {flavour}", "Use a [[remote_write]] to Thanos.")
    if flavour == "openshift":
        for name in (name for name in fleet.scrape.__struct_fields__ if getattr(fleet.scrape, name)):
            remedy = "Put a Service and a ServiceMonitor of your own in front of it."
            yield error_at(("scrape", name), "is a fixed address, which OpenShift's Prometheus does not take", remedy)
        if fleet.kubernetes.kube_state_namespace:
            problem = "would be a second kube-state-metrics beside OpenShift's own"
            yield error_at(("kubernetes", "kube_state_namespace"), problem, "Leave it out.")
    twice = {"kube_state_metrics": True, "slurm": fleet.kubernetes.slurm_namespace}
    for name, monitored in (twice | {"gpuledger": fleet.kubernetes.service_namespace}).items():
        if monitored and getattr(fleet.scrape, name) and flavour != "openshift":
            yield error_at(("scrape", name), "would be scraped twice, as Kubernetes finds it too", "Leave it out.")


def _check_bare_metal(context: RenderContext) -> Iterator[InvalidValue]:
    fleet = context.fleet
    if fleet.kubernetes.existing:
        yield error_at(("kubernetes", "existing"), "is for --target kubernetes", "Leave it out.")
    if context.installs_service and fleet.bare_metal.service in (
        fleet.bare_metal.prometheus,
        fleet.bare_metal.alertmanager,
    ):
        yield error_at(("bare_metal", "service"), "is the address of another program too", "Give it another port.")
    if fleet.bare_metal.prometheus == fleet.bare_metal.alertmanager:
        yield error_at(("bare_metal", "alertmanager"), "is Prometheus's address too", "Give it another port.")
