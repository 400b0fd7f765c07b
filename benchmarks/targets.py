"""The table of targets in docs/reference/performance.md, from the benchmarks that measure its rows."""

from benchmarks.harness.bench import Bench
from benchmarks.harness.progress import say
from benchmarks.harness.table import Comparison, markdown
from benchmarks.ingests import ingest, job_table
from benchmarks.pages import beside_ingest
from benchmarks.queries import answers, inventory, report

TITLE = "each piece of work against its baseline"
PARTS = (ingest, answers, beside_ingest, job_table, inventory, report)


def measure(bench: Bench) -> list[Comparison]:
    comparisons = []
    for part in PARTS:
        results = part.measure(bench)
        # The whole takes minutes, so each part's figures are shown as they come, with its details.
        say(markdown(part.__name__, results))
        comparisons += [result for result in results if isinstance(result, Comparison)]
    return comparisons
