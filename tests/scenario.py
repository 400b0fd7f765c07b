"""Small scenarios, written as the exposition text that a site would save. Times are seconds from START."""

from datetime import UTC, datetime, timedelta

import pytest

import gpuledger
from gpuledger.core.clock import DEFAULT_CLOCK

START = datetime(2026, 11, 2, tzinfo=UTC)
MINUTE, HOUR, DAY = 60, 3600, 86400
H100, A100 = "NVIDIA H100 80GB HBM3", "NVIDIA A100-SXM4-80GB"
METRICS = {
    "util": "DCGM_FI_DEV_GPU_UTIL",
    "engine": "DCGM_FI_PROF_GR_ENGINE_ACTIVE",
    "sm": "DCGM_FI_PROF_SM_ACTIVE",
    "occupancy": "DCGM_FI_PROF_SM_OCCUPANCY",
    "dram": "DCGM_FI_PROF_DRAM_ACTIVE",
    "memory": "DCGM_FI_DEV_FB_USED",
    "power": "DCGM_FI_DEV_POWER_USAGE",
    "temperature": "DCGM_FI_DEV_GPU_TEMP",
}
VLLM = {
    "input": "vllm:prompt_tokens_total",
    "cached": "vllm:prompt_tokens_cached_total",
    "output": "vllm:generation_tokens_total",
    "requests": "vllm:request_success_total",
    "prefill": "vllm:request_prefill_time_seconds_sum",
    "decode": "vllm:request_decode_time_seconds_sum",
}
LITELLM = {
    "input": "litellm_input_tokens_metric_total",
    "cached": "litellm_input_cached_tokens_metric_total",
    "output": "litellm_output_tokens_metric_total",
    "requests": "litellm_proxy_total_requests_metric_total",
}


def unix(seconds):
    return START.timestamp() + seconds


def stop_clock(unix_seconds):
    """Stops the clock of every ledger and command in this process, until the test ends. None lets it run again."""
    DEFAULT_CLOCK.stopped_at_ms = None if unix_seconds is None else round(unix_seconds * 1000)


def period(start, end):
    return gpuledger.Period(start=START + timedelta(seconds=start), end=START + timedelta(seconds=end))


def exactly(value):
    """To the microsecond or so."""
    return pytest.approx(value, abs=1e-7)


class Recording:
    def __init__(self, lines=()):
        self.lines = list(lines)

    def series(self, metric, labels, value, start, end, step=30):
        """`value` is a constant, or a function of the time."""
        pairs = ",".join(f'{name}="{text}"' for name, text in labels.items() if text is not None)
        for at in range(start, end, step):
            self.lines.append(f"{metric}{{{pairs}}} {value(at) if callable(value) else value} {unix(at) * 1000:.0f}")
        return self

    def gpu(self, card, start, end, holder=None, *, node="n1", model=H100, step=30, **more):
        """Keywords in METRICS are readings, and all others are labels. `holder` is `namespace/pod`."""
        readings = {METRICS[key]: more.pop(key) for key in list(more) if key in METRICS}
        labels = {"UUID": f"GPU-{card}", "Hostname": node, "modelName": model}
        if holder:
            labels["namespace"], labels["pod"] = holder.split("/")
        for metric, value in (readings or {METRICS["util"]: 50}).items():
            self.series(metric, labels | more, value, start, end, step)
        return self

    def pod(self, name, start, end, gpus=1, *, node="n1", uid="", seen=None, finished=None, labels=None, **more):
        """Scheduled at `start`; its series run until `end`, or over the intervals `seen`."""
        namespace, pod = name.split("/")
        own = {"namespace": namespace, "pod": pod, "uid": f"uid-{pod}" if uid == "" else uid}
        request = own | {"node": node, "container": "main", "resource": more.pop("resource", "nvidia_com_gpu")}
        annotations = {f"annotation_{key}": text for key, text in more.pop("annotations", {}).items()}
        for during in seen or [(start, end)]:
            if annotations:
                self.series("kube_pod_annotations", own | annotations, 1, *during)
            self.series("kube_pod_info", own | {"node": node} | more, 1, *during)
            if gpus:
                self.series("kube_pod_container_resource_requests", request, gpus, *during)
            if node:
                self.series("kube_pod_status_scheduled_time", own, unix(start), *during)
            if labels:
                self.series("kube_pod_labels", own | {f"label_{k}": v for k, v in labels.items()}, 1, *during)
        if finished is not None:
            noticed = finished - finished % 30 + 30
            self.series("kube_pod_completion_time", own, unix(finished), noticed, end)
            self.series(
                "kube_pod_status_phase", own | {"phase": "Succeeded"}, lambda at: int(at >= noticed), start, end
            )
        return self

    def counter(self, metric, labels, per_second, start, end, step=30, since=None):
        """A counter that was 0 at `since`, or else at `start`. Its last sample is one step before `end`."""
        zero_at = start if since is None else since
        return self.series(metric, labels, lambda at: round(per_second * (at - zero_at), 6), start, end, step)

    def vllm(self, name, model, start, end, step=30, since=None, **more):
        """Keywords in VLLM are rates per second, and all others are labels. `name` is `namespace/pod`."""
        rates = {"input": 0, "output": 0} | {key: more.pop(key) for key in list(more) if key in VLLM}
        namespace, pod = name.split("/") if name else (None, None)
        labels = {"namespace": namespace, "pod": pod, "model_name": model} | more
        for key, rate in rates.items():
            self.counter(VLLM[key], labels, rate, start, end, step, since)
        return self

    def litellm(self, caller, model, start, end, step=30, since=None, **more):
        """A gateway's counters of one caller. Keywords in LITELLM are rates per second, and all others are labels."""
        rates = {key: more.pop(key) for key in list(more) if key in LITELLM}
        labels = {"namespace": "gateway", "pod": "litellm", "model": model, "team_alias": caller or "None"} | more
        for key, rate in rates.items():
            self.counter(LITELLM[key], labels, rate, start, end, step, since)
        return self

    def node(self, metric, value, start, end, node="n1", **labels):
        return self.series(f"kube_node_{metric}", {"node": node} | labels, value, start, end)

    def text(self):
        return "".join(line + "\n" for line in self.lines)


def spelled(seconds):
    return (
        f"{START + timedelta(seconds=seconds):%Y-%m-%dT%H:%M:%S}" if isinstance(seconds, int) else seconds or "Unknown"
    )


class Sacct(Recording):
    """As `sacct --parsable2` prints it."""

    def __init__(self, cluster=None):
        columns = "JobID|JobIDRaw|Account|Partition|QOS|State|Submit|Eligible|Start|End|ElapsedRaw|TimelimitRaw"
        super().__init__([columns + "|NodeList|ReqTRES|AllocTRES" + "|Cluster" * bool(cluster)])
        self._cluster = cluster

    def run(self, job, start, end, gpus=1, *, raw=None, account="a", state=None, nodes="n1", limit=None, **more):
        state = state or ("PENDING" if start is None else "COMPLETED")
        submitted, started = more.get("submitted", start), start is not None
        tres = ",".join(filter(None, ["cpu=1", more.get("tres", f"gres/gpu={gpus}" * bool(gpus))]))
        times = map(spelled, (submitted, more.get("eligible", submitted), start, None if state == "RUNNING" else end))
        lengths = more.get("elapsed", end - start if started else 0), limit // 60 if limit else "UNLIMITED"
        place = nodes if started else "None assigned", tres, tres * started, *filter(None, [self._cluster])
        self.lines.append(
            "|".join(map(str, (job, raw or job, account, "gpu", "normal", state, *times, *lengths, *place)))
        )
        return self


def job_table(*rows, more=None):
    """Rows of `job,team,gpus,start,end`, with the times in hours."""
    cells = [row.split(",") for row in rows]
    timed = [[*row[:3], *(spelled(int(at) * HOUR) if at else "" for at in row[3:5]), *row[5:]] for row in cells]
    return Recording([",".join(filter(None, ["job,team,gpus,start,end", more])), *map(",".join, timed)])


class Books:
    """A ledger in a folder of its own."""

    new_place = None

    def __init__(self, folder, settings="", place=None):
        """`place` is the URL of a shared ledger."""
        folder.mkdir(exist_ok=True)
        self.folder, self.config = folder, folder / "settings.toml"
        self.path = place or (self.new_place() if self.new_place else folder / "ledger")
        self.configure(settings)
        self._files = 0

    def configure(self, settings):
        self.config.write_text(settings)
        return self

    @property
    def ledger(self):
        return gpuledger.Ledger(self.path, config=self.config)

    def save(self, recording):
        self._files += 1
        path = self.folder / f"recording-{self._files}.prom"
        path.write_text(recording.text())
        return path

    def ingest(self, *recordings, **options):
        for recording in recordings:
            self.last = self.ledger.ingest(self.save(recording), **options)
        return self

    def report(self, during=None, **options):
        report = self.ledger.report(during or period(-DAY, 3 * DAY), **options)
        totals = report.totals
        if totals["capacity_gpu_hours"] is not None:
            parts = (totals[f"{status}_gpu_hours"] for status in ("held", "free", "unavailable", "unknown"))
            assert sum(parts) == exactly(totals["capacity_gpu_hours"])
        return report

    def column(self, measure, by="team", **options):
        name = measure if measure in ("cost", "coverage", "energy_kwh") else f"{measure}_gpu_hours"
        values = {row[by]: row[name] for row in self.report(by=by, **options).rows}
        return {key: str(value) if measure == "cost" and value is not None else value for key, value in values.items()}

    def held(self, by="team", **options):
        return self.column("held", by, **options)

    def total(self, measure, **options):
        return self.report(**options).totals[f"{measure}_gpu_hours"]

    def codes(self, **options):
        return {finding.code for finding in self.report(**options).findings}
