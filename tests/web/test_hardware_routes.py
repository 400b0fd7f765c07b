"""An admin takes a fault to its repair and its refund over the API, and nobody else may."""

from tests.analysis.reliability.hardware import Node
from tests.books.months import RATE
from tests.scenario import HOUR, Sacct
from tests.web.conftest import Served, serving


def test_a_repair_and_a_refund(books):
    node = Node().works(0, 0, 2 * HOUR, job=1).idles(0, 2 * HOUR, 4 * HOUR).xid(79, 2 * HOUR, 4 * HOUR)
    ledger = books.configure(RATE).ingest(node, Sacct().run(1, 0, 2 * HOUR, state="FAILED")).ledger
    roles = {"admin": {"admin": True, "name": "ops"}, "finance": {"finance": True}, "a": {"team": "a"}}
    tokens = {who: ledger.create_token(**role)[1] for who, role in roles.items()}
    with serving(books.ledger) as url:
        site = Served(books, tokens, url)

        def post(who, path, **body):
            with site.client(who) as client:
                return client.post(f"/api/v1/{path}", json=body)

        repair = {"nodes": "n1", "note": "Reseated", "at": "2026-11-02T03:00:00Z"}
        for who in ("finance", "a"):
            assert post(who, "repairs", **repair).status_code == 403
            assert post(who, "faults/credits/accept", ids=["all"]).status_code == 403
        assert [one["status"] for one in site.get("finance", "faults", open=True)["nodes"]] == ["critical"]
        assert post("admin", "repairs", **repair | {"nodes": "n9"}).status_code == 400
        assert post("admin", "repairs", **repair).json()["repairs"][0]["by"] == ledger.log()[-1].user
        assert site.get("finance", "faults", open=True)["nodes"] == []
        totals = site.get("finance", "reliability")["totals"]
        assert (totals["availability"], totals["outages"], totals["refund_cost"]) == (0.75, 1, "4.00")
        assert [one["amount"] for one in post("admin", "faults/credits/accept", ids=["all"]).json()["credits"]] == [
            "-4.00"
        ]
        assert [row["due"] for row in site.get("finance", "faults/credits")["rows"]] == ["0.00"]
