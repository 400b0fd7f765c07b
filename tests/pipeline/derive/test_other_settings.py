"""After a change of settings only what it reaches is metered again, and the rows are those of a full metering."""

import json
import os
import random
import signal
import subprocess
import sys
from datetime import date

import pyarrow as pa
import pytest

from gpuledger.core.progress import quietly
from gpuledger.core.times import BEGINNING_MS, DAY_MS, FOREVER_MS
from gpuledger.ledger.catalog.files import FileKind
from gpuledger.ledger.storage import parquet
from gpuledger.model.settings.schema import InventoryEntry, Settings
from gpuledger.pipeline.derive import freshness, other_settings, remeter
from gpuledger.pipeline.derive.cache import MeteringCache
from gpuledger.pipeline.derive.freshness import fingerprint
from gpuledger.pipeline.derive.tasks import ClusterMeter
from gpuledger.setup.apply import store_settings
from tests.metering.test_properties import FIRST, LAST, records, telemetry
from tests.pipeline.splits import files_of, usage_of
from tests.scenario import A100, DAY, H100, HOUR, Books, Recording, Sacct, job_table, unix

SEEDS = range(int(os.environ.get("PROPERTY_SEEDS", "5")))
ALL_TIME = BEGINNING_MS, FOREVER_MS
ENTRY = '[[inventory]]\nnodes = "{}"\ngpu_model = "{}"\ngpus_per_node = {}\n'


@pytest.fixture
def metered(monkeypatch):
    """The metering tasks since the list was last cleared."""
    tasks, meter_hours = [], remeter.meter_hours
    monkeypatch.setattr(remeter, "meter_hours", lambda task: tasks.append(task) or meter_hours(task))
    return tasks


def store(books, settings):
    """Makes settings the ledger's own, as any command that writes does, and meters nothing."""
    ledger = books.configure(settings).ledger
    store_settings(ledger._store, ledger._given, 0)
    return books


def require_full_metering(books):
    """Does what a report does first, and compares each stored row with a new metering of its whole day."""
    ledger = books.ledger
    remeter.refresh(ledger._store, ALL_TIME, ledger._settings, quietly)
    with ledger._store.read() as snapshot:
        assert freshness.is_fresh(snapshot, ALL_TIME, ledger._settings)
        cluster = ClusterMeter(snapshot, 1, ledger._settings, MeteringCache(ledger._settings.telemetry.max_gap_ms))
        for day_ms in (unix(0) * 1000, unix(DAY) * 1000):
            day = int(day_ms), int(day_ms) + DAY_MS
            stored = (snapshot.content(entry) for entry in snapshot.catalog.files(FileKind.USAGE, day))
            sides = map(parquet.usage_from_bytes, stored), cluster.rows(day)
            kept, fresh = (parquet.in_order(pa.concat_tables([parquet.no_usage(), *side])) for side in sides)
            assert kept.to_pylist() == fresh.to_pylist(), books.config.read_text()


def random_runs(rng):
    """`s1` to `s3` have no telemetry, and `p` and `r` are the names of pods."""
    sacct = Sacct()
    for job in range(1, rng.randint(3, 9)):
        start = rng.randrange(FIRST - 7 * HOUR, LAST)
        gres = rng.choice(["gpu", "gpu:h100", "gpu:a100", "gpu:1g.5gb", "gpu:a30_2g.12gb", "shard", "mps"])
        tres = f"billing={rng.randint(1, 999)},gres/{gres}={rng.randint(1, 7)}"
        nodes = rng.choice(["n1", "n[1-2]", "s1", "s[1-3]", "n2,s2", "s3.example", "p", "r,s1"])
        sacct.run(job, start, start + rng.randrange(60, 9 * HOUR), nodes=nodes, tres=tres)
    return sacct


def random_nodes_without_cards(rng):
    """`k1` is only listed by Kubernetes, and `k2` advertises a multiple of its one card."""
    recording = Recording().gpu(7, FIRST, LAST, node="k2", model=rng.choice([H100, "A30", None]), step=300, power=60)
    recording.node("status_capacity", 4, FIRST, LAST, "k2", resource="nvidia_com_gpu")
    resource = rng.choice(["nvidia_com_gpu", "nvidia_com_mig_1g_5gb"])
    recording.node("status_capacity", 4, FIRST, LAST, "k1", resource=resource)
    recording.node("labels", 1, FIRST, LAST, "k1", label_nvidia_com_gpu_product=rng.choice(["A30", "H100", None]))
    recording.node("spec_unschedulable", 1, DAY, DAY + 900, rng.choice(["k1", "s1", "s2"]))
    return recording.pod("d/one", FIRST, LAST, node="k1", resource=resource).pod("d/two", FIRST, DAY, node="k2")


def random_entry(rng):
    entry = {
        "nodes": rng.choice(["n1", "n2", "n[1-2]", "s1", "s[2-3]", "s[1-3]", "k1", "k2", "p,r", "new"]),
        "gpu_model": rng.choice([H100, A100, "H100", "A100 40GB", "A30"]),
        "gpus_per_node": rng.choice([1, 2, 4]),
        "cluster": rng.choice([None, None, None, "default", "other"]),
        "shards_per_gpu": rng.choice([None, 4, 8]),
        "mps_per_gpu": rng.choice([None, None, 50]),
        rng.choice(["from", "until"]): rng.choice([None, None, date(2026, 11, 3)]),
    }
    return {key: value for key, value in entry.items() if value is not None}


def change_at_random(rng, settings):
    entries = settings["inventory"]
    if rng.random() < 0.3:
        key, *values = rng.choice(
            [
                ("model_aliases", {}, {"H100": "*h100*"}, {"Z": "*A100*", "A30": "*h100*"}, {"big": "*100*"}),
                ("slices_per_card", {}, {"*A100*": 5}, {"A30": 3}, {"*H100*": 2}),
                ("waste", {}, {"idle_watts": {"*H100*": 20}}, {"idle_below": 0.5}, {"hot_celsius": 50}),
                ("telemetry", {}, {"exporter_pods": ["p", "stats"]}),
            ]
        )
        settings[key] = rng.choice(values)
    elif entries and rng.random() < 0.3:
        del entries[rng.randrange(len(entries))]
    else:
        # A node may not be declared twice with one model.
        new = random_entry(rng)
        letters = set(new["nodes"]) & set("nskp")
        entries[:] = [one for one in entries if one["gpu_model"] != new["gpu_model"] or not letters & set(one["nodes"])]
        entries.append(new)


def as_toml(value, is_top=True):
    if isinstance(value, dict):
        pairs = [f'"{key}" = {as_toml(own, False)}' for key, own in value.items()]
        return "\n".join(pairs) if is_top else "{" + ", ".join(pairs) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(as_toml(one, False) for one in value) + "]"
    return str(value) if isinstance(value, date) else json.dumps(value)


@pytest.mark.parametrize("seed", SEEDS)
def test_any_history_of_settings_gives_the_rows_of_a_full_metering(tmp_path, monkeypatch, seed):
    rng = random.Random(3000 + seed)
    if rng.random() < 0.3:
        monkeypatch.setattr("gpuledger.pipeline.derive.usage_files._CARD_HOURS_A_FILE", 150)
    settings = {"timezone": rng.choice(["UTC", "UTC", "Asia/Kolkata"]), "inventory": []}
    books = Books(tmp_path, as_toml(settings))
    books.ingest(Recording(telemetry(rng).lines + records(rng).lines + random_nodes_without_cards(rng).lines))
    table = job_table(*(f"{n},t,2,{20 + n},26,{rng.choice(['', 'h100', 'A100'])}" for n in (1, 2)), more="gpu_model")
    late = [random_runs(rng), table]
    for _ in range(8):
        for _ in range(rng.randint(1, 2)):
            change_at_random(rng, settings)
            store(books, as_toml(settings))
        # An ingest carries the days that it touches over to the new settings, along with its own changes.
        if late and rng.random() < 0.6:
            books.ingest(late.pop(0), cluster="default")
        require_full_metering(books)


def listed(gpus):
    return Recording().node("status_capacity", gpus, 0, HOUR, resource="nvidia_com_gpu").pod("a/p", 0, HOUR)


def two_models():
    return job_table("1,t,1,0,1,", "2,t,1,0,1,h100", more="gpu_model")


RARE_CASES = {
    "a node that is only listed": ([listed(4)], "", ENTRY.format("n1", "H100", 8)),
    "a guess of time-slicing": ([listed(4).gpu(0, 0, HOUR)], "", ENTRY.format("n1", H100, 4)),
    "a Slurm node that is a pod": (
        [
            Recording().gpu(0, 0, HOUR).pod("a/slurmd", 0, HOUR),
            Sacct().run(1, 0, HOUR, nodes="slurmd", tres="gres/shard=1"),
        ],
        "",
        ENTRY.format("slurmd", H100, 1) + "shards_per_gpu = 4",
    ),
    "a slice of a renamed model": (
        [Sacct().run(1, 0, HOUR, tres="gres/gpu:1g.5gb=1")],
        "",
        ENTRY.format("n1", "A30", 1),
    ),
    "one name that becomes two": ([two_models()], ENTRY.format("n1", "H100", 1), ""),
    "rows with no node": ([two_models()], "", ENTRY.format("n1", "H100", 1)),
    "a card with no node": ([Recording().gpu(0, 0, HOUR, node=None)], "", 'model_aliases = { H100 = "*h100*" }'),
    "idle power": ([Recording().gpu(0, 0, HOUR, util=0, power=100)], "", 'waste.idle_watts = { "*H100*" = 20 }'),
}


@pytest.mark.parametrize("case", RARE_CASES)
def test_what_random_histories_seldom_reach_is_metered_again_too(books, case):
    recordings, before, after = RARE_CASES[case]
    rows = usage_of(books.configure(before).ingest(*recordings, cluster="default").ledger)
    require_full_metering(store(books, after))
    assert usage_of(books.ledger) != rows


@pytest.fixture
def two_days(books):
    """`n1` and `n2` have two cards each on both days, and share a job of four GPUs on the second."""
    recording = Recording()
    for card in range(4):
        recording.gpu(card, DAY - HOUR, DAY + HOUR, node=f"n{card // 2 + 1}", step=300)
    return books.ingest(recording, Sacct().run(1, DAY, DAY + 1800, 4, nodes="n[1-2]"))


@pytest.mark.parametrize(
    "settings",
    [
        ENTRY.format("new[1-4]", "B200", 8),
        ENTRY.format("n[1-2]", H100, 2),
        ENTRY.format("n1", "H100", 2) + 'cluster = "other"',
        ENTRY.format("n1", "H100", 2) + "until = 2026-10-01",
        'model_aliases = { L4 = "*L4*" }\nslices_per_card = { "*A30*" = 4 }\nwaste.idle_watts = { "*L4*" = 20 }',
    ],
)
def test_settings_that_change_no_row_leave_the_files_in_place_and_so_does_their_removal(two_days, metered, settings):
    paths = [entry.path for entry in files_of(two_days.ledger, FileKind.USAGE)]
    for now in (settings, ""):
        require_full_metering(store(two_days, now))
        assert [entry.path for entry in files_of(two_days.ledger, FileKind.USAGE)] == paths and not metered


def test_a_model_is_renamed_without_metering_and_only_on_the_days_of_its_entry(two_days, metered):
    first, second = files_of(two_days.ledger, FileKind.USAGE)
    require_full_metering(store(two_days, ENTRY.format("n1", "H100", 2) + "from = 2026-11-03"))
    after = files_of(two_days.ledger, FileKind.USAGE)
    assert after[0] == first and after[1].path != second.path and not metered
    assert {model: held for model, held in two_days.held("gpu_model").items() if held} == {"H100": 1, H100: 1}


def test_a_node_that_differs_from_its_neighbour_has_their_job_metered_again_and_no_more(two_days, metered):
    require_full_metering(store(two_days, ENTRY.format("n1", H100, 2) + ENTRY.format("n2", H100, 6)))
    hour = unix(DAY) * 1000, unix(DAY + HOUR) * 1000
    assert [(task.nodes, task.interval) for task in metered] == [({"n1", "n2"}, hour)]
    assert two_days.held("node") == {"n1": 0.5, "n2": 1.5}


def test_a_what_if_meters_as_little_and_leaves_the_ledger_alone(two_days, metered):
    before = files_of(two_days.ledger, FileKind.USAGE)
    assert two_days.configure(ENTRY.format("n[1-2]", "H100", 2)).held("gpu_model") == {"H100": 2}
    assert files_of(two_days.ledger, FileKind.USAGE) == before and not metered


def test_days_whose_settings_are_not_found_are_metered_whole(two_days, metered, monkeypatch):
    monkeypatch.setattr(other_settings, "_MOST_EARLIER_SETTINGS", 1)
    require_full_metering(store(two_days, ENTRY.format("new", "B200", 8)))
    assert metered and all(task.nodes is None for task in metered)


def test_the_fingerprint_is_the_one_that_stored_ledgers_have():
    entry = InventoryEntry(nodes="n[1-2]", gpu_model="H100", gpus_per_node=8, shards_per_gpu=4)
    found = [fingerprint(int(unix(0)) * 1000, "hpc", one) for one in (Settings(), Settings(inventory=[entry]))]
    assert found == ["88e72445571b7f70", "1b3f0e41be5b5e7e"]


_KILLED_AT_THE_SECOND_FILE = """
import os, signal, sys
import gpuledger
from gpuledger.ledger.store import Transaction

def add_or_die(transaction, entry, add=Transaction.add, added=[]):
    if added:
        os.kill(os.getpid(), signal.SIGKILL)
    added.append(add(transaction, entry))

Transaction.add = add_or_die
gpuledger.Ledger(sys.argv[1]).report(gpuledger.Period(month="2026-11"))
"""


def test_a_kill_half_way_leaves_every_day_stale_and_the_next_report_finishes(two_days):
    before, rows = files_of(two_days.ledger, FileKind.USAGE), usage_of(two_days.ledger)
    store(two_days, ENTRY.format("n[1-2]", "H100", 2))
    killed = subprocess.run([sys.executable, "-c", _KILLED_AT_THE_SECOND_FILE, two_days.path], check=False)
    assert killed.returncode == -signal.SIGKILL
    assert files_of(two_days.ledger, FileKind.USAGE) == before and usage_of(two_days.ledger) == rows
    require_full_metering(two_days)
    assert two_days.held("gpu_model") == {"H100": 2} and two_days.ledger.verify(deep=True).findings == []
