"""Renders Alertmanager's routes, and the two general alerts that kube-prometheus-stack would otherwise bring."""

from gpuledger.monitoring.stack.documents import Document, given
from gpuledger.monitoring.stack.fleet import Alerts


def alertmanager_config(alerts: Alerts) -> Document:
    """Returns alertmanager.yml. A receiver with no address is still defined, and drops what it gets."""
    webhooks = {
        "default": alerts.webhook,
        "critical": alerts.critical_webhook or alerts.webhook,
        "info": alerts.info_webhook,
        "watchdog": alerts.watchdog_webhook,
        "null": None,
    }
    heartbeat = {"group_wait": "0s", "group_interval": "1m", "repeat_interval": "1m"}
    same = ["alertname", "cluster", "namespace"]
    return {
        "route": {
            "receiver": "default",
            "group_by": same,
            "group_wait": "30s",
            "group_interval": "5m",
            "repeat_interval": "12h",
            "routes": [
                {"receiver": "watchdog", "matchers": ['alertname="Watchdog"'], **heartbeat},
                {"receiver": "null", "matchers": ['alertname="InfoInhibitor"']},
                {"receiver": "info", "matchers": ['severity="info"']},
                {
                    "receiver": "critical",
                    "matchers": ['severity="critical"'],
                    "group_wait": "10s",
                    "repeat_interval": "4h",
                },
            ],
        },
        "inhibit_rules": [
            {
                "source_matchers": ['severity="critical"'],
                "target_matchers": ['severity=~"warning|info"'],
                "equal": [*same, "node"],
            },
            {
                "source_matchers": ['alertname="InfoInhibitor"'],
                "target_matchers": ['severity="info"', 'alertname!~"GPU.*"'],
                "equal": ["namespace"],
            },
        ],
        "receivers": [given(name=name, webhook_configs=url and [{"url": url}]) for name, url in webhooks.items()],
    }


def general_rules() -> Document:
    watchdog = {
        "alert": "Watchdog",
        "expr": "vector(1)",
        "labels": {"severity": "none"},
        "annotations": {"summary": "Always firing. If it stops arriving, no other alert can arrive either."},
    }
    target_down = {
        "alert": "TargetDown",
        "expr": "count by (cluster, job) (up == 0) / count by (cluster, job) (up) > 0.1",
        "for": "10m",
        "labels": {"severity": "warning"},
        "annotations": {"summary": "{{ $value | humanizePercentage }} of the targets of {{ $labels.job }} are down."},
    }
    return {"name": "general", "rules": [watchdog, target_down]}
