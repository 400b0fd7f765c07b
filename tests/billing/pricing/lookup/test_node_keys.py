"""A node's name and labels as keys: in reports, team rules, rates and budgets."""

import pytest

from gpuledger import InputError
from tests.scenario import DAY, HOUR, MINUTE, Books, Recording, exactly, period

BUYING = "node_label:karpenter.sh/capacity-type"
RATES = f"""
[[rate]]
match = {{ "{BUYING}" = "spot" }}
per_gpu_hour = "2"
[[rate]]
per_gpu_hour = "10"
"""


def bought(recording, node, how, start, end):
    return recording.node("labels", 1, start, end, node, label_karpenter_sh_capacity_type=how, label_os="linux")


def run(recording, pod, node, start, end):
    return recording.gpu(f"{node}-{start}", start, end, pod, node=node).pod(pod, start, end, node=node)


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """Team a holds a spot card and an owned card for two hours. A second spot card is free."""
    recording = bought(Recording(), "gpu01", "spot", 0, 2 * HOUR).gpu("free", 0, 2 * HOUR, node="gpu01", util=0)
    run(run(recording, "a/p", "gpu01", 0, 2 * HOUR), "a/q", "gpu2", 0, 2 * HOUR)
    return Books(tmp_path_factory.mktemp("fleet")).ingest(recording)


def test_a_rate_goes_by_the_label_of_the_node(fleet):
    assert fleet.configure(RATES).column("cost", BUYING) == {"spot": "4.00", None: "20.00"}


def test_a_given_rate_replaces_one_that_goes_by_the_label_of_the_node(fleet):
    assert fleet.configure(RATES).ledger.report(period(0, 2 * HOUR), rate="3").totals["cost"] == 12


def test_free_time_has_the_labels_of_its_node(fleet):
    assert fleet.configure("").total("free", where=f"{BUYING}=spot") == exactly(2)
    assert fleet.total("free", where=f"{BUYING}!=spot") == 0


@pytest.mark.parametrize("pattern", ["gpu01", "gpu0*", "gpu[01-32]", "login,GPU[01,07]"])
def test_a_node_is_matched_by_a_glob_or_a_host_list(fleet, pattern):
    fleet.configure(f'[[team]]\nname = "condo"\nmatch = {{ node = "{pattern}" }}')
    assert fleet.held() == {"condo": 2, "a": 2}
    assert fleet.held("node", where={"node": pattern}) == {"gpu01": 2}


def test_a_host_list_that_cannot_be_read_is_refused(fleet):
    with pytest.raises(InputError, match="rising ranges"):
        fleet.configure('[[team]]\nname = "x"\nmatch = { node = "gpu[32-01]" }').held()


def test_the_queue_and_the_quotas_follow_a_team_rule_on_a_node(fleet):
    fleet.configure(f'[[team]]\nname_from = "{BUYING}"\n[[quota]]\nteam = "spot"\ngpus = 4')
    assert {row["team"]: row["started"] for row in fleet.ledger.queue(period(0, HOUR)).rows} == {"a": 1, "spot": 1}
    (use,) = fleet.ledger.capacity(period(0, 2 * HOUR)).quotas
    assert use.mean_held_gpus == 1


def test_a_misspelled_prefix_is_corrected(fleet):
    with pytest.raises(InputError, match="Did you mean 'node_label:pool'"):
        fleet.configure("").report(by="node-label:pool")


def test_an_hour_has_the_label_that_the_node_had_for_most_of_it(books):
    recording = run(Recording(), "a/p", "n1", 0, 3 * HOUR)
    bought(bought(recording, "n1", "spot", 0, HOUR + MINUTE), "n1", "reserved", HOUR + MINUTE, 3 * HOUR)
    assert books.ingest(recording).held(BUYING) == {"spot": 1, "reserved": 2}
    assert books.held(BUYING, during=period(HOUR, 2 * HOUR)) == {"reserved": 1}


def test_a_node_that_takes_the_name_of_an_earlier_one_has_its_own_labels_at_once(books):
    again = DAY + 45 * MINUTE
    recording = run(run(Recording(), "a/p", "n1", 0, HOUR), "b/q", "n1", again, DAY + 2 * HOUR)
    bought(bought(recording, "n1", "on-demand", 0, HOUR), "n1", "spot", again, DAY + 2 * HOUR)
    assert books.configure(RATES).ingest(recording).column("cost") == {"a": "10.00", "b": "2.50"}


def test_a_label_that_a_new_node_gets_late_counts_from_its_start(books):
    recording = run(Recording(), "a/p", "n1", 57 * MINUTE, 2 * HOUR)
    bought(bought(recording, "n1", None, 50 * MINUTE, 56 * MINUTE), "n1", "spot", 56 * MINUTE, 2 * HOUR)
    assert books.ingest(recording).held(BUYING) == {"spot": exactly(1.05)}
