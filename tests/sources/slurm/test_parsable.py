"""However parsable output was saved, it gives the same runs or a message."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuledger.core.errors import SourceError
from gpuledger.sources.slurm import saved
from tests.sources.slurm.sacct import JOB, RUNNING, WAITING, output, read

ROWS = ({}, {"JobID": "1.batch"}, RUNNING, WAITING)
CLEAN = output(*ROWS)
CLEAN_PAIR = read(output({}, {})).runs
HEADER, BODY = CLEAN.split("\n", 1)
FORMS = {
    "-p": CLEAN.replace("\n", "|\n"),
    "reversed": output(*ROWS, columns=[*JOB][::-1]),
    "repeated column": output(*ROWS, columns=[*JOB, "End", "JobID"]),
    "lower case": f"{HEADER.lower()}\n{BODY}",
    "upper case": f"{HEADER.upper()}\n{BODY}",
    **{f"delimiter {one!r}": output(*ROWS, delimiter=one) for one in (";", "\t", ",", "|#", " | ", "\x1f", "¦", "@@@")},
    "quoted": '"' + CLEAN.replace("|", '","').replace("\n", '"\n"')[:-1],
    "BOM": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 big-endian": f"\ufeff{CLEAN}".encode("utf-16-be"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "blank lines": "\n" + CLEAN.replace("\n", "\n\n") + "|" * 10 + "\n",
    "prompt": f"[ada@login ~]$ sacct -P -o JobID,State,Start,End | tee jobs\n{CLEAN}",
    "warning": f"{CLEAN}sacct: warning: something\n",
    "two runs": f"{output(*ROWS[:2])}$ sacct -P\n"
    + output({**RUNNING, "JobID": "3"}, {**WAITING, "JobID": "4"}, columns=sorted(JOB), delimiter=";"),
    "invalid UTF-8": output({"Comment": "@@"}, *ROWS[1:]).encode().replace(b"@@", b"\xff\xc3"),
    "no last newline": output(*ROWS, columns=[*JOB, "Comment"])[:-1],
}


@pytest.mark.parametrize("block_bytes", [2**20, 202])
@pytest.mark.parametrize("form", FORMS)
def test_forms(form, block_bytes, monkeypatch):
    expected = read(CLEAN).runs
    monkeypatch.setattr(saved, "_BLOCK_BYTES", block_bytes)
    found = read(FORMS[form])
    assert (found.runs, found.codes, len(expected)) == (expected, [], 3)


@settings(max_examples=60)
@given(
    names=st.lists(st.text('a|\n é"', max_size=5), min_size=3, max_size=3),
    columns=st.permutations([*JOB]),
    block_bytes=st.integers(150, 600),
)
def test_no_name_loses_a_job(names, columns, block_bytes):
    expected = read(output({}, {}, {})).runs
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(saved, "_BLOCK_BYTES", block_bytes)
        found = read(output(*({"JobName": name} for name in names), columns=columns)).runs
    assert [run | {"job_name": "train"} for run in found] == expected
    # At the edge of a row, a line of a name cannot be told from a stray line.
    if "JobName" not in (columns[0], columns[-1]):
        assert [run["job_name"].strip() for run in found] == [name.replace("\n", " ").strip() for name in names]


def test_several_columns_of_text():
    script = "sbatch --wrap 'a || b\nc | d | e | f | g | h | i | j | k | l | m | n | o\n\n'"
    text = output(
        {"JobName": "a|b", "SubmitLine": script, "WorkDir": "/x|y"}, {}, columns=["SubmitLine", *JOB, "WorkDir"]
    )
    assert read(text).runs == [run | {"job_name": name} for run, name in zip(CLEAN_PAIR, ["a|b", "train"], strict=True)]


@pytest.mark.parametrize("names", [["JobName", "WCKey"], ["WCKey", "JobName"]])
def test_a_delimiter_between_two_names_is_not_given_to_the_wckey(names):
    found = read(output({"JobName": "a|b", "WCKey": "*grant"}, columns=["JobID", *names, "Start", "End"]))
    assert (found.column("job_name"), found.column("wckey")) == (["a|b"], ["grant"])


def test_a_name_is_made_safe_to_show():
    found = read(output({"JobName": "a\x1b[2Jé"}, {"JobName": "x" * 300}, {}))
    assert found.column("job_name") == ["a [2Jé", "x" * 256, "train"]


@pytest.mark.parametrize("block_bytes", range(150, 300, 30))
def test_a_name_that_makes_its_first_line_look_whole(monkeypatch, block_bytes):
    monkeypatch.setattr(saved, "_BLOCK_BYTES", block_bytes)
    columns = ["JobID", "Start", "End", "JobName", "Account"]
    assert read(output({}, {"JobName": "a|b\nc"}, {}, columns=columns)).column("account") == ["nlp"] * 3


def test_other_rows_settle_which_name_has_the_delimiter():
    columns = ["JobID", "JobName", "Account", "Comment", "Start", "End"]
    broken = {"JobName": "a|b", "Comment": "c"}
    assert read(output(broken, {}, columns=columns)).column("account") == ["nlp", "nlp"]
    with pytest.raises(SourceError, match=r"line 2: .* reads in two ways"):
        read(output(broken, columns=columns))


@pytest.mark.parametrize("columns", [[*JOB], [*JOB][::-1], sorted(JOB, key="JobName".__eq__)])
def test_a_truncated_last_row_is_refused(columns):
    text = output({}, {}, columns=columns)
    for length in range(text.rindex("\n", 0, -1) + 2, text.rindex("|")):
        with pytest.raises(SourceError, match="line 3: the row is cut short"):
            read(text[:length])


@pytest.mark.parametrize("lost", range(len(JOB)))
@pytest.mark.parametrize("columns", [[*JOB], [*JOB][::-1], sorted(JOB, key="JobName".__eq__)])
def test_a_row_that_lacks_a_field_is_never_taken_for_part_of_a_name(columns, lost):
    lines = output({}, {}, {}, columns=columns).split("\n")
    lines[2] = "|".join(value for index, value in enumerate(lines[2].split("|")) if index != lost)
    found = read("\n".join(lines), skip_bad_rows=True)
    assert (found.column("job"), found.codes) == (["1", "3"], ["bad_row"])


def test_a_last_value_that_may_be_cut_short():
    with pytest.raises(SourceError, match="line 2: the row is cut short"):
        read(output({"AllocTRES": "billing=1,gres/gpu=16,node=2"}).removesuffix("6,node=2\n"))
    assert read(output({})[:-1]).runs == read(output({})).runs


@pytest.mark.parametrize("last", ["AllocTRES", "ElapsedRaw", "NodeList", "Account", "State", "End"])
def test_no_cut_in_the_last_value_changes_a_run_in_silence(last):
    text = output({"AllocTRES": "cpu=4,gres/gpu=16"}, columns=sorted(JOB, key=last.__eq__))
    for length in range(text.rindex("|") + 1, len(text) - 1):
        with pytest.raises(SourceError, match="line 2: the row is cut short"):
            read(text[:length])


@pytest.mark.parametrize("encoding", ["latin-1", "utf-8", "utf-16-le"])
def test_accounts_that_differ_in_one_letter_stay_two(encoding):
    text = output({"Account": "bär"}, {"Account": "bür"})
    assert read(text.encode(encoding)).column("account") == ["bär", "bür"]


def test_bytes_that_are_no_text_stay_apart_late_in_a_large_file(monkeypatch):
    monkeypatch.setattr(saved, "_BLOCK_BYTES", 200)
    text = output({}, {"Account": "bär"}, {"Account": "bür"})
    assert len(set(read(text.encode("latin-1")).column("account"))) == 3


def test_a_short_row_takes_no_neighbour_with_it(monkeypatch):
    monkeypatch.setattr(saved, "_BLOCK_BYTES", 300)
    lines = output({"JobName": "two\nlines"}, {}, {"JobName": "two\nmore"}, {}).split("\n")
    lines[3] = lines[3][:30]
    found = read("\n".join(lines), skip_bad_rows=True)
    assert found.column("job") == ["1", "3", "4"]
    assert [finding.subject for finding in found.notes.findings] == ["jobs.psv, line 4"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("JobID      State  AllocTRES \n------- -------- ---------- \n1       RUNNING billing=1+ \n", "--parsable2"),
        (output({}, without=["Start"]), "no column Start"),
        (output({}, without=["End", "ElapsedRaw"]), "no column End or Elapsed"),
        (CLEAN + "sacct: error: Problem talking to the database\n", "line 6: sacct failed"),
        (CLEAN + "some other text\n", "line 6: the row is cut short"),
        (output({"JobName": "x" * 2**20}), "over 1 MiB"),
        (CLEAN.encode("utf-16")[:-1], "truncated"),
        (output({}, {}).partition("\n")[2], "--noheader"),
        (output({"JobID": "101.0"}, {"JobID": "102_1"}), "ids such as 101.0"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_refusals(text, message):
    with pytest.raises(SourceError, match=message):
        read(text)


@pytest.mark.parametrize(
    "head",
    [
        b"",
        b'{"status":"success","data":{"resultType":"matrix","result":[{"metric":{"jobs":"1","slurm":"x"}}]}}',
        b'# HELP a JobID,State\n# TYPE a gauge\na{jobid="1",state="x",user="y"} 1 1700000000000\n',
        b"job,team,gpus,start,end\n1,nlp,8,2026-03-02,2026-03-03\n",
        b"JobID|Account|GPUs|Start|End\n",
        b"JobID,Dept,Cards,Start,End\n",
        b"PK\x03\x04\xff\xfe",
    ],
)
def test_other_formats_are_not_recognised(head):
    assert not saved.recognises(head)
