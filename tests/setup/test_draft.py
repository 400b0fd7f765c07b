import re

from msgspec.structs import replace

import gpuledger
from gpuledger.api.setup import check_settings
from gpuledger.model.settings.schema import Settings
from gpuledger.setup.load import read_settings
from tests.scenario import H100, HOUR, Recording, Sacct, job_table


def uncommented(text):
    return re.sub(r"(?m)^# ", "", text)


def test_as_written_it_sets_nothing_and_its_examples_match_the_data(books):
    pods = Recording()
    for card, namespace in enumerate(["vision", "vision-dev", "team-nlp-a", "team-nlp-b", "team-x", "other"]):
        labels = {"pod_template_hash": "1"} | ({"team": "red"} if namespace == "other" else {})
        pods.gpu(card, 0, HOUR, f"{namespace}/p{card}").pod(f"{namespace}/p{card}", 0, HOUR, labels=labels)
    books.ingest(pods, Sacct("hpc").run(1, 0, 2 * HOUR, account="physics", nodes="g1"))
    text = books.ledger.draft_settings()
    assert f'## 6.0 hours\n# [[rate]]\n# gpu_model = "{H100}"' in text
    assert "pod_template_hash" not in text
    assert read_settings(books.configure(text).config) == Settings()
    books.configure(uncommented(text))
    assert books.held() == {"vision": 2, "team-nlp": 2, "team-x": 1, "red": 1, "physics": 2}
    result = check_settings(books.config, ledger=books.path)
    assert result.ok and "zero_rate" in {finding.code for finding in result.findings}
    assert books.report().totals["cost"] == 0


def test_odd_names_stay_text(books):
    recording = (
        Recording().gpu(0, 0, HOUR, "a/p", model=r"X [*]\ncurrency = \"EUR\" \\").gpu(1, 0, HOUR, "a/q", model="X *")
    )
    books.ingest(recording).ingest(job_table("1,[a]*-1,1,0,1", "2,[a]*-2,1,0,1", "3,ab-1,1,0,1"), cluster="lab")
    text = books.ledger.draft_settings()
    assert read_settings(books.configure(text).config) == Settings()
    result = check_settings(books.configure(uncommented(text)).config, ledger=books.path)
    assert [row.gpu_hours for row in result.rows if row.section == "rate"] == [1, 1, 3]
    assert books.held() == {"[a]*": 2, "ab-1": 1, "a": 2}


def test_remembered_settings_are_carried_over_but_for_the_password(books, monkeypatch):
    monkeypatch.chdir(books.folder)
    (books.folder / "teams.csv").write_text("team,namespace,cost_centre\nvision,a,007\n")
    books.configure("""
        currency = "KWD"
        timezone = "Asia/Kolkata"
        books_start = 2026-10-05
        billing = { floor = 0.25, change = [{ from = 2027-01-01, model = "blend" }] }
        rate = [{ per_gpu_hour = 1.2345, match = { "label:a.b/c" = ["x", "y"] } }, { per_gpu_hour = 1e1 }]
        team = [{ csv = "teams.csv" }, { name = "s", match.namespace = "s", spread = { vision = 100 } }]
        budget = [{ gpu_hours = 1e12, thresholds = [] }]
        model_aliases = { "A 100" = "a100" }
        telemetry = { labels.node = "machine", metric = [{ name = "m", signal = "utilization", scale = 1e-7 }] }
        waste.business_hours = [8, 18]
        export.warehouse_url = "postgresql://me:hunter2@db/x"
        export.journal = { delimiter = "\\t", columns = [{ name = "Sum", value = "{amount}" }] }
    """)
    before = read_settings(books.config)
    books.ingest(Recording().gpu(0, 0, HOUR, "a/p").gpu(1, 0, HOUR, "b/p"))
    assert "hunter2" not in books.ledger.draft_settings()
    text = gpuledger.Ledger(books.path).draft_settings()
    teams = tuple(replace(rule, place=f"team[{number}]") for number, rule in enumerate(before.team, 1))
    expected = replace(before, team=teams, export=replace(before.export, warehouse_url=None))
    assert read_settings(books.configure(text).config) == expected
    assert check_settings(books.configure(uncommented(text)).config, ledger=books.path).ok


def test_the_command_on_an_empty_ledger_never_overwrites(run, tmp_path):
    printed, path = run("init", "--out", "-").stdout, tmp_path / "gpuledger.toml"
    assert not path.exists()
    run("init", "--config", path)
    assert path.read_text() == printed
    assert read_settings(path) == Settings()
    path.write_text(uncommented(printed))
    assert "exists" in run("init", expect=2).stderr
    assert read_settings(path).budget


def test_the_team_comes_from_the_namespace_and_the_rate_from_how_a_node_is_bought(books):
    recording = Recording().series("kube_namespace_labels", {"namespace": "a", "label_team": "red"}, 1, 0, HOUR)
    for node, how in (("n1", "SPOT"), ("n2", None)):
        recording.node("labels", 1, 0, HOUR, node, label_eks_amazonaws_com_capacity_type=how)
        recording.gpu(node, 0, HOUR, f"a/{node}", node=node)
        recording.pod(f"a/{node}", 0, HOUR, node=node, labels={"team": "somebody-else"})
    text = uncommented(books.ingest(recording).ledger.draft_settings())
    # The rate for spot nodes comes first.
    books.configure(text.replace('per_gpu_hour = "0"', 'per_gpu_hour = "2"', 1).replace('hour = "0"', 'hour = "7"'))
    assert books.held() == {"red": 2}
    books.configure(re.sub(r"\[\[pool\]\]\n.*\n.*\n", "", books.config.read_text()))
    assert books.column("cost", "node") == {"n1": "2.00", "n2": "7.00"}
