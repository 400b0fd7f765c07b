"""The description of one cluster's monitoring. Every field has a default, so that an empty one renders."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from gpuledger.core.times import SECOND_MS, parse_duration_ms

Target = Literal["kubernetes", "bare-metal"]
Flavour = Literal["chart", "openshift", "plain"]
Count = Annotated[int, Meta(ge=1, le=100, description="a whole number from 1 to 100")]
Port = Annotated[int, Meta(ge=1, le=65535, description="a port from 1 to 65535")]


def _text(pattern: str, description: str) -> Meta:
    """Returns a constraint on text.

    `description` completes "Write ...", in the message for a value that does not fit.
    """
    return Meta(pattern=rf"\A(?:{pattern})\Z", max_length=100_000, description=description)


_CONTROLS = r"\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufffe\uffff"
_HOST = r"(?:[A-Za-z0-9_][A-Za-z0-9_.-]*|\[[0-9A-Fa-f:]+\])"
_PORT = r"(?:[1-9][0-9]{0,3}|[1-5][0-9]{4}|6[0-4][0-9]{3}|65[0-4][0-9]{2}|655[0-2][0-9]|6553[0-5])"
_LABEL = r"[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?"
Text = Annotated[str, _text(f"[^{_CONTROLS}]+", "text on one line")]
# Prometheus and its reloader put the environment's variables in place of $NAME in an external label.
Label = Annotated[str, _text(f"[^${_CONTROLS}]{{1,200}}", "text on one line, with no $")]
LabelName = Annotated[str, _text("(?!__)[a-zA-Z_][a-zA-Z0-9_]*", "a name of letters, digits and underscores")]
Duration = Annotated[str, _text("([0-9]{1,6}[smhdwy]){1,6}", "a number and a unit, such as 15s, 30m or 45d")]
Bytes = Annotated[str, _text("[1-9][0-9]{0,8}[MGT]iB?", "a whole number of MiB, GiB or TiB, such as 800GiB")]
Address = Annotated[str, _text(f"{_HOST}:{_PORT}", "host:port")]
Url = Annotated[
    str,
    _text(
        rf"https?://{_HOST}(?::{_PORT})?(?:/(?:[A-Za-z0-9_.~:/+,=-]|%[0-9A-Fa-f]{{2}})*)?",
        "an http or https address with no user, password or query, since the output holds no secret",
    ),
]
Folder = Annotated[str, _text("(/[A-Za-z0-9_.+-]+)+", "an absolute path of letters, digits and _ . + -")]
ObjectName = Annotated[str, _text(_LABEL, "a name of up to 63 lower-case letters, digits and hyphens")]
ClassName = Annotated[str, _text(rf"{_LABEL}(\.{_LABEL})*", "the name of a storage class")]
ObjectLabel = Annotated[str, _text("[A-Za-z0-9]([A-Za-z0-9_./-]*[A-Za-z0-9])?", "a label's key, such as team")]
Image = Annotated[str, _text("[a-z0-9][A-Za-z0-9_./:@-]*", "an image, as REPOSITORY:TAG")]

ASSUMED_NODES = 32
ASSUMED_GPUS_PER_NODE = 8
_PROFILE_INTERVALS = {"monitoring": "15s", "cost": "60s"}


def seconds(duration: str) -> int:
    return parse_duration_ms(duration) // SECOND_MS


def size_bytes(size: str) -> int:
    number, unit = size.removesuffix("B")[:-2], size.removesuffix("B")[-2]
    return int(number) << 10 * (2 + "MGT".index(unit))


class Hosts(Struct, frozen=True, kw_only=True):
    """Bare-metal nodes that have the same labels."""

    nodes: Text
    addresses: Text | None = None
    """The nodes' addresses, one for each, for use where their names do not resolve."""
    rack: Text | None = None
    owner: Text | None = None
    gpu_type: Text | None = None


class Load(Struct, frozen=True, kw_only=True):
    """Known figures, which take the place of estimates."""

    series: Annotated[int, Meta(ge=1, le=10**10, description="a whole number from 1 to 10^10")] | None = None
    samples_per_second: Annotated[float, Meta(gt=0, le=1e9, description="a number above 0, up to 10^9")] | None = None
    bytes_per_sample: Annotated[float, Meta(gt=0, le=100, description="a number above 0, up to 100")] | None = None


class Server(Struct, frozen=True, kw_only=True):
    """The options of Prometheus itself. What is left out comes from the sizing."""

    replicas: Count = 2
    shards: Count | None = None
    volume: Bytes | None = None
    retention_size: Bytes | None = None
    memory_request: Bytes | None = None
    memory_limit: Bytes | None = None
    out_of_order_window: Duration = "30m"
    external_labels: dict[LabelName, Label] = field(default_factory=dict)


class Kubernetes(Struct, frozen=True, kw_only=True):
    flavour: Flavour = "chart"
    existing: bool = False
    release: ObjectName = "kube-prometheus-stack"
    namespace: ObjectName = "monitoring"
    storage_class: ClassName | None = None
    dcgm_from: Literal["gpu-operator", "chart"] = "gpu-operator"
    dcgm_namespace: ObjectName | None = None
    agent_namespace: ObjectName | None = None
    service_namespace: ObjectName | None = None
    health_checks: bool = False
    """Whether gpuledger's agent checks the nodes' health. It then runs privileged, to read the kernel's log."""
    trusted_namespaces: tuple[ObjectName, ...] = ()
    """Further namespaces in which only admins make monitors and rules."""
    tenant_sample_limit: Annotated[int, Meta(ge=1, le=10**7, description="a whole number from 1 to 10^7")] = 50_000
    slurm_namespace: ObjectName | None = None
    hami_namespace: ObjectName | None = None
    kai_namespace: ObjectName | None = None
    volcano_namespace: ObjectName | None = None
    kueue_namespace: ObjectName | None = None
    kube_state_namespace: ObjectName | None = None
    """The namespace of a kube-state-metrics that the chart did not install."""
    pod_labels: tuple[ObjectLabel, ...] = ("app", "team", "job_id", "training_run")
    namespace_labels: tuple[ObjectLabel, ...] = ("team",)


class BareMetal(Struct, frozen=True, kw_only=True):
    config_dir: Folder = "/etc/prometheus"
    data_dir: Folder = "/var/lib/prometheus"
    prometheus: Address = "localhost:9090"
    alertmanager: Address = "localhost:9093"
    service: Address = "localhost:8080"
    dcgm_port: Port = 9400
    node_exporter_port: Port = 9100
    agent: bool = False
    packages: Literal["upstream", "debian"] = "upstream"
    job_mapping_dir: Folder | None = None


class Scrape(Struct, frozen=True, kw_only=True):
    """Further targets, each as host:port."""

    kube_state_metrics: tuple[Address, ...] = ()
    slurm: tuple[Address, ...] = ()
    schedulers: tuple[Address, ...] = ()
    """The metrics of HAMi, KAI or Volcano, over plain HTTP."""
    weka: tuple[Address, ...] = ()
    gpuledger: tuple[Address, ...] = ()


class Alerts(Struct, frozen=True, kw_only=True):
    webhook: Url | None = None
    critical_webhook: Url | None = None
    info_webhook: Url | None = None
    watchdog_webhook: Url | None = None
    runbook_url: Url | None = None


class Grafana(Struct, frozen=True, kw_only=True):
    admin_secret: ObjectName = "grafana-admin"
    prometheus: Url | None = None
    """The URL of a query layer, which Grafana uses in place of this cluster's server."""
    postgres: Address | None = None
    loki: Url | None = None
    tempo: Url | None = None


class Logs(Struct, frozen=True, kw_only=True):
    """Where HAProxy's access log is, for a fleet that has Loki."""

    haproxy_namespace: ObjectName | None = None
    haproxy_file: Folder = "/var/log/haproxy.log"


class RemoteWrite(Struct, frozen=True, kw_only=True):
    url: Url
    kind: Literal["mimir", "thanos", "victoriametrics", "prometheus"] = "mimir"
    tenant: Text | None = None
    token_secret: ObjectName | None = None
    keep: tuple[Text, ...] = ()
    max_shards: Annotated[int, Meta(ge=1, le=1000, description="a whole number from 1 to 1,000")] = 30


class Federation(Struct, frozen=True, kw_only=True):
    addresses: Annotated[tuple[Address, ...], Meta(min_length=1)]
    """The address of one server of each shard, as the central server reaches it."""
    aggregates_only: bool = False


class Thanos(Struct, frozen=True, kw_only=True):
    secret: ObjectName = "thanos-objstore"
    image: Image | None = None
    raw: Duration = "90d"
    five_minutes: Duration = "180d"
    one_hour: Duration = "365d"


class Fleet(Struct, frozen=True, kw_only=True):
    cluster: Label = "default"
    region: Label | None = None
    nodes: Annotated[int, Meta(ge=1, le=200_000, description="a whole number from 1 to 200,000")] | None = None
    gpus_per_node: Annotated[int, Meta(ge=1, le=1024, description="a whole number from 1 to 1,024")] | None = None
    retention: Duration = "45d"
    profile: Literal["monitoring", "cost"] = "monitoring"
    scrape_interval: Duration | None = None
    scrape_timeout: Duration | None = None
    counters: Literal["full", "lean"] = "full"
    dcgm: bool = True
    """If this is false, gpuledger's agent alone measures the GPUs."""
    service: bool = True
    """Whether the site runs `gpuledger serve`."""
    tenant_namespaces: Text = ".+"
    hosts: tuple[Hosts, ...] = ()
    load: Load = Load()
    prometheus: Server = field(default_factory=Server)
    kubernetes: Kubernetes = Kubernetes()
    bare_metal: BareMetal = BareMetal()
    scrape: Scrape = Scrape()
    alerts: Alerts = Alerts()
    grafana: Grafana = Grafana()
    logs: Logs = Logs()
    remote_write: tuple[RemoteWrite, ...] = ()
    federation: Federation | None = None
    thanos: Thanos | None = None

    @property
    def gpu_interval_seconds(self) -> int:
        return seconds(self.scrape_interval or _PROFILE_INTERVALS[self.profile])

    @property
    def other_interval_seconds(self) -> int:
        """The interval of rules and of all other scrapes: twice the GPUs' interval, up to 60 s, and never shorter than
        theirs.
        """
        return max(self.gpu_interval_seconds, min(2 * self.gpu_interval_seconds, 60))

    @property
    def timeout_seconds(self) -> int:
        if self.scrape_timeout:
            return seconds(self.scrape_timeout)
        return max(1, min(10, self.gpu_interval_seconds * 2 // 3))
