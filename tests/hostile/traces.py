"""What a site's files say, scrape by scrape. This knows the simulator's own names, and nothing of gpuledger.

A name in another letter case is the same name. A metric, label or column that has any other new name is lost.
"""

import re
from collections import defaultdict

import numpy as np

from tests.hostile.files import EXPORTER, KUBE_STATE, SCHEDULER, parse_duration, parse_time

# A card works when one of these is over 5%.
_WORKING_ABOVE = {
    "dcgm_fi_dev_gpu_util": 5,
    "dcgm_fi_dev_gpu_util_ratio": 0.05,
    "dcgm_fi_prof_gr_engine_active": 0.05,
    "dcgm_fi_prof_gr_engine_util_ratio": 0.05,
}
_DCGM_BLANKS_FROM = 2**30
_GPU_VENDORS = ("nvidia", "volcano_sh_vgpu")
# A pod that has a label or an annotation which begins with one of these has some part of a card.
_SIGNS_OF_A_FRACTION = (
    "annotation_gpu_fraction",
    "annotation_gpu_memory",
    "annotation_hami_io_vgpu",
    "annotation_volcano_sh_vgpu",
    "label_runai_gpu_group",
)


class Traces:
    """Every array has a flag for each scrape interval of the period."""

    def __init__(self, site):
        self._site = site
        self.length = (site.end_ms - site.start_ms) // site.scrape_ms
        self.scheduler_answers = self.never()
        self.lists_nodes = any(file.source == KUBE_STATE for file in site.files)
        self.seen = defaultdict(self.never)
        """By card: it has a reading."""
        self.working = defaultdict(self.never)
        """By card and MIG instance."""
        self.named = defaultdict(self.never)
        """By card and workload name: a label names that workload on that card."""
        self.has_label = defaultdict(self.never)
        """By card and MIG instance: a label names somebody on it."""
        self.listed_twice = defaultdict(self.never)
        """By a job's id: two of its runs are listed at once."""
        self.listed = defaultdict(self.never)
        """By a workload's id or name: the scheduler has it."""
        self.finished = defaultdict(self.never)
        self.running = defaultdict(self.never)
        """By a pod's id or name: its phase is Running, which a pod with one completed container can be."""
        self.is_off_the_grid = False
        """Some samples were taken between the scrapes, which are the only instants at which holdings change."""
        self.has_gpus = set()
        """The ids and names of the workloads of which the scheduler says that they have GPUs."""
        for file in site.files:
            if file.source in (EXPORTER, KUBE_STATE):
                read = self._read_exporter if file.source == EXPORTER else self._read_kube_state
                for series in file.series:
                    self.is_off_the_grid |= bool(((series.times_ms - site.start_ms) % site.scrape_ms > 1000).any())
                    read({name.lower(): value for name, value in series.labels.items()}, series)
            elif file.source == SCHEDULER:
                for series in file.series:
                    self._read_gauge({name.lower(): value for name, value in series.labels.items()}, series)
            else:
                self._read_sacct(file)

    def never(self):
        return np.zeros(self.length, bool)

    def between(self, start_ms, end_ms):
        starts_ms = self._site.start_ms + np.arange(self.length) * self._site.scrape_ms
        return (start_ms <= starts_ms) & (starts_ms < end_ms)

    def _at(self, times_ms):
        positions = (times_ms - self._site.start_ms) // self._site.scrape_ms
        flags = self.never()
        flags[positions[(positions >= 0) & (positions < self.length)]] = True
        return flags

    def _read_exporter(self, labels, series):
        metric, card = labels["__name__"].lower(), labels.get("uuid") or labels.get("exported_uuid")
        if not metric.startswith("dcgm_") or metric.endswith("_total"):
            return
        present = self._at(series.times_ms)
        self.seen[card] |= present
        instance = labels.get("gpu_i_id", "")
        device = card, int(instance) if instance.isdigit() else None
        if name := labels.get("exported_pod") or labels.get("hpc_job"):
            self.named[card, name] |= present
            self.has_label[device] |= present
        if metric in _WORKING_ABOVE:
            working = (_WORKING_ABOVE[metric] < series.values) & (series.values < _DCGM_BLANKS_FROM)
            self.working[device] |= self._at(series.times_ms[working])

    def _read_gauge(self, labels, series):
        """A scheduler's gauge that names a pod on a card is as good as an exporter's label."""
        card = labels.get("device_uuid") or labels.get("deviceuuid") or labels.get("devid")
        name = labels.get("exported_pod") or labels.get("podname") or labels.get("pod")
        metric = labels["__name__"].lower()
        if card and name and not metric.startswith("site_") and not metric.endswith("_total"):
            self.named[card, name] |= self._at(series.times_ms)

    def _read_kube_state(self, labels, series):
        metric, pod = labels["__name__"].lower(), labels.get("uid") or labels.get("pod")
        present = self._at(series.times_ms)
        self.scheduler_answers |= present
        if not metric.startswith("kube_pod_"):
            return
        self.listed[pod] |= present
        if metric == "kube_pod_status_scheduled_time":
            self.listed[pod] |= self.between(series.values[0] * 1000, series.times_ms[-1])
        if metric == "kube_pod_container_resource_requests" and labels.get("resource", "").startswith(_GPU_VENDORS):
            self.has_gpus.add(pod)
        if any(name.startswith(_SIGNS_OF_A_FRACTION) for name in labels):
            self.has_gpus.add(pod)
        if metric == "kube_pod_completion_time" or labels.get("phase") in ("Succeeded", "Failed"):
            self.finished[pod] |= self._at(series.times_ms[series.values > 0])
        if labels.get("phase") == "Running":
            self.running[pod] |= self._at(series.times_ms[series.values > 0])

    def _read_sacct(self, file):
        rows = [defaultdict(str, {column.lower(): row[column] for column in file.columns}) for row in file.rows]
        instants_ms = [parse_time(row[column]) for row in rows for column in ("submit", "start", "end")]
        latest_ms = max(filter(None, instants_ms), default=self._site.start_ms)
        for row in rows:
            job = row["jobidraw"] or row["jobid"]
            start_ms, elapsed_ms = parse_time(row["start"]), parse_duration(row["elapsed"])
            end_ms = parse_time(row["end"])
            if start_ms is not None and elapsed_ms is not None:
                end_ms = start_ms + elapsed_ms
            elif end_ms is not None and elapsed_ms is not None:
                start_ms = end_ms - elapsed_ms
            # A row that lacks one of its times may be speaking of any time on that side that the file reaches.
            if row["start"] not in ("None", "Unknown"):
                during = self.between(start_ms or self._site.start_ms, end_ms or latest_ms)
                self.listed_twice[job] |= self.listed[job] & during
                self.listed[job] |= during
                latest_ms = max(latest_ms, end_ms or latest_ms)
            if re.search("gres/gpu", row["alloctres"] + row["reqtres"], re.IGNORECASE):
                self.has_gpus.add(job)
        # With no period given and no job running, a file that ends early is that of a cluster which fell idle.
        is_open = any(row["State"] == "RUNNING" for row in file.rows)
        covered_ms = file.period_ms or (self._site.start_ms, latest_ms if is_open else self._site.end_ms)
        self.scheduler_answers |= self.between(*covered_ms)
