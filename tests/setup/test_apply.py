"""Settings are changed on purpose: by `apply`, or by a command that writes."""

import json
from pathlib import Path

import httpx
import pytest
from typer.testing import CliRunner

import gpuledger
from gpuledger.cli import app
from gpuledger.pipeline.maintenance.copy import catalog_checksum
from tests.books.months import errors, jobs
from tests.scenario import DAY, HOUR, Books, Recording, Sacct, period, stop_clock
from tests.web.conftest import serving

RATE, DEARER = "rate = [{ per_gpu_hour = 2 }]\n", "rate = [{ per_gpu_hour = 9 }]\n"
INVENTORY = 'inventory = [{ nodes = "s1", gpu_model = "L4", gpus_per_node = 4 }]\n'
WHAT_IFS = [DEARER, RATE + INVENTORY, RATE + 'timezone = "Asia/Kolkata"', RATE + 'telemetry.max_gap = "1h"']
READS = {
    "report": lambda ledger: ledger.report(by="team,hour"),
    "job": lambda ledger: ledger.job("slow"),
    "queue": lambda ledger: ledger.queue(),
    "waste": lambda ledger: ledger.waste(),
    "capacity": lambda ledger: ledger.capacity(),
    "compare": lambda ledger: ledger.compare(),
    "budget": lambda ledger: ledger.budget("2026-11"),
    "explain": lambda ledger: ledger.explain(team="a"),
    "statement": lambda ledger: ledger.statement("2026-11"),
    "close": lambda ledger: ledger.close("2026-11", dry_run=True),
    "reconcile": lambda ledger: ledger.reconcile(),
    "credits": lambda ledger: ledger.proposed_credits(),
    "faults": lambda ledger: ledger.faults(),
    "reliability": lambda ledger: ledger.reliability(),
    "init": lambda ledger: ledger.draft_settings(),
    "check": lambda ledger: gpuledger.check_settings(ledger._file, ledger=ledger._place),
}
WRITES = {
    "ingest": lambda ledger: ledger.ingest(ledger.ingests()[0].source),
    "close": lambda ledger: ledger.close("2026-10"),
    "credit": lambda ledger: ledger.credit("a", 1, reason="Outage"),
    "compact": lambda ledger: ledger.compact(),
    "retract": lambda ledger: ledger.retract(1),
    "rename": lambda ledger: ledger.rename_cluster("default", "other"),
    "repair": lambda ledger: ledger.verify(repair=True),
    "accept": lambda ledger: ledger.accept_code("unowned_work", until="2027-01-01", reason="Login", nodes="n1"),
    "fault credits": lambda ledger: ledger.accept_credits("all"),
}


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    """Makes the current folder one with no settings file, and the time the middle of December 2026."""
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    stop_clock(1_797_336_000)


@pytest.fixture
def site(books):
    """Team a holds 10 GPU-hours in October, at 2.00."""
    return books.configure(RATE).ingest(jobs("1 a 1 10-05 10"))


def own(books):
    return gpuledger.Ledger(books.path)


def everything_stored(books):
    with own(books)._store.read() as snapshot:
        return catalog_checksum(snapshot), set(snapshot.files.paths())


def file_with(settings, name="other.toml"):
    Path(name).write_text(settings)
    return Path(name).absolute()


@pytest.mark.parametrize("settings", WHAT_IFS)
def test_a_what_if_stores_nothing_and_answers_as_if_it_were_applied(books, settings):
    # The gap in this card's samples is billed only under a longer max_gap.
    slow = Recording().gpu(0, 0, HOUR, "a/slow", step=120).gpu(0, HOUR + 1800, 2 * HOUR, "a/slow", step=120)
    books.configure(RATE).ingest(slow, cluster="k").ingest(Sacct("s").run(1, 0, HOUR, 2, nodes="s1"))
    before, usual = everything_stored(books), READS["report"](own(books))
    what_if = books.configure(settings).ledger
    answers = {name: read(what_if) for name, read in READS.items()}
    what_if.log(), what_if.verify(deep=True), what_if.apply(dry_run=True)
    assert everything_stored(books) == before
    assert answers["report"] != usual == READS["report"](own(books))
    books.ledger.apply()
    for name, read in READS.items():
        assert read(books.ledger) == answers[name], name


def test_a_what_if_follows_later_ingests_and_compactions(books):
    books.ingest(Sacct().run(1, 0, HOUR, nodes="s1"))
    what_if = gpuledger.Ledger(books.path, config=file_with(INVENTORY))
    assert what_if.report(period(0, HOUR)).totals["free_gpu_hours"] == 3
    books.ingest(Sacct().run(2, 0, HOUR, nodes="s1"))
    assert what_if.report(period(0, HOUR)).totals["free_gpu_hours"] == 2
    books.ledger.compact()
    assert what_if.report(period(0, HOUR)).totals["free_gpu_hours"] == 2


def test_a_what_if_deletes_no_samples(books):
    books.configure(RATE).ingest(Recording().gpu(0, -5 * DAY, -5 * DAY + HOUR, "a/p"))
    assert books.ledger.close("2026-10", force="One hour was recorded").outcome == "closed"
    forgetful = file_with(RATE + 'retention.samples = "1d"', "gpuledger.toml")
    own(books).report()
    with pytest.raises(gpuledger.InputError, match="This folder has a"):
        own(books).compact()
    forgetful.rename("named.toml")
    assert own(books).compact().expired_samples == 0
    assert gpuledger.Ledger(books.path, config="named.toml").compact().expired_samples == 120


def test_the_warehouse_gets_no_what_if(site):
    with pytest.raises(gpuledger.InputError, match="no what-if"):
        site.configure(DEARER + 'export.warehouse_url = "postgresql:///none"').ledger.export("warehouse")


@pytest.mark.parametrize("write", WRITES)
def test_a_call_that_writes_applies_its_file_and_says_so(site, write, caplog):
    WRITES[write](site.configure(DEARER).ledger)
    assert own(site)._settings.rate[0].per_gpu_hour == 9
    assert f"Applied the settings in {site.config}: rate removed" in caplog.text


@pytest.mark.parametrize("write", WRITES)
def test_a_call_that_writes_refuses_a_stray_file(site, write):
    before = everything_stored(site)
    file_with(DEARER, "gpuledger.toml")
    with pytest.raises(gpuledger.InputError, match=f"the ledger's settings are from {site.config}"):
        WRITES[write](own(site))
    assert everything_stored(site) == before


@pytest.mark.parametrize("way", ["apply", "config", "variable"])
def test_a_file_that_was_named_once_is_the_ledgers_own(site, way, monkeypatch, caplog):
    stray = file_with(DEARER, "gpuledger.toml")
    assert own(site).report().totals["cost"] == 90 and "differs from the ledger's settings" in caplog.text
    with monkeypatch.context() as patch:
        if way == "variable":
            patch.setenv("GPULEDGER_CONFIG", str(stray))
        ledger = gpuledger.Ledger(site.path, config=stray if way == "config" else None)
        ledger.apply() if way == "apply" else ledger.compact()
    stray.write_text("rate = [{ per_gpu_hour = 5 }]")
    closing = own(site).close("2026-10")
    assert (closing.statement.total, closing.settings) == (50, f"the settings in {stray}")


def test_a_plain_copy_of_the_settings_is_harmless_but_one_with_sources_is_not(site):
    file_with(RATE, "gpuledger.toml")
    own(site).compact()
    file_with(RATE + "[[source]]\nsacct = true\n", "gpuledger.toml")
    with pytest.raises(gpuledger.InputError, match="This folder has a"):
        own(site).compact()


def test_a_ledger_that_knows_no_file_adopts_the_first(tmp_path):
    gpuledger.Ledger(tmp_path / "ledger").ingest(Books(tmp_path).save(jobs("1 a 1 10-05 10")))
    file_with(RATE, "gpuledger.toml")
    assert gpuledger.Ledger(tmp_path / "ledger").close("2026-10").statement.total == 20


@pytest.mark.parametrize("edit", [DEARER, "rate = ["])
def test_a_close_does_not_pass_over_edits_to_the_ledgers_own_file(site, edit):
    before = everything_stored(site)
    site.configure(edit)
    for config in (None, file_with("rate = [{ per_gpu_hour = 5 }]")):
        refused = gpuledger.Ledger(site.path, config=config).close("2026-10")
        assert (refused.outcome, errors(refused)) == ("refused", ["settings_not_applied"])
    assert everything_stored(site) == before
    # On another host of a shared ledger, the file is not there.
    site.config.unlink()
    closing = own(site).close("2026-10")
    assert (closing.statement.total, closing.settings) == (20, f"the ledger's settings, as applied from {site.config}")


def test_apply_shows_settings_and_money(site):
    site.ingest(jobs("2 a 1 11-05 1", "3 b 1 11-05 2")).ledger.close("2026-10")
    site.configure('rate = [{ per_gpu_hour = 2 }, { per_gpu_hour = 3, match = { team = "a" } }]')
    dry = own(site).apply(dry_run=True)
    assert [(row.month, row.status, row.team, row.before, row.after, row.difference) for row in dry.rows] == [
        ("2026-10", "closed", "a", 20, 30, 10),
        ("2026-11", "open", "a", 2, 3, 1),
    ]
    assert [one.code for one in dry.findings] == ["repricing"] and len(dry.changes) == 1
    assert own(site).report().totals["cost"] == 26
    done = CliRunner().invoke(app, ["apply", str(site.config), "--ledger", str(site.path)])
    assert f"Applied {site.config}: 1 change, to 2 bills, net" in done.output and "11.00" in done.output
    assert own(site).report().totals["cost"] == 37
    again = CliRunner().invoke(app, ["apply", "--ledger", str(site.path), "--format", "json"])
    assert [json.loads(again.stdout)[key] for key in ("applied", "changes", "rows")] == [True, [], []]


def test_apply_warns_of_repricing_only_if_the_close_would_refuse_it(site):
    site.ingest(jobs("2 a 1 11-05 1")).ledger.close("2026-10")
    (warning,) = site.configure(DEARER).ledger.apply().findings
    assert warning.code == "repricing" and "1 adjustment, net $70.00" in warning.message
    # October was billed at 2.00, so going back to that rate leaves nothing to adjust.
    assert site.configure(RATE).ledger.apply().findings == []
    assert own(site).close("2026-11", dry_run=True).outcome == "would_close"
    # A new cost centre changes no team's amount, and yet moves October's cost.
    moved = site.configure(RATE + 'cost_centre = [{ team = "*", name = "CC-1" }]').ledger.apply()
    assert (moved.rows, [one.code for one in moved.findings]) == ([], ["repricing"])
    assert errors(own(site).close("2026-11", dry_run=True)) == ["repricing"]


def test_apply_starts_a_ledger_and_refuses_another_currency_after_a_close(tmp_path):
    ledger = gpuledger.Ledger(tmp_path / "ledger")
    assert not ledger.apply(file_with(RATE), dry_run=True).applied and not ledger.path.exists()
    ledger.apply("other.toml")
    ledger.ingest(Books(tmp_path).save(jobs("1 a 1 10-05 10")))
    (row,) = ledger.apply(euros := file_with(DEARER + 'currency = "EUR"', "euros.toml"), dry_run=True).rows
    assert (row.before, row.after, row.difference) == (20, 90, None)
    assert ledger.close("2026-10").statement.total == 20
    with pytest.raises(gpuledger.InputError, match="closed 2026-10 with currency"):
        ledger.apply(euros)


def test_a_service_applies_its_file_at_its_start_and_when_it_changes(site):
    def cost(url):
        return httpx.get(f"{url}/api/v1/report", params={"month": "2026-10"}).json()["totals"]["cost"]

    with serving(own(site)) as follower, serving(site.configure(DEARER).ledger) as pinned:
        assert cost(follower) == cost(pinned) == "90.00"
        gpuledger.Ledger(site.path, config=file_with(RATE)).report()
        assert cost(follower) == "90.00"
        own(site).apply("other.toml")
        assert (cost(pinned), cost(follower)) == ("90.00", "20.00")
        site.configure("rate = [{ per_gpu_hour = 50 }]")
        # Another thread may be reading the file, and a request does not wait for that.
        assert any(cost(pinned) == cost(follower) == "500.00" for _ in range(200))


def test_a_service_refuses_a_stray_file(site):
    file_with(DEARER, "gpuledger.toml")
    with pytest.raises(gpuledger.InputError, match="This folder has a"), serving(own(site)):
        pass
