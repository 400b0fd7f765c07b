"""Service units: Slurm's billing count x hours x the usage factor, as a measure and as what a rate is for."""

import random
from datetime import datetime, timedelta
from decimal import Decimal

import pytest

import gpuledger
from gpuledger.core.errors import InputError
from gpuledger.setup.load import LoadedSettings
from tests.scenario import DAY, HOUR, START, Books, Recording, exactly, period, spelled, stop_clock, unix
from tests.sources.slurm.sacct import job, records

FACTORS = """
usage_factor = [{ qos = "high", factor = 2 }, { qos = "scavenger", factor = 0 }, { qos = "normal", factor = 1 }]
"""
CENT_EACH = "rate = [{ per_service_unit = 0.01 }]\n"


def units(books, by="team", during=None, **options):
    return {row[by]: row["service_units"] for row in books.report(during, by=by, **options).rows}


def test_billing_times_hours_times_the_factor(books):
    books.configure(FACTORS).ingest(
        records(
            job(1, 0, 2 * HOUR, 44, 4),
            job(2, 0, HOUR // 2, 10, qos="high", nodes="n2"),
            job(3, 0, HOUR, 10, qos="scavenger", nodes="n3"),
        ),
        Recording().gpu(0, 0, HOUR, "b/pod", node="k1"),
    )
    assert units(books, "qos") == {"normal": 88, "high": 10, "scavenger": 0, None: None}
    assert books.report().totals["service_units"] == 98
    assert not {"usage_factor_unknown", "billing_unknown"} & books.codes()


def test_a_factor_is_never_assumed(books):
    books.ingest(records(job(1, 0, HOUR, 10), job(2, 0, HOUR, 10, qos="odd", account="b"), job(3, 0, HOUR, None)))
    assert units(books) == {"a": None, "b": None}
    assert units(books.configure(FACTORS)) == {"a": 10, "b": None}
    found = {one.code: (one.severity, one.subject) for one in books.report().findings}
    assert (found["usage_factor_unknown"], found["billing_unknown"]) == (("warning", "odd"), ("warning", "default"))


def test_a_job_across_the_end_of_a_month_and_a_change_of_factor(books):
    books.configure("usage_factor = [{ factor = 1, until = 2026-11-02 }, { factor = 0.5 }]")
    books.ingest(records(job(1, -DAY - 2 * HOUR, 4 * HOUR, 10)))
    during = period(-2 * DAY, DAY)
    assert units(books, "month", during) == {"2026-10": 20, "2026-11": 260}
    assert units(books, "day", during) == {"2026-10-31": 20, "2026-11-01": 240, "2026-11-02": 20}


def test_resized_requeued_and_suspended_jobs(books):
    books.configure(FACTORS).ingest(
        records(
            job(1, 0, 2 * HOUR, 30, 3, State="RESIZING"),
            job(1, 0, 3 * HOUR, 10, Submit=spelled(2 * HOUR)),
            job(2, 0, HOUR, 7, nodes="n2", State="REQUEUED"),
            job(2, 2 * HOUR, 4 * HOUR, 9, nodes="n2"),
            job(3, 0, 3 * HOUR, 5, nodes="n3", ElapsedRaw=str(HOUR)),
        )
    )
    assert units(books, "workload") == {"1": 70, "2": 25, "3": 5}


def test_a_shard_has_its_own_billing(books):
    inventory = 'inventory = [{ nodes = "n1", gpu_model = "H100", gpus_per_node = 1, shards_per_gpu = 8 }]'
    books.configure(FACTORS + inventory).ingest(records(job(1, 0, HOUR, 3, tres="gres/shard=2")))
    assert (books.held(), units(books)) == ({"a": 0.25}, {"a": 3})


@pytest.mark.parametrize("seed", range(4))
def test_every_job_has_exactly_its_own_wherever_there_is_telemetry_and_in_any_order(tmp_path, seed):
    choose, jobs, expected = random.Random(seed), [], {}
    for number in range(1, 9):
        start, seconds, billing = choose.randrange(2 * HOUR), choose.randrange(1, HOUR), choose.randrange(1, 99)
        nodes = choose.choice(["n1", "n2", "n[1-2]", "n[1-3]"])
        jobs.append(job(number, start, start + seconds, billing, choose.randrange(1, 6), nodes=nodes))
        expected[str(number)] = round(billing * seconds / HOUR, 6)
    telemetry = Recording().gpu(0, 0, 3 * HOUR, step=120).gpu(1, 0, 3 * HOUR, step=120).gpu(2, 0, HOUR, node="n2")
    parts = [records(*jobs[:4]), records(*jobs[3:]), telemetry]
    choose.shuffle(parts)
    books = Books(tmp_path, FACTORS).ingest(*parts)
    assert units(books, "workload") == pytest.approx(expected, abs=1.1e-6)
    assert books.ledger.verify(deep=True).ok


def test_a_job_inside_a_pod_keeps_its_service_units(books):
    worker = Recording().gpu(0, 0, HOUR, node="k1").gpu(1, 0, HOUR, node="k1").pod("slurm/w0", 0, HOUR, 2, node="k1")
    books.configure(FACTORS).ingest(worker, records(job(1, 0, HOUR // 2, 10, nodes="w0")))
    assert (units(books), units(books, "node")) == ({"a": 5, "slurm": None}, {"k1": 5})


def test_reading_again_fills_in_the_billing(books):
    books.configure(FACTORS).ingest(Recording().gpu(0, 0, HOUR), records(job(1, 0, 2 * HOUR, None)))
    assert units(books) == {"a": None}
    assert units(books.ingest(records(job(1, 0, 2 * HOUR, 10)))) == {"a": 20}
    assert units(books.ingest(records(job(1, 0, 2 * HOUR, None)))) == {"a": 20}
    assert books.ledger.verify(deep=True).ok


def test_reading_again_fills_in_a_day_whose_samples_have_expired(books):
    settings = FACTORS + 'rate = [{ per_gpu_hour = 1 }]\nretention = { samples = "1d" }\n'
    books.configure(settings).ingest(Recording().gpu(0, 0, HOUR).gpu(1, 0, HOUR), records(job(1, 0, HOUR, None, 2)))
    stop_clock(unix(60 * DAY))
    books.ledger.close("2026-11", force="A test")
    books.ledger.compact()
    assert "expire" in {entry.action for entry in books.ledger.log()}
    books.ingest(records(job(1, 0, HOUR, 10, 2)))
    assert (units(books, "gpu"), books.total("busy")) == ({"GPU-0": 5, "GPU-1": 5}, exactly(1))


def test_a_rate_for_service_units_leaves_pods_to_the_rate_for_hours(books):
    books.configure(FACTORS + "rate = [{ per_gpu_hour = 3 }, { per_service_unit = 0.01 }]")
    books.ingest(
        records(job(1, 23 * HOUR, 25 * HOUR, 100), job(2, 0, HOUR, 50, 4, qos="high", nodes="n2")),
        Recording().gpu(0, 0, HOUR, "b/pod", node="k1"),
    )
    assert books.column("cost") == {"a": "3.00", "b": "3.00"}
    assert books.column("cost", "day", where="team=a") == {"2026-11-02": "2.00", "2026-11-03": "1.00"}
    report = books.report()
    assert (report.rates, report.service_unit_rates) == ([3], [Decimal("0.01")])
    statement = books.ledger.statement("2026-11", team="a")
    (line,) = statement.lines
    assert (line.service_units, line.billed_gpu_hours, line.rate, line.amount) == (300, 6, Decimal("0.5"), 3)
    assert line.description == "300.00 service units at $0.01, on an unknown model in default"
    assert [one.workload for one in statement.teams[0].top_workloads] == ["1", "2"]
    assert list(LoadedSettings(books.config).remarks()) == []


def test_a_break_is_valued_at_what_the_teams_hours_came_to(books):
    inventory = 'inventory = [{ nodes = "n1", gpu_model = "H100", gpus_per_node = 1 }]'
    books.configure(FACTORS + CENT_EACH + inventory).ingest(records(job(1, 0, HOUR, 300), job(2, 0, HOUR, 300)))
    (overbooked,) = books.ledger.reconcile(period(0, DAY)).breaks
    assert (overbooked.gpu_hours, overbooked.cost) == (1, 3)


def test_the_billing_model_does_not_change_what_service_units_cost(books):
    books.configure(FACTORS + CENT_EACH).ingest(records(job(1, 0, HOUR, 100)))
    assert books.column("cost", model="effective") == {"a": "1.00"}


def test_a_pool_is_divided_by_service_units(books):
    stop_clock(unix(40 * DAY))
    books.configure(FACTORS + CENT_EACH + "pool = [{ amount = 900 }]")
    books.ingest(records(job(1, 0, HOUR, 10, 4), job(2, 0, HOUR, 10, qos="high", account="b", nodes="n2")))
    assert books.column("cost") == {"a": "300.00", "b": "600.00"}
    with pytest.raises(InputError, match="idle capacity has no service units"):
        books.configure(FACTORS + CENT_EACH + 'billing = { idle = "platform" }').report()


@pytest.mark.parametrize("pool", ["", "pool = [{ amount = 900 }]"])
def test_unknown_service_units_are_never_free(books, pool):
    stop_clock(unix(40 * DAY))
    books.configure(FACTORS + CENT_EACH + pool)
    books.ingest(records(job(1, 0, HOUR, 10), job(2, 0, HOUR, 10, qos="odd", account="b", nodes="n2")))
    assert books.column("cost")["b"] is None
    closing = books.ledger.close("2026-11")
    assert closing.outcome == "refused"
    assert [one.code for one in closing.findings if one.severity == "error"] == ["usage_factor_unknown"]


def close(books, month):
    stop_clock((datetime.fromisoformat(f"{month}-01T00:00Z") + timedelta(days=35)).timestamp())
    return books.ledger.close(month, force="A test").statement


def adjustments(books):
    lines = books.ledger.statement("2026-12").lines
    return [(line.cause, str(line.amount)) for line in lines if line.kind == "adjustment"]


def test_a_corrected_count_or_factor_adjusts_a_closed_month(books):
    books.configure(FACTORS + CENT_EACH).ingest(records(job(1, 0, HOUR, 100)))
    assert close(books, "2026-11").total == 1
    books.ingest(records(job(1, 0, HOUR, 150)))
    assert adjustments(books) == [("data", "0.50")]
    books.configure("usage_factor = [{ factor = 2 }]\n" + CENT_EACH)
    assert adjustments(books) == [("data", "0.50"), ("settings", "1.50")]


def test_a_job_that_fails_after_the_close_gets_the_rate_of_its_state(books):
    books.configure('rate = [{ per_gpu_hour = 2 }, { per_gpu_hour = 0, match = { state = "NODE_FAIL" } }]')
    november_ends = round((datetime.fromisoformat("2026-12-01T00:00Z") - START).total_seconds())
    running = job(1, november_ends - 3 * HOUR, november_ends + HOUR, 1, State="RUNNING", End="Unknown")
    stop_clock(unix(november_ends + DAY))
    books.ingest(records(running))
    assert close(books, "2026-11").total == 6
    books.ingest(records(job(1, november_ends - 3 * HOUR, november_ends + 2 * HOUR, 1, State="NODE_FAIL")))
    assert adjustments(books) == [("data", "-6.00")]
    assert books.report(gpuledger.Period(month="2026-12")).totals["cost"] == 0
