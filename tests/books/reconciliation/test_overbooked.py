import pytest

from tests.books.reconciliation.helpers import RATE, at_stake
from tests.scenario import H100, HOUR, MINUTE, Recording, Sacct, job_table


def declare(nodes, gpus):
    return f'[[inventory]]\nnodes = "{nodes}"\ngpu_model = "{H100}"\ngpus_per_node = {gpus}\n'


def two_cards(end=2 * HOUR):
    return Recording().gpu(0, 0, end, util=0).gpu(1, 0, end, util=0)


def test_pods_hold_more_than_the_node_has(books):
    fleet = two_cards().pod("a/one", 0, 2 * HOUR, 2).pod("b/two", 0, 2 * HOUR, 2, finished=20 * MINUTE)
    fleet.node("status_capacity", 2, 0, 2 * HOUR, resource="nvidia_com_gpu")
    (found,) = books.configure(RATE).ingest(fleet).ledger.reconcile().breaks
    assert (found.code, found.node, str(found.cost)) == ("overbooked", "n1", "1.33")
    assert (found.teams, found.workloads) == (["a", "b"], ["a/one", "b/two"])


@pytest.mark.parametrize("witness", ["scheduler", "inventory"])
def test_one_witness_with_room_is_enough(books, witness):
    fleet = two_cards().pod("a/one", 0, 2 * HOUR, 4)
    if witness == "scheduler":
        fleet.node("status_capacity", 4, 0, 2 * HOUR, resource="nvidia_com_gpu")
    else:
        books.configure(declare("n1", 4))
    assert at_stake(books.ingest(fleet)) == {}


def test_a_pod_that_starts_before_its_nodes_exporter(books):
    fleet = Recording().gpu(0, 20 * MINUTE, HOUR, "a/one").pod("a/one", 0, HOUR)
    assert at_stake(books.ingest(fleet)) == {}


def test_a_card_whose_samples_end_before_its_neighbours(books):
    """Job 2 has no card for the last ten minutes, but the node has not shrunk."""
    fleet = Recording().gpu(0, 0, HOUR, hpc_job=1).gpu(1, 0, 50 * MINUTE, hpc_job=2)
    assert at_stake(books.ingest(Sacct().run(1, 0, HOUR).run(2, 0, HOUR), fleet)) == {}


@pytest.mark.parametrize(("third_card_from", "is_overbooked"), [(HOUR, False), (2 * HOUR, True)])
def test_a_node_has_the_most_cards_that_it_showed_in_one_hour(books, third_card_from, is_overbooked):
    """A third card that only takes the place of another one does not make the node larger."""
    fleet = Recording().gpu(0, 0, 3 * HOUR, util=0).gpu(1, 0, 2 * HOUR - 10 * MINUTE, util=0)
    fleet.gpu(2, third_card_from, 3 * HOUR, util=0).pod("a/one", 0, HOUR, 3)
    assert (("node_overbooked", "n1") in at_stake(books.ingest(fleet))) == is_overbooked


def test_runs_beyond_the_inventory(books):
    runs = Sacct().run(1, 0, 3 * HOUR, 4).run(2, HOUR, 3 * HOUR, 2, account="b")
    assert at_stake(books.ingest(runs)) == {}
    assert at_stake(books.configure(declare("n1", 4))) == {("node_overbooked", "n1"): 4}


@pytest.mark.parametrize(("on_n2", "expected"), [(1, {}), (2, {("node_overbooked", "n1"): 1})])
def test_a_run_may_be_spread_in_any_way(books, on_n2, expected):
    """Spread evenly, job 1 has 2 GPUs beside job 2's 3. As 1 + 3 it fits, unless job 3 has taken the room."""
    runs = Sacct().run(1, 0, HOUR, 4, nodes="n[1-2]").run(2, 0, HOUR, 3).run(3, 0, HOUR, on_n2, nodes="n2")
    assert at_stake(books.configure(declare("n[1-2]", 4)).ingest(runs)) == expected


@pytest.mark.parametrize(("gpus", "expected"), [(1, {}), (3, {("cluster_overbooked", None): 4})])
def test_table_rows_beside_telemetry(books, gpus, expected):
    fleet = Recording().gpu(0, 0, 2 * HOUR, "a/one").gpu(1, 0, 2 * HOUR, util=0)
    assert at_stake(books.ingest(fleet, job_table(f"7,a,{gpus},0,2"))) == expected


def test_table_rows_beyond_the_inventory(books):
    books.configure(declare("n[1-2]", 4)).ingest(job_table("1,a,8,0,5", "2,b,1,3,6"))
    assert at_stake(books) == {("cluster_overbooked", None): 2}


def test_free_minutes_do_not_hide_overbooked_ones_in_the_same_hour(books):
    """One GPU too many is held for 90 minutes, though the second hour's sum is under the node's size."""
    runs = Sacct().run(1, 0, 90 * MINUTE, 4).run(2, 0, 90 * MINUTE, 1)
    assert at_stake(books.configure(declare("n1", 4)).ingest(runs)) == {("node_overbooked", "n1"): 1.5}
