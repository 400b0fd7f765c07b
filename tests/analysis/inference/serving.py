"""Scenarios of served models. A GPU-hour costs 3.60, so a pod costs a tenth of a cent a second."""

from decimal import Decimal

from tests.scenario import DAY, HOUR, Recording, period

RATE = "rate = [{ per_gpu_hour = 3.6 }]\n"
SPREAD = RATE + 'team = [{ name = "platform", match = { namespace = "llm" }, spread = "tokens" }]\n'
ALL = period(-DAY, 3 * DAY)
STEP = 120


class Site(Recording):
    """Counters get a last sample at `end`, so that their totals are the rate times the length."""

    def worker(self, name, start=0, end=2 * HOUR, util=50, **more):
        node = name.replace("/", "-")
        card = {key: more.pop(key) for key in ("model", "power") if key in more}
        return self.pod(name, start, end, node=node, **more).gpu(node, start, end, name, node=node, util=util, **card)

    def engine(self, name, model, start=0, end=2 * HOUR, **rates):
        return self.vllm(name, model, start, end, STEP, **rates).vllm(
            name, model, end - 1, end, since=start - 1, **rates
        )

    def replica(self, name, model, start=0, end=2 * HOUR, **rates):
        return self.worker(name, start, end).engine(name, model, start, end, **rates)

    def calls(self, caller, model, start=0, end=2 * HOUR, **rates):
        self.litellm(caller, model, start, end, STEP, **rates)
        return self.litellm(caller, model, end - 1, end, since=start - 1, **rates)


def owned_by(owner):
    kind, name = owner.split("/")
    return {"created_by_kind": kind, "created_by_name": name}


def figures(report, *names):
    """Returns some figures of each row, by its keys. Money is a float."""
    rows = {}
    for row in report.rows:
        key, values = [row[name] for name in report.by], [row[name] for name in names]
        values = [float(value) if isinstance(value, Decimal) else value for value in values]
        rows[tuple(key) if key[1:] else key[0]] = tuple(values) if names[1:] else values[0]
    return rows


def codes(report):
    return {finding.code for finding in report.findings}


def totals_of(statement):
    return {summary.team: float(summary.total) for summary in statement.teams}
