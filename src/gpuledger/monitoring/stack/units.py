"""Renders systemd units.

Programs are named without a path, so systemd looks for them in /usr/local/bin and /usr/bin.
"""

from collections.abc import Sequence

from gpuledger.monitoring.stack import thanos
from gpuledger.monitoring.stack.context import RenderContext
from gpuledger.monitoring.stack.documents import NOTICE, quantity
from gpuledger.monitoring.stack.server_config import NODE_EXPORTER_FLAGS

COUNTER_FILE = "/etc/dcgm-exporter/gpuledger-counters.csv"
THANOS_QUERY = "localhost:10906"
# Each part's HTTP port is the one after its gRPC port.
_THANOS_GRPC_PORTS = {"sidecar": 10901, "store": 10903, "query": 10905, "compact": 10907}
_HOST_ENGINE = "localhost:5555"
# NVIDIA's own unit sets this too. `dcgmi diag` fails if it cannot write in the engine's home, which would be /.
_DCGM_HOME = "Environment=DCGM_HOME_DIR=/var/log/nvidia-dcgm"
_CONFINED = ("User=prometheus", "NoNewPrivileges=true", "ProtectSystem=full", "ProtectHome=read-only")
_RELOAD = "ExecReload=/bin/kill -HUP $MAINPID"


def bucket_file(context: RenderContext) -> str:
    assert context.fleet.thanos
    return f"{context.fleet.bare_metal.config_dir}/secrets/{context.fleet.thanos.secret}/objstore.yml"


def for_nodes(context: RenderContext) -> dict[str, str]:
    """Returns the GPU nodes' units.

    They have the names of the packaged units, so that each replaces the packaged one.
    """
    own = context.fleet.bare_metal
    node_exporter = "prometheus-node-exporter" if own.packages == "debian" else "node_exporter"
    exporter = [
        "dcgm-exporter",
        f"--collectors={COUNTER_FILE}",
        f"--address=:{own.dcgm_port}",
        f"--collect-interval={context.fleet.gpu_interval_seconds * 1000}",
        f"--remote-hostengine-info={_HOST_ENGINE}",
    ]
    prepared = []
    if own.job_mapping_dir:
        exporter.append(f"--hpc-job-mapping-dir={own.job_mapping_dir}")
        prepared.append(f"ExecStartPre=mkdir -p {own.job_mapping_dir}")
    listening = f"--web.listen-address=:{own.node_exporter_port}"
    engine = ["nv-hostengine", "-n", "--service-account", "nvidia-dcgm"]
    of_dcgm = {
        "nvidia-dcgm": _format_unit("NVIDIA DCGM host engine", engine, [_DCGM_HOME]),
        "nvidia-dcgm-exporter": _format_unit("NVIDIA DCGM exporter", exporter, prepared, after="nvidia-dcgm.service"),
    }
    return {
        **(of_dcgm if context.fleet.dcgm else {}),
        node_exporter: _format_unit("Node exporter", [node_exporter, listening, *NODE_EXPORTER_FLAGS], _CONFINED),
    }


def for_server(context: RenderContext) -> dict[str, str]:
    own, size = context.fleet.bare_metal, context.size
    data = f"{own.data_dir}/data"
    prometheus = [
        "prometheus",
        f"--config.file={own.config_dir}/prometheus.yml",
        f"--web.listen-address={own.prometheus}",
        f"--storage.tsdb.path={data}",
        f"--storage.tsdb.retention.time={context.retention}",
        f"--storage.tsdb.retention.size={quantity(size.retention_size_bytes)}B",
        # The sidecar uploads only blocks that Prometheus will not compact.
        *(f"--storage.tsdb.{end}-block-duration=2h" for end in ("min", "max") if context.fleet.thanos),
    ]
    never_nfs = f"ExecStartPre=/bin/sh -c '! findmnt --types nfs,nfs4,cifs --target {own.data_dir}'"
    limits = [f"MemoryMax={quantity(size.memory_limit_bytes)[:-1]}", "LimitNOFILE=65536", "TimeoutStopSec=10min"]
    program = "prometheus-alertmanager" if own.packages == "debian" else "alertmanager"
    alertmanager = [
        program,
        f"--config.file={own.config_dir}/alertmanager.yml",
        f"--web.listen-address={own.alertmanager}",
        f"--storage.path={own.data_dir}/alertmanager",
        "--cluster.listen-address=",
    ]
    return {
        "prometheus": _format_unit("Prometheus", prometheus, [never_nfs, _RELOAD, *limits, *_CONFINED]),
        program: _format_unit("Alertmanager", alertmanager, [_RELOAD, *_CONFINED]),
        **_thanos_units(context, data),
    }


def _thanos_units(context: RenderContext, data: str) -> dict[str, str]:
    if not context.fleet.thanos:
        return {}
    own, bucket = context.fleet.bare_metal, bucket_file(context)
    stores = [f"localhost:{_THANOS_GRPC_PORTS[part]}" for part in ("sidecar", "store")]
    sidecar = ["sidecar", f"--tsdb.path={data}", f"--prometheus.url=http://{own.prometheus}"]
    # Prometheus merges out-of-order samples into their block, which the sidecar would then never upload.
    merged = ["--shipper.upload-compacted", "--shipper.allow-out-of-order-uploads"]
    parts = {"sidecar": [*sidecar, f"--objstore.config-file={bucket}", *merged]}
    parts |= thanos.arguments(context.fleet.thanos, bucket, f"{own.data_dir}/thanos", stores)
    units = {}
    for part, flags in parts.items():
        port = _THANOS_GRPC_PORTS[part]
        listening = [f"--http-address=localhost:{port + 1}"]
        if part != "compact":
            listening.append(f"--grpc-address=localhost:{port}")
        units[f"thanos-{part}"] = _format_unit(f"Thanos {part}", ["thanos", *flags, *listening], _CONFINED)
    return units


def _format_unit(
    description: str, command: Sequence[str], more: Sequence[str] = (), after: str = "network-online.target"
) -> str:
    start = "ExecStart=" + " \\\n    ".join(command)
    lines = ["[Unit]", f"Description={description}", f"Wants={after}", f"After={after}", "", "[Service]", start, *more]
    return NOTICE + "\n".join(
        [*lines, "Restart=on-failure", "RestartSec=5", "", "[Install]", "WantedBy=multi-user.target", ""]
    )
