import json
import re

import pytest

from gpuledger.api.certification_logs import read_log
from gpuledger.certification.logs.goodput import goodput_ratio
from gpuledger.certification.logs.job import AttemptLog, JobLog, check_profile
from gpuledger.core.errors import InputError
from tests.certification import sample_logs
from tests.certification.sample_logs import START_MS, at, codes, megatron_save, megatron_start, megatron_steps, write

FIRST, SECOND = sample_logs.interrupted_training()
ECC = FIRST[-1]


@pytest.fixture
def read(tmp_path):
    return lambda lines, **given: read_log(write(tmp_path / "log", lines), **given)


def times(goodput):
    names = ("training", "reschedule", "lost_work", "resume", "checkpoint_save")
    return [getattr(goodput, f"{name}_time_seconds") for name in names]


def test_the_specifications_example(read):
    assert round(goodput_ratio(1000, 100, 50, 30, 20), 4) == 0.8889
    reading = read(FIRST + SECOND)
    goodput = reading.goodput
    assert (round(reading.goodput_ratio, 4), times(goodput)) == (0.8889, [1000, 100, 50, 30, 20])
    assert (reading.verdict, reading.steps, goodput.step_lines, goodput.restarts) == ("passed", 80, 85, 1)
    assert (goodput.overall_ratio, goodput.startup_time_seconds) == (0.8, 60)
    assert (goodput.warmup_time_seconds, goodput.non_warmup_time_seconds) == (200, 650)
    assert (goodput.avg_step_time_seconds, goodput.avg_tflops_per_gpu) == (10, 500)


@pytest.mark.parametrize("zone_hours", [0, -8, 5.75])
def test_the_example_as_a_job_grows_whatever_its_zone(tmp_path, zone_hours):
    def ms(seconds):
        return START_MS + int((seconds + zone_hours * 3600) * 1000)

    log, paths = JobLog("training"), [tmp_path / "1", tmp_path / "2"]
    attempts = [AttemptLog(paths[0], ms(-60), None)]
    assert log.read(attempts, ms(-59)).goodput is None
    paths[0].write_text("\n".join(FIRST[:7])[:-60])
    early = log.read(attempts, ms(55)).goodput
    assert (early.last_step, early.is_warm, early.checkpoint_step, early.ratio) == (5, False, None, 1)
    write(paths[0], FIRST)
    attempts = [AttemptLog(paths[0], ms(-60), ms(470)), AttemptLog(paths[1], ms(570), None)]
    waiting = log.read(attempts, ms(580)).goodput
    assert (waiting.last_step, waiting.checkpoint_step, times(waiting)) == (None, 40, [580, 100, 50, 10, 20])
    write(paths[1], SECOND)
    attempts[1] = attempts[1]._replace(ended_ms=ms(1005))
    final = log.read(attempts, ms(2000))
    assert (times(final.goodput), final.goodput.is_warm) == ([1000, 100, 50, 30, 20], True)
    assert final == log.read(attempts, ms(3000)) == JobLog("training").read(attempts, ms(4000))


def test_every_rank_repeating_every_line_changes_nothing(read):
    repeated = read([f"{rank}: {line}" for line in FIRST + SECOND for rank in range(3)]).goodput
    assert (times(repeated), repeated.steps, repeated.save_count) == ([1000, 100, 50, 30, 20], 80, 1)


def test_a_local_time_beside_the_kubelets(read):
    def from_kubelet(line):
        own = re.search(r"\[(\S+) (\S+)\]", line)
        return (
            f"{own[1]}T{own[2]}-07:00 " + (line.replace(own[0], "") if "checkpoint" in line else line) if own else line
        )

    assert times(read(map(from_kubelet, FIRST + SECOND)).goodput) == [1000, 100, 50, 30, 20]


def test_a_failure_before_any_checkpoint_loses_everything(read):
    reading = read([*megatron_steps(1, 20, 0), ECC])
    assert (reading.goodput_ratio, times(reading.goodput), codes(reading)) == (0, [200, 0, 200, 0, 0], ["test_error"])


def test_a_hang_is_lost_work_and_not_a_wait_for_nodes(read):
    assert times(read([*FIRST, f"[{at(550)}] watchdog: giving up", *SECOND]).goodput) == [1000, 20, 130, 30, 20]


def test_a_restart_with_no_start_line(read):
    goodput = read(FIRST + SECOND[2:]).goodput
    assert (goodput.restarts, goodput.steps, goodput.training_time_seconds, goodput.overall_ratio) == (1, 80, 1000, 0.8)


def test_an_asynchronous_save_counts_only_once_it_is_written(read):
    scheduled = megatron_save(10, 100, 102, "scheduled an async checkpoint save at")
    lines = [*megatron_steps(1, 10, 0), *scheduled, *megatron_steps(11, 20, 102)]
    unwritten = read([*lines, ECC]).goodput
    written = read([*lines, megatron_save(10, 0, 202)[1], ECC]).goodput
    assert (unwritten.checkpoint_step, times(unwritten)) == (None, [202, 0, 200, 0, 2])
    assert (written.checkpoint_step, times(written)) == (10, [202, 0, 100, 0, 2])


def test_slow_steps_lower_the_overall_ratio(read):
    goodput = read([*megatron_steps(1, 70, 0), *megatron_steps(71, 80, 700, each=30)]).goodput
    assert (goodput.ratio, goodput.slow_step_time_seconds, goodput.overall_ratio) == (1, 200, 0.8)


def test_a_line_for_every_ten_steps(read):
    goodput = read([*megatron_start(-500), *megatron_steps(10, 80, 0, every=10)]).goodput
    assert (goodput.steps, goodput.steps_a_line, goodput.training_time_seconds, goodput.ratio) == (8, 10, 800, 1)
    assert (goodput.warmup_time_seconds, goodput.non_warmup_time_seconds) == (100, 700)


def test_saves_with_no_time_on_their_lines(read):
    def untimed(lines):
        return [re.sub(r"\[2026.*?\]", "", line) for line in lines]

    before, save, after = megatron_steps(1, 40, 0), untimed(megatron_save(40, 0, 0)), megatron_steps(41, 80, 600)
    assert times(read(before + save + after).goodput) == [1000, 0, 0, 0, 200]
    began, timer = f"[before the start of training step] datetime: {at(0)}", "    save-checkpoint ....: (9.0, 200000.0)"
    assert times(read([began, *untimed(before), *save, timer, *untimed(after)]).goodput) == [1000, 0, 0, 0, 200]
    for lines in ([began, *untimed(before), *save, *untimed(after)], untimed(before + after)):
        unknown = read(lines, thresholds={"min_goodput_ratio": 0.1})
        assert (unknown.goodput_ratio, codes(unknown)) == (None, ["no_measurement"])
        assert "goodput_unknown" in [finding.code for finding in unknown.findings]


@pytest.mark.parametrize(
    ("lines", "verdict", "reasons"),
    [
        (megatron_steps(1, 79, 0), "inconclusive", ["truncated"]),
        ([*megatron_steps(1, 79, 0), f"[exiting program after 30 minutes] datetime: {at(790)}"], "passed", []),
        (megatron_steps(1, 80, 0, loss="NAN"), "failed", ["wrong_values"]),
        (megatron_start(0), "inconclusive", ["no_measurement"]),
        (
            [*FIRST[:9], "torch.OutOfMemoryError: CUDA out of memory.", "ncclRemoteError"],
            "inconclusive",
            ["setup_error"],
        ),
        ([*FIRST[:9], "Traceback (most recent call last):", ECC], "failed", ["test_error"]),
    ],
)
def test_outcomes(read, lines, verdict, reasons):
    reading = read(lines)
    assert (reading.kind, reading.verdict, codes(reading)) == ("training", verdict, reasons)


def test_megatron_bridge(read):
    steps = [re.sub(r"throughput.*?\| ", "", line) for line in megatron_steps(1, 6, 0, total=6)]
    lines = [line for step in steps for line in ("Step Time : 10.00s GPU utilization: 663.5MODEL_TFLOP/s/GPU", step)]
    goodput = read(lines, profile="megatron-bridge").goodput
    assert (goodput.avg_tflops_per_gpu, goodput.avg_step_time_seconds) == (663.5, 10)


def test_nemo(read):
    def steps(numbers):
        return [f"Training epoch 0, iteration {n}/19 | global_step: {n} | train_step_timing in s: 4.5" for n in numbers]

    save = "Global Checkpoint Save : Rank: 0 : Iteration: 9 : Start time: 1.0s : Save duration: 5.000s"
    saves = [f"[NeMo I {at(seconds)} nemo_logging:393] {save}" for seconds in (50, 55)]
    start = f"[NeMo I {at(0)} nemo_logging:393] Experiments will be logged at /logs"
    goodput = read([start, *steps(range(10)), *saves, *steps(range(10, 20))]).goodput
    assert (goodput.profile, goodput.steps, times(goodput), goodput.ratio) == ("nemo", 20, [100, 0, 0, 0, 10], 0.9)


def test_torchtitan(read):
    figures = "  \x1b[32mloss:  3.43  grad_norm:  0.2  memory: 68.5GiB(86.69%)  tps: 6,785  tflops: 1,234.50  mfu: 39%"
    events = [
        (-9, "Starting job: Llama"),
        (0, "Training starts at step 1"),
        (20, f"\x1b[31mstep: 10{figures}"),
        (20, "Saving the checkpoint."),
        (60, "Finished saving the checkpoint in 40.00 seconds."),
        (70, f"validate step: 15{figures}"),
        (80, f"step: 20{figures}"),
        (100, f"step: 30{figures}"),
        (100, "Training completed"),
    ]
    lines = [f"[rank{rank}]:[titan] {at(when)},000 - root - INFO - {said}" for when, said in events for rank in (0, 1)]
    goodput = read(lines).goodput
    assert (goodput.steps, goodput.checkpoint_step, times(goodput)) == (3, 10, [100, 0, 0, 0, 40])
    assert (goodput.avg_step_time_seconds, goodput.avg_tflops_per_gpu) == (2, 1234.5)


def test_mlperf_counts_samples(read):
    def event(seconds, key, value=None, step=0):
        fields = {"time_ms": START_MS + seconds * 1000, "key": key, "value": value, "metadata": {"step": step}}
        return ":::MLLOG " + json.dumps(fields)

    steps = [event(10 * n, "tracked_stats", {"train_step_time": 10.0}, 1152.0 * n) for n in range(1, 9)]
    summary = event(80, "tracked_stats", {"throughput": 20.9, "train_step_time": 10.0}, 99999)
    goodput = read([event(0, "run_start"), *steps, summary, event(90, "run_stop")]).goodput
    assert (goodput.steps, goodput.training_time_seconds, goodput.non_warmup_time_seconds) == (8, 90, 30)


OWN = {
    "warmup_steps": 1,
    "timestamp_format": "%d/%m/%Y %H:%M:%S",
    "step": {
        "pattern": r"^(?P<timestamp>\S+ \S+) batch (?P<step>\d+) took (?P<duration>\d+)ms",
        "example": "31/01/2026 10:00:00 batch 1 took 5ms",
        "unit": "ms",
    },
    "checkpoint_done": {"pattern": r"stored in (?P<duration>\d+) s", "example": "stored in 3 s"},
}


def test_a_profile_of_ones_own(read):
    steps = [f"3: 31/01/2026 10:00:{second} batch {n} took 10000ms" for n, second in enumerate((10, 20, 40, 50), 1)]
    goodput = read([*steps[:2], "3: stored in 10 s", *steps[2:]], profile=OWN).goodput
    assert (times(goodput), goodput.ratio, goodput.checkpoint_step) == ([50, 0, 0, 0, 10], 0.8, 2)


def test_a_pattern_that_would_backtrack_for_ever(read):
    profile = {"step": {"pattern": r"^(a+)+(a|aa)*b (?P<step>\d+)", "example": "ab 1"}}
    assert read(["a" * 4000] * 50 + ["aab 7"], profile=profile).goodput.last_step == 7


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"stpe": {}}, "Did you mean 'step'"),
        ({"warmup_steps": -1}, "warmup_steps must"),
        ({"timestamp_format": "%H%H"}, "is not a time"),
        ({"step": "x"}, "Give a table"),
        ({"step": {"pattern": r"(?<=x)(?P<step>\d)", "example": "x1"}}, "no look-around"),
        ({"step": {"pattern": r"(?P<step>\d)", "example": "x"}}, "does not match its example"),
        ({"step": {"pattern": r"\d", "example": "1"}}, "must take a group"),
        ({"step": {"pattern": r"(?P<iter>\d)", "example": "1"}}, "'iter' means nothing"),
        ({"step": {"pattern": r"(?P<step>.)", "example": "x"}}, "not a number"),
        ({"step": {"pattern": r"(?P<step>\d).{0,999}", "example": "1"}}, "repeats too much"),
    ],
)
def test_a_wrong_profile(change, message):
    with pytest.raises(InputError, match=message):
        check_profile("training", OWN | change)


def test_a_profile_is_known_and_for_training():
    with pytest.raises(InputError, match="Did you mean 'megatron'"):
        check_profile("training", "megatorn")
    with pytest.raises(InputError, match="describes a training log"):
        check_profile("diag", "nemo")


@pytest.mark.parametrize(
    ("steps", "ending", "verdict"),
    [
        (range(12, 81), "grad norm: nan | number of skipped iterations:   0 |", "failed"),
        ([80], "grad norm: inf |", "failed"),
        ([80], "number of skipped iterations:   0 | number of nan iterations:   1 |", "failed"),
        (range(12, 81), "grad norm: inf | number of skipped iterations:   1 |", "failed"),
        ([*range(1, 18), 80], "grad norm: inf | number of skipped iterations:   1 |", "passed"),
        ([40], "grad norm: nan | number of skipped iterations:   0 |", "passed"),
        (
            range(1, 81),
            "grad norm: 1.1 | number of skipped iterations:   0 | number of nan iterations:   0 |",
            "passed",
        ),
    ],
)
def test_a_run_that_ends_with_no_finite_gradient_fails_although_it_prints_no_loss(read, steps, ending, verdict):
    lines = enumerate(megatron_steps(1, 80, 0), 1)
    assert read([line.partition("lm loss")[0] + ending if n in steps else line for n, line in lines]).verdict == verdict
