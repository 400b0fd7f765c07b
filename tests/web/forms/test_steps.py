"""What holds for every form, mostly shown on the one for credits."""

from concurrent.futures import ThreadPoolExecutor

from gpuledger.web.forms.routes import FORMS
from tests.scenario import job_table
from tests.web.forms.visitor import visiting

CREDIT = {"team": "vision", "amount": "5", "reason": "Outage"}


def totals(site, month="2026-10"):
    return {one.team: str(one.total) for one in site.ledger.statement(month).teams}


def logged(site):
    return [(one.user.partition(" ")[0], one.action) for one in site.ledger.log() if one.action != "token"][1:]


def test_a_credit_is_posted_once_however_often_it_is_confirmed(office):
    preview = office.open("/forms/credit").submit(**CREDIT)
    assert preview.headline == "Credit vision $5.00?"
    assert preview.effect == [("vision, October 2026", "$20.00", "-$5.00", "$15.00")]
    assert (totals(office)["vision"], logged(office)) == ("20.00", [])
    with ThreadPoolExecutor(4) as clicks:
        receipts = [*clicks.map(lambda _: preview.confirm(), range(4)), preview.confirm()]
    assert {(one.headline, one.response.request.method) for one in receipts} == {("Done: credit vision $5.00", "GET")}
    assert (totals(office)["vision"], logged(office)) == ("15.00", [("ops", "credit")])
    # Going back in the browser makes a new preview of the same form.
    assert "This repeats credit 1" in office.open("/forms/credit").submit(**CREDIT).hints[None]


def test_a_preview_that_is_out_of_date_posts_nothing(office):
    credit, close = office.open("/forms/credit").submit(**CREDIT), office.open("/forms/close").submit()
    move = office.open("/forms/reassign").submit(workload="bert", payer="vision", reason="Wrong team")
    assert close.headline == "Close October 2026 at $30.00?"
    office.books.ingest(job_table("late,nlp,1,-80,-79"))
    again = close.confirm()
    assert ("out-of-date" in again.content, again.headline, logged(office)) == (
        True,
        "Close October 2026 at $32.00?",
        [],
    )
    assert again.confirm().headline == "Done: close October 2026 at $32.00"
    # Both would now go on November's statement, which nobody has confirmed.
    for earlier in (credit, move):
        assert "out-of-date" in (now := earlier.confirm()).content and "statement of November 2026" in now.text
    assert logged(office) == [("ops", "close")]


def test_two_admins_who_answer_one_complaint_learn_of_each_other(office):
    first, second = (office.open("/forms/credit").submit(**CREDIT | {"reason": words}) for words in ("Outage", "Down"))
    first.confirm()
    again = second.confirm()
    assert "out-of-date" in again.content and "has a credit of $5.00 for that month already: Outage" in again.text
    assert totals(office)["vision"] == "15.00"
    assert "below zero" not in again.text and "below zero" in again.submit(step="preview", amount="16").text


def test_new_usage_does_not_outdate_a_credit(office):
    preview = office.open("/forms/credit").submit(**CREDIT)
    office.books.ingest(job_table("late,vision,1,-80,-79"))
    assert preview.confirm().effect == [("vision, October 2026", "$22.00", "-$5.00", "$17.00")]


def test_a_mistake_is_a_hint_beside_its_field_and_nothing_typed_is_lost(office):
    form = office.open("/forms/credit")
    for name, typed, words in (
        *(
            ("amount", text, "is not an amount of USD")
            for text in ("abc", "1,250", "1.250", "0", "0.001", "€5", "1e99")
        ),
        ("team", "visoin", "Did you mean 'vision'?"),
        ("team", "<b>", "No team is called '<b>'."),
        ("reason", " ", "Fill this in."),
        ("reason", "a\0b", "Write one line"),
        ("month", "never", "month"),
    ):
        page = form.submit(**CREDIT | {"reference": "T-1", name: typed})
        assert page.response.status_code == 200 and words in page.hints[name], page.hints
        assert page.values["reference"] == ["T-1"] and "gpuledger" not in page.hints[name]
    for copied in ("$1,250.00", "1,250.00", " 1250 ", "1.250,00", "1 250 usd", "-$1250,0"):
        assert form.submit(**CREDIT | {"amount": copied}).headline == "Credit vision $1,250.00?"
    assert form.submit(**CREDIT).submit(step="edit").values["amount"] == ["5"]
    assert logged(office) == []


def test_no_form_gives_an_error_page_for_nonsense(office):
    names = ("month", "of", "id", "team", "amount", "reason", "workload", "payer", "since", "through", "until")
    names += ("role", "holder", "name", "expires", "length", "nodes", "at", "gpu")
    token = office.open("/forms/credit").values["csrf_token"]
    client = office.open("/admin").client
    for name in FORMS:
        for text in ("", "x", "9" * 30, "2026-10", "0001-01-01"):
            values = dict.fromkeys(names, text)
            assert client.get(f"/forms/{name}", params=values).status_code == 200, (name, text)
            confirmed = values | {"csrf_token": token, "step": "confirm", "key": "0" * 32}
            assert client.post(f"/forms/{name}", data=confirmed).status_code == 200, (name, text)
    assert logged(office) == []


def test_another_site_cannot_confirm(office):
    preview = office.open("/forms/credit").submit(**CREDIT)
    with visiting(office, "admin") as other_session:
        foreign = other_session("/forms/credit").values["csrf_token"]
    for token in ("", foreign):
        page = preview.submit(step="confirm", csrf_token=token)
        assert page.response.status_code == 403 and "Nothing was posted" in page.hints[None]
    office.open("/forms/credit", **preview.values, step="confirm")
    assert logged(office) == []


def test_only_an_admin_has_the_forms(office):
    receipt = str(office.open("/forms/credit").submit(**CREDIT).confirm().response.url)
    preview = office.open("/forms/credit").submit(**CREDIT | {"amount": "6"})
    for who in ("finance", "nlp"):
        with visiting(office, who) as visit:
            home = visit("/statements")
            token = home.client.get("/api/v1/me").json()["csrf_token"]
            for name in FORMS:
                posted = home.client.post(
                    f"/forms/{name}", data=preview.values | {"csrf_token": token, "step": "confirm"}
                )
                assert {visit(f"/forms/{name}").response.status_code, posted.status_code} <= {403, 404}, name
            assert (visit(receipt).response.status_code, visit("/tokens").response.status_code) == (404, 403)
            assert "/forms/" not in home.response.text and "/admin" not in home.response.text
    assert logged(office) == [("ops", "credit")]
