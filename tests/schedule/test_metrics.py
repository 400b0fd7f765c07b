import subprocess

import pytest

import gpuledger
from tests.analysis.inference.serving import RATE, Site
from tests.scenario import DAY, HOUR, Recording, job_table
from tests.schedule.helpers import running, series, until
from tests.testbed.servers import require

SETTINGS = """
[[rate]]
per_gpu_hour = "2"
[[budget]]
team = "vision"
amount = "960"
[[budget]]
team = "vision"
amount = "192"
[[budget]]
gpu_hours = 580
"""


def metrics_of(books):
    with running(books.ledger) as periodic:
        assert until(lambda: periodic.status().tasks[-1].state.replace("waiting", "")) == "ok"
        return periodic.metrics()


def complaints_of_promtool(text):
    require("promtool")
    checked = subprocess.run(["promtool", "check", "metrics"], input=text, capture_output=True)
    # It would have seconds for hours, which nobody bills in.
    return [line for line in checked.stderr.decode().splitlines() if "use base unit" not in line]


def test_the_months_figures_with_unknown_ones_absent(books, set_clock):
    set_clock(2 * DAY)
    books.configure(SETTINGS).ingest(Recording().gpu("a", 0, 2 * DAY, "vision/train", util=25, step=240))
    text = metrics_of(books.ingest(job_table('1,"a""b\\",2,0,5')))
    hours = series(text, "team_month_gpu_hours")
    assert (hours["held", "vision"], hours["busy", "vision"], hours["held", 'a"b\\']) == (48, 12, 10)
    assert ("busy", 'a"b\\') not in hours
    assert series(text, "team_month_cost") == {("USD", "vision"): 96, ("USD", 'a"b\\'): 20}
    assert series(text, "team_month_coverage_ratio")["vision",] == 1
    ratios = {("vision", "vision", "USD"): 0.1, ("vision 2", "vision", "USD"): 0.5, ("fleet", "gpu_hours"): 0.1}
    assert series(text, "budget_spent_ratio") == ratios
    assert series(text, "budget_burn_per_day")["vision", "vision", "USD"] == pytest.approx(48, rel=0.01)
    assert b"model_month" not in text
    assert complaints_of_promtool(text) == []


def test_each_models_tokens_and_prices_with_none_for_a_model_that_serves_nothing(books, set_clock):
    set_clock(12 * HOUR)
    site = Site().replica("llm/a", "timed", input=400, cached=100, output=100, prefill=0.1, decode=0.3)
    site.replica("llm/b", "untimed", input=250, output=100).replica("llm/c", "idle")
    text = metrics_of(books.configure(RATE).ingest(site))
    tokens = series(text, "model_month_tokens")
    assert [tokens[kind, "timed"] for kind in ("input", "cached", "output")] == [2_880_000, 720_000, 720_000]
    assert tokens["output", "idle"] == 0
    assert series(text, "model_month_cost") == {("USD", model): 7.2 for model in ("timed", "untimed", "idle")}
    prices = {
        ("USD", "all", "timed"): 2,
        ("USD", "input", "timed", "measured"): 0.625,
        ("USD", "output", "timed", "measured"): 7.5,
        ("USD", "all", "untimed"): 7.2 / 2.52,
        ("USD", "input", "untimed", "estimated"): 2,
        ("USD", "output", "untimed", "estimated"): 5,
    }
    assert series(text, "model_month_cost_per_million_tokens") == pytest.approx(prices, abs=0.0001)
    assert series(text, "model_month_gpu_hours")["idle",] == 2
    # The counters are known to have been read to within one scrape interval.
    assert series(text, "model_month_counted_ratio")["timed",] == pytest.approx(1, abs=0.017)
    assert complaints_of_promtool(text) == []


def test_a_scrape_asks_the_books_nothing_and_a_failure_removes_the_figures(books, set_clock, monkeypatch):
    def damaged(*_):
        asked.append(1)
        raise gpuledger.LedgerError("A file is missing.")

    set_clock(12 * HOUR)
    asked = []
    books.configure('[schedule]\nevery = "1s"').ingest(job_table("1,vision,2,0,5"))
    with running(books.ledger) as periodic:
        until(lambda: series(periodic.metrics(), "team_month_gpu_hours"))
        assert series(periodic.metrics(), "team_month_cost") == {}
        monkeypatch.setattr(gpuledger.Ledger, "report", damaged)
        until(lambda: series(periodic.metrics(), "task_up") == {("metrics", "metrics"): 0})
    asked.clear()
    assert series(periodic.metrics(), "team_month_gpu_hours") == {} and asked == []


def test_with_nothing_scheduled_no_ledger_is_made(books):
    assert series(metrics_of(books), "build_info") == {(gpuledger.__version__,): 1}
    assert not books.path.exists()
