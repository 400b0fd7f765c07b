import re

import pytest

from tests.actions.stand_ins import POLICY, Site, idle
from tests.scenario import MINUTE, Recording, unix
from tests.web.conftest import Served, serving
from tests.web.test_access import csrf_token_in


@pytest.fixture
def warned(books):
    """The teams lab and nlp each have a pod that was warned at minute 30, and is due at minute 50."""
    recording = idle(idle(Recording(), 0, 0, 30 * MINUTE, "lab/nb"), 1, 0, 30 * MINUTE, "nlp/secret")
    policy = POLICY.replace('"lab"', '["lab", "nlp"]') + '[schedule]\nlink = "https://gpus.example.org"'
    engine = Site(books.configure(policy).ingest(recording))
    engine.round(30 * MINUTE)
    tokens = {"lab": books.ledger.create_token(team="lab")[1], "admin": books.ledger.create_token(admin=True)[1]}
    tokens["finance"] = books.ledger.create_token(finance=True)[1]
    with serving(books.ledger) as url:
        site = Served(books, tokens, url)
        site.keys = {one.team: re.search(r"key=(\S+)", one.finding.remedy)[1] for one in engine.inbox.notices}
        site.ids = {case.team: case.id for case in engine.cases}
        yield site


def due_minutes(site):
    return {case.team: (case.due_at.timestamp() - unix(0)) / MINUTE for case in site.ledger.action_log().actions}


def test_the_link_snoozes_with_no_sign_in_but_only_by_its_form(warned):
    key = warned.keys["lab"]
    with warned.client() as browser:
        page = browser.get("/snooze", params={"key": key})
        form = {"key": key, "csrf_token": csrf_token_in(page)}
        assert "lab/nb has left its GPU idle" in page.text
        assert browser.post("/snooze", data={"key": key}).status_code == 403
        for wrong in ("", key[:-1], warned.ids["lab"], key.replace(warned.ids["lab"], warned.ids["nlp"])):
            assert browser.get("/snooze", params={"key": wrong}).status_code == 404
            assert browser.post("/snooze", data=form | {"key": wrong}).status_code == 404
        assert due_minutes(warned) == {"lab": 50, "nlp": 50}
        assert [browser.post("/snooze", data=form).status_code for _ in range(2)] == [200, 409]
    assert due_minutes(warned) == {"lab": 110, "nlp": 50}


def test_a_tenant_sees_and_snoozes_only_its_own(warned):
    def post(who, path, **body):
        with warned.client(who) as client:
            return client.post(f"/api/v1/actions/{path}", json=body).status_code

    for path in ("actions", "actions/log"):
        assert [one["subject"] for one in warned.get("lab", path)["actions"]] == ["lab/nb"]
        assert len(warned.get("finance", path)["actions"]) == 2
    own, other = warned.ids["lab"], warned.ids["nlp"]
    assert warned.get("lab", "actions/log", 404, id=other) == warned.get("lab", "actions/log", 404, id="0")
    assert [post("lab", "snooze", id=one, length="5m") for one in (other, own)] == [404, 200]
    assert post("finance", "snooze", id=own) == 403 and due_minutes(warned) == {"lab": 55, "nlp": 50}
    assert [post(who, "undo", id=own, reason="x") for who in ("lab", "admin")] == [403, 400]
    assert [post(who, "reset", reason="x") for who in ("lab", "admin")] == [403, 200]


def test_a_tenant_sees_only_its_own_savings(warned):
    for who, teams in (("lab", ["lab"]), ("finance", ["lab", "nlp"])):
        rows = warned.get(who, "actions/saved", month="2026-11")["saved"]["rows"]
        assert [(row["team"], row["warnings"]) for row in rows] == [(team, 1) for team in teams]
