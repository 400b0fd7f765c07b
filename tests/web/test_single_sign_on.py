"""Sign-in through a real OpenID provider, both directly and behind the real oauth2-proxy."""

import logging
import time
from contextlib import contextmanager
from types import SimpleNamespace

import httpx
import pytest

import gpuledger
from gpuledger import InputError
from tests.scenario import Books
from tests.testbed.servers import _free_address, _wait
from tests.testbed.sign_in import CLIENT_ID, CLIENT_SECRET, oauth2_proxy, openid_provider, pass_provider
from tests.web.conftest import OPEN, serving
from tests.web.people import RATE, books_of_people

GROUPS = {"ana": ["staff"], "bo": ["staff", "team-speech"], "cy": "gpu-admins", "di": ["deans"], "eve": ["guests"]}
ACCOUNTS = {
    login: {"preferred_username": login, "email": f"{login}@example.org", "email_verified": True, "groups": groups}
    for login, groups in GROUPS.items()
} | {"unnamed": {"groups": ["gpu-admins"], "email": "cy@example.org", "email_verified": False}}
MAPPED = """
admin_groups = ["gpu-admins"]
team_group_prefix = "team-"
department_groups = { deans = "science" }
user_groups = ["staff"]
"""
DEPARTMENT = '[[department]]\nname = "science"\nteams = ["nlp"]\n'
# The service is known by this address. A browser that comes back is pointed at whichever replica the test chooses.
CALLBACK = "http://127.0.0.1:1/sign-in/callback"


def oidc_settings(issuer, callback=CALLBACK):
    return f"""{RATE}{DEPARTMENT}
[service.oidc]
issuer = "{issuer}"
client_id = "{CLIENT_ID}"
client_secret_file = "secret"
redirect_url = "{callback}"
scopes = ["profile", "email", "groups"]
{MAPPED}"""


@pytest.fixture(scope="module")
def company(tmp_path_factory):
    folder, proxy_address = tmp_path_factory.mktemp("company"), _free_address()
    with openid_provider(
        folder / "provider", ACCOUNTS, [CALLBACK, f"http://{proxy_address}/oauth2/callback"]
    ) as issuer:
        books = books_of_people(folder / "books").configure(oidc_settings(issuer))
        (books.folder / "secret").write_text(f"{CLIENT_SECRET}\n")
        with serving(books.ledger) as url:
            yield SimpleNamespace(issuer=issuer, books=books, url=url, proxy_address=proxy_address)


@pytest.fixture
def browser(company):
    with httpx.Client(base_url=company.url, timeout=60, trust_env=False) as client:
        yield client


@contextmanager
def other_service(folder, settings, secret=CLIENT_SECRET, place=None):
    books = Books(folder, settings, place)
    (folder / "secret").write_text(secret)
    with serving(books.ledger) as url, httpx.Client(base_url=url, timeout=60, trust_env=False) as browser:
        yield books, browser


def begin(browser, login, target="/"):
    """Returns the path that the provider sends the browser back to."""
    back = pass_provider(browser, browser.get("/sign-in/provider", params={"next": target}), login)
    return httpx.URL(back).raw_path.decode()


def sign_in(browser, login, target="/"):
    return browser.get(begin(browser, login, target))


def is_signed_in(browser):
    return browser.get("/api/v1/me").status_code == 200


@pytest.mark.parametrize(
    ("login", "role", "held"),
    [("ana", "user", {"vision": 10, "nlp": 4}), ("bo", "team", {"speech": 8}), ("di", "team", {"nlp": 4})],
)
def test_groups_decide_what_a_person_sees(browser, login, role, held):
    assert sign_in(browser, login, f"/me?month={OPEN}").headers["location"] == f"/me?month={OPEN}"
    me = browser.get("/api/v1/me").json()
    assert (me["name"], me["role"]) == (login, role)
    assert {row["team"]: row["held_gpu_hours"] for row in browser.get("/api/v1/report").json()["rows"]} == held


def test_an_admin_acts_under_their_own_name_and_no_secret_is_kept(company, browser, caplog):
    caplog.set_level(logging.DEBUG, "gpuledger")
    back = begin(browser, "cy")
    session = browser.get(back).cookies["gpuledger_session"]
    credit = {"team": "vision", "amount": "1.00", "reason": "Outage", "month": OPEN}
    assert browser.post("/api/v1/credits", json=credit).status_code == 403
    own = {"X-CSRF-Token": browser.get("/api/v1/me").json()["csrf_token"]}
    assert browser.post("/api/v1/credits", json=credit, headers=own).status_code == 200
    assert company.books.ledger.log()[-1].user == "cy"
    kept = caplog.text.encode() + b"".join(
        file.read_bytes() for file in company.books.path.rglob("*") if file.is_file()
    )
    # Every JSON web token begins with eyJhbGci.
    secrets = CLIENT_SECRET, session, httpx.URL(back).params["code"], "eyJhbGci"
    assert [secret for secret in secrets if secret.encode() in kept] == []


@pytest.mark.parametrize(("login", "said"), [("eve", "eve is in no group"), ("unnamed", "preferred_username")])
def test_nobody_else_gets_in(browser, login, said):
    refused = sign_in(browser, login)
    assert (refused.status_code, said in refused.text, is_signed_in(browser)) == (403, True, False)


def test_only_the_browser_that_began_a_sign_in_can_finish_it_and_only_once(company, browser):
    back = begin(browser, "ana")
    attempt = {one.name: one.value for one in browser.cookies.jar if "attempt" in one.name}
    with httpx.Client(base_url=company.url, trust_env=False) as another:
        assert (another.get(back).status_code, is_signed_in(another)) == (400, False)
        assert browser.get(back).status_code == 303
        another.cookies.update(attempt)
        assert ("invalid_grant" in another.get(back).text, is_signed_in(another)) == (True, False)


@pytest.mark.parametrize(("secret", "said"), [("nonce", "invalid_claim"), ("verifier", "invalid_grant")])
def test_the_nonce_and_the_verifier_must_be_those_of_the_attempt(browser, secret, said):
    back = begin(browser, "ana")
    (cookie,) = (one for one in browser.cookies.jar if "attempt" in one.name)
    cookie.value = cookie.value.replace(f"{secret}=", f"{secret}=x")
    assert (said in browser.get(back).text, is_signed_in(browser)) == (True, False)


def test_two_tabs_sign_in_at_once_and_end_up_nowhere_but_here(browser):
    first, second = begin(browser, "ana", "/me"), begin(browser, "ana", "//example.invalid")
    assert [browser.get(back).headers["location"] for back in (first, second)] == ["/me", "/"]


def test_an_expired_id_token_is_refused(company, browser):
    back = begin(browser, "ana")
    browser.get(f"{company.issuer}/clock?behind=7200")
    try:
        assert ("expired_token" in browser.get(back).text, is_signed_in(browser)) == (True, False)
    finally:
        browser.get(f"{company.issuer}/clock?behind=0")


def test_a_session_expires(browser, monkeypatch):
    sign_in(browser, "ana")
    for minutes, lasts in ((8 * 60 - 10, True), (8 * 60, False)):
        monkeypatch.setattr("gpuledger.api.sessions.time_ns", lambda later=minutes: time.time_ns() + later * 60 * 10**9)
        assert is_signed_in(browser) == lasts
    assert browser.get("/me").headers["location"] == "/sign-in?next=%2Fme"


def test_a_change_of_the_settings_counts_from_the_next_request(company, tmp_path):
    settings = oidc_settings(company.issuer)
    with other_service(tmp_path / "other", settings) as (books, browser):
        sign_in(browser, "bo")
        books.configure(settings.replace('"team-"', '"other-"'))
        assert browser.get("/api/v1/me").json()["role"] == "user"
        books.configure(settings.replace('"team-"', '"other-"').replace('"staff"', '"others"'))
        assert not is_signed_in(browser)
        books.configure(settings.replace(company.issuer, f"{company.issuer}/another"))
        assert not is_signed_in(browser)
        books.configure(RATE)
        assert not is_signed_in(browser)
        books.configure(settings.replace('["staff"]', '["*"]') + 'user_claim = "email"')
        assert "not verified" in sign_in(httpx.Client(base_url=browser.base_url, trust_env=False), "unnamed").text
        browser.cookies.clear()
        sign_in(browser, "eve")
        assert browser.get("/api/v1/me").json()["user"] == "eve@example.org"


def test_a_wrong_secret_or_issuer_is_named_in_the_log(company, tmp_path, caplog):
    with other_service(tmp_path / "other", oidc_settings(company.issuer), "a-wrong-secret") as (books, browser):
        assert (sign_in(browser, "ana").status_code, "invalid_client" in caplog.text) == (403, True)
        for issuer, said in ((f"{company.issuer}/", "does not match"), (f"{company.issuer}/x", "404")):
            books.configure(oidc_settings(issuer))
            assert (browser.get("/sign-in/provider").status_code, said in caplog.text) == (502, True)
    assert "a-wrong-secret" not in caplog.text


@pytest.mark.parametrize("method", ["client_secret_post", "none"])
def test_other_kinds_of_client_with_the_claims_in_the_id_token(tmp_path, method):
    with openid_provider(tmp_path, ACCOUNTS, [CALLBACK], claims_in_id_token=True, auth_method=method) as issuer:
        settings = oidc_settings(issuer)
        settings = settings.replace('client_secret_file = "secret"', "") if method == "none" else settings
        with other_service(tmp_path / "other", settings) as (_, browser):
            sign_in(browser, "bo")
            assert browser.get("/api/v1/me").json()["teams"] == ["speech"]


def test_behind_an_ingress_cookies_keep_to_https(company, tmp_path):
    settings = oidc_settings(company.issuer, callback="https://gpus.example.org/sign-in/callback")
    with other_service(tmp_path / "other", settings) as (_, browser):
        cookie = browser.get("/sign-in/provider", headers={"Host": "gpus.example.org"}).headers["set-cookie"]
    assert "attempt" in cookie and "Secure" in cookie and "HttpOnly" in cookie


def test_replicas_share_a_sign_in_and_a_sign_out(company, tmp_path, new_shared_ledger):
    settings, place = oidc_settings(company.issuer), new_shared_ledger()
    with (
        other_service(tmp_path / "one", settings, place=place) as (_, browser),
        other_service(tmp_path / "two", settings, place=place) as (_, other),
    ):
        signed = browser.get(other.base_url.join(begin(browser, "ana")))
        other.cookies.update({"gpuledger_session": signed.cookies["gpuledger_session"]})
        assert (is_signed_in(browser), is_signed_in(other)) == (True, True)
        form = {"csrf_token": other.get("/api/v1/me").json()["csrf_token"]}
        assert f"{company.issuer}/session/end" in browser.post("/sign-out", data=form, follow_redirects=True).text
        assert not is_signed_in(other)


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("https://id.example.org", "http://id.example.org", "needs https"),
        ("/sign-in/callback", "/", "must end in"),
        (MAPPED, "", "nobody could sign in"),
        ("scopes", 'session = "1y"\nscopes', "session"),
        ("client_secret_file", "client_secret", "client_secret"),
    ],
)
def test_unsafe_or_unclear_settings_are_refused(books, old, new, said):
    with pytest.raises(InputError, match=said):
        _ = books.configure(oidc_settings("https://id.example.org").replace(old, new)).ledger


def test_a_missing_secret_stops_the_service_at_its_start(books, run):
    books.configure(oidc_settings("http://127.0.0.1:1"))
    refused = run("serve", "--listen", "127.0.0.1:0", "--ledger", books.path, "--config", books.config, expect=2)
    assert "Cannot read" in refused.stderr


@pytest.fixture
def behind_proxy(company, tmp_path):
    """Gives a browser in front of oauth2-proxy, which is set up as the guide says."""
    proxy = '[service.proxy]\naddresses = ["127.0.0.1"]\nuser_header = "X-Forwarded-Preferred-Username"'
    (tmp_path / "proxy.toml").write_text(RATE + DEPARTMENT + proxy + MAPPED)

    @contextmanager
    def start(*flags):
        with (
            serving(gpuledger.Ledger(company.books.path, config=tmp_path / "proxy.toml")) as upstream,
            oauth2_proxy(tmp_path / "proxy", company.proxy_address, company.issuer, upstream, *flags) as url,
            httpx.Client(base_url=url, timeout=60, trust_env=False) as browser,
        ):
            yield browser

    return start


def test_behind_oauth2_proxy(company, behind_proxy):
    claimed = {"X-Forwarded-Preferred-Username": "cy", "X-Forwarded-Groups": "gpu-admins"}
    with behind_proxy("--skip-auth-route=^/api/") as browser:
        assert browser.get("/api/v1/me", headers=claimed).status_code == 401
        token = {"Authorization": f"Bearer {company.books.ledger.create_token(user='ana')[1]}"}
        assert browser.get("/api/v1/me", headers=token).json()["user"] == "ana"
        assert browser.get(pass_provider(browser, browser.get("/me"), "bo")).headers["location"] == "/me"
        assert "the user bo" in browser.get("/me").text
        me = browser.get("/api/v1/me", headers=claimed).json()
        assert (me["name"], me["role"], me["teams"], me["via"]) == ("bo", "team", ["speech"], "proxy")
        browser.cookies.clear()
        browser.get(pass_provider(browser, browser.get("/me"), "eve"))
        assert browser.get("/me").status_code == 403


def test_behind_oauth2_proxy_a_session_expires(behind_proxy):
    with behind_proxy("--cookie-expire=3s") as browser:
        kept = {}

        def status():
            # The cookie is sent whatever its age, so that it is the proxy that has to refuse it.
            return httpx.get(browser.base_url.join("/api/v1/me"), cookies=kept, trust_env=False, timeout=60).status_code

        def sign_in_in_time():
            browser.cookies.clear()
            kept.update(browser.get(pass_provider(browser, browser.get("/me"), "ana")).cookies)
            return status() == 200

        assert _wait(sign_in_in_time, 60)
        assert _wait(lambda: status() == 302, 60)
