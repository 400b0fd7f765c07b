"""The dashboard of Prometheus's own health, from its scrape of itself."""

from gpuledger.monitoring.stack.dashboards.layout import Dashboard, Kind, Panel, Variable, if_empty
from gpuledger.monitoring.stack.rules.health_alerts import REMOTE_WRITE_SENT

_CHOSEN = '{instance=~"$instance"}'


def _value(name: str) -> str:
    return f"prometheus_{name}{_CHOSEN}"


def _rate(name: str, *labels: str) -> str:
    return f"sum by ({', '.join(('instance', *labels))}) (rate({_value(name)}[$__rate_interval]))"


def _each(title: str, unit: str, expr: str, about: str = "") -> Panel:
    return Panel(Kind.LINES, title, unit, {"{{instance}}": expr}, about, width=8)


def server_board() -> Dashboard:
    remote_write = if_empty("Needs a [[remote_write]]", *_remote_write())
    local = "Needs two scrapes of Prometheus, read from that server itself"
    rows = {
        "Storage": if_empty(local, *_storage()),
        "Scrapes and rules": if_empty(local, *_scrapes_and_rules()),
        "Remote write": remote_write,
    }
    variables = (Variable("instance", "prometheus_build_info"),)
    return Dashboard("Prometheus health", "Whether the server keeps up, and has room.", "now-6h", variables, rows)


def _storage() -> list[Panel]:
    disk = {
        "{{instance}} blocks": _value("tsdb_storage_blocks_bytes"),
        "{{instance}} limit, if not 0": _value("tsdb_retention_limit_bytes"),
    }
    memory = f"process_resident_memory_bytes{_CHOSEN} and on (job, instance) prometheus_build_info"
    kept = f"time() - ({_value('tsdb_lowest_timestamp_seconds')} < time())"
    compacting = f"increase({_value('tsdb_compaction_duration_seconds_sum')}[2h])"
    return [
        _each("Active series", "short", _value("tsdb_head_series")),
        _each("Samples a second", "short", _rate("tsdb_head_samples_appended_total")),
        _each("Memory", "bytes", memory),
        Panel(Kind.LINES, "Disk", "bytes", disk, width=8),
        _each("History kept", "s", kept, "Closing a month needs more than the month."),
        _each("Time spent compacting, in two hours", "s", compacting),
    ]


def _scrapes_and_rules() -> list[Panel]:
    load = f"{_value('rule_group_last_duration_seconds')} / {_value('rule_group_interval_seconds')}"
    short = f'label_replace({load}, "group", "$1", "rule_group", ".*;(.*)")'
    reloaded = {"Outcome": f"min by (instance) ({_value('config_last_reload_successful')})"}
    failures = {
        "{{instance}} failed": _rate("rule_evaluation_failures_total"),
        "{{instance}} missed": _rate("rule_group_iterations_missed_total"),
    }
    return [
        Panel(
            Kind.LINES,
            "Targets down",
            "none",
            {"{{job}}": "sum by (job) (1 - up)"},
            width=8,
            is_failure=True,
            decimals=0,
        ),
        Panel(Kind.LINES, "Slowest scrape", "s", {"{{job}}": "max by (job) (scrape_duration_seconds)"}, width=8),
        Panel(Kind.TABLE, "Last reload", "none", reloaded, width=8, states={0: ("failed", "red"), 1: ("ok", "green")}),
        Panel(
            Kind.LINES,
            "Rule groups' time, of their interval",
            "percentunit",
            {"{{instance}} {{group}}": f"max by (instance, group) ({short})"},
            "A group that takes its whole interval misses evaluations.",
        ),
        Panel(Kind.LINES, "Rule evaluations lost", "ops", failures, is_failure=True),
    ]


def _remote_write() -> list[Panel]:
    queue, sent = "{{instance}} {{remote_name}}", f"{REMOTE_WRITE_SENT}{_CHOSEN}"
    refused = _rate("remote_storage_samples_failed_total", "remote_name")
    return [
        Panel(Kind.LINES, "Behind by", "s", {queue: f"timestamp({sent}) - ({sent} > 0)"}, width=8),
        Panel(Kind.LINES, "Samples waiting", "short", {queue: _value("remote_storage_samples_pending")}, width=8),
        Panel(Kind.LINES, "Samples refused", "ops", {queue: refused}, width=8, is_failure=True),
    ]
