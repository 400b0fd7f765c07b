import json
import re
from pathlib import Path

import pytest

from gpuledger import InputError, Ledger
from gpuledger.api.certification_logs import read_log
from gpuledger.certification.job_layout import Layout
from gpuledger.certification.launchers.protocol import Node
from gpuledger.certification.plan import Category, Plan, Target
from gpuledger.certification.plan_file import read_plan
from gpuledger.certification.record import record_of
from gpuledger.certification.selection import select
from gpuledger.certification.state import NodeVerdict, Workflow, new_run
from gpuledger.certification.verdicts.judging import judge
from gpuledger.model.results.measurements import Measurements
from gpuledger.model.settings.inventory import Inventory
from gpuledger.model.settings.schema import Settings
from tests.certification.sample_logs import nccl, write

TRUE = {"use": "command", "command": ["true"]}
EIGHT = {"gpus_per_node": 8}


@pytest.mark.parametrize(
    ("category", "top", "said"),
    [
        ({"use": "nccl-allreduce"}, {}, "Did you mean 'nccl-all-reduce'"),
        ({"use": "nccl-all-reduce", "thresholds": {"bus_bandwith": 3}}, {"target": EIGHT}, "bus_bandwith"),
        ({"use": "nccl-all-reduce", "values": {"larges": "1G"}}, {}, "Did you mean 'largest'"),
        ({"use": "nccl-all-reduce"}, {}, "Set target.gpus_per_node"),
        ({"use": "nccl-all-reduce"}, {"target": EIGHT, "nodes": ["a;b"]}, "mpirun cannot take"),
        ({"use": "training"}, {}, "values.script is missing"),
        ({"use": "command"}, {}, "command is missing"),
        (TRUE | {"iteration": 2}, {}, "Did you mean 'iterations'"),
        (TRUE | {"iterations": 0}, {}, "iterations is wrong"),
        (TRUE | {"scale": "big"}, {}, "Use one of full, rack, node, diagnose"),
        (TRUE | {"scale": "rack"}, {"target": {"racks": {"a": "n[1-2]"}}}, "No rack is known for n3"),
        (TRUE | {"scale": "diagnose"}, {"nodes": "n[1-2]"}, "It takes 3 nodes"),
        (TRUE | {"name": "../up"}, {}, "name is wrong"),
        (TRUE | {"timeout": "soon"}, {}, "not a duration"),
        (TRUE | {"thresholds": {"x": 1}}, {}, "log is missing"),
        (TRUE | {"max_restarts": 1}, {}, 'log must be "training"'),
        (TRUE | {"env": {"A B": "c"}}, {}, "env is wrong"),
        (TRUE | {"command": ["echo", "{leeder}"]}, {}, "Did you mean 'leader'"),
        (TRUE | {"command": ["echo", "-H={nodes}"]}, {}, "Let it stand alone"),
        (TRUE | {"command": ["echo", "a\0"]}, {}, "NUL"),
        (TRUE | {"command": ["/bin/bash", "-e", "-lc", "ping {leader}"]}, {}, "into a shell's script"),
        (TRUE, {"launcher": {"kind": "kubernetes"}, "deadline": "0s"}, "(?s)deadline is zero.*image is missing"),
        (TRUE, {"nodes": ["-oProxyCommand=x"]}, "starts with no dash"),
        (TRUE, {"nodes": "n[3-1]"}, "rising ranges"),
        (TRUE, {"nodes": "n[1-30000]"}, "the limit is 20,000"),
        (TRUE, {"nodes": None}, "names no node"),
        (TRUE, {"target": {"gpu_model": "*H100*"}}, "No node matches"),
        (TRUE, {"target": {"labels": {"a": "b"}}}, "Plain hosts have no labels"),
        (TRUE, {"health": {"command": ["check"]}}, "needs {node}"),
        (TRUE, {"catalogs": ["gone.toml"]}, "Cannot read .*gone.toml"),
    ],
)
def test_an_error_anywhere_is_reported_before_anything_runs(bench, category, top, said):
    with pytest.raises(InputError, match=said):
        bench.run(bench.burn("first"), category, **top)
    assert not bench.calls and not bench.ledger.path.exists()


@pytest.mark.parametrize("content", [b"", b"name = ", b"\xff\xfe", b"category = 3", b"[[category]]\nuse = 3"])
def test_a_file_that_is_no_plan_is_refused(tmp_path, content):
    (tmp_path / "plan.toml").write_bytes(content)
    with pytest.raises(InputError, match=r"plan\.toml"):
        read_plan(tmp_path / "plan.toml")


def test_a_category_wins_over_the_defaults_and_those_over_a_users_catalog(bench):
    catalog = '[gemm]\ncommand = ["gemm", "{size}", "{kind}", "${HOME}", "{{size}}"]\nscale = "node"\ntimeout = "1m"\n'
    (bench.folder / "ours.toml").write_text(catalog + 'values = { size = 1, kind = "{size}" }\n')
    categories = {"use": "gemm"}, {"use": "gemm", "values": {"size": 9}, "timeout": "3m"}
    plan = bench.plan(*categories, nodes="n1", catalogs=["ours.toml"], defaults={"timeout": "2m"})
    assert [one.timeout for one in read_plan(plan).categories] == ["2m", "3m"]
    assert [(job.name, job.command) for job in bench.ledger.preview_certification(plan).jobs] == [
        ("plan-gemm-job", ["gemm", "1", "{size}", "${HOME}", "{size}"]),
        ("plan-gemm-2-job", ["gemm", "9", "{size}", "${HOME}", "{size}"]),
    ]


def test_defaults_that_a_category_has_no_use_for_are_no_error(bench):
    defaults = {"nodes_per_job": 2, "values": {"largest": "1G"}}
    plan = bench.plan({"use": "dcgm-diag"}, {"use": "nccl-alltoall"}, defaults=defaults)
    assert [(one.nodes_per_job, one.values.get("largest")) for one in read_plan(plan).categories] == [
        (None, None),
        (2, "1G"),
    ]


def test_the_plans_in_the_manual_are_valid(tmp_path):
    plans = re.findall(
        r"```toml plan\n(.*?)```", (Path(__file__).parents[2] / "docs/guide/certification.md").read_text(), re.DOTALL
    )
    assert len(plans) == 3
    for plan in plans:
        (tmp_path / "plan.toml").write_text(plan)
        assert read_plan(tmp_path / "plan.toml").categories


def test_a_dry_run_shows_every_test_of_the_catalog_and_writes_nothing(bench, run):
    uses = ["nccl-all-reduce", "nccl-all-gather", "nccl-alltoall", "nccl-loopback", "nccl-loopback-nvswitch"]
    training = {"use": "training", "values": {"script": "pretrain_gpt.py", "checkpoints": "/scratch"}}
    plan = bench.plan(*({"use": use} for use in uses), {"use": "dcgm-diag"}, training, nodes="n[1-2]", target=EIGHT)
    printed = run("certify", "run", plan, "--dry-run", "--ledger", bench.ledger.path, "--format", "json").stdout
    jobs = json.loads(printed)["jobs"]
    assert [len(job["nodes"]) for job in jobs] == [2, 2, 2, 1, 1, 1, 1, 1, 1, 2]
    assert jobs[0]["command"][:5] == ["mpirun", "-np", "16", "-H", "n1:8,n2:8"]
    assert {"--nnodes=2", "--nproc-per-node=8", "--rdzv-endpoint=n1:29500"} < set(jobs[-1]["command"])
    assert not bench.ledger.path.exists()


def test_plain_hosts_come_from_the_inventory_with_their_racks(bench):
    entry = '[[inventory]]\nnodes = "{}"\ngpu_model = "{}"\ngpus_per_node = 8\nrack = "{}"\n'
    entries = ("g[1-2]", "H100", "a"), ("g[3-5]", "H100", "b"), ("old1", "A100", "b")
    (config := bench.folder / "settings.toml").write_text("".join(entry.format(*one) for one in entries))
    plan = bench.plan(TRUE | {"scale": "rack"}, nodes=None, target={"gpu_model": "h1*"})
    preview = Ledger(bench.ledger.path, config=config).preview_certification(plan)
    assert [job.nodes for job in preview.jobs] == [["g3", "g4", "g5"], ["g1", "g2"]]


def test_nodes_that_are_left_out_are_listed_with_why():
    def node(name, model="H100", gpus=8, **more):
        return Node(name=name, gpu_model=model, gpus=gpus, labels={"clique": name[0]}, **more)

    fleet = [node("a1"), node("a2"), node("b1"), node("cpu", None, 0), node("lost", gpus=7), node("old", "A100")]
    fleet += [node("repaired", problems=["cordoned"]), node("bare", gpus=0)]
    inventory = Inventory(Settings(), "default", None)
    found = select(Target(max_nodes=2, topology_key="clique"), fleet, inventory)
    assert [(one.name, one.rack) for one in found.nodes] == [("a1", "a"), ("a2", "a")]
    assert found.excluded == {
        "b1": "over max_nodes = 2",
        "bare": "it has only 0 GPUs",
        "lost": "it has 7 of H100, and most have 8 of H100",
        "old": "it has 8 of A100, and most have 8 of H100",
        "repaired": "it is cordoned",
    }
    assert len(select(Target(nodes="repaired", cordoned=True), fleet, inventory).nodes) == 1
    with pytest.raises(InputError, match="it is cordoned"):
        select(Target(nodes="repaired"), fleet, inventory)
    with pytest.raises(InputError, match="a3, which the scheduler does not list"):
        select(Target(nodes="a[1-3]"), fleet, inventory)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('name = 5\n[launcher]\nknd = "local"', ["name is wrong", "launcher.knd is not a key"]),
        ('name = "a b"\ndeadline = "soon"', ["name is wrong", "deadline: "]),
        ('catalogs = ["gone.toml"]\ndeadline = "0s"', ["gone.toml", "deadline is zero"]),
        ('[[category]]\nuse = "comand"\niteration = 2', ["not in the catalog", "iteration is not a key"]),
        ('[[category]]\nuse = "command"\ntimeout = "soon"', ["command is missing", "timeout: "]),
    ],
)
def test_one_error_hides_no_other(tmp_path, text, said):
    (path := tmp_path / "plan.toml").write_text(text)
    with pytest.raises(InputError) as raised:
        read_plan(path)
    assert [words for words in said if words not in str(raised.value)] == []


@pytest.mark.parametrize(
    ("target", "missed"),
    [
        (Target(nodes="a[1-5]"), ["a3", "a4", "a5"]),
        (Target(nodes="a[1-5]", gpu_model="H100"), ["a3", "a4", "a5"]),
        (Target(racks={"a": "a[1-5]"}), ["a3", "a4", "a5"]),
        (Target(nodes="a[1-3]", max_nodes=3), ["a3"]),
        (Target(nodes="a[1-5]", max_nodes=1), []),
        (Target(nodes="a[1-2]"), []),
        (Target(), []),
    ],
)
def test_a_run_cannot_pass_without_a_node_that_its_plan_names(target, missed):
    fleet = [Node(name=f"a{number}", gpu_model="H100", gpus=8) for number in (1, 2)]
    fleet += [Node(name="a3", gpu_model="H100", gpus=8, problems=["down"]), Node(name="a4", gpu_model="H100", gpus=7)]
    selection = select(target, [*fleet, Node(name="a5", gpus=0)], Inventory(Settings(), "default", None))
    run = new_run("id", Plan(name="p", categories=[Category(use="u", name="n", command=["true"])]), selection, 1)
    run.ended_ms = 2
    verdicts = {node.name: NodeVerdict("passed") for node in selection.nodes}
    run.workflows = [Workflow(status="passed", ended_ms=2, verdicts=verdicts)]
    record = record_of(run, 2)
    assert (sorted(selection.missed), record.status) == (missed, "inconclusive" if missed else "passed")
    assert ("nodes_not_tested" in [finding.code for finding in record.findings]) == bool(missed)
    assert {node.verdict for node in record.nodes} == {"passed"}


@pytest.mark.parametrize(("ranks", "passing"), [("gpu", [(2, 8)]), ("node", [(2, 8), (2, 1)]), ("once", None)])
def test_a_run_must_be_as_large_as_its_job(tmp_path, ranks, passing):
    category = Category(use="u", name="n", command=["true"], ranks=ranks, log="nccl")
    layout = Layout(Plan(name="p"), category, [Node(name=name, gpus=8) for name in ("a1", "a2")])
    subject, shapes = layout.subject(layout.iteration(1)[0]), [(2, 8), (2, 1), (1, 8)]
    for hosts, gpus in shapes:
        [run] = read_log(write(tmp_path / "log", nccl(hosts=("a1", "a2")[:hosts], gpus=gpus))).runs
        verdict = "passed" if (hosts, gpus) in (passing or shapes) else "inconclusive"
        assert judge(subject, Measurements(bandwidth=run), {}).verdict == verdict
