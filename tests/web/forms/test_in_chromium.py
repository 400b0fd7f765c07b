from tests.web.forms.test_steps import logged, totals
from tests.web.test_browser import browser, press, signed_in  # noqa: F401 - a fixture


def test_a_month_is_closed_without_javascript_and_a_reload_posts_nothing(office, browser):  # noqa: F811
    with signed_in(browser, office.url, office.tokens["admin"], java_script_enabled=False) as page:
        for name in ("Admin", "Give a credit"):
            press(page, "link", name, drawn=False)
        for label, text in (("Team", "nlp"), ("Amount in USD", "2.50"), ("Reason", "Outage")):
            page.get_by_label(label, exact=True).fill(text)
        for name in ("Preview", "Post it"):
            press(page, "button", name, drawn=False)
        page.reload()
        for name in ("Back to Month end", "Close October 2026"):
            press(page, "link", name, drawn=False)
        for name in ("Preview", "Close the month"):
            press(page, "button", name, drawn=False)
        assert page.inner_text("h1") == "Done: close October 2026 at $27.50"
    assert (totals(office)["nlp"], logged(office)) == ("7.50", [("ops", "credit"), ("ops", "close")])


def test_a_double_click_still_shows_a_tokens_secret(office, browser):  # noqa: F811
    with signed_in(browser, office.url, office.tokens["admin"]) as page:
        page.goto(f"{office.url}/forms/token?name=ann&holder=nlp")
        press(page, "button", "Preview")
        # While the ledger is locked the first click cannot be answered, so the second finds the same page.
        with office.ledger._store.write():
            clicks = "button => { button.click(); setTimeout(() => button.click()); }"
            page.get_by_role("button", name="Make the token").evaluate(clicks)
        assert page.inner_text("#secret").startswith("gpl_")
        page.go_back()
        assert page.inner_text("h1") == "Make a token"
    assert len(office.ledger.tokens()) == 4
