"""Checks that what is sent on to long-term storage is enough to bill from."""

import re
from collections.abc import Iterator

from gpuledger.core.documents.yaml import Tree
from gpuledger.core.findings import Finding, Severity, some_of
from gpuledger.model.metrics import KUBE_METRICS, KUBE_POD_ANNOTATIONS
from gpuledger.model.object_metadata import telemetry_for_ingest
from gpuledger.model.reservation_pods import is_reservation_name
from gpuledger.monitoring.doctor.bill_filter import (
    BILLED_SIGNALS,
    Losses,
    billed_names,
    losses_of,
    needed_among,
    unbilled_records,
    usual_series,
)
from gpuledger.monitoring.doctor.check import Check, not_checked
from gpuledger.monitoring.doctor.fraction_gauges import GAUGES, gauge_examples, needed_gauges
from gpuledger.monitoring.doctor.manifests import Manifests
from gpuledger.monitoring.doctor.relabelling import Relabelling, any_of
from gpuledger.monitoring.doctor.remedies import advice, with_yaml
from gpuledger.monitoring.doctor.server import Server
from gpuledger.monitoring.stack.options import RECORDED_PREFIXES

_FILTERS = ("keep", "drop", "keepequal", "dropequal")
_SCHEDULER = re.compile(r"hami|run-?ai|volcano|vgpu", re.IGNORECASE)
_RECORDED = "tenant:gpu_hours:rate1h"
# This rule stands in for one that cannot be tried, so that the others keep their numbers.
_NO_CHANGE = Relabelling("keep", (), ";", "", "", "")


def check_server(server: Server) -> Iterator[Finding]:
    if not (remotes := list(server.config["remote_write"])):
        return
    external, names = server.config["global.external_labels"].labels, server.gpu_names()
    # Every card is tried too, since a filter may go by node or namespace.
    cards = [
        one.labels | {"__name__": name} for name in server.gpu_names(*BILLED_SIGNALS)[:1] for one in server.devices
    ]
    recorded = [row.labels for row in server.query(f"topk(1, {server.select([_RECORDED])})")]
    examples = *server.gpu_examples, *cards, *server.kube_examples, *gauge_examples(server), *recorded
    series = [external | labels for labels in examples]
    if not names:
        series += usual_series(server.settings.telemetry)
    spare = set(names) - set(server.gpu_names(*BILLED_SIGNALS))
    telemetry = telemetry_for_ingest(server.settings)
    spare |= unbilled_records(telemetry)
    # The tenants of a reservation pod's card are known only by their annotations.
    if any(is_reservation_name(one.origin.pod) for one in server.devices if one.origin):
        spare.discard(KUBE_POD_ANNOTATIONS)
    found = []
    for remote in remotes:
        rules = _rules(remote)
        losses = losses_of(rules, series)
        dropped = set().union(*losses.names.values())
        wanted = dropped - spare if names else needed_among(dropped, losses.kept, telemetry)
        if wanted & GAUGES:
            wanted -= GAUGES - needed_gauges(server, rules, external)
        found.append((remote["url"].text, rules, losses, wanted))
    yield from _findings(found, set(server.normaliser.metrics))


def check_files(files: Manifests) -> Iterator[Finding]:
    telemetry = telemetry_for_ingest(files.settings)
    servers = [(list(config["remote_write"]), "kube" in str(config.value)) for config in files.configs]
    servers += [([*one.spec["remoteWrite"], *one.spec["additionalRemoteWrite"]], True) for one in files.prometheuses]
    usual, billed = usual_series(telemetry), billed_names(telemetry).keys()
    for remotes, on_kubernetes in servers:
        series = [one for one in usual if on_kubernetes or one["__name__"] not in KUBE_METRICS]
        found = []
        for remote in remotes:
            subject, rules = f"{remote['url'].text} ({remote.where})", _rules(remote)
            by_other_labels = [one for one in rules if one.action in _FILTERS and one.sources != ("__name__",)]
            if by_other_labels:
                reason = f"Its filter goes by {some_of(by_other_labels[0].sources)}, whose values files do not have."
                yield not_checked(subject, reason, "Run doctor on the server.")
            rules = [_NO_CHANGE if one in by_other_labels else one for one in rules]
            if gauges := _gauges_dropped(rules, files):
                reason = f"Its filter drops {some_of(gauges)}, and files do not say if a bill needs them."
                yield not_checked(subject, reason, "Run doctor on the server.")
            losses = losses_of(rules, [*series, {"__name__": _RECORDED}])
            dropped = set().union(*losses.names.values())
            # A keep rule may be written for another exporter, but a metric that is dropped by name must exist.
            named = {name for index, own in losses.names.items() if rules[index].action == "drop" for name in own}
            wanted = needed_among(dropped, losses.kept, telemetry) | (named & billed) | (dropped & {_RECORDED})
            found.append((subject, rules, losses, wanted))
        yield from _findings(found, {one["__name__"] for one in usual} - KUBE_METRICS)


def _gauges_dropped(rules: list[Relabelling], files: Manifests) -> set[str]:
    """Returns the gauges that a filter drops of a fractional scheduler that the files seem to scrape."""
    if not any(_SCHEDULER.search(job["job_name"].text) for job, _ in files.scrape_jobs):
        return set()
    return set(GAUGES - losses_of(rules, [{"__name__": name} for name in GAUGES]).kept)


def _rules(remote: Tree) -> list[Relabelling]:
    return [Relabelling.of(rule) for rule in remote["write_relabel_configs"] or remote["writeRelabelConfigs"]]


def _findings(found: list[tuple[str, list[Relabelling], Losses, set[str]]], gpu_names: set[str]) -> Iterator[Finding]:
    one_is_whole = any(not (wanted - {_RECORDED} or losses.labels) for _, _, losses, wanted in found)
    for subject, rules, losses, wanted in found:
        if not (wanted or losses.labels):
            continue
        inputs = wanted - {_RECORDED}
        parts = [some_of(inputs, 6)] if inputs else []
        parts += [f"the label {some_of(labels)}" for labels in losses.labels.values()]
        parts += ["the recorded series"] if _RECORDED in wanted else []
        message = f"The remote-write filter drops {'; '.join(parts)}. "
        severity: Severity = "warning"
        if not (inputs or losses.labels):
            message += "A bill can be made from there, but the dashboards will be empty."
        elif one_is_whole:
            severity, message = "info", message + "Bill from the other destination, which gets all that is needed."
        else:
            # A destination that takes no GPU series at all may be meant for something else.
            severity = "error" if losses.kept & gpu_names else "warning"
            message += "A bill from there would be wrong."
        yield Finding("remote_write_drops_inputs", severity, subject, message, _remedy(rules, losses, wanted))


def _remedy(rules: list[Relabelling], losses: Losses, wanted: set[str]) -> str:
    at_fault = sorted({index for index, names in losses.names.items() if names & wanted} | losses.labels.keys())
    first = rules[at_fault[0]]
    then = f" Then see to rule {some_of(str(index + 1) for index in at_fault[1:])}." if at_fault[1:] else ""
    if (first.action, first.sources) != ("keep", ("__name__",)):
        return advice(f"Remove or narrow rule {at_fault[0] + 1} of its write relabelling, a `{first.action}`.{then}")
    names = losses.names[at_fault[0]] & wanted
    recorded = [f"{prefix}.*" for prefix in RECORDED_PREFIXES] if _RECORDED in names else []
    regex = "|".join(filter(None, [f"(?:{first.regex})", any_of(names - {_RECORDED}), *recorded]))
    return with_yaml(f"Replace the regex in rule {at_fault[0] + 1} of its write relabelling.{then}", {"regex": regex})


CHECK = Check("remote-write", (check_server,), (check_files,))
