"""The dashboards' structure. test_dashboards_on_prometheus.py runs their queries."""

import json
import re
from decimal import Decimal
from itertools import combinations
from pathlib import Path

import pytest

from gpuledger.monitoring.stack.dashboards import dashboards
from gpuledger.monitoring.stack.options import DATASOURCE_UID, Options
from tests.monitoring.stack.history import panels_of
from tests.monitoring.stack.promtool import RECORDED, all_rules, needed_for
from tests.monitoring.stack.rendered import Stack

BOARDS = dashboards(Options(rate=Decimal("3.50")))


def queries(name):
    return [target["expr"] for panel in panels_of(BOARDS[name]).values() for target in panel["targets"]]


@pytest.mark.parametrize("name", BOARDS)
def test_a_dashboard_is_what_provisioning_takes(name):
    board = BOARDS[name]
    assert "dashboard" not in board and "id" not in board
    assert board["uid"] == f"gpuledger-{name}" and board["title"] and board["schemaVersion"]
    assert len(json.dumps(board, indent=2)) < 250_000
    assert [panel["id"] for panel in board["panels"]] == list(range(1, len(board["panels"]) + 1))
    assert board["templating"]["list"][0]["current"]["value"] == DATASOURCE_UID


@pytest.mark.parametrize("name", BOARDS)
def test_each_panel_has_queries_a_unit_a_legend_and_a_place_of_its_own(name):
    panels = BOARDS[name]["panels"]
    assert len(panels_of(BOARDS[name])) == sum(panel["type"] != "row" for panel in panels)
    for panel in panels_of(BOARDS[name]).values():
        targets = panel["targets"]
        assert targets and len({target["refId"] for target in targets}) == len(targets)
        assert all(target["legendFormat"] and target["datasource"]["uid"] == "${datasource}" for target in targets)
        assert panel["fieldConfig"]["defaults"]["unit"]
        assert panel["type"] != "timeseries" or panel["options"]["legend"]["showLegend"]
    places = [panel["gridPos"] for panel in panels]
    assert all(place["x"] + place["w"] <= 24 for place in places)
    for one, other in combinations(places, 2):
        assert any(a[at] + a[size] <= b[at] for a, b in ((one, other), (other, one)) for at, size in ("xw", "yh"))


@pytest.mark.parametrize("name", BOARDS)
def test_a_dashboard_uses_exactly_the_variables_that_it_has_and_series_that_are_recorded(name):
    text = " ".join(queries(name))
    variables = {variable["name"] for variable in BOARDS[name]["templating"]["list"]}
    assert set(re.findall(r"\$([a-z]\w*)", text)) == variables - {"datasource"}
    assert set(RECORDED.findall(text)) <= {rule.get("record") for rule in all_rules(Options())}


def test_the_node_dashboard_shows_what_nvidias_does_and_more():
    read = " ".join(rule["expr"] for rule in needed_for(queries("nodes"), all_rules(Options())))
    nvidias = [
        "DEV_GPU_TEMP",
        "DEV_POWER_USAGE",
        "DEV_SM_CLOCK",
        "DEV_GPU_UTIL",
        "DEV_FB_USED",
        "PROF_PIPE_TENSOR_ACTIVE",
    ]
    more = ["PROF_DRAM_ACTIVE", "PROF_PCIE_TX_BYTES", "PROF_PCIE_RX_BYTES", "PROF_NVLINK_TX_BYTES", "PROF_SM_OCCUPANCY"]
    assert {*nvidias, *more} <= set(re.findall(r"DCGM_FI_(\w+)", read))
    assert {"Mean temperature", "Total power"} <= set(panels_of(BOARDS["nodes"]))


def test_money_has_separators_and_cents_and_an_axis_of_its_own():
    panels = [panel for name in ("tenant", "cost", "inference") for panel in panels_of(BOARDS[name]).values()]
    formats = [panel["fieldConfig"]["defaults"] for panel in panels]
    assert {(one["unit"], one["decimals"]) for one in formats if "USD" in one["unit"]} == {
        ("currency:financial:USD ", 2)
    }
    burns = {
        title: panel["targets"][0]["expr"] for title, panel in panels_of(BOARDS["cost"]).items() if "Burn" in title
    }
    assert [set(re.findall(r'unit="(\w+)"', expr)) for expr in burns.values()] == [{"USD"}, {"gpu_hours"}]


def test_remote_write_keeps_all_that_the_panels_read_apart_from_the_servers_own_health(tmp_path):
    stack = Stack(tmp_path, "bare-metal", {"remote_write": [{"url": "https://mimir.example/push"}]})
    kept = stack["prometheus/prometheus.yml"]["remote_write"][0]["write_relabel_configs"][0]["regex"]
    read = set(
        re.findall(r"([\w:]+){", " ".join(expr for name in BOARDS.keys() - {"prometheus"} for expr in queries(name)))
    )
    assert {"nvcre_job_status", "gpuledger_team_month_cost", "node:infiniband_active:bool"} <= read
    assert [name for name in read if not re.fullmatch(kept, name)] == []


def test_no_cost_is_estimated_without_a_price():
    for name in ("tenant", "cost"):
        assert "Estimated cost" in panels_of(BOARDS[name])
        assert "Estimated cost" not in panels_of(dashboards(Options())[name])


def test_every_dashboard_is_documented():
    page = (Path(__file__).parents[3] / "docs/guide/dashboards.md").read_text()
    assert all(f"| `{name}` | {board['title']} |" in page for name, board in BOARDS.items())


def test_rules_and_panels_read_only_series_that_the_service_documents():
    page = (Path(__file__).parents[3] / "docs/guide/schedule.md").read_text()
    text = " ".join([*queries("cost"), *queries("inference"), *(rule["expr"] for rule in all_rules(Options()))])
    read = set(re.findall(r"\bgpuledger_(?!agent_)(\w+)", text))
    assert "budget_forecast" in read and read <= set(re.findall(r"`(\w+)`", page))
