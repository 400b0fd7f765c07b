"""Checks that a federation job which takes raw GPU series takes all that a bill needs.

Jobs for aggregates only are ignored.
"""

from collections.abc import Iterable, Iterator

from gpuledger.core.documents.yaml import Tree
from gpuledger.core.findings import Finding, some_of
from gpuledger.model.metrics import KUBE_METRICS
from gpuledger.model.object_metadata import telemetry_for_ingest
from gpuledger.model.settings.schema import Telemetry
from gpuledger.monitoring.doctor.bill_filter import needed_among, usual_series
from gpuledger.monitoring.doctor.check import Check, not_checked
from gpuledger.monitoring.doctor.manifests import Manifests
from gpuledger.monitoring.doctor.relabelling import any_of, matchers_of, selects
from gpuledger.monitoring.doctor.remedies import with_yaml
from gpuledger.monitoring.doctor.server import Server
from gpuledger.sources.prometheus.selectors import quoted


def check_server(server: Server) -> Iterator[Finding]:
    jobs = server.config["scrape_configs"]
    has_pods = any(device.origin and device.origin.pod for device in server.devices)
    yield from _findings(jobs, telemetry_for_ingest(server.settings), has_pods)


def check_files(files: Manifests) -> Iterator[Finding]:
    yield from _findings((job for job, _ in files.scrape_jobs), telemetry_for_ingest(files.settings), None)


def _findings(jobs: Iterable[Tree], telemetry: Telemetry, has_pods: bool | None) -> Iterator[Finding]:
    """Yields the findings about these scrape jobs. `has_pods` is None for files, which do not say."""
    in_files = has_pods is None
    for job in jobs:
        if not job["metrics_path"].text.endswith("/federate"):
            continue
        subject = f"job {job['job_name'].text}"
        if in_files:
            subject += f" ({job.where})"
        selectors = [matchers_of(selector) for selector in job["params.match[]"].texts]
        names = [labels["__name__"] for labels in usual_series(telemetry)]
        outcomes = {name: {selects(matchers, {"__name__": name}) for matchers in selectors} for name in names}
        kept = {name for name, own in outcomes.items() if own - {False}}
        wanted = needed_among(set(names) - kept, kept, telemetry)
        if not (has_pods or kept & KUBE_METRICS) and wanted <= KUBE_METRICS:
            if in_files and wanted and kept:
                reason = "It federates nothing of kube-state-metrics, and the files do not say if the GPUs have pods."
                yield not_checked(subject, reason, "Run doctor on the central server.")
        elif wanted and kept - KUBE_METRICS:
            message = f"It federates some GPU series, but not {some_of(wanted, 6)}. A bill from them would be wrong."
            remedy = with_yaml("Add to the job's `match[]`:", [f"{{__name__=~{quoted(any_of(wanted))}}}"])
            yield Finding("federation_drops_inputs", "error", subject, message, remedy)
        elif in_files and any(None in own and True not in own for own in outcomes.values()):
            reason = "It federates by labels other than the name, whose values files do not have."
            yield not_checked(subject, reason, "Run doctor on the central server.")


CHECK = Check("federation", (check_server,), (check_files,), decides_billing=True)
