"""The script that pushes the image and the chart. Docker and `helm push` are stand-ins that note their arguments."""

import os
import subprocess
from pathlib import Path

import pytest
import yaml

import gpuledger
from tests.testbed.kubernetes import helm_alone, program

ROOT = Path(__file__).parents[2]
REGISTRY = "registry.example.org:5000/platform"


@pytest.fixture
def publish(tmp_path):
    stand_ins = {
        "docker": 'echo "docker $*" >>calls; [ "$1" != "$FAILING" ]',
        "helm": f'[ "$1" = push ] || exec {program("helm")} "$@"; cp "$2" chart.tgz; echo "helm push $3" >>calls',
    }
    for name, text in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)

    def run(*arguments, **variables):
        environment = {"PATH": f"{tmp_path}:{os.defpath}", "HOME": str(tmp_path), **variables}
        (tmp_path / "calls").touch()
        command = [ROOT / "deploy/publish", *arguments]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        return done, (tmp_path / "calls").read_text().splitlines()

    return run


@pytest.mark.parametrize(("flags", "tag"), [((), gpuledger.__version__), (("--tag", "2027"), "2027")])
def test_the_pushed_chart_names_the_pushed_image(publish, tmp_path, flags, tag):
    done, calls = publish(*flags, f"oci://{REGISTRY}/", "--", "--platform=linux/arm64")
    image = f"{REGISTRY}/gpuledger:{tag}"
    assert done.returncode == 0 and calls == [
        f"docker build --file {ROOT}/deploy/Dockerfile --tag {image} --platform=linux/arm64 {ROOT}",
        f"docker push {image}",
        f"helm push oci://{REGISTRY}/charts",
    ]
    rendered = yaml.safe_load_all(
        helm_alone("template", tmp_path / "chart.tgz", "--set=monitoring.enabled=true").stdout
    )
    pods = [one["spec"]["template"]["spec"] for one in rendered if one["kind"] in ("Deployment", "DaemonSet")]
    assert [pod["containers"][0]["image"] for pod in pods] == [image, image]


def test_no_chart_is_pushed_without_its_image(publish):
    done, calls = publish(REGISTRY, FAILING="push")
    assert done.returncode and [call.split()[0] for call in calls] == ["docker", "docker"]


@pytest.mark.parametrize(
    ("arguments", "said"),
    [((), "Usage"), (("platform/gpus",), "registry's host"), (("--tag", "a|b", REGISTRY), "cannot be a tag")],
)
def test_wrong_arguments_push_nothing(publish, arguments, said):
    done, calls = publish(*arguments)
    assert (done.returncode, calls) == (2, []) and said in done.stderr
