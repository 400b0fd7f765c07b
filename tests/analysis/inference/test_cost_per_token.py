"""A model's cost is the bill's own for its pods, set beside the tokens that they served."""

import json

import pytest

from gpuledger import InputError
from tests.analysis.inference.serving import ALL, RATE, Site, codes, figures, owned_by
from tests.scenario import A100, DAY, HOUR, period

PRICES = "cost_per_million_tokens", "cost_per_million_input_tokens", "cost_per_million_output_tokens", "split"


def test_measured_time_splits_the_cost_and_a_weight_does_where_there_is_none(books):
    site = Site().replica("llm/a", "timed", input=800, output=200, cached=100, requests=1, prefill=0.25, decode=0.75)
    site.replica("llm/b", "plain", input=500, output=200).worker("ml/trainer")
    report = books.configure(RATE).ingest(site).ledger.inference(ALL)
    counts = figures(report, "input_tokens", "cached_tokens", "output_tokens", "requests", "cost")
    assert counts == {
        "timed": (5_760_000, 720_000, 1_440_000, 7200, 7.2),
        "plain": (3_600_000, 0, 1_440_000, None, 7.2),
    }
    assert figures(report, *PRICES) == {
        "timed": (1, 0.3125, 3.75, "measured"),
        "plain": (1.428571, 1, 2.5, "estimated"),
    }
    assert (str(report.totals["cost"]), report.totals["split"], codes(report)) == ("14.40", "estimated", set())


def test_workers_start_up_and_replicas_that_never_came_up_are_the_models_cost(books):
    site, group = Site(), {"leaderworkerset_sigs_k8s_io_name": "big"}
    site.worker("llm/big-0", labels=group, **owned_by("StatefulSet/big")).engine("llm/big-0", "big", 600, input=10)
    site.worker("llm/big-0-1", **owned_by("StatefulSet/big-0"))
    site.worker("llm/ray-gpu-worker-x", labels={"ray_io_cluster": "ray"}).engine("llm/ray-head-abc", "ray", input=10)
    site.worker("llm/web-1", **owned_by("ReplicaSet/web")).engine("llm/web-1", "web", input=10)
    site.worker("llm/web-2", 0, 600, **owned_by("ReplicaSet/web"))
    site.worker("llm/flow-serve", **owned_by("Workflow/flow")).engine("llm/flow-serve", "flow", input=10)
    site.worker("llm/flow-train", **owned_by("Workflow/flow"))
    report = books.configure(RATE).ingest(site).ledger.inference(ALL)
    assert figures(report, "cost") == {"big": 14.4, "ray": 7.2, "web": 7.8, "flow": 7.2}
    assert figures(report, "input_tokens") == {"big": 66_000, "ray": 72_000, "web": 72_000, "flow": 72_000}
    assert not codes(report)


def test_a_start_up_before_midnight_belongs_to_the_model_of_the_next_month(books):
    site = Site().replica("llm/old", "old", -DAY - HOUR, -DAY, input=1).worker("llm/a", -DAY - 600, -DAY + HOUR)
    books.configure(RATE).ingest(site.engine("llm/a", "m", -DAY + 60, -DAY + HOUR, input=1))
    report = books.ledger.inference(period(-2 * DAY, -DAY))
    assert figures(report, "cost", "input_tokens") == {"old": (3.6, 3600), "m": (0.6, None)}


def test_a_pod_with_two_models_divides_each_hour(books):
    site = Site().worker("llm/both").engine("llm/both", "x", input=30).engine("llm/both", "y", input=10)
    site.worker("llm/swap").engine("llm/swap", "first", 0, HOUR, input=1000).engine("llm/swap", "next", HOUR, input=1)
    report = books.configure(RATE).ingest(site).ledger.inference(ALL)
    assert figures(report, "cost") == {"x": 5.4, "y": 1.8, "first": 3.6, "next": 3.6}


@pytest.mark.parametrize(
    "settings",
    [RATE, 'pool = [{ amount = "1000.00" }]', RATE + 'billing = { model = "effective", signal = "activity" }'],
)
def test_every_grouping_adds_up_to_the_bills_own_cost(books, settings):
    site = Site().replica("llm/a", "m", input=7, output=3).worker("ml/trainer", util=90)
    site.worker("llm/b", HOUR, model=A100).engine("llm/b", "m", HOUR, input=5).calls("search", "m", input=4, output=1)
    ledger = books.configure(settings).ingest(site).ledger
    billed = float(books.column("cost")["llm"])
    for by in ("model", "team,owner", "gpu_model", "hour", "day,month", "caller", "caller,hour", "caller_team,team"):
        report = ledger.inference(ALL, by=by)
        assert float(sum(row["cost"] for row in report.rows)) == pytest.approx(billed, abs=0.011), by
        assert sum(row["input_tokens"] for row in report.rows) == 7 * 7200 + 5 * 3600, by


def test_nothing_served_and_nothing_read_have_no_cost_per_token(books):
    site = Site().replica("llm/a", "idle").worker("llm/b").engine("llm/b", "lost", 0, HOUR, input=10)
    ledger = books.configure(RATE).ingest(site).ledger
    report = ledger.inference(period(HOUR, 2 * HOUR))
    assert figures(report, "input_tokens", "cost", *PRICES) == {
        "idle": (0, 3.6, None, None, None, None),
        "lost": (None, 3.6, None, None, None, None),
    }
    report = ledger.inference(ALL)
    assert figures(report, "counter_coverage") == pytest.approx({"idle": 1, "lost": 0.5}, abs=0.02)
    assert {(one.code, one.subject) for one in report.findings} == {
        ("idle_model", "idle"),
        ("counters_missing", "lost"),
    }


def test_tokens_that_no_gpu_served_make_no_others_look_cheap(books):
    site = Site().replica("llm/a", "m", input=1000).engine(None, "m", input=1000)
    report = books.configure(RATE).ingest(site).ledger.inference(ALL)
    assert figures(report, "input_tokens", "cost_per_million_tokens") == {"m": (14_400_000, 1)}
    assert codes(report) == {"tokens_without_gpus"}


def test_settings_name_the_pods_that_counters_do_not(books):
    site = Site().worker("llm/dynamo-worker").engine("llm/frontend", "m", input=10).replica("llm/tgi", None, input=5)
    books.configure(RATE).ingest(site)
    assert codes(books.ledger.inference(ALL)) == {"tokens_without_gpus", "model_unknown"}
    named = 'inference.model = [{ name = "m", pods = ["llm/dynamo-*"] }, { name = "t", pods = ["llm/tgi"] }]'
    report = books.configure(RATE + named).ledger.inference(ALL)
    assert (figures(report, "input_tokens", "cost"), codes(report)) == ({"m": (72_000, 7.2), "t": (36_000, 7.2)}, set())


def test_energy_and_the_load_at_which_hosting_breaks_even(books):
    site = Site().worker("llm/a", power=500).engine("llm/a", "m", input=800, output=200, cached=400)
    prices = 'inference.model = [{ name = "m", api_input_price = 0.2, api_output_price = 0.85, api_cached_price = 0 }]'
    ledger = books.configure(RATE + prices).ingest(site).ledger
    names = "api_cost", "break_even_load", "break_even_tokens"
    assert figures(ledger.inference(ALL), *names) == {"m": (1.8, 4, 28_800_000)}
    assert figures(ledger.inference(ALL, api_price="2"), *names) == {"m": (14.4, 0.5, 3_600_000)}
    assert figures(ledger.inference(ALL), "energy_kwh", "kwh_per_million_tokens")["m"] == pytest.approx((1, 1 / 7.2))


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ({"by": "modle"}, "Did you mean"),
        ({"by": "caller", "where": "gpu_model=H100"}, "which pod answered"),
        ({"where": "label:app=x"}, "not known by the key"),
        *(({"api_price": price}, "not an API's price") for price in ("0,60", "-1", "1/2/3", "nan", "")),
    ],
)
def test_bad_arguments_are_refused(books, arguments, says):
    with pytest.raises(InputError, match=says):
        books.ledger.inference(ALL, **arguments)


def test_the_command_in_each_format(books, run):
    books.configure(RATE).ingest(Site().replica("llm/a", "m", input=500, output=200).replica("llm/b", "other"))
    options = "inference", "--ledger", str(books.path), "--config", str(books.config), "--where", "model=M"
    (row,) = json.loads(run(*options, "--format", "json").stdout)["rows"]
    assert (row["model"], row["cost"], row["cost_per_million_tokens"]) == ("m", "7.20", "1.428571")
    assert run(*options, "--format", "csv").stdout.splitlines()[1].startswith("m,3600000,0,1440000,")
    table = run(*options, "--api-price", "0.5/1.25").stdout
    assert all(text in table for text in ("~$2.50", "is an estimate", "$3.60"))


def test_a_site_with_no_counters_is_told_so_only_if_it_asks(books):
    ledger = books.configure(RATE).ingest(Site().worker("ml/trainer")).ledger
    report = ledger.inference(ALL)
    assert (report.rows, report.totals["cost"], codes(report)) == ([], None, {"empty_period"})
    assert "token" not in json.dumps([ledger.statement("2026-11").to_dict(), ledger.waste(ALL).to_dict()])


def test_counts_that_the_gateway_lacks_are_null_for_every_caller(books):
    site = Site().replica("llm/a", "m", input=100, cached=60, requests=1).calls("search", "m", input=90)
    ledger = books.configure(RATE).ingest(site).ledger
    counts = "input_tokens", "cached_tokens", "requests"
    assert figures(ledger.inference(ALL), *counts) == {"m": (720_000, 432_000, 7200)}
    by_caller = figures(ledger.inference(ALL, by="caller"), *counts)
    assert by_caller == {"search": (648_000, None, None), None: (72_000, None, None)}


def test_like_replicas_give_the_same_hours_when_they_are_joined(books, monkeypatch):
    site = Site().replica("llm/a", "m", 0, 3 * HOUR, input=100).replica("llm/b", "m", 1800, 2 * HOUR, input=7, output=3)
    site.worker("llm/c", 0, 3 * HOUR).engine("llm/c", "m", HOUR, 3 * HOUR, input=11)
    site.worker("llm/d", model="A100").engine("llm/d", "m", input=5).replica("lab/e", "m", input=9)
    ledger = books.configure(RATE).ingest(site).ledger
    apart = ledger.inference(ALL, by="hour,team,gpu_model")
    monkeypatch.setattr("gpuledger.analysis.inference.replicas._LEAST_HOURS_SAVED", 0)
    joined = ledger.inference(ALL, by="hour,team,gpu_model")
    assert (joined.rows, codes(joined)) == (apart.rows, codes(apart))


@pytest.mark.parametrize("minutes", [20, 45])
def test_slow_scrapes_count_all_of_the_time(books, minutes):
    end, step = 6 * HOUR + 1, minutes * 60
    site = (
        Site()
        .pod("llm/a", 0, 6 * HOUR)
        .gpu(0, 0, 6 * HOUR, "llm/a", step=step)
        .vllm("llm/a", "m", 0, end, step, output=1)
    )
    report = books.configure(RATE).ingest(site).ledger.inference(ALL)
    assert (report.totals["output_tokens"], report.totals["counter_coverage"], codes(report)) == (6 * HOUR, 1, set())
