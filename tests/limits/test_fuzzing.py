"""A short, seeded run of the fuzzer; and what it and others once found, each with its right answer."""

import json
import unicodedata

import pytest

import gpuledger
from gpuledger.core import hostlist
from gpuledger.core.errors import InputError, SourceError
from gpuledger.setup.load import read_settings
from gpuledger.sources.tables.teams import read_team_table
from tests.limits import fuzzing
from tests.limits.inputs import AT_MS
from tests.limits.oracles import runs_in, samples_in
from tests.scenario import HOUR, Recording, period
from tests.sources.slurm.sacct import output


@pytest.mark.parametrize("name", fuzzing.TARGETS_BY_NAME)
def test_valid_input_is_read_and_mutated_input_is_read_or_refused(name):
    for content in fuzzing.TARGETS_BY_NAME[name].valid:
        fuzzing.TARGETS_BY_NAME[name].read(content.encode())
    assert list(fuzzing.failures(name, rounds=60)) == []


def test_the_fuzzer_notices_a_wrong_number(monkeypatch):
    monkeypatch.setattr("gpuledger.sources.tables.job_values.number_in", lambda *_: 1.0)
    assert any("AssertionError" in failure for failure, _ in fuzzing.failures("table", rounds=60))


def reply(samples):
    return '{"status":"success","data":{"resultType":"matrix","result":[{"metric":{"__name__":"a"},%s}]}}' % samples  # noqa: UP031


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (reply('"values":[[1772445600,"1 5"]]'), "has (a sample|samples) that (is|are) not"),
        (reply('"values":[1772445600,"15"]'), "has (a sample|samples) that (is|are) not"),
        (reply('"value":15'), "has (a sample|samples) that (is|are) not"),
        (f'a{{x="1"}} 1 # {{5 {AT_MS}\n', "line 1, has more than a value and a time"),
        (f'a{{pod="one",pod="other"}} 1 {AT_MS}\n', "two values for the label 'pod'"),
    ],
)
def test_samples_that_were_once_misread_in_silence(content, said):
    with pytest.raises(SourceError, match=said):
        samples_in(content.encode())


def test_blanks_around_numbers_and_a_label_repeated_alike_are_still_read():
    spaced = json.dumps(json.loads(reply('"values":[[1772445600,"15"]]')), indent=2)
    assert list(samples_in(spaced.encode()).values()) == [15]
    assert list(samples_in(f'a{{pod="one",pod="one"}} 15 {AT_MS}\n'.encode()).values()) == [15]


def test_two_counts_of_one_gres():
    with pytest.raises(SourceError, match="two counts for gres/gpu"):
        runs_in(output({"AllocTRES": "gres/gpu=4,gres/gpu=8"}).encode())


@pytest.mark.parametrize(
    ("labels", "gpu_hours"),
    [
        ({"hpc_job": "9" * 5000}, 1),
        ({"holder": "a/b", "GPU_I_ID": "1", "GPU_I_PROFILE": "1" * 200_000}, 1 / 7),
        ({"holder": "a/b", "GPU_I_ID": "1", "GPU_I_PROFILE": "9" * 5000 + "g.10gb"}, 1),
    ],
    ids=["job", "digits", "profile"],
)
def test_endless_numbers_in_labels(books, labels, gpu_hours):
    books.ingest(Recording().gpu("a", 0, 300, **labels))
    held = books.ledger.report(period(0, HOUR)).to_dict()["totals"]["held_gpu_hours"]
    assert held == pytest.approx(gpu_hours / 12, abs=1e-5)


def test_host_names_with_other_digits_than_ours():
    assert hostlist.compress(["n\u06631", "n\u06632"]) == "n\u0663[1-2]"


def test_the_agents_records_with_sorted_keys():
    records = fuzzing.TARGETS_BY_NAME["agent"].valid[0]
    by_jq = "".join(json.dumps(json.loads(line), sort_keys=True) + "\n" for line in records.splitlines())
    assert samples_in(by_jq.encode()) == samples_in(records.encode()) != {}


@pytest.mark.parametrize(
    "content",
    [
        fuzzing.PAIRS.replace(",", "\t").encode("utf-16"),
        (fuzzing.PAIRS.replace(",", ";").replace(".", ",") + ";;\n \n").encode("utf-8-sig"),
    ],
    ids=["tabs", "semicolons"],
)
def test_pairs_saved_by_a_spreadsheet(tmp_path, content):
    (tmp_path / "pairs.csv").write_bytes(content)
    (found,) = gpuledger.isolate_pairs(tmp_path / "pairs.csv").sets
    assert (found.pairs, found.median, found.bad_nodes) == (6, (40.5 + 400.25) / 2, ["n0"])


def test_a_decimal_comma_between_commas_is_not_cut_short(tmp_path):
    (tmp_path / "pairs.csv").write_text(fuzzing.PAIRS.replace(".", ","))
    with pytest.raises(InputError, match="line 2: it has more cells than the header"):
        gpuledger.isolate_pairs(tmp_path / "pairs.csv")


def test_a_spreadsheets_error_is_no_team():
    table = read_team_table(b"team,account\n#N/A,a\nnlp,41.0\n", "teams.csv")
    assert [(one.line, one.message) for one in table.errors] == [(2, "team '#N/A' is a spreadsheet's error.")]
    assert [(one.line, one.message) for one in table.assumptions] == [(3, "account '41.0' keeps its .0.")]


def test_an_accent_typed_in_two_ways_makes_one_team(tmp_path):
    apart = unicodedata.normalize("NFD", "Büro")
    (tmp_path / f"{apart}.csv").write_text("team,user\nBüro,ana\n", "utf-8")
    settings = f'team = [{{ csv = "{apart}.csv" }}, {{ name = "{apart}", match.user = "bo" }}]'
    (tmp_path / "gpuledger.toml").write_text(settings, "utf-8")
    assert [rule.name for rule in read_settings(tmp_path / "gpuledger.toml").team] == ["Büro", "Büro"]
