"""Recording rules and alerts. docs/reference/alerts.md lists them all."""

from typing import Any

from gpuledger.monitoring.stack.options import Options
from gpuledger.monitoring.stack.rules.devices import device_records
from gpuledger.monitoring.stack.rules.dialects import Dialects
from gpuledger.monitoring.stack.rules.health_alerts import card_alerts, node_alerts, pipeline_alerts, xid_holder_record
from gpuledger.monitoring.stack.rules.holders import holder_records
from gpuledger.monitoring.stack.rules.hosts import host_records
from gpuledger.monitoring.stack.rules.local_time import local_time_records
from gpuledger.monitoring.stack.rules.pods import pod_records
from gpuledger.monitoring.stack.rules.promql import Alert, Record, without_tenants_series
from gpuledger.monitoring.stack.rules.readiness_alerts import readiness_alerts
from gpuledger.monitoring.stack.rules.readings import Readings
from gpuledger.monitoring.stack.rules.tenant_alerts import left_out_alert
from gpuledger.monitoring.stack.rules.totals import SLOW_INTERVAL, SLOW_RECORDS, hardware_records, tenant_records
from gpuledger.monitoring.stack.rules.usage_alerts import budget_alerts, reconciliation_alerts, usage_alerts
from gpuledger.monitoring.stack.rules.verdicts import verdict_rules


def rule_groups(options: Options) -> list[dict[str, Any]]:
    """Returns the `groups` of a Prometheus rule file, in plain types."""
    telemetry = options.telemetry
    dialects, readings = Dialects(telemetry, options.cluster), Readings(telemetry)
    # A group's rules run in order and at one instant, so each sees what those before it have just recorded.
    chain: list[Record | Alert] = [
        *device_records(dialects, readings),
        *pod_records(dialects, telemetry),
        *holder_records(dialects, readings, telemetry),
        xid_holder_record(options),
        *tenant_records(options.tenant_namespaces),
        *hardware_records(),
        *local_time_records(options.timezone, options.waste),
        *usage_alerts(options),
        *card_alerts(options),
    ]
    usual = f"{options.evaluation_interval_seconds}s"
    groups = (
        ("gpuledger.gpus", usual, chain),
        ("gpuledger.history", SLOW_INTERVAL, SLOW_RECORDS),
        (
            "gpuledger.health",
            usual,
            [
                *host_records(dialects),
                *verdict_rules(dialects),
                *node_alerts(dialects),
                *pipeline_alerts(dialects, options),
                left_out_alert(dialects, readings, telemetry),
            ],
        ),
        ("gpuledger.budgets", usual, [*budget_alerts(), *reconciliation_alerts()]),
        ("gpuledger.readiness", usual, readiness_alerts(dialects)),
    )
    return [
        {"name": name, "interval": interval, "rules": [_rule(rule, options.runbook_url) for rule in rules]}
        for name, interval, rules in groups
    ]


def _rule(rule: Record | Alert, runbook_url: str | None) -> dict[str, Any]:
    expr = without_tenants_series(rule.expr)
    if isinstance(rule, Record):
        return {"record": rule.name, "expr": expr}
    annotations = {"summary": rule.summary, "description": rule.description}
    if runbook_url:
        # An annotation is a template, and an address is not.
        annotations["runbook_url"] = f"{runbook_url.replace('{', '%7B').replace('}', '%7D')}#{rule.name.lower()}"
    lasting = {"for": rule.lasting} if rule.lasting else {}
    labels = {"severity": rule.severity}
    return {"alert": rule.name, "expr": expr, **lasting, "labels": labels, "annotations": annotations}
