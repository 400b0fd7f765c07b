"""Statements written out by hand, with every kind of line."""

import csv
import io
from collections import defaultdict
from datetime import UTC, date, datetime
from decimal import Decimal

from msgspec.structs import replace

import gpuledger
from gpuledger.model.results.statements import PLATFORM, LineDay, Statement, StatementLine, TeamSummary, TopWorkload
from tests.scenario import A100, H100

ODD_NAMES = [
    "=cmd|' /C calc'!A0",
    "<script>alert(1)</script>",
    "<r>&</r>",
    "nul\x00, tab\t and\r=line",
    "../../up",
    "Équipe 研究",
    "Robert'); DROP TABLE months; --",
    "NLP",
    "nlp",
    "x" * 300,
]


def line(team, amount, hours=None, rate=None, kind="usage", charge="gpus", **more):
    given = {"cluster": "prod", "gpu_model": H100, "held_gpu_hours": hours} if hours else {}
    return StatementLine(
        id="",
        kind=kind,
        charge=None if kind == "credit" else charge,
        team=team,
        billed_gpu_hours=hours,
        rate=rate and Decimal(rate),
        amount=Decimal(amount),
        **{"description": f"{kind}, {charge}"} | given | more,
    )


def statement(lines, month="2026-11", closed=True, days=(2, 3), **more):
    """In Berlin's winter. Each line's hours are spread evenly over `days`."""
    year, number = map(int, month.split("-"))
    lines = [replace(one, id=f"{month}-{index:04}") for index, one in enumerate(lines, 1)]
    names = list(dict.fromkeys(one.team for one in lines))
    values = {
        "month": month,
        "status": "closed" if closed else "open",
        "provisional": False,
        "start": datetime.fromisoformat(f"{month}-01T00:00+01:00"),
        "end": datetime.fromisoformat(f"{year + number // 12}-{number % 12 + 1:02}-01T00:00+01:00"),
        "timezone": "Europe/Berlin",
        "model": "held",
        "currency": "USD",
        "issuer": "GPU platform",
        "total": sum(one.amount for one in lines),
        "previous_total": Decimal("100.00") * len(names),
        "lines": lines,
        "teams": [
            _summary(team, f"GPU-{month}-{index:03}" if closed else None, [one for one in lines if one.team == team])
            for index, team in enumerate(names, 1)
        ],
        "days": [day for one in lines if one.rate is not None for day in _days(one, year, number, days)],
        "findings": [],
    }
    if closed:
        values |= {"closed_at": datetime(2026, 12, 3, 9, tzinfo=UTC), "closed_by": "root", "checksum": "5e" * 32}
    return Statement(**values | more)


def _days(one, year, month, days):
    each = (one.amount / len(days)).quantize(one.amount)
    for day in days:
        yield LineDay(
            line=one.id,
            day=date(year, month, day),
            held_gpu_hours=one.held_gpu_hours / len(days),
            billed_gpu_hours=one.billed_gpu_hours / len(days),
            effective_gpu_hours=None,
            coverage=0.9 if one.held_gpu_hours else None,
            amount=each if day != days[-1] else one.amount - each * (len(days) - 1),
        )


def _summary(team, number, lines):
    held = float(sum(one.held_gpu_hours or 0 for one in lines if one.kind == "usage"))
    hours = {"held_gpu_hours": held / 4, "billed_gpu_hours": held / 4, "busy_gpu_hours": held * 0.1125, "coverage": 0.9}
    workloads = [
        TopWorkload(workload=f"train-{index}", namespace=team, cluster="prod", cost=Decimal("10.00"), **hours)
        for index in range(3 if held else 0)
    ]
    return TeamSummary(
        team=team,
        number=number,
        total=sum(one.amount for one in lines),
        held_gpu_hours=held,
        busy_gpu_hours=held * 0.45 if held else None,
        effective_gpu_hours=None,
        billed_gpu_hours=held,
        estimated_gpu_hours=0.0,
        unpriced_gpu_hours=0.0,
        coverage=0.9 if held else None,
        previous_total=Decimal("100.00"),
        previous_held_gpu_hours=30.0,
        top_workloads=workloads,
    )


def november(**more):
    """vision owes 350 + 20 + 7 - 25 = 352, nlp 33.33 + 40 + 10 - 3.50 + 5 = 84.83, tools nothing, the platform 60."""
    late = {"kind": "adjustment", "corrects": "2026-10", "cause": "data"}
    lines = [
        line("vision", "210.00", 60.0, "3.50", cost_centre="CC-1", list_rate=Decimal("4")),
        line("vision", "140.00", 40.0, "3.50", cost_centre="CC-2", list_rate=Decimal("4")),
        line("vision", "20.00", charge="shared", cost_centre="CC-1"),
        line("vision", "7.00", 2.0, cost_centre="CC-1", **late),
        line("vision", "-25.00", kind="credit", cost_centre="CC-1", description="Outage", corrects="2026-10"),
        line("nlp", "33.33", 50 / 3, "2", gpu_model=A100, cost_centre="CC-3"),
        line("nlp", "40.00", 20.0, "2", charge="unused", gpu_model=A100, held_gpu_hours=0.0, cost_centre="CC-3"),
        line("nlp", "10.00", charge="shared", cost_centre="CC-3"),
        line("nlp", "-3.50", -1.0, cost_centre="CC-3", **late),
        line("nlp", "5.00", kind="credit", cost_centre="CC-3", description="Storage"),
        line("tools", "30.00", 9.0, "3.3333333333"),
        line("tools", "-30.00", charge="shared"),
        line(PLATFORM, "60.00", charge="idle"),
    ]
    return statement(lines, **more)


def odd_names(**more):
    lines = [line(name, "7.00", 2.0, "3.50", gpu_model=name, cost_centre=name, description=name) for name in ODD_NAMES]
    return statement(lines, issuer=ODD_NAMES[1], **more)


def ledger_of(books, *statements, progress=None):
    """A ledger whose books hold just these."""
    by_month = {one.month: one for one in statements}

    class Written(gpuledger.Ledger):
        def months(self):
            return sorted(by_month)

        def statement(self, month, *, team=None, department=None):
            return by_month.get(month) or statement([], month, closed=False, total=Decimal("0.00"))

    return Written(books.path, config=books.config, progress=progress)


def exported(ledger, kind, **options):
    """A text export's rows, and its result."""
    stream = io.BytesIO()
    result = ledger.export(kind, stream, **options)
    return list(csv.DictReader(io.StringIO(stream.getvalue().decode(), newline=""))), result


def sums(rows, key, amount):
    totals = defaultdict(Decimal)
    for row in rows:
        totals[row[key]] += Decimal(row[amount] or 0)
    return {name: str(total) for name, total in totals.items()}
