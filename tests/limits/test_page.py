"""Each figure in the table of docs/reference/limits.md is the code's."""

import csv
import importlib
import re
from pathlib import Path

import pytest

from gpuledger.core import times

PAGE = (Path(__file__).parents[2] / "docs/reference/limits.md").read_text()
ROWS = {cells[1]: cells[2] for line in PAGE.splitlines() if (cells := re.findall(r"\| ([^|]*?) ?(?=\|)", line))}
SETTINGS_BYTES = "model.settings.file.MAX_BYTES"
# A row's figures, in its order. A bare name is in the module of the one before it.
CONSTANTS = {
    "Times": [times.to_datetime(times.EARLIEST_MS).year, times.to_datetime(times.LATEST_MS).year],
    "Clusters in one read": ["model.evidence.MOST_CLUSTERS"],
    "gzip in a file": ["sources.formats.detect.MAX_GZIP_RATIO", "GZIP_FREE_BYTES"],
    "A line": ["sources.formats.exposition.MAX_LINE_BYTES"],
    "Labels of a series": ["sources.formats.exposition.MAX_LABELS"],
    "Metric names": ["sources.formats.exposition.MAX_METRIC_NAMES", "MAX_NAME_CHARACTERS"],
    "Its JSON": ["sources.formats.detect.MAX_JSON_BYTES", "MAX_JSON_SERIES"],
    "A reply, unpacked": ["sources.http.MAX_REPLY_BYTES"],
    "A reply of remote read": ["sources.prometheus.remote_read.reader.MAX_REPLY_SAMPLES"],
    "A list of series for `doctor`": ["monitoring.doctor.server.MAX_SERIES"],
    "A line of JSON": ["sources.formats.agent_records._MAX_LINE_CHARACTERS"],
    "Targets of a source": ["sources.scrape.targets.MAX_TARGETS", "MAX_LABELS"],
    "A discovery file": [SETTINGS_BYTES],
    "A page": ["sources.http.MAX_REPLY_BYTES", "sources.scrape.scraper.MAX_PAGE_SAMPLES"],
    "Samples that wait to land": ["sources.scrape.scraper.MAX_BUFFERED_SAMPLES"],
    "Length": ["sources.run_options.LONGEST_RUN_DAYS"],
    "GPUs": ["sources.run_options.MAX_GPUS"],
    "A row": ["sources.slurm.parsable.MAX_ROW_BYTES"],
    "Names in a row": ["sources.slurm.parsable._MOST_LINES_IN_A_ROW", "MOST_SURPLUS"],
    "Lines tried in vain as part of a row": ["sources.slurm.parsable._SPARE_TRIES", "_SPARE_TRIES_A_LINE"],
    "Types of GPU in a run": ["sources.slurm.fields.MOST_GPU_TYPES"],
    "Node-hours of a run": ["sources.slurm.jobs.MOST_NODE_HOURS_A_RUN"],
    "Nodes of the runs that start on one day": ["sources.slurm.saved.MOST_NODE_STARTS_A_DAY"],
    "Different nodes in a file's wide runs": ["sources.slurm.saved.MOST_HOSTS", "_WIDE_RUN_NODES"],
    "JSON": ["sources.slurm.replies.MAX_JSON_BYTES"],
    "The wait for `sacct`, `sacctmgr` or `sinfo`": ["sources.slurm.commands.TIMEOUT_SECONDS"],
    "One list": ["core.hostlist.MOST_HOSTS", "LONGEST_NAME"],
    "All in a settings, plan or fleet file": ["core.hostlist.MOST_HOSTS_A_FILE"],
    "A file": ["sources.tables.MAX_BYTES", "sources.tables.rows.MAX_ROWS"],
    "A table of outages": ["sources.tables.outages.MAX_OUTAGES"],
    "The header": ["sources.tables.header.MAX_COLUMNS", "HEADER_WITHIN_ROWS"],
    "CSV": ["sources.tables.delimited.MAX_LINES", "MAX_LINE_CHARACTERS", csv.field_size_limit()],
    "xlsx, unpacked": ["sources.tables.workbook_limits.MAX_UNPACKED_BYTES", "MAX_PART_BYTES"],
    "xlsx, in the sheets that are looked at": ["sources.tables.workbook_limits.MAX_CELLS", "MAX_TEXT_BYTES"],
    "A TOML file": [SETTINGS_BYTES, "core.documents.toml.MAX_DEPTH"],
    "A text or glob in the settings, but for host lists": ["model.settings.validation.LONGEST_TEXT"],
    "A rate; an amount": ["model.settings.validation.HIGHEST_RATE", "HIGHEST_AMOUNT"],
    "A team CSV": [SETTINGS_BYTES, "sources.tables.settings_table.MAX_COLUMNS", "LONGEST_TEXT"],
    "Nesting": ["core.documents.yaml.MAX_DEPTH"],
    "Values, with aliases written out": ["core.documents.yaml.MAX_NODES"],
    "`doctor`'s manifests": ["monitoring.doctor.files.MAX_FILE_BYTES", "MAX_TOTAL_BYTES", "MAX_ENTRIES"],
    "Nodes of a plan": ["certification.selection.MOST_NODES"],
    "A log's line or JSON document": ["certification.logs.text.LONGEST_LINE_BYTES"],
    "What one log holds": [
        f"certification.logs.{name}" for name in ("nccl.MOST_RUNS", "goodput.MOST_ATTEMPTS", "diag.MOST_TESTS")
    ],
    "A profile": ["api.certification_logs._LARGEST_PROFILE_BYTES", "certification.logs.profiles._LONGEST_PATTERN"],
    "A table of pairs": ["certification.pairs.MOST_BYTES", "sources.tables.delimited.MAX_LINES"],
    "Its `--config`": ["agent.gcm.config_file._LARGEST_CONFIG_BYTES"],
    "A file in `/proc`; a variable's value": ["agent.procfs._LARGEST_FILE_BYTES", "_LONGEST_VALUE"],
    "The kubelet's reply": ["agent.grpc_call._LARGEST_REPLY_BYTES"],
    "health.toml": ["agent.health.settings._LARGEST_FILE_BYTES"],
    "A line of a saved log": ["agent.health.saved_logs.LONGEST_LINE_CHARACTERS"],
    "The node's own Fabric Manager log": ["agent.health.checks.sxid.FABRIC_LOG_TAIL_BYTES"],
    "An address; the headers; a body": ["web.limits.URL_CHARACTERS", "HEADER_BYTES", "BODY_BYTES"],
    "Open connections": ["web.limits.CONNECTIONS"],
    "The wait for a first request; for a client that then stalls": [
        "web.limits.FIRST_REQUEST_SECONDS",
        "STALLED_SECONDS",
    ],
    "The wait for a body": ["web.auth.middleware._BODY_SECONDS"],
    "A period": ["web.limits.PERIOD_DAYS"],
    "Rows in an answer": ["web.limits.PAGE_ROWS"],
    "The text of a search; the names of one kind that it lists": [
        "web.limits.SEARCH_CHARACTERS",
        "analysis.usage.search.MOST_NAMES",
    ],
    "Groups that `by` and `where` cut usage into": ["analysis.usage.team_scope.MOST_GROUPS"],
    "Wrong tokens from one address": ["web.limits.FAILED_SIGN_INS", "FAILED_SIGN_IN_SECONDS"],
    "Queries": ["web.limits.SLOTS", "WAITING"],
    "The wait for a query": ["web.limits.ANSWER_SECONDS"],
}


def test_every_row_is_checked():
    assert list(ROWS) == ["Of", *CONSTANTS]


@pytest.mark.parametrize("row", CONSTANTS)
def test_a_rows_figures(row):
    figures = re.findall(r"\b(\d+(?:,\d{3})*)(?: ([KMG])iB)?", ROWS[row])
    stated = [int(number.replace(",", "")) * 1024 ** " KMG".index(unit or " ") for number, unit in figures]
    values, module = [], None
    for constant in CONSTANTS[row]:
        if isinstance(constant, str):
            path, _, name = constant.rpartition(".")
            module = importlib.import_module(f"gpuledger.{path}") if path else module
            constant = getattr(module, name)
        values.append(constant)
    assert stated == values
