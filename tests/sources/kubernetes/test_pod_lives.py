"""When a pod that the API server shows starts and ends (rule 8), and what is doubted when nobody watched."""

import itertools

import pytest

from gpuledger import InputError
from gpuledger.core.clock import DEFAULT_CLOCK
from gpuledger.model.evidence import RECORDS
from gpuledger.model.settings.schema import Settings
from gpuledger.sources.kubernetes.watcher import Watcher
from tests.scenario import DAY, HOUR, MINUTE, Books, Recording, exactly, period, stop_clock, unix
from tests.sources.kubernetes.stand_in import ScriptedServer, node, pod, stopped


@pytest.fixture
def server(monkeypatch):
    return ScriptedServer(monkeypatch).put(-1, "nodes", node())


def held_seconds(books, by="workload"):
    return {name: round(hours * HOUR, 1) for name, hours in books.held(by).items() if hours}


def breaks(books):
    found = books.ledger.reconcile(period(0, HOUR)).breaks
    return [(one.code, round(one.gpu_hours * HOUR)) for one in found]


@pytest.mark.parametrize(
    ("status", "seconds"),
    [
        ({"phase": "Succeeded", "containerStatuses": [stopped(15)]}, 5),
        ({"phase": "Failed", "containerStatuses": [stopped(15), stopped(40, name="other")]}, 30),
        # A sidecar stops last.
        ({"phase": "Succeeded", "containerStatuses": [stopped(15)], "initContainerStatuses": [stopped(17)]}, 7),
        ({"phase": "Failed", "containerStatuses": [{"name": "main"}], "initContainerStatuses": [stopped(12, 1)]}, 2),
        # It has been told to go, and has stopped within its grace period.
        ({"deleted": 100, "containerStatuses": [stopped(80)]}, 70),
        ({"deleted": 100}, 590),
        # Its container is between two runs.
        ({"containerStatuses": [stopped(80, 1)]}, 590),
        # The kubelet has lost the container. The end of an init container says nothing of it.
        (
            {
                "phase": "Failed",
                "disrupted": 50,
                "containerStatuses": [stopped(None)],
                "initContainerStatuses": [stopped(12)],
            },
            40,
        ),
        # The kubelet refused it.
        ({"phase": "Failed"}, 0),
        # The node's clock is ahead.
        ({"phase": "Succeeded", "containerStatuses": [stopped(DAY)]}, 590),
    ],
)
def test_a_pod_that_is_first_seen_at_ten_minutes(server, books, status, seconds):
    server.put(500, "pods", pod("nlp/train", 10, **status)).read(books, 600)
    assert held_seconds(books).get("train", 0) == seconds


def test_pods_that_end_while_watched(server, books):
    for number, name in enumerate(("forced", "refused", "staying")):
        server.put(10 + number, "pods", pod(f"nlp/{name}", 10))
    server.put(20, "pods", pod("nlp/waiting", None, phase="Pending"))
    server.delete(100, "pods", pod("nlp/forced", 10, deleted=100))
    server.put(110, "pods", pod("nlp/refused", 10, phase="Failed"))
    server.delete(120, "pods", pod("nlp/waiting", None, phase="Pending", deleted=120))
    server.read(books, 0, 60, 600)
    assert held_seconds(books, "state") == {"Deleted": 90, "Failed": 100, "Running": 590}
    assert breaks(books) == []


def test_two_outages_of_a_node_within_minutes_keep_their_times(server, books):
    books.configure('[[inventory]]\nnodes = "n1"\ngpus_per_node = 8\ngpu_model = "H100"')
    for seconds, ready in ((100, "Unknown"), (130, "True"), (200, "False"), (210, "True")):
        server.put(seconds + 1, "nodes", node(ready=ready, since=seconds))
    server.read(books, 0, 150, 600)
    # kube-state-metrics sees only the first, and late.
    down = Recording().node("status_condition", lambda t: int(t != 120), 0, 600, condition="Ready", status="true")
    for _ in range(2):
        assert books.total("unavailable", during=period(0, HOUR)) == exactly(8 * 40 / HOUR)
        books.ingest(down)


def test_a_gap_of_seconds_is_a_break_until_kube_state_metrics_covers_it(server, books):
    server.put(10, "pods", pod("nlp/staying", 10, 2)).put(11, "pods", pod("nlp/going", 10, 4))
    server.delete(70, "pods", pod("nlp/going", 10, 4, deleted=70))
    server.read(books, 0, 60)
    server.read(books, 90, forgetting=True)
    server.read(books, 600)
    assert held_seconds(books) == {"staying": 2 * 590, "going": 4 * 50}
    # The pod that went may have stayed for all 30 s, and others may have had the 2 GPUs that were left.
    assert breaks(books) == [("missing_data", 6 * 30)]
    books.ingest(Recording().pod("nlp/going", 10, 70, 4, seen=[(35, 70)]).node("spec_unschedulable", 0, 0, 600))
    # Its last scrape is at 65 s, and lasts for one interval.
    assert held_seconds(books) == {"staying": 2 * 590, "going": 4 * 85}
    assert breaks(books) == []


def test_labels_carry_a_pod_through_a_long_gap(server, books):
    server.put(-1, "nodes", node(gpus=1)).put(10, "pods", pod("nlp/train", 0))
    server.delete(30 * MINUTE, "pods", pod("nlp/train", 0, deleted=30 * MINUTE))
    server.read(books, 0, 10 * MINUTE)
    server.read(books, HOUR, forgetting=True)
    assert breaks(books) == [("missing_data", 50 * MINUTE)]
    books.ingest(Recording().gpu("a", 0, 30 * MINUTE, "nlp/train").gpu("a", 30 * MINUTE, HOUR, util=0))
    assert held_seconds(books) == {"train": 30 * MINUTE}
    assert breaks(books) == []


def test_telemetry_that_is_on_its_way_is_no_break(server, books):
    books.configure('[billing]\nmodel = "active"')
    server.put(-1, "nodes", node(gpus=1)).put(10, "pods", pod("nlp/train", 0)).read(books, 0, 30 * MINUTE)
    books.ingest(Recording().gpu("a", 0, 15 * MINUTE, "nlp/train"))
    assert breaks(books) == []
    server.read(books, HOUR)
    assert breaks(books) == [("missing_data", 45 * MINUTE)]


def test_an_old_condition_does_not_hide_an_earlier_outage_of_kube_state_metrics(server, books):
    server.put(-1, "nodes", node(gpus=1))
    scraped = Recording().pod("nlp/train", 0, 600).node("spec_unschedulable", 0, 0, 600)
    books.ingest(scraped.gpu("a", 0, HOUR, "nlp/train"))
    server.put(HOUR, "pods", pod("nlp/other", 2000, node="n2", phase="Succeeded", containerStatuses=[stopped(2005)]))
    server.read(books, 2 * HOUR)
    assert held_seconds(books) == {"train": HOUR, "other": 5}


def test_a_watch_that_has_expired_lists_again_and_leaves_a_gap(server):
    server.put(10, "pods", pod("nlp/train", 10))
    watcher = Watcher(server, Settings(), DEFAULT_CLOCK.now_ms, {})
    for seconds in (0, 60, 100, 120):
        server.set_time(seconds, forgetting=seconds == 100)
        watcher.read_once()
    zero = round(unix(0) * 1000)
    complete = sorted((span.first_ms - zero, span.last_ms - zero) for span in watcher.collect().facts[RECORDS])
    assert complete == [(0, 60_000), (100_000, 120_000)]
    # Nothing is forgotten until the ledger has it.
    assert len(watcher.collect().facts[RECORDS]) == 2
    watcher.release()
    assert len(watcher.collect().facts[RECORDS]) == 1


@pytest.mark.parametrize("uid", ["", None])
def test_a_pod_that_all_sources_know_counts_once_in_any_order(server, tmp_path, uid):
    server.put(-1, "nodes", node(gpus=2)).put(10, "pods", pod("nlp/train", 10, 2))
    server.put(400, "pods", pod("nlp/train", 10, 2, phase="Succeeded", containerStatuses=[stopped(395)]))

    def ingest(recording):
        return lambda books: stop_clock(unix(HOUR)) or books.ingest(recording)

    steps = [
        lambda books: server.read(books, 600),
        ingest(Recording().pod("nlp/train", 10, 420, 2, uid=uid)),
        ingest(Recording().gpu("a", 0, 600, "nlp/train").gpu("b", 0, 600, "nlp/train")),
    ]
    for number, order in enumerate(itertools.permutations(steps)):
        books = Books(tmp_path / str(number))
        for step in order:
            step(books)
        assert held_seconds(books) == {"train": 2 * 385}
        assert not books.ledger.verify(deep=True).findings


@pytest.mark.parametrize("seen", [Recording().pod("nlp/train", 0, 600), Recording().gpu("a", 0, 600, "nlp/train")])
@pytest.mark.parametrize("given", [None, "other"])
def test_a_cluster_cannot_get_a_second_name(server, books, seen, given):
    books.ingest(seen, cluster="prod")
    server.put(-1, "nodes", node(gpus=1)).put(10, "pods", pod("nlp/train", 0))
    with pytest.raises(InputError, match="pass --cluster prod"):
        server.read(books, 600, cluster=given)
    server.read(books, 600, cluster="prod")
    assert held_seconds(books, "cluster") == {"prod": 600}


def test_two_clusters_cannot_both_go_without_a_name(server, books, monkeypatch):
    server.read(books, 0)
    another = ScriptedServer(monkeypatch, identity="another").put(-1, "nodes", node("n2"))
    with pytest.raises(InputError, match="Name this one with --cluster"):
        another.read(books, 60)
    another.read(books, 60, cluster="lab")


def test_a_month_that_was_watched_only_in_part_closes_if_prometheus_has_the_rest(server, books):
    books.configure('books_start = 2026-11-30\n[[rate]]\nper_gpu_hour = "1"')
    server.put(28 * DAY + 10, "pods", pod("nlp/train", 28 * DAY)).read(books, 29 * DAY - 600, 29 * DAY + 600)
    stop_clock(unix(31 * DAY))

    def objections():
        findings = books.ledger.close("2026-11", dry_run=True).findings
        return [finding.remedy for finding in findings if finding.severity == "error"]

    (remedy,) = objections()
    assert remedy.startswith("The API server has no history")
    books.ingest(Recording().node("spec_unschedulable", 0, 28 * DAY, 29 * DAY))
    assert objections() == []
