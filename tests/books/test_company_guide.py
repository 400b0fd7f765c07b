"""Runs the settings and the commands of docs/guide/company.md on the month that it describes."""

import re
import shlex
from decimal import Decimal
from pathlib import Path

from typer.testing import CliRunner

import gpuledger
from gpuledger.cli import app
from tests.books.cloud import Cloud
from tests.scenario import A100, DAY, HOUR

GUIDE = (Path(__file__).parents[2] / "docs/guide/company.md").read_text()
FIRST, LAST, STEP = -DAY, 29 * DAY, HOUR // 2


def november():
    month = Cloud(STEP).machine("dgx1", FIRST, LAST + STEP, "owned", cards_from=LAST + STEP)
    for card, holder in enumerate(["vision/train"] * 4 + ["nlp/tune"] * 2 + [None] * 2):
        watts, util = (500, 90) if holder else (100, 0)
        power = lambda at, watts=watts: watts + (10 if at % HOUR else -10)  # noqa: E731
        month.gpu(card, FIRST, LAST, holder, node="dgx1", util=util, power=power)
    month.job("vision/train", FIRST, LAST, 4, "dgx1").job("nlp/tune", FIRST, LAST, 2, "dgx1")
    month.machine("ip-1", DAY, 2 * DAY, "on-demand", model=A100).job("nlp/eval", DAY, DAY + 10 * HOUR, 1, "ip-1")
    month.machine("ip-2", 0, 10 * HOUR, "spot", model=A100).job("search/index", 0, 10 * HOUR, 6, "ip-2")
    return month


def test_the_commands_give_the_guides_figures(books, monkeypatch):
    (settings,) = re.findall(r"```toml\n(.*?)```", GUIDE, re.DOTALL)
    books.config = books.folder / "gpuledger.toml"
    books.configure("").ingest(november()).configure(settings)
    monkeypatch.chdir(books.folder)
    monkeypatch.setenv("GPULEDGER_LEDGER", str(books.path))
    monkeypatch.delenv("GPULEDGER_CONFIG", raising=False)
    for section in GUIDE.split("\n## ")[1:]:
        output = ""
        for command in re.findall(r"^gpuledger (.*)", section, re.MULTILINE):
            result = CliRunner().invoke(app, shlex.split(command))
            assert result.exit_code == 0, result.output
            output += result.output
        assert [one for one in re.findall(r"\$[\d,]+\.\d+|\d+%|1,152", section) if one not in output] == [], output

    statement = books.ledger.statement("2026-11")
    rows = re.findall(r"^\| `(\S+)` \| (Owned|Spot|On-demand) \|.* \$(\S+) \|$", GUIDE, re.MULTILINE)
    assert sorted((line.team, line.rate_name, f"{line.amount:,}") for line in statement.lines) == sorted(rows)
    assert (statement.status, statement.total) == ("closed", Decimal("7972.48"))
    assert books.ledger.rates(gpuledger.Period(month="2026-11")).totals["cost"] == statement.total
