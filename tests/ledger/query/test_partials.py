"""Waste and capacity are the same from stored partial results as from the hourly rows."""

import os
import random
from datetime import date
from decimal import Decimal

import pytest
from msgspec.structs import replace

from gpuledger import Ledger, Period
from gpuledger.analysis.capacity.report import build_capacity_report
from gpuledger.analysis.waste.checks import CHECKS
from gpuledger.analysis.waste.report import WasteAnalysis
from gpuledger.billing.pricing.keys import Filter
from gpuledger.billing.pricing.pricer import Biller
from gpuledger.billing.pricing.reader import Pricing
from gpuledger.core import times
from gpuledger.core.errors import LedgerError
from gpuledger.core.progress import quietly
from gpuledger.core.times import DAY_MS, HOUR_MS, HOUR_US
from gpuledger.ledger.catalog.files import FileKind
from gpuledger.ledger.query import partials, rollups
from gpuledger.ledger.store import Store
from gpuledger.model.settings.schema import Billing, BillingChange, Rate, Settings, TeamRule
from gpuledger.model.settings.sections.capacity import Quota
from gpuledger.model.settings.sections.waste import Waste
from gpuledger.pipeline.derive.partials import has_wrong_partials, lacking_partials, put_partials
from gpuledger.pipeline.maintenance.compact import compact
from tests.ledger.query.test_rollups import FREE, ZONES, held, store_of
from tests.scenario import HOUR, Recording, period

SEEDS = range(int(os.environ.get("PROPERTY_SEEDS", "3")))
# Six UTC days, with the end of a month and, in New York, of summer time.
START_MS = times.midnight_ms(date(2026, 10, 30), Settings().zone)
DAYS = [(START_MS + day * DAY_MS, START_MS + (day + 1) * DAY_MS) for day in range(6)]
WHOLE, NOW_MS = (START_MS, DAYS[-1][1]), START_MS + 40 * DAY_MS
ALL_MINUTES = 2**60 - 1


@pytest.fixture(autouse=True)
def however_small(monkeypatch):
    monkeypatch.setattr(rollups, "FEWEST_ROWS", 1)


@pytest.fixture
def scanned(monkeypatch):
    """The starts of the usage files whose hourly rows were read."""
    starts, scan_file = [], partials.scan_file
    monkeypatch.setattr(partials, "scan_file", lambda *given: starts.append(given[1].start_ms) or scan_file(*given))
    return starts


def card_row(hour_ms, card, job, minutes=ALL_MINUTES, idle=0, **more):
    """A held card that works in all its minutes but the `idle` ones."""
    time_us, working = minutes.bit_count() * HOUR_US // 60, minutes & ~idle
    row = held(hour_ms, card, job, time_us, time_us, working.bit_count() / minutes.bit_count() * 0.9, uid=job)
    row |= {"minutes": minutes, "idle_minutes": idle & minutes, "working_minutes": working, "slice_profile": None}
    return row | {"power_measured_us": time_us, "memory_measured_us": time_us, "energy_joules": time_us // 3000} | more


def random_rows(chance, day, zone, frozen):
    """Jobs of two cards that idle for hours on end. Card 6 is always free, and card 0 freezes in `frozen`."""
    for hour_ms in times.hour_starts(*day, zone):
        first, stop = (max(0, min(60, (edge_ms - hour_ms) // 60_000)) for edge_ms in day)
        minutes, hour = 2**stop - 2**first, (hour_ms - START_MS) // HOUR_MS
        for card in range(7):
            job = card // 2 + 4 * ((hour + card // 2 * 7) // 31)
            is_idle = card == 6 or (hour + card * 5) % 17 < 6
            idle = ALL_MINUTES if is_idle else chance.choice([0, 0, 2**25 - 1, ALL_MINUTES - (2**35 - 1)])
            more = {"account": f"lab{job % 3}", "user": f"u{job % 2}", "qos": "ab"[job % 2], "scheduler": "slurm"}
            more |= {"gpu_model": "A100" if card > 3 else "H100", "memory_peak_mib": chance.randrange(80_000)}
            more |= {"hot_minutes": minutes * (card == 2 and hour % 24 in (0, 23)), "sm_activity_us": 1000}
            more |= {"still_minutes": minutes * (card == 0 and frozen[0] <= hour_ms < frozen[1])}
            row = card_row(hour_ms, card, f"job{job}", minutes, idle, **more)
            row |= {name: row["time_us"] * (chance.random() < 0.05) for name in ("pooled_us", "shared_us")}
            row["sm_activity_measured_us"] = row["time_us"]
            unheld = {name: FREE[name] for name in ("status", "workload", "uid", "account", "user", "qos", "scheduler")}
            yield row | unheld if card == 6 else row


def random_settings(chance, timezone):
    change = BillingChange(start=date(2026, 11, 1), signal="sm_activity")
    teams = [TeamRule(name="vision", match={"account": "lab1"}, until=date(2026, 11, 3))]
    teams += [TeamRule(name="guests", match=chance.choice([{"user": "u1"}, {"qos": "a"}]))]
    return Settings(
        timezone=timezone,
        billing=Billing(change=(change,) * (chance.random() < 0.5)),
        team=tuple(teams),
        rate=(Rate(per_gpu_hour=Decimal("3.17")), Rate(per_gpu_hour=Decimal("1.03"), match={"qos": "b"})),
        quota=(Quota(team="vision", gpus=1),) * (chance.random() < 0.5),
        waste=Waste(idle_for=chance.choice(["20m", "30m", "3h"])),
    )


def waste_of(store, settings, during=WHOLE, where=()):
    with store.read() as snapshot:
        biller = Biller(snapshot, Pricing(settings, "held", None, NOW_MS))
        return WasteAnalysis(biller, during, Filter.parse(where)).fleet_result().report(CHECKS)


def capacity_of(store, settings, during=WHOLE):
    with store.read() as snapshot:
        pricing = Pricing(settings, None, None, NOW_MS)
        return build_capacity_report(snapshot, pricing, during, ["gpu_model"], Filter.parse(()), 0.1, quietly)


def forget_partials(store):
    with store.write() as transaction:
        transaction.catalog.remove_files(transaction.catalog.files(FileKind.PARTIALS))


@pytest.mark.parametrize("seed", SEEDS)
def test_stored_partial_results_give_what_the_hourly_rows_give(tmp_path, scanned, monkeypatch, seed):
    chance = random.Random(seed)
    settings = random_settings(chance, ZONES[seed % len(ZONES)])
    # The freeze lasts through midnight, so that neither day's rows show how long it is.
    frozen = DAYS[4][0] - 2 * HOUR_MS, DAYS[4][0] + HOUR_MS * (seed % 3)
    monkeypatch.setattr("gpuledger.ledger.query.frames._BATCH_ROWS", chance.choice([100, 10_000]))
    store = store_of(tmp_path, [(day, list(random_rows(chance, day, settings.zone, frozen))) for day in DAYS], settings)
    hours = list(times.hour_starts(*WHOLE, settings.zone))
    other_waste = replace(settings, waste=Waste(idle_for="10m", idle_below=0.2, saturated_above=0.5))
    questions = [
        (settings, (hours[0], hours[-1]), ()),
        (
            settings,
            (chance.choice(hours[:30]), chance.choice(hours[-30:])),
            chance.choice([["team=vision"], ["user=u0"]]),
        ),
        (other_waste, (hours[20], hours[70]), ()),
    ]

    def answers():
        scanned.clear()
        return [(waste_of(store, *one), capacity_of(store, *one[:2])) for one in questions], len(scanned)

    stored, few = answers()
    forget_partials(store)
    on_the_spot, many = answers()
    assert stored == on_the_spot
    assert few < many
    assert {"held_idle", "unheld_card", "hot_card", "frozen_telemetry"} <= {one["code"] for one in stored[0][0].checks}


@pytest.fixture
def two_days(tmp_path):
    """A job is idle for the last 20 minutes of the first day, and the first 20 of the next."""
    idle = {23: ALL_MINUTES - (2**40 - 1), 24: 2**20 - 1}
    rows = [card_row(START_MS + hour * HOUR_MS, 0, "job", idle=idle.get(hour, 0)) for hour in range(48)]
    return store_of(tmp_path, [(DAYS[0], rows[:24]), (DAYS[1], rows[24:])], Settings())


def test_an_idle_run_through_midnight_is_one_finding_and_no_hourly_row_is_read(two_days, scanned):
    (finding,) = (one for one in waste_of(two_days, Settings()).findings if one.code == "held_idle")
    assert (finding.gpu_hours, finding.evidence["longest_seconds"]) == (pytest.approx(40 / 60), 2400)
    assert capacity_of(two_days, Settings()).reclaim.idle_gpu_hours == pytest.approx(40 / 60)
    assert scanned == []


@pytest.mark.parametrize("zone", ["Asia/Kolkata", "Asia/Kathmandu"])
def test_an_idle_run_is_whole_in_an_hour_that_two_files_share(books, zone):
    """The run is from 23:50 to 00:25 UTC, and touches neither end of its local hour in Kolkata."""
    books.configure(f'timezone = "{zone}"')
    recording = Recording()
    for start, end, util in (22 * 60, 23 * 60 + 50, 80), (23 * 60 + 50, 24 * 60 + 25, 0), (24 * 60 + 25, 26 * 60, 80):
        recording.gpu(0, start * 60, end * 60, "t/p", util=util)
    books.ingest(recording)
    during = Period(start="2026-11-01", end="2026-11-05")
    assert books.ledger.waste(during).totals["gpu_hours"] == pytest.approx(35 / 60)
    assert books.ledger.capacity(during).reclaim.idle_gpu_hours == pytest.approx(35 / 60)


def test_only_the_day_that_the_period_cuts_is_read_by_the_hour(two_days, scanned):
    assert waste_of(two_days, Settings(), (START_MS + HOUR_MS, DAYS[1][1])).totals["held_gpu_hours"] == 47
    assert scanned == [START_MS]


def test_compact_writes_them_again_for_other_settings(two_days):
    other = Settings(waste=Waste(min_coverage=0.5))

    def lacking(settings):
        with two_days.read() as snapshot:
            assert len(snapshot.catalog.files(FileKind.PARTIALS)) == 2
            return len(lacking_partials(snapshot, snapshot.catalog.files(FileKind.USAGE), settings))

    assert (lacking(Settings()), lacking(other)) == (0, 2)
    for settings in (Settings(), other):
        compact(two_days, settings, NOW_MS, quietly)
        assert lacking(settings) == 0


def test_a_day_that_is_still_being_filled_gets_none(tmp_path):
    with store_of(tmp_path, [(DAYS[0], [card_row(START_MS, 0, "job")])], Settings()).read() as snapshot:
        assert {entry.kind for entry in snapshot.catalog.files()} == {FileKind.USAGE, FileKind.ROLLUPS}


def test_partial_results_of_other_rows_are_found_out(two_days, tmp_path):
    busy = [card_row(START_MS + hour * HOUR_MS, 0, "job") for hour in range(24)]
    with store_of(tmp_path / "other", [(DAYS[0], busy)], Settings()).read() as snapshot:
        other_rows = snapshot.content(snapshot.catalog.files(FileKind.USAGE)[0])
    with two_days.write() as transaction:
        usage = transaction.catalog.files(FileKind.USAGE)[0]
        assert not has_wrong_partials(transaction, usage, Settings())
        transaction.catalog.remove_summaries(usage)
        transaction.add(*put_partials(two_days.files.put, usage, other_rows, Settings()))
        assert has_wrong_partials(transaction, usage, Settings())


def test_they_follow_their_usage_through_a_second_ingest_damage_compaction_and_a_retraction(books):
    def ingest(card):
        books.ingest(Recording().gpu(card, 0, 25 * HOUR, f"t/p{card}", util=0, step=240))

    def idle_hours():
        with Store(books.path).read() as snapshot:
            assert snapshot.catalog.files(FileKind.PARTIALS)
        return books.ledger.waste(period(-24 * HOUR, 48 * HOUR)).totals["gpu_hours"]

    ingest(0)
    of_one = idle_hours()
    ingest(1)
    assert (of_one, idle_hours()) == (pytest.approx(25, abs=0.1), pytest.approx(2 * of_one))
    for path in books.path.glob("partials/*/*"):
        path.write_bytes(b"damaged")
    with pytest.raises(LedgerError, match="verify"):
        idle_hours()
    books.ledger.verify(repair=True)
    books.ledger.compact()
    assert idle_hours() == pytest.approx(2 * of_one)
    assert books.ledger.verify(deep=True).findings == []
    books.ledger.retract(2)
    assert idle_hours() == of_one


def test_they_serve_after_a_move_to_postgresql_and_s3_and_after_a_backup_from_there(
    books, shared_storage, scanned, tmp_path, monkeypatch
):
    def answers(place):
        ledger, during = Ledger(place), period(0, 24 * HOUR)
        scanned.clear()
        found = ledger.waste(during).totals["gpu_hours"], ledger.capacity(during).reclaim.idle_gpu_hours
        assert scanned == []
        return found

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    books.ingest(Recording().gpu(0, 0, 24 * HOUR, "t/p0", util=0, step=240))
    with shared_storage.for_one_test():
        url, files = shared_storage.place()
        books.ledger.move(url, files=files)
        assert answers(url) == (24, 24)
        Ledger(url).ingest(books.save(Recording().gpu(1, 0, 24 * HOUR, "t/p1", util=0, step=240)))
        Ledger(url).compact()
        assert answers(url) == (48, 48)
        Ledger(url).backup(tmp_path / "backup")
    Ledger(tmp_path / "restored").restore(tmp_path / "backup")
    assert answers(tmp_path / "restored") == (48, 48)
