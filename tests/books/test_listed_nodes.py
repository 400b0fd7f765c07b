"""The money of nodes that Kubernetes lists and that no exporter shows. It is what their cards would give."""

import pytest

from tests.books.months import amounts
from tests.scenario import DAY, HOUR, Recording, stop_clock, unix
from tests.sources.kubernetes.stand_in import ScriptedServer, node, pod

PLATFORM = 'billing.idle = "platform"\n'
ASSET = 'asset = [{ nodes = "n1", price = 9600, from = 2026-01-01, life_months = 12 }]\n'
RESERVATION = 'reservation = [{ nodes = "n1", team = "a" }]\n'
RATE = "rate = [{ per_gpu_hour = 2 }]\n"
POOL = "pool = [{ amount = 1600 }]\n"
INVENTORY = 'inventory = [{ nodes = "n1", gpu_model = "H100", gpus_per_node = 4, owner = "a" }]\n'


@pytest.fixture(autouse=True)
def january():
    stop_clock(unix(70 * DAY))


def two_nodes(with_cards, labelled=True):
    """n1 and n2 have 8 GPU-hours each. On n1, a holds 2 of them and b holds 1. On n2, b holds 4."""
    recording = Recording().pod("a/p", 0, 2 * HOUR).pod("b/q", 0, HOUR).pod("b/r", 0, 2 * HOUR, 2, node="n2")
    for name in ("n1", "n2"):
        recording.node("status_capacity", 4, 0, 2 * HOUR, name, resource="nvidia_com_gpu")
        labels = {"label_nvidia_com_gpu_product": "NVIDIA-H100-80GB-HBM3"} if labelled else {}
        recording.node("labels", 1, 0, 2 * HOUR, name, label_pool=name, **labels)
        for card in range(4) if name in with_cards else ():
            recording.gpu(f"{name}-{card}", 0, 2 * HOUR, node=name, util=0)
    return recording


def totals(books):
    return {team: float(amount) for team, amount in amounts(books.ledger.statement("2026-11")).items()}


@pytest.mark.parametrize(("with_cards", "labelled"), [((), False), (("n2",), True)])
def test_pools_assets_and_reservations(books, with_cards, labelled):
    books.ingest(two_nodes(with_cards, labelled))
    on_n1 = 'pool = [{ amount = 800, match = { "node_label:pool" = "n1" } }]\n'
    expected = {
        POOL: {"a": 457.14, "b": 1142.86},
        PLATFORM + POOL: {"a": 200, "b": 500, "(platform)": 900},
        PLATFORM + RATE + on_n1: {"a": 200, "b": 100 + 8, "(platform)": 500},
        RATE + ASSET: {"a": 533.33, "b": 266.67 + 8},
        PLATFORM + RATE + ASSET: {"a": 200, "b": 100 + 8, "(platform)": 500},
        RATE + RESERVATION: {"a": 2 * (2 + 5), "b": 10},
        PLATFORM + POOL + RESERVATION: {"a": 700, "b": 500, "(platform)": 400},
        PLATFORM + RATE + ASSET + RESERVATION: {"a": 700, "b": 100 + 8},
        'cloud_node = [{ match = { node = "n1" }, per_hour = 40 }]\n' + PLATFORM + RATE: {
            "a": 20,
            "b": 10 + 8,
            "(platform)": 50,
        },
    }
    assert {settings: totals(books.configure(settings)) for settings in expected} == expected


@pytest.mark.parametrize("reservation", [RESERVATION, 'reservation = [{ owner = "a" }]\n'])
def test_a_declared_node_is_not_counted_twice(books, reservation):
    books.configure(RATE + reservation + INVENTORY).ingest(two_nodes(()))
    assert totals(books) == {"a": 14, "b": 10}


def test_an_owner_pays_for_cards_and_not_for_replicas_or_a_cordon_or_an_outage(books):
    recording = Recording().pod("b/q", 0, HOUR, 2)
    for start in (0, 2 * HOUR):
        recording.node("status_capacity", 8, start, start + HOUR, resource="nvidia_com_gpu")
        recording.node("labels", 1, start, start + HOUR, label_nvidia_com_gpu_replicas=4)
        recording.node("spec_unschedulable", int(start > 0), start, start + HOUR)
    assert totals(books.configure(RATE + RESERVATION).ingest(recording)) == {"a": 3, "b": 1}


def test_an_asset_of_one_model_takes_a_node_by_its_label(books):
    asset = ASSET.replace('nodes = "n1"', 'gpu_model = "NVIDIA H100 80GB HBM3"')
    books.configure(PLATFORM + asset).ingest(two_nodes(()))
    assert totals(books) == {"a": 100, "b": 250, "(platform)": 450}


def test_an_assets_energy_is_reported_as_not_measured(books):
    books.configure(RATE + ASSET + "energy.per_kwh = 0.2").ingest(two_nodes(()))
    assert "energy_not_measured" in {one.code for one in books.ledger.statement("2026-11").findings}


def test_the_api_server_alone_gives_a_pool_its_idle_cost(books, monkeypatch):
    server = ScriptedServer(monkeypatch).put(-1, "nodes", node(gpus=4)).put(0, "pods", pod("b/q", 0))
    server.read(books.configure(PLATFORM + POOL), 0, 1800, HOUR)
    stop_clock(unix(70 * DAY))
    assert totals(books) == {"b": 400, "(platform)": 1200}
    assert totals(books.configure(PLATFORM + POOL + RESERVATION)) == {"a": 1200, "b": 400}
