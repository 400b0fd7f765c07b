"""The methods of `Ledger`, each on a ledger that has just been opened.

A case is a function that prepares a call, which is not timed, and returns it.
"""

from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from functools import partial

from benchmarks.fleets.kubernetes_fleet import CLUSTER, MONTH
from benchmarks.harness.commands import Cost
from benchmarks.wide.site import Case, Site, require_all, time_call
from gpuledger import Ledger, Period

_Call = Callable[[], object]
_Prepare = Callable[[Ledger, Site], _Call]
_PERIOD, _REASON, _UNTIL = Period(month=MONTH), "Timing", datetime.now(UTC).date() + timedelta(days=30)


def _calling(name: str, *arguments: object) -> _Prepare:
    return lambda ledger, _: partial(getattr(ledger, name), *arguments)


def _accept_code(ledger: Ledger, _: Site) -> _Call:
    return partial(ledger.accept_code, "missing_data", until=_UNTIL, reason=_REASON, cluster=CLUSTER)


def _accept_waste(ledger: Ledger, _: Site) -> _Call:
    finding = ledger.waste(_PERIOD, limit=1).findings[0]
    return partial(ledger.accept_waste, finding.id, _PERIOD, until=_UNTIL, reason=_REASON)


def _reassign(ledger: Ledger, site: Site) -> _Call:
    return partial(ledger.reassign, site.pod, team="search", reason=_REASON)


def _accept_breaks(_: Ledger, site: Site) -> _Call:
    # A rule on an annotation that no source gives makes a break.
    rule = '{ name = "other", match = { namespace = "serving", "annotation:payer" = "other" } },'
    site.config.write_text(site.config.read_text().replace("team = [\n", f"team = [\n{rule}", 1))
    (ledger := site.open()).apply()
    return partial(ledger.accept_breaks, ledger.reconcile().breaks[0].id, reason=_REASON)


def _restore(ledger: Ledger, site: Site) -> _Call:
    ledger.backup(site.out / "backup")
    return partial(Ledger(site.out / "restored", config=site.config).restore, site.out / "backup")


def _retract(ledger: Ledger, site: Site) -> _Call:
    ledger.ingest(site.next_hour)
    return partial(ledger.retract, max(ingest.id for ingest in ledger.ingests()))


_OF_A_PERIOD = (
    *("action_log", "capacity", "compare", "departments", "faults", "inference", "proposed_credits", "queue", "rates"),
    *("reconcile", "reliability", "report", "savings", "waste"),
)
_OF_THE_LEDGER = (
    "act",
    "certifications",
    "draft_settings",
    "ingests",
    "log",
    "months",
    "node_history",
    "tokens",
    "verify",
)
_READING: dict[str, _Prepare] = {
    **{name: _calling(name, _PERIOD) for name in _OF_A_PERIOD},
    **{name: _calling(name, MONTH) for name in ("budget", "changes", "statement", "workload_costs")},
    **{name: _calling(name) for name in _OF_THE_LEDGER},
    "explain": lambda ledger, site: partial(ledger.explain, site.line),
    "export": lambda ledger, site: partial(ledger.export, "parquet", site.out / "lines.parquet", months=MONTH),
    "job": lambda ledger, site: partial(ledger.job, site.pod),
    "write_statement": lambda ledger, site: partial(ledger.write_statement, MONTH, site.out / "teams", each_team=True),
}
_WRITING: dict[str, _Prepare] = {
    "accept_breaks": _accept_breaks,
    "accept_code": _accept_code,
    "accept_credits": _calling("accept_credits", "all", _PERIOD),
    "accept_waste": _accept_waste,
    "apply": lambda ledger, site: partial(ledger.apply, site.new_rate),
    "backup": lambda ledger, site: partial(ledger.backup, site.out / "backup"),
    "close": lambda ledger, _: partial(ledger.close, MONTH, force=_REASON),
    "compact": _calling("compact"),
    "create_token": lambda ledger, _: partial(ledger.create_token, admin=True),
    "credit": lambda ledger, site: partial(ledger.credit, site.team, 10, month=MONTH, reason=_REASON),
    "ingest": lambda ledger, site: partial(ledger.ingest, site.next_hour),
    "reassign": _reassign,
    "rename_cluster": _calling("rename_cluster", CLUSTER, "renamed"),
    "repair": lambda ledger, site: partial(ledger.repair, site.node, note=_REASON),
    "reset_breaker": lambda ledger, _: partial(ledger.reset_breaker, reason=_REASON),
    "restore": _restore,
    "retract": _retract,
    "revoke_token": lambda ledger, _: partial(ledger.revoke_token, ledger.create_token(admin=True)[0].id),
    "undo_reassignment": lambda *own: partial(own[0].undo_reassignment, _reassign(*own)().id, reason=_REASON),
    "withdraw_acceptance": lambda *own: partial(own[0].withdraw_acceptance, _accept_code(*own)().id, reason=_REASON),
    "withdraw_waste_acceptance": lambda *own: partial(
        own[0].withdraw_waste_acceptance, _accept_waste(*own)()[0].id, reason=_REASON
    ),
}
# These need a scheduler, an enforced policy, a mail server or PostgreSQL.
_LEFT_OUT = (
    *("cancel_certification", "certify", "preview_certification", "snooze", "undo_action", "mail_statements"),
    *("create", "move"),
)


def list_cases() -> list[Case]:
    names = [name for name in dir(Ledger) if not name.startswith("_") and callable(getattr(Ledger, name))]
    require_all("methods", names, _READING | _WRITING, _LEFT_OUT)
    cases = [Case(f"Ledger.{name}", partial(_run, prepare)) for name, prepare in _READING.items()]
    return cases + [Case(f"Ledger.{name}", partial(_run_on_a_copy, prepare)) for name, prepare in _WRITING.items()]


def _run(prepare: _Prepare, site: Site) -> Cost:
    return time_call(prepare(site.open(), site))


def _run_on_a_copy(prepare: _Prepare, site: Site) -> Cost:
    with site.copy() as own:
        return _run(prepare, own)
