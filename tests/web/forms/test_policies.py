from contextlib import nullcontext

from tests.actions.stand_ins import POLICY, Site, idle
from tests.scenario import MINUTE, Recording, stop_clock, unix
from tests.web.conftest import Served, serving
from tests.web.forms.visitor import visiting
from tests.web.test_actions import due_minutes, warned  # noqa: F401 - a fixture


def test_a_team_sees_and_puts_off_only_its_own_action_and_only_once(warned):  # noqa: F811
    with visiting(warned, "lab") as visit:
        pages = visit("/actions", month="2026-11"), visit("/case", id=warned.ids["lab"])
        assert all("lab/nb" in page.text and "nlp" not in page.response.text for page in pages)
        assert {visit(path, id=warned.ids["nlp"]).response.status_code for path in ("/case", "/forms/snooze")} == {404}
        preview = visit("/forms/snooze", id=warned.ids["lab"]).submit(length="5m")
        assert preview.submit(step="confirm", id=warned.ids["nlp"]).response.status_code == 404
        assert [preview.confirm().headline[:5] for _ in range(2)] == ["Done:"] * 2
    assert due_minutes(warned) == {"lab": 55, "nlp": 50}


def test_an_admin_resets_the_breaker_and_undoes_an_action(books, monkeypatch):
    def record(start, end):
        return idle(
            idle(Recording(), 0, start * MINUTE, end * MINUTE, "lab/a"), 1, start * MINUTE, end * MINUTE, "lab/b"
        )

    engine = Site(books.configure(POLICY + "[actions]\nmax_actions = 1\n").ingest(record(0, 30)))
    monkeypatch.setattr("gpuledger.actions.registry.open_levers", lambda *_: nullcontext([engine.lever]))
    engine.round(30 * MINUTE)
    stop_clock(unix(51 * MINUTE))
    books.ingest(record(30, 51))
    assert set(engine.round(51 * MINUTE).values()) == {"held_back"}
    assert engine.findings == ["breaker_tripped"]
    tokens = {"admin": books.ledger.create_token(admin=True, name="ops")[1]}
    with serving(books.ledger) as url, visiting(Served(books, tokens, url), "admin") as visit:
        assert "The breaker tripped" in visit("/actions").text
        preview = visit("/forms/reset-breaker").submit(reason="Both are idle")
        assert "lab/a" in preview.text and "lab/b" in preview.text and books.ledger.act().breaker_tripped_at
        preview.confirm()
        assert set(engine.round(51 * MINUTE).values()) == {"act"}
        case = next(one for one in engine.cases if one.subject == "lab/a")
        preview = visit("/forms/undo-action", id=case.id).submit(reason="It is needed")
        assert "This will start it." in preview.text and engine.lever.undone == []
        engine.lever.failing = {"undo"}
        assert preview.confirm().hints == {None: "To undo is forbidden."}
        engine.lever.failing = set()
        assert [preview.confirm().headline for _ in range(2)] == ["Done: undo the action on lab/a"] * 2
    assert engine.lever.undone == ["a"]
    assert [(one.user[:3], one.action) for one in books.ledger.log()[-2:]] == [("ops", "reset"), ("ops", "undo")]
