import json

import pytest

from gpuledger.api.certification_logs import read_log
from tests.certification.sample_logs import codes, dcgm_json, dcgm_table, nccl, write

PERSISTENCE = {"warning": "Persistence Mode: Persistence mode for GPU 1 is disabled.", "error_severity": 5}
REMAP = {"warning": "Page Retirement/Row Remap: GPU 1 had uncorrectable errors.", "error_severity": 2}
NO_ENGINE = json.dumps({"DCGM Diagnostic": {"runtime_error": "Error: Diagnostic could not be run", "version": "4"}})


@pytest.fixture
def read(tmp_path):
    return lambda lines, **given: read_log(write(tmp_path / "log", lines), **given)


@pytest.mark.parametrize(
    ("lines", "verdict", "reasons"),
    [
        (dcgm_json(), "passed", []),
        (dcgm_json(memory="Fail"), "failed", ["diag_failed"]),
        (dcgm_json(REMAP, software="Fail"), "failed", ["diag_failed"]),
        (dcgm_json(software="Fail"), "failed", ["diag_failed"]),
        (dcgm_json(PERSISTENCE, software="Fail"), "inconclusive", ["node_setting"]),
        (dcgm_json(PERSISTENCE, software="Fail", memory="Fail"), "failed", ["diag_failed", "node_setting"]),
        (dcgm_json(memory="Skip"), "inconclusive", ["no_measurement"]),
        (dcgm_json(pcie="Skip"), "passed", []),
        (dcgm_json(pcie="Not Run"), "inconclusive", ["no_measurement"]),
        (dcgm_json(pcie="Perhaps"), "inconclusive", ["no_measurement"]),
        (dcgm_json()[:-5], "inconclusive", ["truncated"]),
        (dcgm_json()[:-5] + dcgm_json(), "inconclusive", ["truncated"]),
        (['{"DCGM Diagnostic": {"test_categories": [3]}}'], "inconclusive", ["truncated"]),
        (['{"DCGM Diagnostic": {"test_categories": []}}'], "inconclusive", ["no_measurement"]),
        ([NO_ENGINE], "inconclusive", ["setup_error"]),
        (["Error: Unable to complete diagnostic for group 2. Return: (-3)"], "inconclusive", ["setup_error"]),
        (dcgm_table("Hardware", ("GPU Memory", "Pass - All")), "passed", []),
        (dcgm_table("Hardware", ("GPU Memory", "Pass - All"))[:-1], "inconclusive", ["truncated"]),
    ],
)
def test_verdicts(read, lines, verdict, reasons):
    reading = read(lines)
    assert (reading.kind, reading.verdict, codes(reading)) == ("diag", verdict, reasons)


def test_a_warning_fails_on_request(read):
    lines = dcgm_json(memory="Warn")
    assert (read(lines).verdict, [finding.code for finding in read(lines).findings]) == ("passed", ["diag_warning"])
    assert codes(read(lines, thresholds={"fail_on_warning": True})) == ["diag_failed"]


def test_json_from_two_hosts_among_other_lines(read):
    first, second = ([f"n{n}: {line}" for line in dcgm_json(memory=status)] for n, status in ((1, "Pass"), (2, "Fail")))
    lines = [line for both in zip(first, second, strict=True) for line in both]
    lines.insert(9, "n1: [warning] a line from {somewhere} else")
    reading = read([f"2026-03-01T12:00:00Z {line}" for line in ["starting", *lines]])
    assert [reason.message for reason in reading.reasons] == ["DCGM's test memory failed on n2, GPU1."]
    assert len(reading.tests) == 4


def test_json_of_iterations_and_of_dcgm_3(read):
    result = {"gpu_ids": "0,3", "status": "Fail", "warnings": "Too hot"}
    old = {"DCGM GPU Diagnostic": {"test_categories": [{"tests": [{"name": "Stress", "results": [result]}]}]}}
    tests = read([json.dumps({"iterations": [json.loads("".join(dcgm_json())), old]})]).tests
    assert (len(tests), tests[-1].devices, tests[-1].messages) == (3, ["GPU0", "GPU3"], ["Too hot"])


def test_the_table_of_dcgm_3(read):
    rows = [("GPU Memory", "Pass - GPUs: 0, 1"), ("", "Fail - GPU: 2"), ("Warning", "x" * 44 + " t"), ("", "oo hot")]
    (test,) = read(dcgm_table("Metadata", ("DCGM Version", "3.3.5"), "Hardware", *rows)).tests
    assert (test.status, test.devices, test.messages) == ("fail", ["GPU2"], ["x" * 44 + " too hot"])


def test_the_table_of_dcgm_4(read):
    software = [
        ("software", "Fail"),
        ("", "GPU0: Pass"),
        ("", "GPU1: Fail"),
        ("Warning: GPU1", "Persistence Mode: off"),
    ]
    reading = read(dcgm_table("Deployment", *software, "Hardware", *results_by_gpu("memory", "Pass", "Pass")))
    assert [(test.name, test.status, test.devices) for test in reading.tests] == [
        ("software", "fail", ["GPU1"]),
        ("memory", "pass", []),
    ]
    assert codes(reading) == ["node_setting"]


def test_a_script_that_runs_two_kinds_must_pass_both(read):
    assert codes(read(dcgm_json(memory="Fail") + nccl())) == ["diag_failed"]


def results_by_gpu(name, *statuses):
    return [(name, "Pass"), *(("", f"GPU{gpu}: {status}") for gpu, status in enumerate(statuses))]


@pytest.mark.parametrize(
    ("rows", "untested"),
    [
        ([*results_by_gpu("memory", "Pass", "Skip"), *results_by_gpu("pcie", "Pass", "Skip")], True),
        (results_by_gpu("memory", "Pass"), True),
        ([("GPU Memory", "Pass - GPUs: 0"), ("", "Skip - GPU: 1")], True),
        ([*results_by_gpu("memory", "Pass", "Skip"), *results_by_gpu("pcie", "Pass", "Pass")], False),
        ([*results_by_gpu("memory", "Pass", "Skip"), ("PCIe", "Pass - All")], False),
        ([*results_by_gpu("memory", "Pass", "Pass"), ("", "CPU0: Skip")], False),
    ],
)
def test_each_gpu_needs_a_test_of_its_hardware(read, rows, untested):
    reading = read(dcgm_table("Deployment", *results_by_gpu("software", "Pass", "Pass"), "Hardware", *rows))
    said = ["DCGM ran no test of the hardware on GPU1."] if untested else []
    assert [reason.message for reason in reading.reasons] == said


def test_a_gpu_that_the_json_skips_is_untested_on_its_own_node(read):
    report = json.loads("".join(dcgm_json()))
    report["DCGM Diagnostic"]["test_categories"][1]["tests"][0]["results"][1]["status"] = "Skip"
    skipped = json.dumps(report, indent="\t").splitlines()
    reading = read([f"a1: {line}" for line in dcgm_json()] + [f"a2: {line}" for line in skipped])
    assert reading.verdict == "inconclusive" and "GPU1 of a2" in reading.reasons[0].message
