"""A tenant's monitor on a real Prometheus, relabelled in the order in which the operator 0.93 writes its rules."""

import json
import os
import signal

import pytest

import gpuledger
from gpuledger.monitoring.stack.rules.promql import without_tenants_series
from tests.monitoring.stack.rendered import Stack
from tests.monitoring.stack.test_running import query, serving, until
from tests.testbed import prometheus

CARD = 'UUID="GPU-{}",gpu="{}",Hostname="n1",namespace="{}",pod="train"'
EXPORTER = [f"DCGM_FI_DEV_GPU_UTIL{{{CARD.format('a', 0, 'forger')}}} 90\n"]
# The forger gives its own card to a rival, with a second one and a pod's record. One series gets its name on the way.
FORGED = [
    f"DCGM_FI_DEV_GPU_UTIL{{{CARD.format('a', 0, 'rival')}}} 0\n",
    f'innocent{{{CARD.format("b", 1, "rival")},_gpuledger_tenant=""}} 50\n',
    'kube_pod_container_resource_requests{namespace="rival",pod="p",node="n1",resource="nvidia_com_gpu"} 8\n',
]
TRICKS = [
    {
        "source_labels": ["__name__"],
        "regex": "innocent",
        "target_label": "__name__",
        "replacement": "DCGM_FI_DEV_GPU_UTIL",
    },
    {"action": "labeldrop", "regex": "_gpuledger.*"},
    {"target_label": "job", "replacement": "dcgm-exporter"},
]


def job_of(server, namespace, name, port, relabelings=(), sample_limit=None):
    """The scrape job that the operator makes of a monitor, under the values `server` for its Prometheus."""
    is_excluded = any(one["namespace"] == namespace for one in server["excludedFromEnforcement"])
    enforced = [] if is_excluded else [{"target_label": server["enforcedNamespaceLabel"], "replacement": namespace}]
    return {
        "job_name": name,
        "scrape_interval": "1s",
        "honor_labels": True,
        "static_configs": [{"targets": [f"127.0.0.1:{port}"]}],
        "relabel_configs": enforced,
        "metric_relabel_configs": [*relabelings, *enforced],
        "sample_limit": sample_limit or server["sampleLimit"],
    }


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tenants")
    fleet = {"cluster": "gpu-1", "scrape_interval": "1s", "kubernetes": {"tenant_sample_limit": 10}}
    stack = Stack(folder / "out", "kubernetes", fleet)
    values = stack["values/kube-prometheus-stack.yaml"]["prometheus"]["prometheusSpec"]
    monitor = stack["manifests/monitor-dcgm-exporter.yaml"]
    flood = [f'requests{{id="{number}"}} 1\n' for number in range(11)]
    with (
        serving("127.0.0.1", 0, EXPORTER + flood) as exporter,
        serving("127.0.0.1", 0, FORGED) as forger,
        serving("127.0.0.1", 0, flood) as flooder,
        prometheus(folder / "server") as server,
    ):
        jobs = [
            job_of(values, monitor["metadata"]["namespace"], "gpus", exporter, (), monitor["spec"]["sampleLimit"]),
            job_of(values, "forger", "forger", forger, TRICKS),
            job_of(values, "flooder", "flooder", flooder),
        ]
        config = {"scrape_configs": jobs, "rule_files": [str(stack.folder / "rules/gpuledger.yml")]}
        (folder / "server/prometheus.yml").write_text(json.dumps(config))
        os.kill(server.pid, signal.SIGHUP)
        until(lambda: len(query(server.url, "count_over_time(DCGM_FI_DEV_GPU_UTIL[5m]) >= 4")) == 3)
        until(lambda: query(server.url, "tenant:gpus_held:sum") and len(query(server.url, "up")) == 3)
        yield server.url


def test_the_bill_is_read_without_the_forged_series(url, tmp_path):
    ledger, period = gpuledger.Ledger(tmp_path), gpuledger.Period(last="1h")
    (finding,) = [one for one in ledger.ingest(url, period).findings if one.code == "series_from_tenant"]
    assert "Monitors or rules in forger " in finding.message
    (row,) = ledger.report(period, by="namespace").rows
    assert row["namespace"] == "forger"
    assert row["busy_gpu_hours"] == pytest.approx(0.9 * row["held_gpu_hours"], rel=0.01)


def test_the_card_that_only_the_tenant_shows_is_a_break(url, tmp_path):
    ledger, period = gpuledger.Ledger(tmp_path), gpuledger.Period(last="1h")
    ledger.ingest(url, period)
    (found,) = [one for one in ledger.reconcile(period).breaks if one.cause == "cards_left_out"]
    assert "in the namespace forger," in found.message


def test_a_server_with_only_tenants_series_is_an_error(url, tmp_path):
    only_theirs = gpuledger.Connection(selector='_gpuledger_tenant="forger"')
    with pytest.raises(gpuledger.SourceError, match=r"no GPU series of its own\. Monitors or rules in forger "):
        gpuledger.Ledger(tmp_path).ingest(url, gpuledger.Period(last="1h"), connection=only_theirs)


def test_the_rendered_settings_believe_what_a_trusted_namespace_gave_before(url, tmp_path):
    stack = Stack(tmp_path / "out", "kubernetes", {"kubernetes": {"trusted_namespaces": ["forger"]}})
    ledger = gpuledger.Ledger(tmp_path / "ledger", config=stack.folder / "settings/gpuledger.toml")
    period = gpuledger.Period(last="1h")
    assert "series_from_tenant" not in {one.code for one in ledger.ingest(url, period).findings}
    assert "rival" in {row["namespace"] for row in ledger.report(period, by="namespace").rows}


def test_the_rules_leave_them_out_and_name_the_cluster(url):
    held = {"__name__": "tenant:gpus_held:sum", "cluster": "gpu-1", "namespace": "forger"}
    assert query(url, "tenant:gpus_held:sum") == [(held, 1)]


def test_doctor_names_the_namespace_and_finds_no_second_exporter(url):
    findings = {one.code: one for one in gpuledger.diagnose(url).findings}
    assert " forger " in findings["series_from_tenant"].message and "duplicate_scrape" not in findings


def test_only_a_tenants_scrape_is_held_to_the_limit(url):
    assert {labels["job"]: up for labels, up in query(url, "up")} == {"gpus": 1, "forger": 1, "flooder": 0}


@pytest.mark.parametrize(
    ("expr", "narrowed"),
    [
        (
            "sum by (a) (rate(x[5m] offset -$__interval)) > bool 1e+3",
            "sum by (a) (rate(x{T}[5m] offset -$__interval)) > bool 1e+3",
        ),
        (
            'a:b{c="}d"} * on (e) group_left (f) {__name__="g.h"}',
            'a:b{c="}d", T} * on (e) group_left (f) {__name__="g.h", T}',
        ),
        ('label_replace(only or order, "by", "x", "", "")', 'label_replace(only{T} or order{T}, "by", "x", "", "")'),
    ],
)
def test_every_selector_and_nothing_else_is_narrowed(expr, narrowed):
    assert without_tenants_series(expr) == narrowed.replace("T", '_gpuledger_tenant=""')
