from datetime import timedelta

from gpuledger.core import times
from tests.web.conftest import CLOSED


def test_only_an_admin_accepts_waste_and_a_tenant_is_not_told_why(own_site):
    with own_site() as site:
        finding = next(one for one in site.get("admin", "waste", month=CLOSED)["findings"] if one["workload"])
        until = times.to_datetime(site.ledger._clock.now_ms()).date() + timedelta(days=30)
        asked = {"ids": [finding["id"]], "until": str(until), "reason": "A secret of another team"}
        for who, status in (("vision", 403), ("finance", 403), ("admin", 200)):
            with site.client(who) as client:
                assert client.post(f"/api/v1/waste/accept?month={CLOSED}", json=asked).status_code == status
        assert site.get("admin", "waste", month=CLOSED)["accepted"][0]["acceptance"]["reason"] == asked["reason"]
        for team in ("vision", "nlp"):
            own = site.get(team, "waste", month=CLOSED)
            assert len(own["accepted"]) == (team == finding["team"]) and "secret" not in str(own)
        job = site.get(finding["team"], "job", name=finding["subject"], month=CLOSED)
        assert finding["id"] in [one["id"] for one in job["waste"]] and "secret" not in str(job)
        with site.client("admin") as client:
            assert asked["reason"] in client.get(f"/waste?month={CLOSED}").text
            assert client.post("/api/v1/waste/withdraw", json={"id": finding["id"], "reason": "x"}).status_code == 200
        assert site.get("admin", "waste", month=CLOSED)["accepted"] == []
