import json
import re

import pytest

from gpuledger.api.certification_logs import read_log
from tests.certification.sample_logs import COLUMNS, CURVE, GIB, codes, nccl, nccl_json, write

FAILURE = "a2: Test NCCL failure common.cu:401 'remote process exited or there was a network error / '"
INFO = "a1:7:7 [0] NCCL INFO "


@pytest.fixture
def read(tmp_path):
    return lambda lines, **given: read_log(write(tmp_path / "log", lines), **given)


@pytest.mark.parametrize(
    "prefix",
    [
        "",
        " 0: ",
        "[1,0]<stdout>:",
        "[mpirun-a1-77@1,0]<stdout>: ",
        "gpu-01: ",
        "2026-08-06T14:10:20.811144667-07:00 ",
        "2026-08-06T14:10:20Z stdout F [1,0]<stdout>:",
        "[pod/test-0/main] 2026-08-06T14:10:20.8Z ",
        "[2026-08-06 14:10:20] ",
        "\x1b[32m",
    ],
)
def test_every_prefix(read, prefix):
    reading = read([prefix + line for line in nccl()])
    (run,) = reading.runs
    assert (reading.kind, reading.verdict, run.outcome, run.rows, run.ranks) == ("nccl", "passed", "complete", 3, 8)
    assert (run.peak_busbw_gbs, run.peak_at_bytes, run.peak_in_place_busbw_gbs) == (450, 8 * GIB, 451)
    assert run.mean_busbw_gbs == pytest.approx(run.printed_mean_busbw_gbs, abs=0.001)


@pytest.mark.parametrize("has_header", [True, False])
@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("time algbw busbw error time algbw busbw error", "12 3.0 4.0 7e-07 12 5.0 6.0 7e-07"),
        ("redop time algbw busbw error time algbw busbw error", "sum 12 3.0 4.0 N/A 12 5.0 6.0 N/A"),
        ("redop time algbw busbw error time algbw busbw error", "12.5 3.0 4.0 N/A 12.5 5.0 6.0 N/A"),
        ("root time algbw busbw error time algbw busbw error", "0 12 3.0 4.0 0e+00 12 5.0 6.0 0e+00"),
        (f"redop root {COLUMNS} {COLUMNS}", "none -1 1.6e+07 3.0 4.0 0 1.7e+07 5.0 6.0 N/A"),
        (f"redop root {COLUMNS} {COLUMNS} timestamp", "sum -1 12 3.0 4.0 0 12 5.0 6.0 0 2026-01-01 10:00:00"),
    ],
)
def test_every_layout(read, header, row, has_header):
    lines = [f"# size count type {header}"] * has_header + [f"1024 256 float {row}", "# Out of bounds values : 0 OK"]
    (run,) = read(lines).runs
    assert (run.outcome, run.sizes[0].algbw_gbs, run.peak_busbw_gbs, run.peak_in_place_busbw_gbs) == (
        "complete",
        3,
        4,
        6,
    )


def test_columns_for_each_iteration(read):
    half = f"{COLUMNS} i_min i_max i_p99 i_cv%"
    row = "8 2 half sum -1 12 3.0 4.0 0 11 13 13 0.5 12 5.0 6.0 0 11 13 13 0.5"
    (run,) = read([f"# size count type redop root {half} {half}", row]).runs
    assert (run.peak_busbw_gbs, run.peak_in_place_busbw_gbs, run.wrong_rows) == (4, 6, 0)


def test_cycles_are_averaged_by_size(read):
    lines = nccl({8 * GIB: 400}, cycles=2)
    lines[-4] = lines[-4].replace("400.00", "500.00")
    (run,) = read(lines).runs
    assert (run.rows, run.sizes[0].busbw_gbs, run.peak_busbw_gbs) == (2, 450, 500)


@pytest.mark.parametrize("cut_after", ["-1", "450.00       0"])
def test_a_row_that_a_message_breaks_in_two(read, cut_after):
    lines = nccl()
    head, mark, rest = lines[-4].partition(cut_after)
    lines[-4:-3] = [head + mark + INFO + "Connected all rings", INFO + "Channel 00/02 :  0 1 2 3", rest]
    assert read(lines).runs == read(nccl()).runs


def test_runs_that_interleave(read):
    logs = [[f"{task}: {line}" for line in nccl({8 * GIB: 450 - task})] for task in range(2)]
    runs = read([line for both in zip(*logs, strict=True) for line in both]).runs
    assert [(run.outcome, run.ranks, run.peak_busbw_gbs) for run in runs] == [
        ("complete", 8, 450),
        ("complete", 8, 449),
    ]


@pytest.mark.parametrize(
    ("lines", "outcomes", "verdict", "reasons"),
    [
        (nccl(wrong="1.2e+06"), ["wrong_values"], "failed", ["wrong_values"]),
        ([line.replace("0 OK", "2 FAILED") for line in nccl()], ["wrong_values"], "failed", ["wrong_values"]),
        ([*nccl()[:-4], FAILURE, *nccl()], ["error", "complete"], "failed", ["test_error"]),
        ([*nccl()[:4], "a1: Test CUDA failure c.cu:9 'out of memory'"], ["error"], "inconclusive", ["setup_error"]),
        (
            [*nccl()[:4], FAILURE, "Test CUDA failure c.cu:9 'out of memory'"],
            ["error"],
            "inconclusive",
            ["setup_error"],
        ),
        (nccl()[:-3], ["truncated"], "inconclusive", ["truncated"]),
        ([*nccl()[:-3], *nccl()], ["truncated", "complete"], "inconclusive", ["truncated"]),
        ([*nccl()[:-4], *nccl()[-3:]], ["complete"], "inconclusive", ["truncated"]),
        ([line.replace("400.00", "nan") for line in nccl()], ["complete"], "inconclusive", ["truncated"]),
        (nccl()[-3:], ["complete"], "inconclusive", ["no_measurement"]),
        (nccl(CURVE | {16 * GIB: 224}), ["complete"], "failed", ["bandwidth_collapse"]),
        (nccl(CURVE | {16 * GIB: 226}), ["complete"], "passed", []),
        (["bash: line 1: all_reduce_perf: command not found"], [], "inconclusive", ["launch_error"]),
        (["bash: module: command not found", *nccl()], ["complete"], "passed", []),
        ([*nccl(), "sh: 1: alltoall_perf: not found"], ["complete"], "inconclusive", ["launch_error"]),
    ],
)
def test_outcomes(read, lines, outcomes, verdict, reasons):
    reading = read(lines)
    assert (reading.kind, [run.outcome for run in reading.runs]) == ("nccl", outcomes)
    assert (reading.verdict, codes(reading)) == (verdict, reasons)


def test_half_a_row_is_no_row(read):
    (run,) = read([*nccl()[:-4], nccl()[-4].rsplit(maxsplit=1)[0]]).runs
    assert (run.rows, run.peak_busbw_gbs) == (2, 400)


def test_tcp_fails_only_where_data_crosses_it(read):
    socket, two = INFO + "Using network Socket", nccl(hosts=("a1", "a2"))
    assert codes(read([socket, *two])) == codes(read([*two[:9], socket, *two[9:]])) == ["tcp_fallback"]
    assert codes(read([INFO + "Channel 00 : 1 -> 0 [send] via NET/Socket/0", *nccl()])) == ["tcp_fallback"]
    assert codes(read([socket, *nccl()])) == codes(read([socket, *two], thresholds={"allow_tcp": True})) == []
    assert [read([*said, *two]).runs[0].used_tcp for said in ([INFO + "Using network IB"], [])] == [False, None]


def test_validation_that_was_off_is_pointed_out(read):
    assert "values_unchecked" in [finding.code for finding in read(nccl(wrong="N/A")).findings]
    assert "values_unchecked" not in [finding.code for finding in read(nccl()).findings]


@pytest.mark.parametrize("style", [{}, {"indent": 2, "sort_keys": True}])
def test_json_and_not_its_environment(read, style):
    reading = read([json.dumps(nccl_json(), **style)])
    (run,) = reading.runs
    assert (reading.verdict, run.test, run.ranks, run.peak_busbw_gbs) == ("passed", "all_reduce_perf", 8, 400)
    assert "sesame" not in str(reading.to_dict())


@pytest.mark.parametrize(
    ("text", "outcome"),
    [
        (json.dumps(nccl_json(nwrong=3)), "wrong_values"),
        (json.dumps(nccl_json(out_of_bounds=None, errors=["socket closed"])), "error"),
        (json.dumps(nccl_json(results=[{"size": "large", "in_place": 3}])), "truncated"),
        (json.dumps(nccl_json())[:-80], "truncated"),
    ],
    ids=lambda value: value[:12],
)
def test_json_that_does_not_pass(read, text, outcome):
    reading = read([text])
    assert ([run.outcome for run in reading.runs], reading.verdict != "passed") == ([outcome], True)


SLOW = {size: busbw / 10 for size, busbw in CURVE.items()}


def in_groups(lines, group_of):
    """Returns the log as it is when NCCL_TESTS_SPLIT gives each rank a group."""
    return [re.sub(r"Rank +(\d+) Group  0", lambda m: f"Rank {m[1]} Group {group_of(int(m[1]))}", one) for one in lines]


def without_ranks(lines, ranks):
    return [line for line in lines if not any(f"Rank {rank:2} " in line for rank in ranks)]


def test_sockets_are_not_used_within_one_nvlink_domain(read):
    socket, two = INFO + "Using network Socket", nccl(hosts=("a1", "a2"))
    whole, half = (f"{INFO}MNNVL 1 cliqueId 7ffe cliqueSize {size} cliqueRank 0" for size in (16, 8))
    by_nvlink, by_socket = (f"{INFO}Channel 00/0 : 7[7] -> 8[0] via {way}" for way in ("P2P/MNNVL", "NET/Socket/0"))
    for said in ([whole], [by_nvlink], [whole, by_nvlink]):
        assert codes(read([socket, *said, *two])) == []
    for said in ([half], [half, by_nvlink], [by_nvlink, by_socket], [whole.replace("MNNVL 1", "MNNVL 0")]):
        assert codes(read([socket, *said, *two])) == ["tcp_fallback"]
    assert codes(read([socket, *in_groups(two, lambda rank: rank // 8)])) == []


@pytest.mark.parametrize("given", [{"nodes": 2}, {"gpus": 16}, {"nodes": 2, "gpus": 16}])
def test_nodes_that_ran_apart_say_nothing_of_the_test_that_was_meant(read, given):
    apart = nccl(hosts=("a1",)) + nccl(hosts=("a2",))
    assert read(apart).verdict == read(nccl(hosts=("a1", "a2")), **given).verdict == "passed"
    reading = read(apart, **given)
    assert (reading.verdict, set(codes(reading))) == ("inconclusive", {"setup_error"})


def test_containers_that_share_a_host_name_are_believed_if_all_ranks_ran(read):
    assert read(nccl(gpus=16), nodes=2, gpus=16).verdict == "passed"


@pytest.mark.parametrize("missing", [range(31), range(24), range(1, 31), range(8, 24)])
def test_a_list_of_devices_with_gaps_goes_by_its_highest_rank(read, missing):
    hosts = "a1", "a2", "a3", "a4"
    between = {size: busbw / 2 for size, busbw in CURVE.items()}
    reading = read(without_ranks(nccl(between, hosts=hosts), missing))
    assert (reading.verdict, reading.runs[0].ranks) == ("passed", 32), "The default of one node does not apply."
    assert "--nodes" in next(one.remedy for one in reading.findings if one.code == "no_threshold")
    assert codes(read(without_ranks(nccl(SLOW, hosts=hosts), missing), nodes=4, gpus=32)) == ["below_threshold"]


def test_split_groups_have_no_default_and_are_no_peers_of_whole_runs(read):
    whole = nccl(SLOW, hosts=("a1", "a2"))
    rails = in_groups(whole, lambda rank: rank % 8)
    assert codes(read(whole)) == codes(read(rails, thresholds={"min_busbw_gbs": 48})) == ["below_threshold"]
    assert (read(rails).verdict, read(rails).runs[0].groups) == ("passed", 8)
    assert codes(read(nccl(hosts=("a1", "a2")) * 3 + rails)) == []
    assert codes(read(in_groups(whole, lambda rank: rank))) == ["setup_error"]
