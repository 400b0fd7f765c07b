"""A site's own table of outages, such as its repair log: a node, a start, an end, and perhaps a cause and a cluster."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC
from typing import NamedTuple

from gpuledger.core import hostlist, times
from gpuledger.core.errors import SourceError
from gpuledger.core.findings import Finding, counted, some_of
from gpuledger.model.evidence import DEFAULT_CLUSTER, OUTAGE_TABLES, Facts, Kind, Span, Subject, pairs
from gpuledger.model.readings import Batch
from gpuledger.sources.run_options import LONGEST_RUN_DAYS, Notes, RecordOptions
from gpuledger.sources.tables import conventions
from gpuledger.sources.tables.cells import BadCell, Cell, Grid, Row, has_control_character, is_error, quoted, text_of
from gpuledger.sources.tables.clusters import cluster_names
from gpuledger.sources.tables.dates import DateOrder, moment_in
from gpuledger.sources.tables.header import HEADER_WITHIN_ROWS, JOB_TABLE, Header, HeaderFinder, Layout
from gpuledger.sources.tables.rows import RULE, Columns, has_digit, says_total

MAX_OUTAGES = 200_000
_LONGEST_CAUSE = 200
OUTAGE_TABLE = Layout(
    "outages",
    {
        "node": "nodes nodename nodeid nodelist host hostname server machine",
        "start": JOB_TABLE.synonyms["start"] + " from since down downat",
        "end": JOB_TABLE.synonyms["end"] + " to until up upat resolved resolvedat repaired repairedat",
        "cause": "reason rootcause fault faulttype",
        "cluster": "clustername",
    },
    ("node", "start", "end"),
)
# A table with such a title is more likely one of jobs whose columns are not mapped yet, and those must be billed.
_OF_JOBS = re.compile(r"job|task|gpus|gpu.?(count|num)|n.?gpu|user|account|project|team|group|pod|namespace|tres", re.I)
# These are the colour codes of a terminal, and control characters.
_NOT_TEXT = re.compile(r"\x1b\[[\d;]*m|[\x00-\x1f\x7f]")
_STILL_OUT = ("open", "ongoing")


class _Outage(NamedTuple):
    nodes: tuple[str, ...]
    start_ms: int
    end_ms: int | None
    cause: str
    cluster: str
    """Empty if the row names none."""


def make_finder(own_names: Mapping[str, str]) -> HeaderFinder:
    return HeaderFinder({key: name for key, name in own_names.items() if key in OUTAGE_TABLE.synonyms}, OUTAGE_TABLE)


def is_asked_for(options: RecordOptions) -> bool:
    """Tells whether the user has mapped a column that only a table of outages has."""
    return "node" in options.columns or "cause" in options.columns


def may_be_meant(header: Header | None) -> bool:
    return header is not None and "node" in header.candidates and len(header.candidates.keys() - {"cluster"}) >= 3


def has_titles_of_jobs(header: Header) -> bool:
    return any(map(_OF_JOBS.search, header.titles))


def read(grid: Grid, finder: HeaderFinder, options: RecordOptions, notes: Notes) -> list[Batch]:
    """Returns each cluster's outages that overlap the period, with the time for which the table lists them all."""
    columns = _gather(grid, finder, notes)
    order = options.date_order or conventions.date_order(columns, notes)
    outages = []
    for index in range(len(columns.numbers)):
        try:
            outages.append(
                _read_row({name: own[index] for name, own in columns.cells.items()}, columns.header, order, options)
            )
        except BadCell as error:
            notes.reject(columns.location(index), str(error))
    if period := options.period:
        outages = [one for one in outages if one.start_ms < period[1] and (one.end_ms or period[1]) >= period[0]]
    if sum(len(one.nodes) for one in outages) > MAX_OUTAGES:
        raise _too_many(notes)
    if not outages:
        notes.settle(options)
        during = " in that period. Give another, or none." if period else ". Save it again, with its rows."
        raise SourceError(f"{notes.where} has no outages{during}")
    notes.findings += _findings(outages, options, notes.where)
    listed, at_ms = _time_listed(outages, options), max(_instants_ms(outages, options.now_ms))
    by_cluster = _group_by_cluster(outages, options.cluster, notes.where)
    return [Batch(cluster, facts=_as_facts(own, listed, at_ms)) for cluster, own in by_cluster.items()]


def _group_by_cluster(outages: Sequence[_Outage], given: str | None, where: str) -> dict[str, list[_Outage]]:
    """Groups the outages by their column of clusters. A given name takes the place of the table's only one."""
    names = cluster_names((one.cluster for one in outages), where)
    if given and len(names) > 1:
        raise SourceError(
            f"{where} names the clusters {some_of(names.values())}, which cannot all be {given}. Leave --cluster out."
        )
    groups: dict[str, list[_Outage]] = {}
    for one in outages:
        groups.setdefault(given or names.get(one.cluster.casefold(), DEFAULT_CLUSTER), []).append(one)
    return groups


def _too_many(notes: Notes) -> SourceError:
    return SourceError(f"{notes.where} has over {MAX_OUTAGES:,} outages. Split it, by year say.")


def _gather(grid: Grid, finder: HeaderFinder, notes: Notes) -> Columns:
    """Returns the cells of the rows that are outages, without titles, repeated headers, totals and footers."""
    top = list(itertools.islice(grid.rows, HEADER_WITHIN_ROWS))
    if (header := finder.best(top)) is None:
        raise SourceError(f"{notes.where} has no header. A table of outages has the columns node, start and end.")
    finder.check(header, f"{'line' if grid.delimiter else 'row'} {header.number}", notes)
    columns = Columns(header, grid.delimiter, {name: [] for name in header.candidates})
    positions, remarks = header.positions, list[Row]()
    for number, cells in (row for row in itertools.chain(top, grid.rows) if row[0] != header.number):
        own = {name: cells[at] if at < len(cells) else "" for name, at in positions.items()}
        filled, is_timed = [text_of(cell) for cell in cells if cell != ""], has_digit(own["start"])
        if number < header.number and not (is_timed and has_digit(own["end"])):
            continue
        if all(map(RULE.fullmatch, filled)) or filled[0].startswith("#") or _is_total(own, filled):
            continue
        if not is_timed and not (again := finder.as_header((number, cells))).missing:
            positions, remarks = positions | again.positions, []
        elif not is_timed and len(filled) <= 2:
            remarks.append((number, cells))
        elif len(columns.numbers) == MAX_OUTAGES:
            raise _too_many(notes)
        elif len(cells) <= max(positions[name] for name in header.layout.required) or any(cells[len(header.titles) :]):
            cause = f"it has {counted(len(cells), 'cell')} where the header has {len(header.titles)}"
            notes.reject(columns.location_of(number), cause)
        else:
            # What looked like a footer is a broken row if an outage follows it.
            for earlier, _ in remarks:
                notes.reject(columns.location_of(earlier), "it has no start")
            remarks.clear()
            columns.numbers.append(number)
            for name, cell in own.items():
                columns.cells[name].append(cell)
    if remarks:
        message = f"Took the {counted(len(remarks), 'row')} from {columns.location_of(remarks[0][0])} on for a footer."
        remedy = "If one is an outage, give it a start."
        notes.findings.append(Finding("table_rows_not_jobs", "info", notes.where, message, remedy))
    return columns


def _is_total(own: dict[str, Cell], filled: list[str]) -> bool:
    return says_total(filled[0]) and not (has_digit(own["start"]) and has_digit(own["end"]))


def _read_row(cells: dict[str, Cell], header: Header, order: DateOrder, options: RecordOptions) -> _Outage:
    """Reads one row, or raises BadCell with the whole cause."""
    moments = {}
    for name in ("start", "end"):
        try:
            is_open = text_of(cells[name]).lower() in _STILL_OUT
            zone = UTC if header.says_utc(name) else options.zone
            moments[name] = None if is_open else moment_in(zone, order, cells[name])
        except BadCell as error:
            raise BadCell(f"{name} {quoted(text_of(cells[name]))} {error}") from None
    if not (start := moments["start"]):
        raise BadCell("start is empty")
    # Where the clocks showed the end twice, it is the first time that is not before the start.
    end_ms = next((at_ms for at_ms in end if at_ms >= start[0]), end[0]) if (end := moments["end"]) else None
    if start[0] > options.now_ms:
        raise BadCell(f"start {times.rfc3339(start[0], options.zone)} has not come yet")
    if end_ms is not None and not 0 <= end_ms - start[0] <= LONGEST_RUN_DAYS * times.DAY_MS:
        relation = "before" if end_ms < start[0] else f"over {LONGEST_RUN_DAYS:,} days after"
        raise BadCell(f"end {times.rfc3339(end_ms, options.zone)} is {relation} start")
    cause = " ".join(_NOT_TEXT.sub(" ", text_of(cells.get("cause", ""))).split())[:_LONGEST_CAUSE]
    if is_error(cluster := text_of(cells.get("cluster", ""))) or has_control_character(cluster):
        raise BadCell(f"cluster {quoted(cluster)} is no name")
    return _Outage(_nodes_in(text_of(cells["node"])), start[0], end_ms, cause, cluster)


def _nodes_in(text: str) -> tuple[str, ...]:
    if not text:
        raise BadCell("node is empty")
    if is_error(text) or has_control_character(text):
        raise BadCell(f"node {quoted(text)} is no name")
    try:
        return hostlist.expand(re.sub(r"\s*[,;\n]\s*", ",", text))
    except ValueError as error:
        raise BadCell(f"node {quoted(text)} {error}") from None


def _instants_ms(outages: Sequence[_Outage], now_ms: int) -> list[int]:
    return [at_ms for one in outages for at_ms in (one.start_ms, one.end_ms) if at_ms and at_ms <= now_ms]


def _time_listed(outages: Sequence[_Outage], options: RecordOptions) -> times.Interval:
    """Returns the given period, or else the whole months from the first outage to the last, up to now."""
    instants_ms = _instants_ms(outages, options.now_ms)
    months = list(times.months_over(min(instants_ms), max(min(instants_ms) + 1, max(instants_ms)), options.zone))
    start_ms, end_ms = options.period or (months[0][0], months[-1][1])
    return start_ms, min(end_ms, options.now_ms)


def _as_facts(outages: Sequence[_Outage], listed: times.Interval, at_ms: int) -> Facts:
    # The times go in the detail, since a log of many years must not stretch the period that reports cover by default.
    def span(fact: str, start_ms: int, end_ms: int | None, cause: str = "") -> Span:
        return Span(fact, pairs(since_ms=str(start_ms), until_ms=str(end_ms or ""), cause=cause), "", at_ms, at_ms, 0)

    facts: Facts = {OUTAGE_TABLES: [span("listed", *listed)]}
    for nodes, start_ms, end_ms, cause, _ in dict.fromkeys(one._replace(cluster="") for one in outages):
        for node in nodes:
            facts.setdefault(Subject(Kind.HEALTH, node), []).append(span("outage", start_ms, end_ms, cause))
    return facts


def _findings(outages: Sequence[_Outage], options: RecordOptions, where: str) -> Iterator[Finding]:
    zone, nodes = options.zone, {(one.cluster.casefold(), node) for one in outages for node in one.nodes}
    start, end = (times.rfc3339(at_ms, zone) for at_ms in _time_listed(outages, options))
    yield Finding(
        "outages_read",
        "info",
        where,
        f"Read {counted(len(outages), 'outage')} of {counted(len(nodes), 'node')}, as all that there were from {start} "
        f"to {end}. They change no bill.",
        "`gpuledger reliability` reports them. If the table is of another period, give that with --from and --to.",
    )
    instants_ms = _instants_ms(outages, options.now_ms)
    if all(at_ms == times.midnight_ms(times.local_date(at_ms, zone), zone) for at_ms in instants_ms):
        message = "The outages have dates and no times, so each lasts from midnight to midnight, without its last day."
        yield Finding("outages_without_times", "warning", where, message, "Add the times of day, if you have them.")
