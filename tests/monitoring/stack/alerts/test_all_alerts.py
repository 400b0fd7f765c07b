"""Every alert has a case that fires, and an entry in the runbook."""

import re
from pathlib import Path

from gpuledger.monitoring.stack.options import Options
from tests.monitoring.stack.alerts import test_books, test_burn_in, test_hardware, test_monitoring, test_usage
from tests.monitoring.stack.promtool import all_rules

ALERTS = {rule["alert"]: rule for rule in all_rules(Options()) if "alert" in rule}
CASES = [
    case for module in (test_books, test_burn_in, test_hardware, test_monitoring, test_usage) for case in module.CASES
]


def test_every_alert_has_a_case_that_fires():
    assert {case.alert for case in CASES if case.firing} == set(ALERTS)


def test_every_alert_has_a_runbook_entry_with_its_severity_and_what_to_do():
    page = (Path(__file__).parents[4] / "docs/reference/alerts.md").read_text()
    entries = dict(re.findall(r"^### (\w+)\n(.*?)(?=^#|\Z)", page, re.MULTILINE | re.DOTALL))
    assert set(entries) == set(ALERTS)
    for name, alert in ALERTS.items():
        assert entries[name].startswith(f"**{alert['labels']['severity'].title()}.**")
        assert "**Do:**" in entries[name]


def test_an_alert_links_to_its_entry_where_the_site_keeps_the_runbook():
    linked = {rule.get("alert"): rule for rule in all_rules(Options(runbook_url="https://wiki.example/alerts"))}
    assert linked["GPUHot"]["annotations"]["runbook_url"] == "https://wiki.example/alerts#gpuhot"
    assert "runbook_url" not in ALERTS["GPUHot"]["annotations"]
