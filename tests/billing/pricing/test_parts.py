"""Usage that is split into parts, or summed with alike workloads, costs what each piece would cost by itself."""

import pytest

from gpuledger.ledger.query import usage
from tests.scenario import DAY, HOUR, Books, Recording, period

SETTINGS = """
[billing]
calibration = 0.8
[[rate]]
per_gpu_hour = "1.00"
[[rate]]
per_gpu_hour = "3.00"
match = { team = "apollo" }
[[team]]
name_from = "label:project"
"""


@pytest.fixture(scope="module")
def labelled(tmp_path_factory):
    """Four pods of one namespace. Two are apollo's, one has no label, and one moves to apollo at midnight."""
    start, recording = DAY - 2 * HOUR, Recording()
    for card, (name, hours, project) in enumerate([("a", 1, "apollo"), ("b", 3, "apollo"), ("c", 4, None)]):
        end = start + hours * HOUR
        recording.pod(f"ml/{name}", start, end, labels=project and {"project": project})
        recording.gpu(card, start, end, f"ml/{name}", util=100 * (card % 2), occupancy=0.1 * (card + 1))
    for project, seen in (("gemini", (start, DAY)), ("apollo", (DAY, DAY + HOUR))):
        recording.pod("ml/d", start, DAY + HOUR, seen=[seen], labels={"project": project})
    recording.gpu(3, start, DAY + HOUR, "ml/d", util=100, occupancy=0.4)
    return Books(tmp_path_factory.mktemp("parts"), SETTINGS).ingest(recording)


def test_pods_with_the_same_label_are_priced_together_and_still_listed_apart(labelled):
    assert labelled.column("cost") == {"apollo": "15.00", "gemini": "2.00", "ml": "4.00"}
    assert labelled.column("cost", "workload") == {"a": "3.00", "b": "9.00", "c": "4.00", "d": "5.00"}
    assert labelled.column("cost", "day") == {"2026-11-02": "13.00", "2026-11-03": "8.00"}
    top = {
        one.team: [(own.workload, str(own.cost)) for own in one.top_workloads]
        for one in labelled.ledger.statement("2026-11").teams
    }
    assert top == {
        "apollo": [("b", "9.00"), ("a", "3.00"), ("d", "3.00")],
        "gemini": [("d", "2.00")],
        "ml": [("c", "4.00")],
    }


@pytest.mark.parametrize("model", ["held", "blend"])
@pytest.mark.parametrize("by", ["hour", "gpu,day", "team,workload", "label:project,hour,node"])
def test_parts_give_the_rows_that_whole_groups_give(labelled, by, model):
    # A key that the filter names is never split off as a part.
    everything = [f"{key}!=nothing" for key in by.split(",")]
    split, whole = (labelled.report(period(0, 2 * DAY), by=by, model=model, where=one) for one in ([], everything))
    assert len(split.rows) > 1
    assert split.rows == whole.rows


def test_a_rule_on_a_glob_still_lets_each_value_be_listed(labelled, tmp_path):
    settings = '[[rate]]\nper_gpu_hour = 1\n[[team]]\nname = "space"\nmatch = { "label:project" = "*[oi]" }\n'
    books = Books(tmp_path, settings, place=labelled.path)
    assert books.held() == {"space": 7, "ml": 4}
    assert books.held("label:project", where="team=space") == {"apollo": 5, "gemini": 2}


def test_rows_are_in_the_order_of_their_keys_with_absent_values_last(labelled):
    rows = labelled.report(by="label:project,workload", sort="coverage").rows
    keys = [(row["label:project"], row["workload"]) for row in rows]
    assert keys == [("apollo", "a"), ("apollo", "b"), ("apollo", "d"), ("gemini", "d"), (None, "c")]


@pytest.mark.parametrize("model", ["held", "blend"])
@pytest.mark.parametrize("rows_a_piece", [1, 7])
def test_hours_that_are_read_in_pieces_give_the_same_report(labelled, monkeypatch, model, rows_a_piece):
    during = period(DAY - 3 * HOUR, DAY + 3 * HOUR)
    whole = labelled.report(during, by="hour,team", model=model)
    monkeypatch.setattr(usage, "_ROWS_A_PIECE", rows_a_piece)
    assert labelled.report(during, by="hour,team", model=model) == whole
