"""Whatever is summed from rollups equals what the hourly rows give, to the last digit."""

import hashlib
import os
import random
from datetime import date
from decimal import Decimal

import pyarrow as pa
import pytest
from msgspec.structs import replace

from gpuledger.analysis.usage.usage import ReportLayout, build_report
from gpuledger.billing.pricing.keys import Filter
from gpuledger.billing.pricing.pricer import Biller
from gpuledger.billing.pricing.reader import Pricing
from gpuledger.core import times
from gpuledger.core.errors import InputError, LedgerError
from gpuledger.core.progress import quietly
from gpuledger.core.times import DAY_MS, HOUR_MS, HOUR_US
from gpuledger.ledger.catalog.files import FileKind
from gpuledger.ledger.query import rollups
from gpuledger.ledger.query.usage import UsageFiles, UsageQuery
from gpuledger.ledger.storage import parquet
from gpuledger.ledger.store import Store
from gpuledger.model.settings.schema import BILLING_MODELS, Billing, BillingChange, Rate, Settings, TeamRule
from gpuledger.model.settings.sections.costs import Pool
from gpuledger.model.usage import KEY_COLUMNS, PEAK_COLUMNS, SUM_COLUMNS, USAGE_COLUMNS
from gpuledger.pipeline.derive import rollups as rolling
from gpuledger.pipeline.maintenance.compact import compact

SEEDS = range(int(os.environ.get("PROPERTY_SEEDS", "3")))
# Three UTC days, with the end of a month and, in New York, of summer time.
START_MS = times.midnight_ms(date(2026, 10, 31), Settings().zone)
WHOLE = START_MS, START_MS + 3 * DAY_MS
ZONES = ("Asia/Kolkata", "America/New_York", "UTC", "Pacific/Chatham", "Asia/Tokyo")
GROUPINGS = ("team", "team,day,gpu_model", "month,qos", "workload,day", "user", "node", "hour")
FREE = dict.fromkeys(USAGE_COLUMNS, 0) | dict.fromkeys(KEY_COLUMNS) | {"status": "free", "gpu_model": "H100"}


@pytest.fixture(autouse=True)
def however_small(monkeypatch):
    monkeypatch.setattr(rollups, "FEWEST_ROWS", 1)


def held(hour_ms, card, job, time_us=HOUR_US, measured_us=HOUR_US, ratio=0.5, **more):
    row = FREE | dict.fromkeys(KEY_COLUMNS, "") | {"status": "held", "hour_ms": hour_ms, "time_us": time_us}
    row |= {"node": f"n{card // 2}", "gpu": f"GPU-{card}", "gpu_model": "H100", "workload": job, "account": "lab"}
    row |= {"activity_measured_us": measured_us, "occupancy_measured_us": measured_us}
    return row | dict.fromkeys(("activity_us", "active_us", "occupancy_us"), int(measured_us * ratio)) | more


def random_rows(chance, day_ms, zone):
    """Four jobs of three cards on two nodes. Some readings lack, and some cards use more than their share."""
    for hour_ms in times.hour_starts(day_ms, day_ms + DAY_MS, zone):
        time_us = 1000 * times.overlap_ms((hour_ms, hour_ms + HOUR_MS), (day_ms, day_ms + DAY_MS))
        for card in range(12):
            job = card // 3 + 4 * ((hour_ms + card // 3 * 7 * HOUR_MS) // (30 * HOUR_MS))
            own_us = chance.choice([time_us] * 4 + [chance.randrange(time_us)])
            measured_us = 0 if job % 7 == 0 else chance.choice([own_us] * 30 + [own_us // 3])
            who = {"account": f"lab{job % 3}", "user": f"o'{job % 5}", "qos": "ab"[job % 2], "scheduler": "slurm"}
            more = {"gpu_model": "A100" if card > 7 else "H100", "pooled_us": own_us * (job % 5 == 1)}
            more |= {"shared_us": own_us * (card == 4), "memory_peak_mib": chance.randrange(80_000)}
            more |= {name: chance.randrange(own_us + 1) for name in ("disowned_us", "unlabelled_us", "energy_joules")}
            row = held(hour_ms, card, f"job{job}", own_us, measured_us, 1.1 * chance.random(), **who, **more)
            yield row | ({"occupancy_us": 0, "occupancy_measured_us": 0} if chance.random() < 0.01 else {})
            if own_us < time_us:
                place = {name: row[name] for name in ("hour_ms", "node", "gpu", "gpu_model")}
                yield FREE | place | {"time_us": time_us - own_us, "status": chance.choice(["free", "unknown"])}


def store_of(folder, files, settings):
    """`files` has rows with their interval. Without settings they get no rollups."""
    store = Store(folder)
    with store.write() as transaction:
        cluster_id = transaction.catalog.cluster_id("prod")
        for interval, rows in files:
            table = pa.Table.from_pylist(rows, parquet.no_usage().schema)
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(rollups, "FEWEST_ROWS", 1 if settings else 10**9)
                for entry in rolling.put_usage(store.files.put, table, cluster_id, interval, "x", settings):
                    transaction.add(entry)
    return store


def report(store, settings, period=WHOLE, by="team", model=None, where=()):
    with store.read() as snapshot:
        biller = Biller(snapshot, Pricing(settings, model, None, WHOLE[1] + 40 * DAY_MS))
        try:
            return build_report(biller, period, ReportLayout(by.split(","), Filter.parse(where), (), None))
        except InputError as error:
            return str(error)


def random_settings(chance, timezone):
    change = BillingChange(start=date(2026, 11, 1), calibration=0.7, floor=0.2)
    billing = Billing(
        signal=chance.choice(["occupancy", "activity"]),
        calibration=chance.choice([1.0, 0.6, 1.3]),
        floor=chance.choice([0.0, 0.3, 0.5]),
        change=(change,) * (chance.random() < 0.4),
    )
    teams = [TeamRule(name="vision", match={"account": "lab1"}, until=date(2026, 11, 2))]
    teams += [TeamRule(name="guests", match={"user": "o'2"})] * (chance.random() < 0.4)
    rates = Rate(per_gpu_hour=Decimal("3.17")), Rate(per_gpu_hour=Decimal("1.03"), match={"qos": "b"})
    pools = (Pool(amount=Decimal("99999.99")),) * (chance.random() < 0.5)
    books_start = chance.choice([None, date(2026, 10, 31)])
    return Settings(
        timezone=timezone, billing=billing, team=tuple(teams), rate=rates, pool=pools, books_start=books_start
    )


def cut_up(chance, day, rows, zone):
    """A day as one file, as two ranges of hours, or as two halves of the nodes."""
    edge_ms = chance.choice(times.hour_starts(*day, zone)[1:])
    early, late = ([row for row in rows if (row["hour_ms"] < edge_ms) == side] for side in (True, False))
    by_nodes = [(day, [row for row in rows if (row["node"] < "n2") == side]) for side in (True, False)]
    return chance.choice([[(day, rows)]] * 3 + [[((day[0], edge_ms), early), ((edge_ms, day[1]), late)], by_nodes])


@pytest.mark.parametrize("seed", SEEDS)
def test_rollups_give_what_hourly_rows_give(tmp_path, seed):
    chance = random.Random(seed)
    settings = random_settings(chance, ZONES[seed % len(ZONES)])
    zone = settings.zone
    days = [(day, list(random_rows(chance, day[0], zone))) for day in times.cut_at_multiples(*WHOLE, DAY_MS)]
    hourly = store_of(tmp_path / "hourly", days, None)
    rolled = store_of(tmp_path / "rolled", [file for day in days for file in cut_up(chance, *day, zone)], settings)
    hours = times.hour_starts(*WHOLE, zone)
    midnights = [times.midnight_ms(date(2026, 11, day), zone) for day in (1, 2, 5)]
    periods = [(hours[0] - DAY_MS, midnights[2]), tuple(midnights[:2]), tuple(sorted(chance.sample(hours, 2)))]
    other = replace(random_settings(chance, settings.timezone), timezone=settings.timezone.replace("Tokyo", "Dubai"))
    for model in BILLING_MODELS:
        totals = []
        for own, period, by in [
            (settings, periods[0], "team,day,gpu_model"),
            (settings, periods[0], chance.choice(GROUPINGS)),
            (chance.choice([settings, other]), chance.choice(periods), chance.choice(GROUPINGS)),
        ]:
            found = report(rolled, own, period, by, model)
            assert found == report(hourly, own, period, by, model)
            assert sum(row["cost"] for row in found.rows) == found.totals["cost"]
            totals.append(found.totals)
        assert totals[0] == totals[1] and totals[0]["cost"] > 0
    # A filter on days has each day read as a line of its own.
    in_lists, in_lines = (report(rolled, settings, periods[0], "qos,day", "blend", own) for own in ((), "day=*"))
    assert in_lists.rows == in_lines.rows
    with rolled.read() as one, hourly.read() as another:
        interval = periods[0]
        for row_filter, query in [
            ({"account": ["lab1", ""]}, UsageQuery(interval, ["account"], [*SUM_COLUMNS, *PEAK_COLUMNS])),
            ({}, UsageQuery(interval, ["node"], ["time_us"], nodes=["n1"])),
        ]:
            both = [UsageFiles(own, own.catalog.files(FileKind.USAGE), interval, row_filter) for own in (one, another)]
            for ask in (lambda files: files.groups(query), UsageFiles.job_mapping):  # noqa: B023
                assert sorted(map(repr, ask(both[0]))) == sorted(map(repr, ask(both[1]))) != []


@pytest.mark.parametrize(
    ("model", "rates", "leader"),
    [
        ("held", {}, "j0"),
        ("effective", {}, "j0"),
        ("held", {"A": 1, "B": 2}, "j1"),
        ("effective", {"A": 1, "B": 1}, "j7"),
        ("effective", {"A": 2, "B": 1}, "j6"),
    ],
)
def test_a_teams_costliest_workloads_are_found_without_pricing_all(tmp_path, model, rates, leader):
    """`split` is last on either model of GPU, so only its total can rank it. Usage of no price ranks by held time."""
    rows = [held(START_MS, n, f"j{n}", HOUR_US - n, HOUR_US - n, n / 10, gpu_model="AB"[n % 2]) for n in range(8)]
    rows += [held(START_MS, 8 + n, "split", HOUR_US - 9, HOUR_US - 9, 0.1, gpu_model="AB"[n]) for n in range(2)]
    rate = tuple(Rate(gpu_model=name, per_gpu_hour=Decimal(price)) for name, price in rates.items())
    settings = Settings(billing=Billing(model=model), rate=rate)
    with store_of(tmp_path / "ledger", [((START_MS, START_MS + DAY_MS), rows)], settings).read() as snapshot:
        lines = Biller(snapshot, Pricing(settings, None, None, WHOLE[1])).usage_of_costliest(WHOLE, ["workload"], 1)
        found = {line.values["workload"] for line in lines}
    assert found == {"split", leader}


def test_a_report_by_day_reads_no_hourly_row_and_still_fills_gaps_and_spills(tmp_path):
    """At a calibration of 0.5, job a's cards count 1.4 and 0.2 for 12 hours. Job b counts 0.5, with a gap of 2."""
    settings = Settings(timezone="America/New_York", billing=Billing(model="effective", calibration=0.5))
    hours = range(START_MS, START_MS + 12 * HOUR_MS, HOUR_MS)
    rows = [held(hour_ms, card, "a", ratio=ratio) for hour_ms in hours for card, ratio in ((0, 0.7), (1, 0.1))]
    rows += [held(hour_ms, 2, "b", measured_us=HOUR_US * (hour_ms < hours[10]), ratio=0.25) for hour_ms in hours]
    store = store_of(tmp_path / "ledger", [((START_MS, START_MS + DAY_MS), rows)], settings)
    for path in (tmp_path / "ledger").glob("usage/*/*"):
        path.unlink()
    found = report(store, settings, times.month_interval(date(2026, 10, 1), settings.zone), "day,workload")
    billed = {
        (row["day"], row["workload"]): (row["billed_gpu_hours"], row["estimated_gpu_hours"]) for row in found.rows
    }
    assert billed == {
        ("2026-10-30", "a"): (6.4, 0),
        ("2026-10-30", "b"): (2, 0),
        ("2026-10-31", "a"): (12.8, 0),
        ("2026-10-31", "b"): (4, 1),
    }
    assert "for job b, on 2026-10-31." in next(one.message for one in found.findings if one.code == "low_coverage")


@pytest.fixture
def one_day(tmp_path):
    rows = [held(START_MS + hour * HOUR_MS, 0, "a") for hour in range(24)]
    return store_of(tmp_path / "ledger", [((START_MS, START_MS + DAY_MS), rows)], Settings())


def test_a_rollup_is_outdated_by_other_terms_and_goes_with_its_usage(one_day):
    with one_day.write() as transaction:
        usage = transaction.catalog.files(FileKind.USAGE)
        assert rolling.lacking_rollups(transaction, usage, Settings(billing=Billing(model="blend"))) == []
        assert rolling.lacking_rollups(transaction, usage, Settings(billing=Billing(floor=0.1))) == usage
        assert rolling.lacking_rollups(transaction, usage, Settings(timezone="Asia/Tokyo")) == usage
        transaction.catalog.remove_files(usage)
        assert transaction.catalog.files() == []


def test_compaction_joins_neighbouring_hours_up_to_a_size(tmp_path, monkeypatch):
    monkeypatch.setattr(rolling, "MOST_JOINED_ROWS", 4)
    hours = [START_MS + hour * HOUR_MS for hour in (18, 19, 20, 22, 23, 24)]
    files = [((at_ms, at_ms + HOUR_MS), [held(at_ms, card, "a") for card in range(2)]) for at_ms in hours]
    store = store_of(tmp_path / "ledger", files, None)
    before = report(store, Settings(), by="day", model="blend")
    for _ in range(2):
        result = compact(store, Settings(), WHOLE[1], quietly)
    assert result.files_before == result.files_after == 8
    with store.read() as snapshot:
        edges = [[(ms - START_MS) // HOUR_MS for ms in one.interval] for one in snapshot.catalog.files(FileKind.USAGE)]
    assert edges == [[18, 20], [20, 21], [22, 24], [24, 25]]
    assert report(store, Settings(), by="day", model="blend") == before


def test_a_rollup_of_other_rows_is_found_out(one_day):
    with one_day.write() as transaction:
        (usage,) = transaction.catalog.files(FileKind.USAGE)
        assert not rolling.has_wrong_rollup(transaction, usage)
        transaction.catalog.remove_summaries(usage)
        fewer = parquet.usage_from_bytes(transaction.content(usage))[1:]
        transaction.add(*rolling.put_rollup(one_day.files.put, usage, fewer, Settings()))
        assert rolling.has_wrong_rollup(transaction, usage)


def test_a_file_is_hashed_once_until_it_changes_but_always_by_a_writer(one_day, tmp_path, monkeypatch):
    hashed, digest = [], hashlib.file_digest
    monkeypatch.setattr(hashlib, "file_digest", lambda *given: hashed.append(1) or digest(*given))
    assert report(one_day, Settings()) == report(one_day, Settings())
    assert len(hashed) == 1
    with one_day.write() as transaction:
        transaction.require_intact(transaction.catalog.files(FileKind.ROLLUPS))
    assert len(hashed) == 2
    (path,) = (tmp_path / "ledger").glob("rollups/*/*")
    content, before = bytearray(path.read_bytes()), path.stat()
    content[100] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns + 1))
    with pytest.raises(LedgerError, match="does not match its checksum"):
        report(one_day, Settings())


def test_a_sum_beyond_all_fleets_is_refused(tmp_path):
    rows = [held(START_MS, card, "a", time_us=2**62) for card in range(2)]
    store = store_of(tmp_path / "ledger", [((START_MS, START_MS + DAY_MS), rows)], None)
    with pytest.raises(LedgerError, match="billion GPU-hours"):
        report(store, Settings())
