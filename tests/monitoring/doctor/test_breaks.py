"""The conditions that an ingest would make breaks of, on a real Prometheus, beside healthy sites that resemble them."""

import re

import pytest

from gpuledger import Connection, Ledger, Period, diagnose
from tests.monitoring.doctor.sites import HOLDER, card, in_cluster, kube_state, running_pod, series
from tests.pipeline.fleets import period_of, read, small_fleet
from tests.scenario import stop_clock
from tests.testbed import prometheus

REQUESTS = "kube_pod_container_resource_requests"
SLICE = {"GPU_I_ID": "1", "GPU_I_PROFILE": "3g.40gb"}
JOB = {"hpc_job": "12"}
BY_USE = '[billing]\nmodel = "active"'
EIGHT_DECLARED = '[[inventory]]\nnodes = "n1"\ngpu_model = "H100"\ngpus_per_node = 8'


def sound(gpus=1):
    return card("n1", 0, HOLDER) + kube_state(gpus=gpus)


def with_free_card(**options):
    return sound(2) + card("n1", 1, **options)


def node_labels(**labels):
    own = {f"label_nvidia_com_gpu_{key}": value for key, value in labels.items()}
    return [series("kube_node_labels", own | {"node": "n1"})]


def holder(name):
    return dict(zip(("namespace", "pod"), name.split("/"), strict=True))


def with_tenant(name):
    reservation = with_free_card(holder=holder("runai-reservation/r")) + running_pod("runai-reservation/r")
    asks = holder(name) | {"uid": f"uid-{name}", "annotation_gpu_fraction": "0.5"}
    return [*reservation, *running_pod(name, resource="cpu"), series("kube_pod_annotations", asks)]


def fractions(*percentages):
    pods = []
    for number, percent in enumerate(percentages):
        pods += running_pod(f"b/p{number}") + running_pod(f"b/p{number}", percent, "nvidia_com_gpumem_percentage")[2:]
    return pods


# Each site's series, and for each break that is to be foreseen, its finding and its code.
SITES = {
    "overbooked": (lambda: sound() + running_pod("b/extra", 2), {"node_overbooked": "overbooked"}),
    "handover": (
        lambda: with_free_card(value=0) + running_pod("b/old", until_minutes_ago=2) + running_pod("b/new", minutes=1),
        {},
    ),
    "time-sliced": (lambda: sound(4) + running_pod("b/more", 3) + node_labels(replicas="4"), {}),
    "half-scraped": (lambda: sound(2) + running_pod("b/more") + node_labels(count="2"), {}),
    "unowned": (with_free_card, {"busy_without_holder": "unowned_work"}),
    "unowned-in-slurm": (lambda: card("n1", 0, JOB) + card("n1", 1), {"busy_without_holder": "unowned_work"}),
    "just-freed": (lambda: with_free_card(minutes=1), {}),
    "cooled-down": (lambda: with_free_card(value=lambda seconds: (seconds < 900) * 50), {}),
    "unlabelled-pod": (lambda: with_free_card() + running_pod("b/unnamed"), {}),
    "no-labels-at-all": (lambda: card("n1", 0), {"no_workload_labels": "unowned_work"}),
    "other-resource": (
        lambda: with_free_card() + running_pod("b/vm", resource="example_com_vgpu"),
        {"unknown_gpu_resource": "unowned_work"},
    ),
    "network-resource": (lambda: sound() + running_pod("b/net", resource="example_com_gpu_rdma"), {}),
    "reservation": (
        lambda: with_free_card(holder=holder("runai-reservation/r")) + running_pod("runai-reservation/r"),
        {"reservation_pod": "unowned_work"},
    ),
    "reservation-with-tenant": (lambda: with_tenant("b/half"), {}),
    "fractions": (lambda: card("n1", 0) + kube_state(gpus=10, without=[REQUESTS]) + fractions(40, 30, 30), {}),
    "too-many-fractions": (
        lambda: card("n1", 0) + kube_state(gpus=10, without=[REQUESTS]) + fractions(80, 80),
        {"node_overbooked": "overbooked"},
    ),
    "multiple": (lambda: sound(4), {"gpu_share_unknown": "unknown_share"}),
    "slice": (lambda: card("n1", 0, JOB, labels=SLICE), {}),
    "no-profile": (lambda: card("n1", 0, JOB, labels={"GPU_I_ID": "1"}), {"gpu_share_unknown": "unknown_share"}),
    "free-with-no-profile": (lambda: card("n1", 0, JOB) + card("n1", 1, value=0, labels={"GPU_I_ID": "1"}), {}),
    "uncounted": (lambda: card("n1", 0, HOLDER, labels={"vgpu": "0"}), {"gpu_share_unknown": "unknown_share"}),
    "claim": (lambda: with_free_card() + running_pod("b/dra", resource=None), {"gpu_share_unknown": "unknown_share"}),
    "named-claim": (lambda: with_free_card(holder=holder("b/dra")) + running_pod("b/dra", resource=None), {}),
    "no-exporter": (lambda: card("n1", 0, HOLDER) + kube_state(["n1", "n2"]), {}),
    "no-source": (
        lambda: card("n1", 0, HOLDER) + kube_state(["n1", "n2"], without=[REQUESTS]),
        {"node_not_billed": "missing_data"},
    ),
    "records-stopped": (
        lambda: [
            *card("n1", 0, HOLDER),
            series("kube_node_status_capacity", {"node": "n1", "resource": "nvidia_com_gpu"}, until_minutes_ago=20),
        ],
        {"no_kube_state": "missing_data"},
    ),
    "sound": (sound, {}),
    "sound-again": (sound, {}),
    "only-cards": (lambda: card("n1", 0, HOLDER) + card("n1", 1, value=0), {}),
    "only-records": (kube_state, {}),
    "same-names": (lambda: card("n1", 7, HOLDER) + kube_state(), {}),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with prometheus(tmp_path_factory.mktemp("breaks")) as server:
        server.load([one for name, (make, _) in SITES.items() for one in in_cluster(name, make())])
        yield server


def foreseen(url, sites=".*", config=None):
    diagnosis = diagnose(url, connection=Connection(selector=f'cluster=~"{sites}"', retries=0), config=config)
    assert not [one for one in diagnosis.findings if "query failed" in one.message]
    codes = ((one.code, re.search(r"a break with the code `(\w+)`", one.message)) for one in diagnosis.findings)
    return {finding: code[1] for finding, code in codes if code}


@pytest.mark.parametrize("site", SITES)
def test_a_sites_breaks_are_foreseen_and_no_others(server, site):
    assert foreseen(server.url, site) == SITES[site][1]


@pytest.mark.parametrize(
    "site", ["overbooked", "unowned", "other-resource", "reservation", "multiple", "uncounted", "no-profile", "claim"]
)
def test_an_ingest_then_has_that_break(server, site, tmp_path):
    ledger = Ledger(tmp_path / "ledger")
    ledger.ingest(server.url, Period(last="2h"), connection=Connection(selector=f'cluster="{site}"'))
    assert {one.code for one in ledger.reconcile().breaks} >= set(SITES[site][1].values())


@pytest.mark.parametrize(
    ("sites", "is_twice"), [("sound|sound-again", True), ("only-cards|only-records", True), ("sound|same-names", False)]
)
def test_two_clusters(server, sites, is_twice):
    assert foreseen(server.url, sites) == ({"card_in_two_clusters": "counted_twice"} if is_twice else {})


@pytest.mark.parametrize(
    ("site", "settings", "expected"),
    [
        ("overbooked", EIGHT_DECLARED, {}),
        ("multiple", EIGHT_DECLARED, {}),
        ("unowned-in-slurm", "[[source]]\nsacct = true", {}),
        ("other-resource", '[telemetry]\ngpu_resources = ["example_com_vgpu"]', {}),
        ("no-exporter", BY_USE, {"node_without_telemetry": "missing_data"}),
    ],
)
def test_the_settings_decide_what_is_a_break(server, tmp_path, site, settings, expected):
    (tmp_path / "settings.toml").write_text(settings)
    assert foreseen(server.url, site, tmp_path / "settings.toml") == expected


@pytest.mark.parametrize("with_records", [True, False])
def test_the_simulated_fleet_has_only_the_breaks_that_its_ledger_has(tmp_path, with_records):
    fleet = small_fleet(nodes=12, scrape_seconds=60, kube_state=with_records)
    found = set()
    with prometheus(tmp_path / "server") as server:
        server.load_fleet(fleet)
        ledger = read(tmp_path / "ledger", server.url, period_of(fleet))
        for minutes in (60, 100, 140, 179):
            stop_clock(fleet.start_ms / 1000 + minutes * 60)
            found.update(foreseen(server.url).values())
        stop_clock(None)
    # Only kube-state-metrics tells how many replicas its time-sliced cards have.
    assert found == {one.code for one in ledger.reconcile().breaks} == (set() if with_records else {"unknown_share"})
