"""The dashboard of burn-in runs, from the `nvcre_*` families, scraped with honorLabels."""

from gpuledger.monitoring.stack.dashboards.layout import LABELS_ONLY, Dashboard, Kind, Panel, Variable, ahead, if_empty
from gpuledger.monitoring.stack.options import Options
from gpuledger.monitoring.stack.rules.dialects import Dialects
from gpuledger.monitoring.stack.rules.readiness_alerts import failures_in_an_hour

_CHOSEN = 'namespace=~"$namespace"'
_OF_A_JOB = "{{job}} {{measurement}}"
_LOST_TIME = ("lost_work", "reschedule", "resume", "checkpoint_save")


def _family(name: str, *matchers: str) -> str:
    return f"nvcre_{name}{{{', '.join((_CHOSEN, *matchers))}}}"


def _measured(name: str) -> str:
    return f"max by (namespace, job, measurement) ({ahead(_family(f'goodput_{name}'))})"


def readiness_board(options: Options) -> Dashboard:
    rows = {"Verdicts": _verdicts(), "Hardware": _hardware(options), "Performance": _performance(), "Engine": _engine()}
    rows = {
        title: if_empty("Needs a run of gpuledger certify, or a Certification", *own) for title, own in rows.items()
    }
    variables = (Variable("namespace", '{__name__=~"nvcre_(certification|job)_status"}'),)
    return Dashboard(
        "GPU readiness", "Certifications, and what their burn-in jobs measured.", "now-24h", variables, rows
    )


def _verdicts() -> list[Panel]:
    def states(kind: str) -> str:
        return f"max by (namespace, {kind}, status) ({_family(f'{kind}_status')})"

    kinds = ("certification", "workflow", "job")
    counts = {kind: {"{{status}}": f"sum by (status) ({states(kind)})"} for kind in kinds}
    return [
        *(Panel(Kind.STAT, f"{kind.title()}s", "none", counts[kind], width=8) for kind in kinds),
        *(Panel(Kind.TABLE, f"Each {kind}", LABELS_ONLY, f"{states(kind)} == 1", width=8) for kind in kinds),
    ]


def _hardware(options: Options) -> list[Panel]:
    failures = f"sum by (node) ({failures_in_an_hour(Dialects(options.telemetry), _CHOSEN)})"
    flagged = f"topk(10, max by (namespace, job) ({_family('job_failed_nodes')}))"
    domains = {
        f"{{{{domain}}}} {outcome}": "count by (domain) "
        f"(max by (domain, node) ({_family(f'topology_{outcome}_nodes')}) == 1)"
        for outcome in ("validated", "failed")
    }
    return [
        Panel(
            Kind.LINES,
            "Hardware failures in the last hour",
            "none",
            {"{{node}}": failures},
            width=8,
            is_failure=True,
            decimals=0,
            if_empty="No certification has found a failure",
        ),
        Panel(Kind.RANKING, "Failed nodes by job", "none", {"{{job}}": flagged}, width=8, warn_above=1),
        Panel(
            Kind.RANKING,
            "Nodes by topology domain",
            "none",
            domains,
            width=8,
            if_empty="Needs a certification with topology domains",
        ),
    ]


def _performance() -> list[Panel]:
    def peak(name: str) -> dict[str, str]:
        return {"{{job}} {{nccl_test}}": f"max by (namespace, job, nccl_test) ({ahead(_family(name))})"}

    lost = {f"{_OF_A_JOB} {part.replace('_', ' ')}": _measured(f"{part}_time_seconds") for part in _LOST_TIME}
    sizes = f"max by (job, nccl_test, message_size_bytes) (last_over_time({_family('nccl_busbw_gbs')}[$__range]))"
    about = "The best message size. A mean over sizes would say more about the sizes than about the fabric."
    return if_empty(
        "Needs a certification with a training job",
        Panel(Kind.LINES, "Goodput", "percentunit", {_OF_A_JOB: _measured("ratio")}, step="2m"),
        Panel(Kind.STACKED, "Time not spent training", "s", lost, step="2m"),
        Panel(Kind.LINES, "TFLOP/s a GPU", "none", {_OF_A_JOB: _measured("avg_tflops_per_gpu")}, step="2m"),
        Panel(Kind.LINES, "Step time", "s", {_OF_A_JOB: _measured("avg_step_time_seconds")}, step="2m"),
    ) + if_empty(
        "Needs a certification with an NCCL test",
        Panel(Kind.LINES, "Peak bus bandwidth", "GBs", peak("nccl_busbw_gbs"), about, width=8, step="2m"),
        Panel(Kind.LINES, "Peak algorithm bandwidth", "GBs", peak("nccl_algbw_gbs"), about, width=8, step="2m"),
        Panel(Kind.TABLE, "Bus bandwidth by message size", "GBs", {"Bus bandwidth": f"sort_desc({sizes})"}, width=8),
    )


def _engine() -> list[Panel]:
    def percentile(part: float, histogram: str) -> str:
        return f"histogram_quantile({part}, sum by (le) (rate({_family(f'{histogram}_bucket')}[$__rate_interval])))"

    passes = {"{{result}}": f"sum by (result) (rate({_family('reconcile_total')}[$__rate_interval]))"}
    return [
        Panel(Kind.LINES, "Reconciliations", "ops", passes, width=8),
        Panel(Kind.LINES, "Reconciliation time p99", "s", percentile(0.99, "reconcile_duration_seconds"), width=8),
        Panel(Kind.LINES, "Health check p95", "s", percentile(0.95, "node_health_check_duration_seconds"), width=8),
    ]
