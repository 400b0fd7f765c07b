"""Random, unruly fleets: nothing is lost or doubled, and how the data arrived makes no difference."""

import os
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpuledger
from gpuledger.core.times import union, within, without
from tests.scenario import A100, DAY, H100, HOUR, Books, Recording, exactly, unix

# It straddles a UTC midnight, and so two usage files.
FIRST, LAST = DAY - HOUR, DAY + 2 * HOUR
PODS = ["a/p", "a/q", "b/p", "c/r"]
FINEST = "team,workload,uid,owner,state,label:x,node,gpu,gpu_model,hour"
SEEDS = range(int(os.environ.get("PROPERTY_SEEDS", "20")))


def random_intervals(rng):
    """Some intervals in order, with no gap, short gaps or long ones between them."""
    at = FIRST + rng.randrange(HOUR)
    while at < LAST:
        end = min(LAST, at + rng.choice([1, 100, 900, 4000]))
        yield at, end
        at = end + rng.choice([0, 0, 45, 280, 330, 3000])


def noisy(rng, highest):
    salt = rng.random()
    return lambda at: "NaN" if hash((at, salt)) % 17 == 0 else hash((salt, at)) % 101 * highest / 100


def telemetry(rng):
    recording = Recording()
    for card in range(rng.randint(1, 4)):
        model = rng.choice([H100, A100])
        hosts = rng.choice([["n1"], ["n1"], ["n2"], ["n1", "n2"], ["exporter-x"], [None]])
        for replica in range(rng.randint(1, 2)):
            for start, end in random_intervals(rng):
                same = {
                    "node": rng.choice(hosts),
                    "model": model,
                    "step": rng.choice([30, 60, 120]),
                    "replica": replica,
                }
                readings = {"util": noisy(rng, 100), "engine": noisy(rng, 1), "occupancy": noisy(rng, 1), "power": 70}
                same |= dict(rng.sample(sorted(readings.items()), rng.randint(1, 4)))
                kind = rng.choice(["whole", "whole", "mig", "shared", "exported"])
                for part in range(1 if kind in ("whole", "exported") else 3):
                    holder = rng.choice([None, *PODS])
                    labels = (
                        {"GPU_I_ID": part, "GPU_I_PROFILE": rng.choice(["1g.5gb", "3g.20gb"])} if kind == "mig" else {}
                    )
                    if kind == "shared" and holder:
                        labels = {"vgpu": part, "pod_uid": rng.choice([None, f"{holder}-0"])}
                    if kind == "whole" and card % 2:
                        labels = {"dra_claim_name": "claim"}
                    if kind == "exported":
                        labels = {"exported_namespace": "a", "exported_pod": "p"} if holder else {}
                        holder = "monitoring/stats"
                    recording.gpu(card, start, end, holder, **same, **labels)
    return recording


def records(rng):
    recording = Recording()
    for name in rng.sample(PODS, rng.randint(0, 4)):
        has_uid = rng.random() < 0.8
        for number, (start, end) in enumerate(random_intervals(rng)):
            recording.pod(
                name,
                start - rng.choice([0, 20, 2 * HOUR]),
                end,
                gpus=rng.randint(0, 2),
                node=rng.choice(["n1", "n2", None]),
                uid=f"{name}-{number // 2}" if has_uid else None,
                seen=[(start, end)],
                resource=rng.choice(["nvidia_com_gpu", "nvidia_com_gpu", "nvidia_com_mig_1g_5gb"]),
                labels={"x": rng.choice("uv")},
                finished=rng.choice([None, None, (start + end) // 2]),
            )
    for start, end in random_intervals(rng):
        recording.node("spec_unschedulable", rng.randint(0, 1), start, end)
        recording.node("labels", 1, start, end, node="n2", label_nvidia_com_gpu_replicas=rng.choice("14"))
    for node in ("n1", "n2"):
        for start, end in random_intervals(rng):
            recording.node(
                "status_condition", rng.choice([0, 1, 1]), start, end, node, condition="Ready", status="true"
            )
            for metric in rng.sample(["status_capacity", "status_allocatable"], rng.randint(0, 2)):
                recording.node(metric, rng.choice([1, 2, 4]), start, end, node, resource="nvidia_com_gpu")
    # An outage of kube-state-metrics.
    silent_ms = unix(rng.randrange(FIRST, LAST)) * 1000
    return Recording(line for line in recording.lines if not 0 < int(line.rpartition(" ")[2]) - silent_ms < 2_400_000)


def pieces(rng, lines):
    """Cut by time, by series or at random; overlapping, repeated and shuffled."""
    times = sorted(int(line.rpartition(" ")[2]) for line in lines)
    cuts = sorted(rng.choices(times, k=3))
    series = {head: rng.randrange(4) for head in sorted({line.partition("}")[0] for line in lines})}
    part_of = rng.choice(
        [
            lambda line: sum(int(line.rpartition(" ")[2]) >= cut for cut in cuts),
            lambda line: series[line.partition("}")[0]],
            lambda line: rng.randrange(4),
            lambda line: 2 * line.startswith("kube") + (int(line.rpartition(" ")[2]) >= cuts[1]),
        ]
    )
    parts = [[] for _ in range(4)]
    for line in lines:
        parts[part_of(line)].append(line)
    parts += [rng.choice(parts), rng.sample(lines, len(lines) // 10)]
    rng.shuffle(parts)
    return [Recording(part) for part in parts if any("status_phase" not in line for line in part)]


def everything(books):
    during = None if "Kolkata" not in books.config.read_text() else gpuledger.Period(month="2026-11")
    report = books.report(during, by=FINEST, rate="3.33")
    return report.rows, report.totals


@pytest.mark.parametrize("seed", SEEDS)
def test_any_split_order_or_repetition_gives_the_same_report(tmp_path, seed):
    rng = random.Random(seed)
    lines = telemetry(rng).lines + records(rng).lines
    config = rng.choice(["", "", 'timezone = "Asia/Kolkata"', 'telemetry.max_gap = "2m"', 'telemetry.max_gap = "20m"'])
    whole = Books(tmp_path / "whole", config).ingest(Recording(lines))
    in_pieces = Books(tmp_path / "pieces", config).ingest(*pieces(rng, lines))
    assert everything(in_pieces) == everything(whole)
    assert in_pieces.ledger.verify(deep=True).findings == []


@pytest.mark.parametrize("seed", SEEDS)
def test_hours_and_money_are_conserved_in_every_grouping(books, seed):
    rng = random.Random(1000 + seed)
    books.ingest(Recording(telemetry(rng).lines + records(rng).lines).gpu(9, FIRST, LAST, "z/z", model=None, util=9))
    books.configure('billing = { signal = "activity", calibration = 0.6 }')
    options = {"rate": "3.33", "where": "gpu_model=", "model": "blend"} if seed % 2 else {"rate": "3.33"}
    totals = books.report(**options).totals
    for by in ("team", "gpu,hour", "workload,node"):
        report = books.report(by=by, **options)
        assert report.totals == totals
        assert sum(row["cost"] for row in report.rows) == totals["cost"]
        assert sum(row["held_gpu_hours"] for row in report.rows) == exactly(totals["held_gpu_hours"])
        assert all(row["billed_gpu_hours"] <= row["held_gpu_hours"] for row in report.rows)
    for row in books.report(by="gpu,hour", where="gpu=GPU-*").rows:
        assert (row["active_gpu_hours"] or 0) <= row["held_gpu_hours"] <= 1
    # Each card's statuses are checked to add up inside `report`.
    by_card = [books.total("capacity", where=f"gpu={card}") for card in (f"GPU-{n}" for n in (0, 1, 2, 3, 9))]
    off_card = books.total("capacity", where="gpu=") or books.total("held", where="gpu=") or 0
    assert off_card + sum(filter(None, by_card)) == exactly(books.total("capacity"))
    assert books.ledger.verify().ok


@pytest.mark.parametrize("seed", range(4))
def test_a_retracted_ingest_leaves_no_trace(tmp_path, seed):
    rng = random.Random(2000 + seed)
    right = Recording(telemetry(rng).lines + records(rng).lines)
    wrong = Recording(telemetry(rng).lines + records(rng).lines + right.lines[::2])
    books = Books(tmp_path / "both").ingest(wrong, right)
    books.ledger.retract(1)
    assert everything(books) == everything(Books(tmp_path / "right").ingest(right))


intervals = st.lists(st.tuples(st.integers(0, 30), st.integers(0, 30)), max_size=6)


@settings(max_examples=300)
@given(intervals, intervals)
def test_interval_arithmetic_is_that_of_sets(one, other):
    def points(some):
        return {point for start, end in some for point in range(start, end)}

    assert points(union(one)) == points(one)
    assert points(without(one, other)) == points(one) - points(other)
    assert points(within(one, other)) == points(one) & points(other)
