"""All the waste that the simulator plants is found, with its hours, and none of the innocent twins."""

from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest

from gpuledger.analysis.waste.checks import CHECKS
from gpuledger.simulator import WasteSpec, simulate_waste, write_api_reply
from tests.scenario import START, Books

SATURDAY = datetime(2026, 10, 31, tzinfo=UTC)


@pytest.fixture(scope="module", params=[WasteSpec(START), WasteSpec(SATURDAY, seed=2, scrape_seconds=30)])
def planted(request, tmp_path_factory):
    cluster = simulate_waste(request.param)
    rates = "".join(
        f'[[rate]]\ngpu_model = "{model}"\nper_gpu_hour = {rate}\n' for model, rate in cluster.rates.items()
    )
    rates += "".join(
        f'[[cloud_node]]\nnodes = "{node}"\nper_hour = {price}\n' for node, price in cluster.cloud_nodes.items()
    )
    books = Books(tmp_path_factory.mktemp("planted"), rates)
    # Out of order, and cut in the middle of an idle run.
    cut_ms = cluster.start_ms + 78_601_000
    for part in ((cut_ms, cluster.end_ms), (cluster.start_ms, cut_ms)):
        write_api_reply(cluster.series(*part), books.folder / "reply.json")
        books.ledger.ingest(books.folder / "reply.json")
    return cluster, books, books.ledger.waste()


def test_all_is_found_with_its_hours_and_nothing_else(planted):
    cluster, _, report = planted
    found = {(one.code, one.subject): one.gpu_hours for one in report.findings if one.code in CHECKS}
    assert found == {(one.code, one.subject): pytest.approx(one.gpu_hours, rel=0.03) for one in cluster.planted}
    # This cluster's labels name every holder.
    assert {one.code for one in cluster.planted} == CHECKS.keys() - {"idle_holder_unknown"}


def test_no_twin_is_accused(planted):
    cluster, _, report = planted
    assert not {(one.code, one.subject) for one in report.findings} & {twin[:2] for twin in cluster.twins}


def test_findings_are_ranked_and_add_up(planted):
    _, _, report = planted
    costs = [one.cost for one in report.findings]
    assert costs == sorted(costs, reverse=True)
    assert sum(costs) == sum(row["cost"] for row in report.checks) == report.totals["cost"]
    assert sum(one.gpu_hours for one in report.findings) == pytest.approx(report.totals["gpu_hours"])
    notebook = next(one for one in report.findings if one.workload == "notebook-rlhf-0")
    assert abs(notebook.cost - Decimal(notebook.gpu_hours * 3.5)) <= Decimal("0.01")
    assert (notebook.team, notebook.namespace, notebook.cluster) == ("assistants", "assistants", "research")
    assert notebook.end - notebook.start > timedelta(hours=4, minutes=57)


def test_a_team_sees_its_own_findings_and_no_other_name(planted):
    cluster, books, report = planted
    own = books.ledger.waste(where="team=translation")
    assert [(one.subject, one.gpu_hours) for one in own.findings if one.code in CHECKS] == [
        (one.subject, one.gpu_hours) for one in report.findings if one.team == "translation"
    ]
    assert "translation/batch-decode" in str(own.to_dict())
    others = {one.subject.partition("/")[0] for one in cluster.planted if "/" in one.subject} - {"translation"}
    assert [name for name in (*others, "robotics", "what-if") if name in str(own.to_dict())] == []


def test_the_stored_marks_are_those_of_metering_in_one_go(planted):
    assert planted[1].ledger.verify(deep=True).ok


def test_each_workload_shows_the_findings_that_the_fleets_report_has_of_it(planted):
    _, books, report = planted
    for one in (one for one in report.findings if one.workload):
        own = books.ledger.job(one.subject).waste
        assert [(each.id, each.gpu_hours) for each in own] == [(one.id, pytest.approx(one.gpu_hours))], one.subject
