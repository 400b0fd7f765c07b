"""Runs an alert under promtool: silent at first, firing for its subject and not for its twins, then clear."""

from dataclasses import dataclass, field

from gpuledger.monitoring.stack.options import Options
from tests.monitoring.stack.promtool import all_rules, needed_for, run_tests


@dataclass
class Case:
    alert: str
    inputs: dict[str, str]
    """A value every five minutes."""
    minutes: tuple[int, int, int]
    """At which it is silent, fires, and is clear."""
    firing: list[tuple[dict[str, str], str]]
    """Each alert's labels, and its summary and description."""
    options: Options = field(default_factory=Options)


def check_case(case, tmp_path):
    rules = all_rules(case.options)
    (alert,) = (rule for rule in rules if rule.get("alert") == case.alert)
    alert["annotations"] = {"said": "{summary}: {description}".format(**alert["annotations"])}
    firing = [
        {"exp_labels": labels | alert["labels"], "exp_annotations": {"said": said}} for labels, said in case.firing
    ]
    checks = [
        {"alertname": case.alert, "eval_time": f"{minute}m", "exp_alerts": expected}
        for minute, expected in zip(case.minutes, ([], firing, []), strict=True)
    ]
    groups = [{"name": "needed", "rules": [*needed_for([alert["expr"], alert["annotations"]["said"]], rules), alert]}]
    run_tests(tmp_path, groups, case.inputs, "5m", alert_rule_test=checks)
