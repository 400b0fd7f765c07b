"""What a tab does in real Chromium once its session has ended, or another tab has signed in again."""

import pytest

from tests.web.conftest import CLOSED
from tests.web.test_access import sign_in
from tests.web.test_browser import browser, press  # noqa: F401 - a fixture


@pytest.fixture
def tab(browser, site):  # noqa: F811
    # No script is needed, and drawing the charts would take most of the time.
    context = browser.new_context(java_script_enabled=False)
    context.set_default_timeout(90_000)
    page = context.new_page()
    page.goto(f"{site.url}/statements?month={CLOSED}")
    enter(page, site.tokens["vision"])
    yield page
    context.close()


def enter(page, token):
    page.get_by_label("Token").fill(token)
    press(page, "button", "Sign in", drawn=False)


def sign_in_again(context, site, who):
    other = context.new_page()
    other.goto(f"{site.url}/sign-in")
    enter(other, site.tokens[who])


def teams_of(page, site):
    return page.request.get(f"{site.url}/api/v1/me").json().get("teams")


def test_a_download_follows_the_sign_in(tab, site):
    tab.context.clear_cookies()
    press(tab, "link", "CSV", within="#downloads", drawn=False)
    tab.get_by_label("Token").fill(site.tokens["vision"])
    with tab.expect_download() as download:
        tab.get_by_role("button", name="Sign in").click()
    assert "vision" in download.value.path().read_text() and tab.inner_text("h1") == "You are signed in"


def test_signing_out_and_in_works_after_another_tab_has_signed_in(tab, site):
    sign_in_again(tab.context, site, "nlp")
    press(tab, "button", "Sign out", drawn=False)
    assert "You are signed out" in tab.inner_text("main") and teams_of(tab, site) is None
    sign_in_again(tab.context, site, "nlp")
    enter(tab, site.tokens["vision"])
    assert teams_of(tab, site) == ["vision"]


def test_a_form_whose_session_has_ended_leads_back_to_its_page(site):
    with site.client() as client:
        sent = client.post("/forms/credit", headers={"Referer": f"{site.url}/forms/credit?team=nlp"})
    assert sent.headers["location"] == "/sign-in?next=%2Fforms%2Fcredit%3Fteam%3Dnlp"


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Sec-Fetch-Site": "same-origin"}, 303),
        ({"Origin": "{own}"}, 303),
        ({"Sec-Fetch-Site": "same-site", "Origin": "{own}"}, 403),
        ({"Origin": "http://example.invalid"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_an_out_of_date_form_counts_only_from_the_services_own_pages(site, headers, status):
    with site.client() as client:
        sign_in(client, site.tokens["nlp"])
        headers = {name: value.format(own=site.url) for name, value in headers.items()}
        assert client.post("/sign-out", data={"csrf_token": "old"}, headers=headers).status_code == status
        assert (client.get("/api/v1/me").status_code == 200) == (status == 403)
