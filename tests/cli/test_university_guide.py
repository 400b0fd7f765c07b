"""The university guide's files and commands work as they are shown, and give the figures that it shows."""

import re
import shlex
from pathlib import Path

from typer.testing import CliRunner

from gpuledger.cli import app
from tests.scenario import DAY, stop_clock, unix

PAGE = (Path(__file__).parents[2] / "docs/guide/university.md").read_text()
FILES = {"csv": "teams.csv", "toml": "gpuledger.toml", "text": "november.psv"}


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)


def has_in_order(line, words):
    """The page leaves out some columns, so other words may come between."""
    remaining = iter(line.split())
    return all(word in remaining for word in words)


def test_the_guide(tmp_path, monkeypatch):
    stop_clock(unix(31 * DAY))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GPULEDGER_LEDGER", str(tmp_path / "ledger"))
    for language, name in FILES.items():
        (tmp_path / name).write_text(blocks(language)[0])
    steps = [step.splitlines() for step in "".join(blocks("console")).split("$ gpuledger ")[1:]]
    steps += [[command] for command in re.findall(r"`gpuledger ((?:statement|token) [^`]*)`", PAGE)]
    assert len(steps) >= 10
    for command, *shown in steps:
        done = CliRunner().invoke(app, shlex.split(command), catch_exceptions=False)
        assert done.exit_code == 0, (command, done.output)
        printed = done.output.splitlines()
        missing = [row for row in shown if not any(has_in_order(line, row.split()) for line in printed)]
        assert missing == [], done.output
