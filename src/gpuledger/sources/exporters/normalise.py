"""Gives samples their meaning: one unit for each signal, one name for each label, and no impossible value (rule 3)."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from gpuledger.core.errors import SourceError
from gpuledger.core.findings import Finding, counted, some_of
from gpuledger.core.times import FOREVER_MS, MINUTE_MS
from gpuledger.model.evidence import DEFAULT_CLUSTER, MOST_CLUSTERS, Origin, join_spans
from gpuledger.model.fault_gauges import FAULT_METRICS, HEALTH_METRICS
from gpuledger.model.fractions import FACT_GAUGES, POD_METRICS
from gpuledger.model.metrics import (
    AGENT_METRICS,
    AMD_METRICS,
    AMD_PREFIXES,
    DCGM_BLANKS,
    DCGM_METRICS,
    HOW_TO_TRUST,
    KUBE_METRICS,
    KUBE_REQUESTS,
    PER_HOLDER_METRICS,
    RATIO_OR_PERCENT,
    TENANT_MONITOR_LABEL,
    UNITS,
    XID_METRICS,
    Metric,
    Signal,
)
from gpuledger.model.queue_gauges import QUEUE_GAUGES
from gpuledger.model.readings import DROPPED, Batch, Floats, Readings, Series, gather_groups
from gpuledger.model.settings.schema import Telemetry
from gpuledger.sources.exporters import (
    amd,
    dcgm,
    fraction_gauges,
    fractions,
    health,
    kube_state,
    queue_gauges,
    tenant_monitors,
    xid,
)
from gpuledger.sources.exporters.cluster_label import ClusterCorrector
from gpuledger.sources.exporters.gpu_labels import KNOWN_LABELS, origin_of
from gpuledger.sources.exporters.name_case import NameCase
from gpuledger.sources.exporters.tenant_monitors import describe_tenants_series, split_off_tenants_series
from gpuledger.sources.inference.counters import CounterReader, CounterTally, without_untimed_starts
from gpuledger.sources.samples import NO_TIME, Labels, Samples, first_label

# The processes of one pod can add up to more than the device.
_MOST_PER_POD_RATIO = 16
_MOST_CACHED_ORIGINS = 10_000
# Two sound clocks can differ by a little.
_CLOCK_SLACK_MS = MINUTE_MS


@dataclass
class Tally:
    """Counts of the samples that had to be left out or were doubtful, which become an ingest's findings."""

    dropped: Counter[str] = field(default_factory=Counter)
    without_card: Counter[str] = field(default_factory=Counter)
    from_tenants: set[str] = field(default_factory=set)
    has_believed_series: bool = False
    ratio_was_percent: bool = False
    gaps: int = 0
    long_gaps: int = 0
    from_the_future: int = 0
    counters: CounterTally = field(default_factory=CounterTally)

    def add(self, more: "Tally") -> None:
        self.dropped += more.dropped
        self.without_card += more.without_card
        self.from_tenants |= more.from_tenants
        self.has_believed_series |= more.has_believed_series
        self.ratio_was_percent |= more.ratio_was_percent
        self.gaps += more.gaps
        self.long_gaps += more.long_gaps
        self.from_the_future += more.from_the_future
        self.counters.add(more.counters)

    def findings(self, where: str) -> Iterator[Finding]:
        yield from self.counters.findings(where)
        if self.from_tenants:
            yield Finding(
                "series_from_tenant", "warning", where, describe_tenants_series(self.from_tenants), HOW_TO_TRUST
            )
        if self.long_gaps > max(2, self.gaps / 10):
            yield Finding(
                "sparse_samples",
                "warning",
                where,
                f"{self.long_gaps / self.gaps:.0%} of the gaps between samples are longer than telemetry.max_gap. "
                "Regular gaps of 5 to 60 minutes are bridged, though slowly; any others count as unknown time.",
                "Set telemetry.max_gap to twice the scrape interval; the ledger is then metered again.",
            )
        if self.from_the_future:
            yield Finding(
                "future_samples",
                "warning",
                where,
                f"Dropped {counted(self.from_the_future, 'sample')} whose time has not come yet.",
                "Check the clock of the host that took them, and that of this one.",
            )
        if self.ratio_was_percent:
            yield Finding(
                "ratio_in_percent",
                "warning",
                where,
                f"{RATIO_OR_PERCENT} has whole numbers above 1, as DCGM before 4.7 gives, and was read as percent.",
                "Give it scale = 0.01 under [[telemetry.metric]], so that a quiet hour at 1% is not read as 100%.",
            )
        if self.dropped:
            worst = ", ".join(f"{count:,} of {name}" for name, count in self.dropped.most_common(3))
            yield Finding(
                "impossible_samples",
                "warning",
                where,
                f"Dropped {counted(self.dropped.total(), 'impossible sample')} (NaN, DCGM blanks or out of range): "
                f"{worst}. That time counts as unmeasured.",
                "If a metric is in another unit, give its scale under [[telemetry.metric]] in the settings.",
            )
        if self.without_card:
            yield Finding(
                "series_without_card",
                "warning",
                where,
                f"Left out {counted(self.without_card.total(), 'sample')} of {some_of(self.without_card)} "
                "whose series have no UUID label.",
                "Keep that label when relabelling, or name yours as `card` under [telemetry.labels] in the settings.",
            )


class Normaliser:
    """Turns samples from any exporter into batches of readings and facts. One instance serves one ingest."""

    def __init__(self, telemetry: Telemetry, cluster: str | None = None, now_ms: int = FOREVER_MS) -> None:
        self._latest_ms = now_ms + _CLOCK_SLACK_MS
        self.tally = Tally()
        self.telemetry = telemetry
        self._cluster = cluster or DEFAULT_CLUSTER
        self._cluster_labels = (*telemetry.labels_for("cluster"), "cluster")
        self._site = {metric.name: Metric(metric.signal, metric.scale) for metric in telemetry.metric}
        prefixes = (*AMD_PREFIXES, *telemetry.amd_prefixes)
        amd_metrics = {prefix + name: metric for prefix in prefixes for name, metric in AMD_METRICS.items()}
        self.metrics = DCGM_METRICS | amd_metrics | AGENT_METRICS | self._site
        self._readable = POD_METRICS | self.metrics
        self.fractions = fractions.reader_for(telemetry)
        self.counters = CounterReader(telemetry)
        self._clusters_seen: set[str] = set()
        self._not_of_origin = ("__name__", *self._cluster_labels)
        self._origins: dict[tuple[str, ...], Origin | None] = {}
        site_labels = (name for role in telemetry.labels for name in telemetry.labels_for(role))
        self.name_case = NameCase(
            (*self._readable, *FACT_GAUGES, *KUBE_METRICS, *QUEUE_GAUGES, *FAULT_METRICS), (*KNOWN_LABELS, *site_labels)
        )
        self._cluster_corrector = ClusterCorrector(self.origin)
        self._shared_serials: set[str] = set()

    def wants(self, name: str) -> bool:
        if self.counters.wants(name):
            return True
        name = self.name_case.metric(name)
        return any(name in names for names in (self._readable, KUBE_METRICS, FAULT_METRICS, QUEUE_GAUGES, FACT_GAUGES))

    def reads(self, name: str) -> bool:
        """Tells whether a metric is wanted, or may help to read one that is."""
        return self.wants(name) or self.counters.reads(name)

    def no_gpu_series(self, where: str, found: set[str] | None = None) -> SourceError:
        if self.tally.from_the_future:
            return SourceError(
                f"{where} has only samples whose time has not come yet. "
                "Check the clock of the host that took them, and that of this one."
            )
        names = [name for name, metric in self.metrics.items() if metric.signal == Signal.UTILIZATION]
        names = [name for name in names if name not in PER_HOLDER_METRICS]
        has = f" It has {some_of(found)}." if found else ""
        if self.tally.from_tenants:
            reason = describe_tenants_series(self.tally.from_tenants)
            return SourceError(f"{where} has no GPU series of its own. {reason} {HOW_TO_TRUST}")
        if self.tally.without_card:
            has = f" It has {some_of(self.tally.without_card)}, but with no UUID label."
        return SourceError(
            f"{where} has no GPU series.{has} Looked for {', '.join(names)}, these exporters' profiling, memory, power "
            f"and temperature metrics, and GPU requests in {KUBE_REQUESTS[0]}. Check that the exporter is "
            "scraped; if your site renames metrics or labels, add them under [telemetry] in the settings."
        )

    def batches(self, samples: Samples, where: str) -> list[Batch]:
        """Returns one batch for each cluster that the samples name."""
        samples = without_untimed_starts(samples)
        if len(samples) and samples.times_ms.min() == NO_TIME:
            raise SourceError(
                f"{where} has samples with no timestamp, so it cannot say how long anything was held. If it is one "
                "scrape, `gpuledger inspect` shows it; otherwise it is truncated or damaged, so save it again."
            )
        self.tally.gaps += len(samples) - len(samples.labels)
        is_long = np.diff(samples.times_ms) > self.telemetry.max_gap_ms
        self.tally.long_gaps += int(np.count_nonzero(is_long) - np.count_nonzero(is_long[samples.offsets[1:-1] - 1]))
        batches = []
        samples, left_out = self._split_off_tenants_series(samples)
        for cluster, part in self._by_cluster(samples):
            from_the_future = 0
            if part.times_ms.max() > self._latest_ms:
                from_the_future = int(np.count_nonzero(part.times_ms > self._latest_ms))
                part = part.only(part.times_ms <= self._latest_ms)
                self.tally.from_the_future += from_the_future
            names = [labels["__name__"] for labels in part.labels]
            records = part.only_series([name in KUBE_METRICS for name in names])
            facts, dropped = kube_state.facts_of(records, self.telemetry)
            if dropped:
                self.tally.dropped["kube-state-metrics"] += dropped
            gauges = part.only_series([name in FACT_GAUGES for name in names])
            for more in (self.fractions.read_series(records), fraction_gauges.facts_of(gauges)):
                facts |= {subject: join_spans([*facts.get(subject, ()), *spans]) for subject, spans in more.items()}
            errors = part.only_series([name in XID_METRICS for name in names])
            facts |= xid.facts_of(errors, self.origin)
            verdicts = part.only_series([name in HEALTH_METRICS for name in names])
            facts |= health.facts_of(verdicts, self.telemetry, self.origin)
            facts |= queue_gauges.facts_of(part.only_series([name in QUEUE_GAUGES for name in names]), self.telemetry)
            dropped_before = self.tally.dropped.total() - dropped
            readings = self._readings(part.only_series([name in self._readable for name in names]))
            counters = self.counters.read(cluster, part, self.tally.counters, self.tally.dropped)
            if facts or len(readings) or counters:
                impossible = self.tally.dropped.total() - dropped_before + from_the_future
                batches.append(Batch(cluster, readings, facts, impossible, counters=counters))
        self.tally.has_believed_series |= bool(batches)
        self._note_left_out(left_out, batches)
        # The cache is cleared only between replies, since the series of one origin lie far apart in a reply.
        if len(self._origins) > _MOST_CACHED_ORIGINS:
            self._origins.clear()
        return batches

    def by_cluster(self, samples: Samples) -> Iterator[tuple[str, Samples]]:
        """Yields each cluster's samples, with their names in the usual letter case and no false serial numbers."""
        return self._by_cluster(self._split_off_tenants_series(samples)[0])

    def _by_cluster(self, samples: Samples) -> Iterator[tuple[str, Samples]]:
        self._shared_serials |= amd.find_shared_serials(samples, self.telemetry)
        if self._shared_serials:
            samples = amd.remove_serials(samples, self._shared_serials)
        clusters = [first_label(labels, self._cluster_labels) or self._cluster for labels in samples.labels]
        clusters = self._cluster_corrector.correct(samples, clusters)
        self._clusters_seen.update(clusters)
        if len(self._clusters_seen) > MOST_CLUSTERS:
            raise SourceError(f"The samples name over {MOST_CLUSTERS:,} clusters. Check their `cluster` label.")
        for cluster in sorted(set(clusters)):
            yield cluster, samples.only_series([name == cluster for name in clusters])

    def _split_off_tenants_series(self, samples: Samples) -> tuple[Samples, Samples]:
        """Sets aside what tenants' monitors made. That goes for token counters too, since they can divide a bill."""
        own, theirs = split_off_tenants_series(self.name_case.restore_case(samples), self.telemetry.trusted_namespaces)
        self.tally.from_tenants.update(
            one[TENANT_MONITOR_LABEL] for one in theirs.labels if self.wants(one["__name__"])
        )
        return own, theirs

    def _note_left_out(self, theirs: Samples, batches: list[Batch]) -> None:
        """Adds the GPUs that tenants' series show to a batch. Their own `cluster` label must not start a cluster."""
        theirs = theirs.only(theirs.times_ms <= self._latest_ms)
        gpu_series = theirs.only_series([labels["__name__"] in self.metrics for labels in theirs.labels])
        facts = tenant_monitors.facts_of(gpu_series, self.origin) | tenant_monitors.facts_of_records(
            theirs, self.telemetry
        )
        if facts:
            if not batches:
                batches.append(Batch(self._cluster))
            batches[0].facts.update(facts)

    def origin(self, labels: Labels) -> Origin | None:
        """Returns what a series' labels say, or None if they name no card."""
        rest = labels.copy()
        for name in self._not_of_origin:
            rest.pop(name, None)
        key = (*rest, *rest.values())
        if (origin := self._origins.get(key)) is None:
            device = dcgm.device_of(rest, self.telemetry) if "UUID" in rest or not amd.is_amd(rest) else None
            if device is None and amd.is_amd(rest):
                device = amd.device_of(rest, self.telemetry)
            origin = self._origins[key] = origin_of(rest, device, self.telemetry) if device else None
        return origin

    def _origin_of_pod(self, labels: Labels) -> Origin | None:
        return fraction_gauges.origin_of({name: labels[name] for name in labels if name not in self._not_of_origin})

    def gpu_series(self, samples: Samples) -> tuple[dict[int, Series], Floats]:
        """Returns the GPU series by their index, and all values: in the signal's unit, and NaN where impossible."""
        in_percent = self._streams_in_percent(samples)
        found: dict[int, Series] = {}
        lengths = np.diff(samples.offsets)
        scale_of = [0.0] * len(lengths)
        for index, labels in enumerate(samples.labels):
            name = labels["__name__"]
            if (metric := self._readable.get(name)) is None:
                continue
            if name not in self.metrics:
                if (origin := self._origin_of_pod(labels)) is None:
                    continue
            elif (origin := self.origin(labels)) is None:
                self.tally.without_card[name] += int(lengths[index])
                continue
            found[index], scale_of[index] = Series(origin, name, metric.signal), metric.scale
            if origin.slice_id and amd.is_amd(labels) and amd.is_placeholder(metric.signal, origin.slice_id):
                # It is no reading, and still shows that the partition was there, and who had it.
                scale_of[index] = np.nan
            elif name == RATIO_OR_PERCENT and origin.stream in in_percent:
                scale_of[index], self.tally.ratio_was_percent = 0.01, True
        if not found:
            return found, np.empty(0)
        scales, limits = np.array(scale_of), np.full(len(lengths), np.inf)
        limits[list(found)] = [UNITS[series.signal].highest for series in found.values()]
        lowest, highest = (ends.reduceat(samples.values, samples.offsets[:-1]) for ends in (np.minimum, np.maximum))
        with np.errstate(invalid="ignore"):
            values = samples.values * np.repeat(scales, lengths)
            sound = (lowest >= 0) & (highest * scales <= limits) & (highest < DCGM_BLANKS[0])
        for index in np.flatnonzero(~sound & (scales > 0)).tolist():
            own = slice(*samples.offsets[index : index + 2])
            values[own] = self._drop_impossible(samples.values[own], values[own], found[index])
        return found, values

    def _drop_impossible(self, raw: Floats, values: Floats, series: Series) -> Floats:
        """Returns a series' values with NaN in place of each impossible one, and counts those (rule 3)."""
        highest = UNITS[series.signal].highest
        per_pod = series.signal == Signal.UTILIZATION and series.origin.replica and series.origin.pod_uid
        possible = (values >= 0) & (values <= highest * (_MOST_PER_POD_RATIO if per_pod else 1 + 1e-9))
        # No byte count is mistaken for a blank: memory comes in pages, and no blank is a whole page.
        for blank in DCGM_BLANKS:
            possible &= (raw < blank) | (raw > blank + 3)
        if dropped := int(np.count_nonzero(~possible)):
            self.tally.dropped[series.metric] += dropped
        return np.where(possible, np.minimum(values, highest), np.nan)

    def _streams_in_percent(self, samples: Samples) -> set[str]:
        """Returns the targets whose `_RATIO` utilization is the old percent field: whole numbers, some above 1."""
        if RATIO_OR_PERCENT in self._site:
            return set()
        ratios = samples.only_series([labels["__name__"] == RATIO_OR_PERCENT for labels in samples.labels])
        if not np.any(ratios.values > 1):
            return set()
        above_one, fractional = set(), set()
        for labels, _, raw in ratios:
            if origin := self.origin(labels):
                if np.any(raw != np.rint(raw), where=raw <= 100):
                    fractional.add(origin.stream)
                if not (origin.replica and origin.pod_uid) and np.any((raw > 1) & (raw <= 100)):
                    above_one.add(origin.stream)
        return above_one - fractional

    def _readings(self, samples: Samples) -> Readings:
        found, values = self.gpu_series(samples)
        # A fixed order gives the same data the same file, and puts like values side by side for compression.
        origins = sorted({series.origin for series in found.values()}, key=lambda origin: origin.labels)
        ranks = [{key: n for n, key in enumerate(keys)} for keys in (origins, sorted(self._readable))]
        chosen = np.array(list(found), np.int64)
        origin_rank = np.array([ranks[0][series.origin] for series in found.values()], np.int64)
        metric_rank = np.array([ranks[1][series.metric] for series in found.values()], np.int64)
        order = chosen[np.lexsort((samples.times_ms[samples.offsets[chosen]], origin_rank, metric_rank))]
        series = [found[index] for index in order.tolist()]
        offsets, index = gather_groups(order, samples.offsets)
        steps = values[index]
        steps *= np.repeat([float(UNITS[one.signal].steps) for one in series], np.diff(offsets))
        # Unlike `maximum`, this gives the number where the other is NaN.
        np.fmax(np.rint(steps, out=steps), DROPPED, out=steps)
        return Readings(series, offsets, samples.times_ms[index], steps.astype(np.int64))
