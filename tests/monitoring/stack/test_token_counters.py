"""The stack forwards the token counters that an ingest reads, and not the rest of what engines export."""

import re

from gpuledger.simulator import ServingSpec, simulate_serving
from tests.monitoring.stack.rendered import COMMON, Stack
from tests.scenario import START

SETTINGS = """
[[telemetry.inference]]
name = "own"
input = ['own_tokens_total{way="in"}']
output = ['own_tokens_total{way="out"}']
"""
OTHER_SPELLINGS = ("ray_vllm_prompt_tokens_total", "kserve_vllm:generation_tokens_total", "sglang_prompt_tokens_total")
NOT_READ = ("vllm:request_prefill_time_seconds_bucket", "vllm:kv_cache_usage_perc", "litellm_spend_metric_total")


def test_remote_write_keeps_every_token_counter(tmp_path):
    (tmp_path / "settings.toml").write_text(SETTINGS)
    fleet = COMMON | {"kubernetes": {"flavour": "plain"}}
    stack = Stack(tmp_path / "out", "kubernetes", fleet, config=tmp_path / "settings.toml")
    kept = stack["prometheus/prometheus.yml"]["remote_write"][1]["write_relabel_configs"][0]["regex"]
    cluster = simulate_serving(ServingSpec(START, 3, scrape_seconds=120, scrapers=1))
    simulated = {one.labels["__name__"] for one in cluster.series() if one.labels["job"].startswith("serving/")}
    assert {"process_start_time_seconds", "litellm_input_tokens_metric_created"} <= simulated
    names = [*simulated, *OTHER_SPELLINGS, "own_tokens_total", *NOT_READ]
    assert tuple(name for name in names if not re.fullmatch(kept, name)) == NOT_READ
