"""Asks a live server about itself and its GPUs. Each question is asked once, and every query has a limit."""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple, TypeVar, cast

import msgspec
from prometheus_client.parser import text_string_to_metric_families

from gpuledger.billing.rules import models
from gpuledger.core.documents.yaml import Tree, parse
from gpuledger.core.errors import InputError, SourceError
from gpuledger.core.times import MINUTE_MS, SECOND_MS, local_date
from gpuledger.metering.exporter_pods import ExporterPods
from gpuledger.metering.labels import holder_named
from gpuledger.model.evidence import Origin
from gpuledger.model.metrics import KUBE_METRICS, KUBE_NODE_UNITS, KUBE_REQUESTS, TENANT_MONITOR_LABEL, Signal
from gpuledger.model.settings.schema import Settings
from gpuledger.monitoring.doctor.bill_filter import exporter_of
from gpuledger.monitoring.doctor.check import Unchecked
from gpuledger.monitoring.doctor.manifests import GPU_EXPORTER
from gpuledger.monitoring.doctor.relabelling import selects
from gpuledger.monitoring.doctor.remedies import quote_server
from gpuledger.sources.exporters.kube_state import resource_pattern
from gpuledger.sources.exporters.normalise import Normaliser
from gpuledger.sources.prometheus.client import Prometheus, Retention
from gpuledger.sources.prometheus.selectors import Selector, escaped, quoted
from gpuledger.sources.samples import Labels

MAX_SERIES = 100_000
_LOOKBACK_MS = 5 * MINUTE_MS
_OWN_METRICS = ("prometheus_tsdb_", "prometheus_config_", "process_start_time_seconds")
NARROW_IT = "Narrow the queries with --selector, or raise the server's limits."

T = TypeVar("T")


class Row(NamedTuple):
    labels: Labels
    value: float


class Device(NamedTuple):
    """One set of labels under which an exporter shows a card or a slice."""

    labels: Labels
    origin: Origin | None
    exporter: str


class Target(msgspec.Struct, rename="camel"):
    labels: Labels = {}
    scrape_pool: str = ""
    scrape_url: str = ""
    health: str = ""
    last_error: str = ""
    last_scrape_duration: float = 0.0
    scrape_interval: str = ""
    scrape_timeout: str = ""

    @property
    def job(self) -> str:
        return self.labels.get("job") or self.scrape_pool


class _Targets(msgspec.Struct, rename="camel"):
    active_targets: list[Target] | None = None


class _Reply(msgspec.Struct):
    data: msgspec.Raw


@dataclass
class Server:
    """The server under diagnosis, with its cached answers.

    A method raises Unchecked if the server cannot give an answer, and SourceError if it has stopped answering at all.
    """

    source: Prometheus
    settings: Settings
    now_ms: int
    matchers: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        self.normaliser = Normaliser(self.settings.telemetry)
        self.gpu_resources = f"resource=~{quoted(resource_pattern(self.settings.telemetry))}"
        self._answers: dict[str, object] = {}
        self._patterns: dict[str, Selector] = {}
        """The selectors of several metrics that `select` has made, by their text."""

    def reach(self) -> None:
        """Makes a trivial query, which raises SourceError if the server does not answer."""
        self.source.instant(f"count({self.select(['gpuledger_doctor_probe'])})", self.now_ms)

    def ask_once(self, question: str, ask: Callable[[], T]) -> T:
        """Returns the cached answer to a question, and calls `ask` the first time. A failure is cached too."""
        if question not in self._answers:
            try:
                self._answers[question] = ask()
            except SourceError as error:
                self.reach()
                self._answers[question] = Unchecked(f"A query failed: {quote_server(str(error))}", NARROW_IT)
        if isinstance(answer := self._answers[question], Unchecked):
            raise answer
        return cast(T, answer)

    def select(self, names: Iterable[str], *matchers: str, from_tenants: bool = False) -> str:
        """Returns a selector of some metrics, narrowed by the user's --selector.

        Like an ingest, it leaves out the series of tenants' monitors. With `from_tenants`, it takes only those.
        """
        believed = "|".join(["", *map(escaped, self.normaliser.telemetry.trusted_namespaces)])
        whose = f"{TENANT_MONITOR_LABEL}{'!~' if from_tenants else '=~'}{quoted(believed)}"
        selector = Selector(tuple(names), (*matchers, whose))
        text = self.source.scoped(selector)
        if selector.has_name_pattern:
            self._patterns[text] = selector
        return text

    def current(self, names: Iterable[str], *matchers: str) -> str:
        """Returns an expression for the current samples, which looks further back if the settings allow for slow
        scrapes.
        """
        selector, gap_ms = self.select(names, *matchers), self.settings.telemetry.max_gap_ms
        return selector if gap_ms <= _LOOKBACK_MS else f"last_over_time({selector}[{gap_ms // SECOND_MS}s])"

    def query(self, expression: str, ago_ms: int = 0) -> list[Row]:
        """Returns an expression's rows.

        A server that refuses a pattern of names is asked for each metric in turn. So an expression over several metrics
        must show which series there are, and must not depend on their sum.
        """
        ask = partial(self._ask, expression, self.now_ms - ago_ms)
        if len(rows := self.ask_once(f"{expression} {ago_ms}", ask)) > MAX_SERIES:
            raise Unchecked(f"It would need over {MAX_SERIES:,} series.", NARROW_IT)
        return rows

    def _ask(self, expression: str, at_ms: int) -> list[Row]:
        pattern = next((text for text in self._patterns if text in expression), None)
        if pattern is None:
            return self._ask_as_written(expression, at_ms)

        def ask_each(selectors: list[Selector]) -> list[Row]:
            if selectors[0].has_name_pattern:
                return self._ask_as_written(expression, at_ms)
            each = (expression.replace(pattern, self.source.scoped(one)) for one in selectors)
            rows = [row for one in each for row in self._ask(one, at_ms)]
            by_labels = {frozenset(row.labels.items()): row for row in sorted(rows, key=lambda row: row.value)}
            return list(by_labels.values())

        return self.source.with_accepted_names(self._patterns[pattern], ask_each)

    def _ask_as_written(self, expression: str, at_ms: int) -> list[Row]:
        samples = self.source.instant(f"topk({MAX_SERIES + 1}, {expression})", at_ms)
        if self.source.refuses_name_patterns:
            # Azure's service, which is one of these, gives some names in lower case.
            samples = self.normaliser.name_case.restore_case(samples)
        return [Row(labels, float(values[-1])) for labels, _, values in samples]

    def status(self, path: str, shape: type[T], form: Mapping[str, str] | None = None) -> T | None:
        """Returns the data of an API endpoint, or None if the server lacks the endpoint or denies it to this user."""
        question = f"{path} {form}"
        if question not in self._answers:
            self._answers[question] = None
            with contextlib.suppress(SourceError, msgspec.DecodeError, UnicodeError, RecursionError):
                reply = msgspec.json.decode(self.source.page(f"/api/v1/{path}", form), type=_Reply)
                self._answers[question] = msgspec.json.decode(reply.data, type=shape)
        return cast(T | None, self._answers[question])

    @property
    def listed_targets(self) -> list[Target] | None:
        listed = self.status("targets", _Targets, {"state": "active"})
        return listed.active_targets or [] if listed else None

    @cached_property
    def targets(self) -> list[Target]:
        """The targets that --selector does not rule out.

        An empty list proves nothing, as VictoriaMetrics lists none.
        """
        return [one for one in self.listed_targets or () if selects(self.matchers, one.labels) is not False]

    @cached_property
    def config_if_shown(self) -> Tree | None:
        shown = self.status("status/config", dict[str, str]) or {}
        with contextlib.suppress(InputError):
            return next(iter(parse(shown.get("yaml", ""), "The server's configuration")), None)
        return None

    @property
    def config(self) -> Tree:
        if self.config_if_shown is None:
            raise Unchecked("The server does not show its configuration.")
        return self.config_if_shown

    @cached_property
    def retention(self) -> Retention | None:
        return self.source.retention()

    @cached_property
    def own_metrics(self) -> dict[str, float]:
        """The metrics on Prometheus' own /metrics page, summed over labels. Any other kind of server has none."""
        sums: dict[str, float] = {}
        with contextlib.suppress(SourceError, ValueError):
            lines = self.source.page("/metrics").decode().splitlines()
            wanted = [line for line in lines if line.startswith(_OWN_METRICS) and "_bucket{" not in line]
            for family in text_string_to_metric_families("\n".join(wanted)):
                for sample in family.samples:
                    sums[sample.name] = sums.get(sample.name, 0) + sample.value
        return sums if "prometheus_tsdb_head_series" in sums else {}

    def health(self, name: str) -> dict[str, float]:
        """Returns one of Prometheus' own metrics, for this server and for each server whose series it holds."""
        rows = self.query(f"max by (instance) ({self.select([name])})")
        own = {"this server": self.own_metrics[name]} if name in self.own_metrics else {}
        if not (rows or own):
            raise Unchecked(f"Neither the server's own page nor its series have {name}.")
        return {row.labels.get("instance", "a server"): row.value for row in rows} | own

    @cached_property
    def gpu_examples(self) -> list[Labels]:
        """One series of each GPU metric and job."""
        rows = self.query(f"topk by (__name__, job) (1, {self.current(self.normaliser.metrics)})")
        return [row.labels for row in rows if row.labels.get("__name__") in self.normaliser.metrics]

    @cached_property
    def kube_examples(self) -> list[Labels]:
        """One series of each metric and job of kube-state-metrics that the ledger reads."""
        by_resource = {*KUBE_REQUESTS, *KUBE_NODE_UNITS}
        selectors = self.current(sorted(KUBE_METRICS - by_resource)), self.current(by_resource, self.gpu_resources)
        return [row.labels for one in selectors for row in self.query(f"topk by (__name__, job) (1, {one})")]

    def kube_names(self) -> set[str]:
        return {labels.get("__name__", "") for labels in self.kube_examples}

    def gpu_names(self, *signals: Signal) -> list[str]:
        """Returns the names of the GPU metrics that have samples now, of these signals or of all."""
        names = sorted({labels["__name__"] for labels in self.gpu_examples})
        return [name for name in names if not signals or self.normaliser.metrics[name].signal in signals]

    def devices_of(self, names: list[str]) -> list[Device]:
        by_exporter: dict[str, list[str]] = {}
        for name in names:
            by_exporter.setdefault(exporter_of(name, self.settings.telemetry), []).append(name)
        return [
            Device(row.labels, self.normaliser.origin(row.labels), exporter)
            for exporter, own in by_exporter.items()
            for row in self.query(f"count without (__name__) ({self.current(own)})")
        ]

    @cached_property
    def devices(self) -> list[Device]:
        return self.devices_of(self.gpu_names())

    @cached_property
    def origins(self) -> list[Origin]:
        if not (origins := [device.origin for device in self.devices if device.origin]):
            raise Unchecked("The server has no GPU series that name a card.", "Put that right, and run doctor again.")
        return origins

    @cached_property
    def exporter_pods(self) -> ExporterPods:
        families = frozenset(origin.pod_family for origin in self.origins if origin.exporter_pod)
        return ExporterPods(self.settings.telemetry, families)

    @cached_property
    def held(self) -> list[Device]:
        """The devices whose labels name a holder."""
        return [one for one in self.devices if one.origin and holder_named(one.origin, self.exporter_pods)]

    @property
    def on_kubernetes(self) -> bool:
        return bool(self.kube_examples) or any(origin.pod for origin in self.origins)

    @property
    def billed_signal(self) -> Signal | None:
        """The signal that today's billing model weighs hours by, or None if it bills hours as held."""
        terms = models.terms_on(self.settings.billing, local_date(self.now_ms, self.settings.zone), None)
        return models.billed_signal(terms) if models.weighting_of(terms) else None

    def is_gpu_job(self, job: str) -> bool:
        """Returns whether a scrape job reads GPUs. A job that is down has no series, so its name counts too."""
        return bool(GPU_EXPORTER.search(job)) or any(labels.get("job", "") == job for labels in self.gpu_examples)
