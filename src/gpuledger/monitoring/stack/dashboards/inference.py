"""The dashboard of served models. Its figures are the ledger's, since PromQL knows neither prices nor workers."""

from gpuledger.monitoring.stack.dashboards.layout import Dashboard, Kind, Panel, Variable, ahead, if_empty, money
from gpuledger.monitoring.stack.options import Options

_FROM_THE_LEDGER = "From gpuledger serve, for the month so far."
_PRICE = f"{_FROM_THE_LEDGER} The cost is the bill's for all of a model's pods, with their idle time."
_OVERALL_PRICE = 'gpuledger_model_month_cost_per_million_tokens{model=~"$model", kind="all"}'
_NEEDS_TOKENS = "Needs gpuledger serve, a [[rate]] and a scrape of the inference servers"


def _by_model(name: str, matchers: str = "", *labels: str) -> str:
    """Counts each figure once, since a standby process exports it too."""
    return f'max by ({", ".join(("model", *labels))}) (gpuledger_model_month_{name}{{model=~"$model"{matchers}}})'


def _price_of(kind: str, *labels: str) -> str:
    return _by_model("cost_per_million_tokens", f', kind="{kind}"', *labels)


def inference_board(options: Options) -> Dashboard:
    unit, cost = money(options.currency), _by_model("cost")
    inputs, outputs = (_by_model("tokens", f', kind="{kind}"') for kind in ("input", "output"))
    tokens, coverage = f"{inputs} + {outputs}", _by_model("counted_ratio")
    # Where every model serves, the idle cost is a known 0.
    idle_cost = f"sum({cost} * ({tokens} == bool 0))"
    split = f"{_PRICE} A split is measured by prefill and decode time, or else estimated by a stated weight."
    so_far = f"max by (model) ({ahead(_OVERALL_PRICE)})"
    # Grafana cuts long names off at their end, and an estimate must stay marked.
    marked = "{{split}}: {{model}}"

    def ranking(title: str, unit: str, expr: str, about: str = _FROM_THE_LEDGER, legend: str = "{{model}}") -> Panel:
        return Panel(Kind.RANKING, title, unit, {legend: f"sort_desc({expr})"}, about)

    rows = {
        "The month so far": [
            Panel(Kind.STAT, "Tokens", "short", f"sum({tokens})", _FROM_THE_LEDGER, width=8),
            Panel(Kind.STAT, "Cost", unit, f"sum({cost})", _PRICE, width=8),
            Panel(Kind.STAT, "Cost of models that served nothing", unit, idle_cost, _FROM_THE_LEDGER, width=8),
            ranking("Tokens by model", "short", tokens),
            ranking("Cost by model", unit, cost, _PRICE),
        ],
        "The cost of a million tokens": [
            ranking("Input and output together", unit, _price_of("all"), _PRICE),
            Panel(Kind.LINES, "As the month went on", unit, {"{{model}}": so_far}, _PRICE, step="2m"),
            ranking("Input", unit, _price_of("input", "split"), split, marked),
            ranking("Output", unit, _price_of("output", "split"), split, marked),
        ],
        "How much was counted": [
            Panel(
                Kind.RANKING,
                "Held time in which the counters were read",
                "percentunit",
                {"{{model}}": f"sort({coverage})"},
                "Tokens that were not counted make the others look dearer. A pod has no counters while it starts.",
                width=24,
            )
        ],
    }
    rows = {title: if_empty(_NEEDS_TOKENS, *panels) for title, panels in rows.items()}
    model = Variable("model", "gpuledger_model_month_gpu_hours")
    return Dashboard("GPU inference", "What served models cost, by the token.", "now/M", (model,), rows)
