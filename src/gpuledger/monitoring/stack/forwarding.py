"""Renders remote write and federation, in the format of prometheus.yml. Neither drops an input of the bill."""

from gpuledger.monitoring.stack.bill_inputs import keep_pattern
from gpuledger.monitoring.stack.context import RenderContext
from gpuledger.monitoring.stack.dashboards.neighbours import SLURM_SERIES, WEKA_SERIES
from gpuledger.monitoring.stack.documents import Document, given
from gpuledger.monitoring.stack.fleet import Federation, Fleet, RemoteWrite

_TENANT_HEADERS = {"mimir": "X-Scope-OrgID", "thanos": "THANOS-TENANT"}
_HEALTH = (
    "DCGM_FI_DEV_(XID_ERROR|ECC_DBE_|NVLINK_RECOVERY_).*",
    "node_(load1|memory_MemAvailable_bytes|infiniband_state_id)",
    "gpuledger_.*",
    "nvcre_.*",
    *SLURM_SERIES,
    *WEKA_SERIES,
    "up",
)
_AGGREGATES = "(fleet|gpu_model):.*"


def tenant_of(fleet: Fleet, remote: RemoteWrite) -> str | None:
    """Returns the tenant to write as.

    Mimir refuses a write with no tenant, so there the cluster's name is the default.
    """
    return remote.tenant or (fleet.cluster if remote.kind == "mimir" else None)


def remote_write(context: RenderContext, remote: RemoteWrite) -> Document:
    """Returns one entry without its credentials, which each way of running Prometheus names differently."""
    tenant = tenant_of(context.fleet, remote)
    kept = keep_pattern(context.settings.telemetry, *_HEALTH, "prometheus_remote_storage_.*", *map(_group, remote.keep))
    return given(
        url=remote.url,
        headers={_TENANT_HEADERS[remote.kind]: tenant} if tenant else None,
        write_relabel_configs=[{"source_labels": ["__name__"], "regex": kept, "action": "keep"}],
        queue_config={
            "capacity": 10000,
            "max_samples_per_send": 2000,
            "max_shards": remote.max_shards,
            "min_backoff": "30ms",
            "max_backoff": "5s",
        },
        metadata_config={"send": True, "send_interval": "1m"},
    )


def federation(context: RenderContext, wanted: Federation) -> Document:
    """Returns the central server's scrape job.

    Federation takes only each series' newest sample, so it runs as often as the GPUs' scrape.
    """
    kept = _AGGREGATES if wanted.aggregates_only else keep_pattern(context.settings.telemetry, *_HEALTH)
    job = {
        "job_name": f"federate-{context.fleet.cluster}",
        "scrape_interval": context.other_interval if wanted.aggregates_only else context.gpu_interval,
        "scrape_timeout": context.timeout,
        "honor_labels": True,
        "metrics_path": "/federate",
        "params": {"match[]": [f"{{__name__=~`{kept}`}}"]},
        "static_configs": [{"targets": list(wanted.addresses), "labels": {"cluster": context.fleet.cluster}}],
    }
    return {"scrape_configs": [job]}


def _group(pattern: str) -> str:
    """Wraps a pattern in a group, so that a flag such as (?i) does not reach into the next pattern."""
    return f"(?:{pattern})"
