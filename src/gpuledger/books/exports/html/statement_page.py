"""Writes the printed statement, as one HTML file that has no script and loads nothing."""

import hashlib
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any, TypeVar

from msgspec import UNSET

from gpuledger.books.exports.files import cannot_write, whole_file
from gpuledger.books.exports.html import statement_chart
from gpuledger.books.exports.html.environment import render
from gpuledger.books.exports.views import known_sum, mean_coverage
from gpuledger.core.formatting import UNKNOWN, money, number, printable
from gpuledger.core.money import minor_digits
from gpuledger.core.progress import Progress
from gpuledger.core.times import first_day
from gpuledger.model.measures import utilization
from gpuledger.model.results.statements import (
    Statement,
    StatementLine,
    TeamSummary,
    describe_difference,
    has_moved_team,
    split_by_team,
)

Key = TypeVar("Key", bound=Hashable)
_TOP_WORKLOADS = 10
UNFINISHED_PAGE = (
    b"<!DOCTYPE html><title>Unfinished</title>"
    b"<p>The statements in this folder are unfinished. Send none of them, and run the command again.</p>\n"
)
_MOST_PRICES_OF_A_NAME = 3
_LONGEST_SLUG = 60
_RATE_DECIMALS = 6
_PARTS = {
    "gpus": "GPU usage",
    "unused": "Reserved, not used",
    "shared": "Shared cost",
    "idle": "Idle capacity",
    "adjustment": "Adjustments",
    "credit": "Credits",
}


def statement_html(statement: Statement) -> str:
    """Returns the file to print. Teams that were asked for together each get their own statement, with its number."""
    is_joined = statement.team is not None and len(statement.teams) > 1
    parts = list(split_by_team(statement).values()) if is_joined else [statement]
    subject = statement.team or statement.department
    return "".join(_render_part(part, subject, part is parts[0], part is parts[-1]) for part in parts)


def _render_part(statement: Statement, subject: object, is_first: bool, is_last: bool) -> str:
    usage = [line for line in statement.lines if line.kind == "usage"]
    parts = _group_by(statement.lines, lambda line: line.charge if line.kind == "usage" else line.kind)
    centres = _group_by(statement.lines, lambda line: line.cost_centre)
    workloads = [(summary.team, workload) for summary in statement.teams for workload in summary.top_workloads]
    workloads.sort(key=lambda pair: (pair[1].cost or 0, pair[1].held_gpu_hours), reverse=True)
    page = render(
        "statement.html",
        statement=statement,
        subject=subject,
        is_first=is_first,
        is_last=is_last,
        whole=statement.team is None,
        difference=describe_difference(statement),
        own=statement.teams[0] if statement.team is not None and len(statement.teams) == 1 else None,
        departments=sorted({line.department_path for line in statement.lines if line.department_path}),
        number=statement.teams[0].number if statement.team is not None and statement.teams else None,
        parts=[(title, _total(parts[part])) for part, title in _PARTS.items() if part in parts],
        teams=sorted(statement.teams, key=lambda summary: (-summary.total, summary.team)),
        usage=_usage_rows(statement, usage),
        usage_total=_total(usage),
        corrections=[line for line in statement.lines if line.kind != "usage"],
        centres=_centre_rows(centres) if any(centres) else [],
        hours=_hours(statement.teams),
        workloads=workloads[:_TOP_WORKLOADS],
        chart=statement_chart.daily_chart(statement),
        chart_size=(statement_chart.WIDTH, statement_chart.HEIGHT),
        cash=lambda amount: _format_amount(amount, statement.currency),
        price=lambda rate: _format_rate(rate, statement.currency),
        month_name=lambda month: f"{first_day(month):%B %Y}",
        change=_format_change,
        utilization=utilization,
    )
    return "\n".join(map(printable, page.split("\n"))) + "\n"


def write_page(statement: Statement, path: Path) -> Path:
    page = statement_html(statement).encode()
    with whole_file(path) as file:
        file.write(page)
    return path


def write_pages(statement: Statement, folder: Path, progress: Progress) -> list[Path]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise cannot_write(folder, error) from None
    # The month's page comes last, so that a folder with some teams missing or out of date says so.
    with whole_file(month_page := folder / f"{statement.month}.html") as file:
        file.write(UNFINISHED_PAGE)
    paths = []
    for done, (team, part) in enumerate(split_by_team(statement).items()):
        progress("Writing statements", done / len(statement.teams))
        paths.append(write_page(part, folder / f"{statement.month}-{file_stem(team)}.html"))
    return [write_page(statement, month_page), *paths]


def file_stem(team: str) -> str:
    """Returns a team's file name. It depends on no other team, and is distinct even where letter case is ignored."""
    letters = unicodedata.normalize("NFKD", team).encode("ascii", "ignore").decode().lower()
    slug = re.sub(r"[^a-z0-9_]+", "-", letters)[:_LONGEST_SLUG].strip("-") or "team"
    return slug if slug == team else f"{slug}.{hashlib.sha256(ascii(team).encode()).hexdigest()[:12]}"


def _group_by(lines: Iterable[StatementLine], key: Callable[[StatementLine], Key]) -> dict[Key, list[StatementLine]]:
    groups = defaultdict(list)
    for line in lines:
        groups[key(line)].append(line)
    return dict(groups)


def _total(lines: Iterable[StatementLine]) -> Decimal:
    return sum((line.amount for line in lines), Decimal(0))


def _usage_rows(statement: Statement, usage: Sequence[StatementLine]) -> list[dict[str, Any]]:
    """Returns the usage table. A team sees each of its lines, and the whole month has a row for each model and rate."""
    whole = statement.team is None
    # On cloud nodes each team has a mean rate of its own, and a row for each would only repeat the table of teams.
    prices = Counter(hardware for hardware, _ in set(map(_hardware_and_price, usage)))

    def row_of(line: StatementLine) -> Hashable:
        hardware, price = _hardware_and_price(line)
        return hardware if line.rate_name and prices[hardware] > _MOST_PRICES_OF_A_NAME else (hardware, price)

    groups = _group_by(usage, lambda line: row_of(line) if whole else line.id)
    has_clusters = len({line.cluster for line in usage if line.cluster}) > 1
    shows_departments = not whole and has_moved_team(statement.lines)
    rows = []
    for lines in sorted(groups.values(), key=lambda own: (list(_PARTS).index(own[0].charge or "gpus"), -_total(own))):
        first = lines[0]
        notes = [_PARTS["unused"] if first.charge == "unused" else None, first.cluster if has_clusters else None]
        if first.charge in ("gpus", "unused"):
            title = first.gpu_model or "Unknown model"
            notes += [first.rate_name or None, _describe_service_units(lines, statement.currency)]
        elif whole:
            title = "Shared cost, moved between teams" if first.charge == "shared" else _PARTS["idle"]
            notes += [first.gpu_model, first.rate_name or None]
        else:
            title = first.description
        if shows_departments:
            notes.append(first.department_path or None)
        rows.append(
            {
                "title": title,
                "notes": [note for note in (*notes, None if whole else first.cost_centre) if note],
                "id": None if whole else first.id,
                "held": known_sum(line.held_gpu_hours for line in lines),
                "billed": known_sum(line.billed_gpu_hours for line in lines),
                "rate": first.rate if len({line.rate for line in lines}) == 1 else None,
                "amount": _total(lines),
            }
        )
    return rows


def _hardware_and_price(line: StatementLine) -> tuple[Hashable, Hashable]:
    """Returns what the lines of one row have in common. Lines in service units each have their own hourly rate."""
    price = line.rate if line.service_unit_rate is UNSET else ("service units", line.service_unit_rate)
    return (line.charge, line.cluster, line.gpu_model, line.rate_name), price


def _describe_service_units(lines: Sequence[StatementLine], currency: str) -> str | None:
    if (rate := lines[0].service_unit_rate) is UNSET:
        return None
    return (
        f"{number(sum(line.service_units or 0 for line in lines), 2)} service units at {_format_rate(rate, currency)}"
    )


def _centre_rows(centres: dict[str | None, list[StatementLine]]) -> list[tuple[str | None, list[str], Decimal]]:
    ordered = sorted(centres.items(), key=lambda item: (item[0] is None, item[0] or ""))
    return [(centre, sorted({line.team for line in lines}), _total(lines)) for centre, lines in ordered]


def _hours(teams: Sequence[TeamSummary]) -> dict[str, float | None]:
    names = ("held", "busy", "effective", "billed", "estimated", "unpriced", "previous_held")
    sums = {name: known_sum(getattr(team, f"{name}_gpu_hours") for team in teams) for name in names}
    return sums | {"coverage": mean_coverage((team.held_gpu_hours, team.coverage) for team in teams)}


def _format_change(now: Decimal | float | None, before: Decimal | float | None) -> str:
    if now is None or before is None or before <= 0:
        return UNKNOWN
    return f"{float(now) / float(before) - 1:+z,.1%}"


def _format_amount(amount: Decimal | None, currency: str) -> str:
    """Formats an amount. Zero is given the currency's decimals, which an empty sum lacks."""
    return money(Decimal(0).scaleb(-minor_digits(currency)) if amount == 0 else amount, currency)


def _format_rate(rate: Decimal | None, currency: str) -> str:
    """Formats a rate with at least the currency's decimals. A long rate, such as a pool's, is rounded and marked so."""
    if rate is None:
        return UNKNOWN
    decimals = max(minor_digits(currency), len(f"{rate:f}".partition(".")[2].rstrip("0")))
    prefix = "≈" if decimals > _RATE_DECIMALS else ""
    return prefix + money(Decimal(f"{rate:.{min(decimals, _RATE_DECIMALS)}f}"), currency)
