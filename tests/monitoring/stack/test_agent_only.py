"""A site with no DCGM: the real agent, on stand-in NVML, under the rendered rules and scrape job."""

import json
import os
import signal

from gpuledger import diagnose
from tests.agent.conftest import library, node  # noqa: F401
from tests.monitoring.stack.rendered import Stack
from tests.monitoring.stack.test_running import query, until
from tests.testbed import prometheus


def test_its_verdicts_are_recorded_and_neither_an_alert_nor_doctor_misses_dcgm(node, tmp_path):  # noqa: F811
    stack = Stack(tmp_path / "out", "bare-metal", {"dcgm": False, "scrape_interval": "1s"})
    (job,) = [one for one in stack["prometheus/prometheus.yml"]["scrape_configs"] if "agent" in one["job_name"]]
    node.driver.state.card_count = 2
    with (
        node.running("--sink", "prometheus", "-o", "listen=:0", "--push-interval", "1"),
        prometheus(tmp_path / "server") as server,
    ):
        del job["file_sd_configs"], job["relabel_configs"]
        job["static_configs"] = [{"targets": [node.page_address()]}]
        config = {"scrape_configs": [job], "rule_files": [str(stack.folder / "prometheus/rules/gpuledger.yml")]}
        (tmp_path / "server/prometheus.yml").write_text(json.dumps(config))
        os.kill(server.pid, signal.SIGHUP)
        until(lambda: query(server.url, "fleet:gpus:count == 2") and query(server.url, "node:gpu_health:status == 0"))
        until(lambda: not query(server.url, 'ALERTS{severity="critical"}'))
        node.cards[1].report_xid(79)
        until(lambda: query(server.url, 'ALERTS{alertname="GPUNodeUnhealthy", cause="xid_79"}'))
        findings = diagnose(server.url).findings
    assert [one.code for one in findings if one.severity == "error"] == []
