"""Plans what to ask a live server for. Of kube-state-metrics, only the pods that hold or ask for GPUs are read."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from math import ceil
from typing import NamedTuple

from gpuledger.core.times import DAY_MS, HOUR_MS, Interval, cut_at_multiples
from gpuledger.model.fault_gauges import FAULT_METRICS
from gpuledger.model.fractions import (
    ALLOCATION_GAUGES,
    CARD_MEMORY_GAUGES,
    CARD_OF_POD_GAUGE,
    MEASURED_MEMORY_GAUGES,
    POD_METRICS,
)
from gpuledger.model.metrics import (
    DCGM_METRICS,
    KUBE_CLAIMS,
    KUBE_INIT_CONTAINERS,
    KUBE_JOB_TIMES,
    KUBE_NAMESPACE_ANNOTATIONS,
    KUBE_NAMESPACE_LABELS,
    KUBE_NODE_CONDITION,
    KUBE_NODE_DETAILS,
    KUBE_NODE_UNITS,
    KUBE_OWNERS,
    KUBE_PHASE,
    KUBE_POD_ANNOTATIONS,
    KUBE_POD_DETAILS,
    KUBE_REQUESTS,
    Signal,
)
from gpuledger.model.queue_gauges import QUEUE_GAUGES
from gpuledger.sources.exporters import fraction_gauges, kube_state, queue_gauges
from gpuledger.sources.exporters.cluster_label import may_have_pods_cluster
from gpuledger.sources.exporters.gpu_labels import short_hash
from gpuledger.sources.exporters.normalise import Normaliser
from gpuledger.sources.inference.dialects import PROCESS_START
from gpuledger.sources.inference.fetch import select_counters
from gpuledger.sources.prometheus.client import Prometheus
from gpuledger.sources.prometheus.selectors import Selector, one_of, quoted, range_matchers
from gpuledger.sources.samples import Labels, Samples

# A window is read, metered and committed as one. This many series-hours are 1.5 million samples at 30 s.
_SERIES_HOURS_A_WINDOW = 12_500
# Remote read brings no text to parse, so a longer window fits in memory, and each series' labels are read less often.
_WINDOW_FACTOR_OF_REMOTE_READ = 3
# Each divides a day, so that the same data gives the same windows, and so the same files, in every run.
_WINDOW_HOURS = (24, 12, 6, 4, 3, 2, 1)
# A series' labels cost as much as the samples of this long, so a short window is split like one of this length.
_SHORTEST_COUNTED_MS = HOUR_MS // 3
# A target is taken to have this many series if the server will not count them.
_SERIES_A_TARGET = 80
_TARGETS_COUNTED = 128
# A pod has about ten series.
_PODS_A_SHARE = 2_000
_NODES_A_SHARE = 1_000
# VictoriaMetrics takes queries of 16 KiB, and escaping can lengthen a name.
_CHARACTERS_A_LIST = 8000
_CARD_LABELS = ("UUID", "uuid", "serial_number")
_POD_LABELS = ("uid", "exported_pod", "pod")
_NODE_LABELS = ("node", "exported_node")
# One metric that every card and slice has is enough to learn who was named.
_DRA_SERIES = Selector(
    tuple(name for name, metric in DCGM_METRICS.items() if metric.signal == Signal.MEMORY_USED), ('dra_claim_name!=""',)
)
_FRACTION_GAUGES = Selector(
    (*ALLOCATION_GAUGES, *CARD_MEMORY_GAUGES, *POD_METRICS, CARD_OF_POD_GAUGE),
    split_labels=("device_uuid", "deviceuuid", "devID", "pod_uuid"),
    any_case=True,
)

# A label and its value.
_Key = tuple[str, str]

_Matchers = tuple[str, ...]

# A pod's `cluster` label, namespace and name. The clusters of one server often have pods of the same name.
_Pod = tuple[str, str, str]


class Window(NamedTuple):
    """An interval that is read, metered and committed as one."""

    interval: Interval
    series: int
    """About how many GPU series are live at once."""
    shares: int
    """The number of reads into which the GPU series are split."""


@dataclass
class PodNames:
    """The pods that labels name, that are exporters, and that ask for GPUs."""

    named: set[_Pod] = field(default_factory=set)
    exporters: set[_Pod] = field(default_factory=set)
    asking: set[_Pod] = field(default_factory=set)

    def add(self, more: "PodNames") -> None:
        self.named |= more.named
        self.exporters |= more.exporters
        self.asking |= more.asking


# A share is a function that reads a part of a window. It can be sent to another process.
Share = Callable[["LiveSource", Interval], tuple[Samples, PodNames]]


class LiveSource:
    """Reads GPU series, and the records that go with them, from a server: all at once, or in shares."""

    def __init__(
        self,
        server: Prometheus,
        normaliser: Normaliser,
        label_names: Mapping[str, str] | None = None,
        counter_names: tuple[str, ...] = (),
    ) -> None:
        """`label_names` comes from `find_label_names`, and `counter_names` from `find_counter_names`."""
        self._counters = select_counters(counter_names)
        self._label_names = label_names or {}
        self._server = server
        self._normaliser = normaliser
        card_labels = (*normaliser.telemetry.labels_for("card"), *_CARD_LABELS)
        self._gpu = Selector(
            (*normaliser.metrics, *FAULT_METRICS),
            split_labels=tuple(filter(str.isidentifier, card_labels)),
            any_case=True,
        )
        self._gpu_resources = "resource=~" + quoted(f"(?i:{kube_state.resource_pattern(normaliser.telemetry)})")
        self._amounts = normaliser.fractions.vocabulary.amount_resources
        gpu_like = quoted(kube_state.request_pattern(normaliser.telemetry))
        self._requests = Selector(KUBE_REQUESTS, (f"resource=~{gpu_like}",), _POD_LABELS)

    def windows(
        self,
        start_ms: int,
        end_ms: int,
        try_remote_read: Callable[[Interval, tuple[str, ...]], bool] = lambda day, targets: False,
    ) -> Iterator[Window]:
        """Yields a period's windows.

        Each begins just after an hour, so that its edge does not change the hour before. `try_remote_read` is called
        for each day that has data, with some targets if there are many. It tells whether remote read is in use.
        """
        shift_ms = self._normaliser.telemetry.max_gap_ms
        for day in cut_at_multiples(start_ms, end_ms, DAY_MS):
            targets = self._server.label_values("instance", self._gpu, *day)
            counted = self._most_series(targets, day)
            counters = self._counters.names and self._server.most_series(self._counters, *day)
            in_all = None if counted is None else counted + (counters or 0)
            series = _SERIES_A_TARGET * len(targets) if counted is None else counted
            reads_remotely = series and try_remote_read(day, _sample_of(targets))
            most = _SERIES_HOURS_A_WINDOW * (_WINDOW_FACTOR_OF_REMOTE_READ if reads_remotely else 1)
            fitting = (h for h in _WINDOW_HOURS if in_all is not None and in_all * h <= most)
            for _, hour_ms in cut_at_multiples(*day, next(fitting, 1) * HOUR_MS):
                if start_ms < (stop_ms := min(hour_ms + shift_ms, end_ms)):
                    hours = min(max(stop_ms - start_ms, _SHORTEST_COUNTED_MS), HOUR_MS) / HOUR_MS
                    yield Window((start_ms, stop_ms), series, max(1, ceil(series * hours / _SERIES_HOURS_A_WINDOW)))
                    start_ms = stop_ms

    def _read(self, selector: Selector, window: Interval) -> Samples:
        samples = self._server.read(selector.with_label_names(self._label_names), *window)
        return self._normaliser.name_case.restore_case(samples)

    def _most_series(self, targets: list[str], day: Interval) -> int | None:
        """Estimates the live GPU series. A large fleet is judged by some targets, as counting all would be slow."""
        if not (some := _sample_of(targets)):
            return self._server.most_series(self._gpu, *day)
        counted = self._server.most_series(replace(self._gpu, listed_label="instance", listed_values=some), *day)
        return counted * len(targets) // len(some) if counted else self._server.most_series(self._gpu, *day)

    def read_gpus(self, window: Interval) -> Samples:
        return self._read(self._gpu, window)

    def read(self, window: Interval) -> Samples:
        """Reads a whole window at once. The window's shares read the same between them."""
        return Samples.concatenate([self._read_gpus_and_records(window), self.read_counters(window)])

    def read_counters(self, window: Interval) -> Samples:
        """Reads the token counters, and when the processes that have them began."""
        if not self._counters.names:
            return Samples.concatenate([])
        counters = self._server.read(self._counters, *window)
        targets = {("instance", labels["instance"]) for labels in counters.labels if "instance" in labels}
        targets |= {("pod", one["pod"]) for one in counters.labels if "pod" in one and "instance" not in one}
        return Samples.concatenate([counters, self._read_by_key((PROCESS_START,), targets, window)])

    def _share_of_counters(self, window: Interval) -> tuple[Samples, PodNames]:
        return self.read_counters(window), PodNames()

    def _read_gpus_and_records(self, window: Interval) -> Samples:
        gpus, names = self._read_gpus_and_names(window)
        requests, asking = self._read_requests(window)
        names.asking = set(map(_pod_of, asking))
        gauges, gauged = self._share_of_fraction_gauges(window)
        names.add(gauged)
        pods = self._read_pods(names, set(map(_key_of, asking)), window)
        if not (len(gpus) or len(pods) or len(requests)):
            return gpus
        rest = [*self._read_owners(pods, window), self._read_namespaces(window), *self._read_nodes(window)]
        return Samples.concatenate([gpus, gauges, requests, pods, *rest, self._read_queues(window)])

    def gpu_shares(self, window: Window) -> list[Share]:
        """Returns the shares for the GPU series, split by target if possible, and for the pods that ask for GPUs."""
        for label in ("instance", *self._gpu.split_labels):
            if len(values := self._server.label_values(label, self._gpu, *window.interval)) >= window.shares:
                break
        gpus = range_matchers(label, values, window.shares)
        asking = self._ranges(self._requests, _PODS_A_SHARE, window.interval)
        return [
            *(partial(LiveSource._share_of_gpus, matchers=matchers) for matchers in gpus),
            *(partial(LiveSource._share_of_asking, matchers=matchers) for matchers in asking),
            LiveSource._share_of_fraction_gauges,
            LiveSource._share_of_counters,
        ]

    def named_shares(self, names: PodNames) -> list[Share]:
        """Returns the shares for the other pods, once the `gpu_shares` have given their names."""
        named = names.named - names.asking
        wanted = sorted(named | names.exporters)
        parts = (set(wanted[start : start + _PODS_A_SHARE]) for start in range(0, len(wanted), _PODS_A_SHARE))
        return [partial(LiveSource._share_of_named, names=PodNames(part & named, part - named)) for part in parts]

    def node_shares(self, window: Window) -> list[Share]:
        nodes = self._ranges(Selector(KUBE_NODE_DETAILS, (), _NODE_LABELS[::-1]), _NODES_A_SHARE, window.interval)
        return [partial(LiveSource._share_of_nodes, matchers=own, is_first=own is nodes[0]) for own in nodes]

    def _ranges(self, selector: Selector, values_a_share: int, window: Interval) -> list[_Matchers]:
        for label in selector.split_labels:
            if values := self._server.label_values(label, selector, *window):
                return range_matchers(label, values, ceil(len(values) / values_a_share))
        return [()]

    def _share_of_gpus(self, window: Interval, matchers: _Matchers) -> tuple[Samples, PodNames]:
        """Reads some GPU series, with the record of each pod whose own label may be the series' `cluster`."""
        gpus, names = self._read_gpus_and_names(window, matchers)
        real_clusters, suspects = set(), set()
        for labels in gpus.labels:
            if (cluster := labels.get("cluster")) and cluster not in real_clusters:
                origin = self._normaliser.origin(labels)
                if origin and may_have_pods_cluster(labels, origin):
                    suspects.add((cluster, (origin.namespace, origin.pod)))
                else:
                    real_clusters.add(cluster)
        pods = {pod for cluster, pod in suspects if cluster not in real_clusters}
        return Samples.concatenate([gpus, self._read_pod_infos(pods, window)]), names

    def _share_of_asking(self, window: Interval, matchers: _Matchers) -> tuple[Samples, PodNames]:
        requests, asking = self._read_requests(window, matchers)
        pods = self._read_pods(PodNames(), set(map(_key_of, asking)), window)
        samples = Samples.concatenate([requests, pods, *self._read_owners(pods, window)])
        return samples, PodNames(asking=set(map(_pod_of, asking)))

    def _share_of_fraction_gauges(self, window: Interval) -> tuple[Samples, PodNames]:
        gauges = self._read(_FRACTION_GAUGES, window)
        allocations = (labels for labels in gauges.labels if labels["__name__"] in ALLOCATION_GAUGES)
        pods = {(labels.get("cluster", ""), *fraction_gauges.pod_named(labels)) for labels in allocations}
        return gauges, PodNames(named={pod for pod in pods if pod[2]})

    def _share_of_named(self, window: Interval, names: PodNames) -> tuple[Samples, PodNames]:
        pods = self._read_pods(names, set(), window)
        return Samples.concatenate([pods, *self._read_owners(pods, window)]), PodNames()

    def _share_of_nodes(self, window: Interval, matchers: _Matchers, is_first: bool) -> tuple[Samples, PodNames]:
        of_cluster = [self._read_namespaces(window), self._read_queues(window)] if is_first else []
        return Samples.concatenate([*of_cluster, *self._read_nodes(window, matchers)]), PodNames()

    def _read_gpus_and_names(self, window: Interval, matchers: _Matchers = ()) -> tuple[Samples, PodNames]:
        gpus = self._read(self._gpu.narrowed(*matchers), window)
        # A DRA pod has no GPU request to be found by, and its record goes on while its exporter is silent.
        named_before = self._server.series(
            _DRA_SERIES.narrowed(*matchers).with_label_names(self._label_names), window[0] - DAY_MS, window[0]
        )
        named_before = list(map(self._normaliser.name_case.restore_case_of_labels, named_before))
        origins = {
            (labels.get("cluster", ""), origin)
            for labels in (*gpus.labels, *named_before)
            if (origin := self._normaliser.origin(labels))
        }
        named = {(cluster, one.namespace, one.pod) for cluster, one in origins if one.pod}
        exporters = {
            (cluster, one.exporter_namespace, one.exporter_pod) for cluster, one in origins if one.exporter_pod
        }
        return gpus, PodNames(named, exporters)

    def _read_requests(self, window: Interval, matchers: _Matchers = ()) -> tuple[Samples, list[Labels]]:
        """Returns the series that say what pods ask for, and the labels of the requests and claims among them."""
        requests = self._read(self._requests.narrowed(*matchers), window)
        claims = self._read(Selector((KUBE_CLAIMS,), matchers, _POD_LABELS), window)
        with_init = {_key_of(labels) for labels in requests.labels if labels["__name__"] == KUBE_REQUESTS[1]}
        init_containers = self._read_by_key((KUBE_INIT_CONTAINERS,), with_init, window)
        tenants = self._read_tenants(window, matchers)
        parts = [requests, claims, init_containers]
        # Only a fraction needs a card's total memory, so no other site pays for reading it.
        if len(tenants) or any(labels.get("resource", "").lower() in self._amounts for labels in requests.labels):
            parts.append(self._read(replace(self._gpu, names=tuple(MEASURED_MEMORY_GAUGES)), window))
        return Samples.concatenate(parts), [*requests.labels, *claims.labels, *tenants.labels]

    def _read_tenants(self, window: Interval, matchers: _Matchers) -> Samples:
        """Reads the labels or annotations of the pods that ask for a fraction by those alone, with no request."""
        vocabulary, parts = self._normaliser.fractions.vocabulary, []
        for metric, prefix in ((KUBE_POD_ANNOTATIONS, "annotation_"), ("kube_pod_labels", "label_")):
            selector = Selector((metric,), matchers, _POD_LABELS)
            if not (globs := [name for name in vocabulary.asking_names if name.startswith(prefix)]):
                continue
            # A selector cannot match a label's name by a pattern. Some servers will not list the names, however.
            listed = self._server.label_names(selector.with_label_names(self._label_names), *window)
            names = filter(vocabulary.asks_for_fraction, listed) if listed else filter(str.isidentifier, globs)
            parts += [
                self._read(selector.narrowed(f'{name}!=""'), window)
                for name in names
                if name.lower().startswith(prefix)
            ]
        return Samples.concatenate(parts)

    def _read_pods(self, names: PodNames, keys: set[_Key], window: Interval) -> Samples:
        """Reads the details of the pods with these keys and of those that labels name, and the exporters' own pods."""
        # A GPU series' `cluster` may be its pod's own label, so a pod is looked for in every cluster.
        named = {pod[1:] for pod in names.named - names.asking}
        found = self._read_pod_infos(named | {pod[1:] for pod in names.exporters}, window)
        keys = keys | {_key_of(labels) for labels in found.labels if _name_of(labels) in named}
        phases = one_of("phase", ("Running", *kube_state.FINISHED_PHASES), any_case=True)
        details = self._read_by_key(KUBE_POD_DETAILS, keys, window)
        return Samples.concatenate([found, details, self._read_by_key((KUBE_PHASE,), keys, window, phases)])

    def _read_pod_infos(self, wanted: set[tuple[str, str]], window: Interval) -> Samples:
        # Which label has the name depends on the site's honorLabels.
        lookups = {(label, pod) for _, pod in wanted for label in ("pod", "exported_pod")}
        found = self._read_by_key(("kube_pod_info",), lookups, window)
        return found.only_series([_name_of(labels) in wanted for labels in found.labels])

    def _read_owners(self, pods: Samples, window: Interval) -> Iterator[Samples]:
        owners = {
            (labels.get(kind, "").lower(), labels[name])
            for labels in pods.labels
            for kind, name in (("owner_kind", "owner_name"), ("created_by_kind", "created_by_name"))
            if name in labels
        }
        for metric, (owner_kind, label) in KUBE_OWNERS.items():
            yield self._read_by_key(
                (metric,), {(label, name) for kind, name in owners if kind == owner_kind.lower()}, window
            )
        yield self._read_by_key(
            tuple(KUBE_JOB_TIMES), {("job_name", name) for kind, name in owners if kind == "job"}, window
        )

    def _read_namespaces(self, window: Interval) -> Samples:
        names = KUBE_NAMESPACE_LABELS, KUBE_NAMESPACE_ANNOTATIONS
        return self._read(Selector(names, (), ("namespace", "exported_namespace")), window)

    def _read_queues(self, window: Interval) -> Samples:
        resources = quoted(f"(?i:{queue_gauges.gauge_resource_pattern(self._normaliser.telemetry)})")
        selector = Selector(tuple(QUEUE_GAUGES), (f"resource=~{resources}",), ("cluster_queue", "queue_name"))
        return self._read(selector, window)

    def _read_nodes(self, window: Interval, matchers: _Matchers = ()) -> Iterator[Samples]:
        yield self._read(Selector(KUBE_NODE_UNITS, (self._gpu_resources, *matchers), _NODE_LABELS), window)
        yield self._read(Selector(KUBE_NODE_DETAILS, matchers, _NODE_LABELS), window)
        ready = ('condition=~"(?i:Ready)"', 'status=~"(?i:true)"', *matchers)
        yield self._read(Selector((KUBE_NODE_CONDITION,), ready, _NODE_LABELS), window)

    def _read_by_key(self, names: tuple[str, ...], keys: Iterable[_Key], window: Interval, *matchers: str) -> Samples:
        by_label: dict[str, list[str]] = {}
        for label, value in sorted(keys):
            by_label.setdefault(label, []).append(value)
        selectors = [
            Selector(names, matchers, listed_label=label, listed_values=listed)
            for label, values in by_label.items()
            for listed in _short_lists(values)
        ]
        return Samples.concatenate([self._read(selector, window) for selector in selectors])


def select_end_marks(normaliser: Normaliser) -> Selector:
    """Selects series that a server with GPUs nearly always has, and that are few enough to be found quickly."""
    names = (name for name, metric in normaliser.metrics.items() if metric.signal == Signal.UTILIZATION)
    return Selector(tuple(names), any_case=True)


def find_label_names(server: Prometheus, period: Interval) -> dict[str, str]:
    """Returns how a server spells the labels of kube-state-metrics, where that is not in lower case."""
    selector = Selector(("kube_pod_info", *KUBE_REQUESTS, KUBE_PHASE, KUBE_NODE_CONDITION, *KUBE_OWNERS), any_case=True)
    names = set(server.label_names(selector, *period))
    return {name.lower(): name for name in sorted(names) if name.lower() not in names}


def _sample_of(targets: list[str]) -> tuple[str, ...]:
    """Returns some of many targets, or none if they are few enough to be looked at whole."""
    # Not every nth, which could be the same kind of node in every rack.
    return tuple(sorted(targets, key=short_hash)[:_TARGETS_COUNTED]) if len(targets) > 2 * _TARGETS_COUNTED else ()


def _short_lists(values: list[str]) -> Iterator[tuple[str, ...]]:
    count = max(1, _CHARACTERS_A_LIST // (max(map(len, values)) + 1))
    return (tuple(values[start : start + count]) for start in range(0, len(values), count))


def _key_of(labels: dict[str, str]) -> _Key:
    label = next((name for name in ("exported_uid", "uid", "exported_pod") if name in labels), "pod")
    return label, labels.get(label, "")


def _pod_of(labels: dict[str, str]) -> _Pod:
    return labels.get("cluster", ""), *_name_of(labels)


def _name_of(labels: dict[str, str]) -> tuple[str, str]:
    return kube_state.own(labels, "namespace"), kube_state.own(labels, "pod")
