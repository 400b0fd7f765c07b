"""`gpuledger serve` and `gpuledger token`: where the service listens, and how it stops."""

import json
import re
import signal
import socket
import ssl
import subprocess
import sys

import httpx
import pytest
import trustme

from gpuledger import InputError
from gpuledger.web.server import Server
from gpuledger.web.state import AppState
from tests.web.conftest import serving
from tests.web.test_access import sign_in


def test_the_commands_from_a_first_token_to_sigterm(run, books):
    where = ["--ledger", str(books.path)]
    secret, end = run("token", "create", "--team", "nlp", "--name", "ci", "--expires", "90d", *where).stdout.split("\n")
    assert end == ""
    command = [sys.executable, "-m", "gpuledger", "serve", "--listen", "127.0.0.1:0", *where]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, cwd=books.folder) as process:
        try:
            url = next(match[1] for line in process.stderr if (match := re.search(r" at (http\S+)", line)))
            with httpx.Client(base_url=url, headers={"Authorization": f"Bearer {secret}"}, timeout=60) as client:
                assert client.get("/api/v1/report").json()["rows"] == []
                listed = run("token", "list", *where).stdout
                assert re.search(r"ci +team +nlp +active", listed) and secret not in listed
                (revoked,) = json.loads(run("token", "revoke", "ci", "--format", "json", *where).stdout)["tokens"]
                assert (revoked["status"], client.get("/api/v1/report").status_code) == ("revoked", 401)
        finally:
            process.send_signal(signal.SIGTERM)
        log = process.stderr.read()
    assert process.returncode == 0 and secret not in log and "Traceback" not in log


def test_an_unprotected_ledger_is_not_opened_to_the_network(books, monkeypatch):
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("It listened."))
    with pytest.raises(InputError, match="token create --admin"):
        Server(books.ledger, listen="0.0.0.0:0")
    assert AppState(books.ledger, is_loopback=False).requires_sign_in


def test_an_admin_token_can_come_from_the_environment(books, monkeypatch):
    monkeypatch.setenv("GPULEDGER_ADMIN_TOKEN", "short")
    with pytest.raises(InputError, match="under 32"):
        AppState(books.ledger)
    monkeypatch.setenv("GPULEDGER_ADMIN_TOKEN", secret := "s" * 32)
    with serving(books.ledger) as url:
        assert httpx.get(f"{url}/api/v1/me").status_code == 401
        assert httpx.get(f"{url}/api/v1/me", headers={"Authorization": f"Bearer {secret}"}).json()["role"] == "admin"


def test_the_metrics_token_reads_nothing_else(books, monkeypatch):
    monkeypatch.setenv("GPULEDGER_ADMIN_TOKEN", "a" * 32)
    monkeypatch.setenv("GPULEDGER_METRICS_TOKEN", secret := "m" * 32)
    with serving(books.ledger) as url, httpx.Client(base_url=url) as client:
        assert client.get("/metrics").status_code == 401
        client.headers["Authorization"] = f"Bearer {secret}"
        assert "gpuledger_schedule_running" in client.get("/metrics").text
        assert [client.get(path).status_code for path in ("/api/v1/me", "/api/v1/report", "/")] == [401] * 3


def test_bad_options_are_refused_with_the_remedy(site, tmp_path):
    for options, said in (
        ({"listen": "8080"}, "HOST:PORT"),
        ({"listen": site.url.removeprefix("http://")}, "Cannot listen"),
        ({"path_prefix": "/a/../b"}, "plain path"),
        ({"tls_cert": site.config}, "go together"),
        ({"tls_cert": site.config, "tls_key": tmp_path / "none"}, "readable PEM"),
    ):
        with pytest.raises(InputError, match=said):
            Server(site.ledger, **{"listen": "127.0.0.1:0", **options})


def test_tls_and_a_path_prefix(own_site, tmp_path):
    authority, trust = trustme.CA(), ssl.create_default_context()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "tls.pem")
    authority.configure_trust(trust)
    settings = '[service]\npath_prefix = "/gpus/"\ntls_cert = "../tls.pem"\ntls_key = "../tls.pem"\n'
    with own_site(settings) as site, site.client(verify=trust) as browser:
        assert re.fullmatch(r"https://127.0.0.1:\d+/gpus", site.url)
        assert browser.get("/waste").headers["location"] == "/gpus/sign-in?next=%2Fgpus%2Fwaste"
        signed = sign_in(browser, site.tokens["finance"], next="/elsewhere")
        assert signed.headers["location"] == "/gpus/"
        assert "Secure" in signed.headers["set-cookie"] and "Path=/gpus" in signed.headers["set-cookie"]
        report = browser.get("/api/v1/report?limit=1")
        assert report.links["next"]["url"].startswith("/gpus/api/") and "strict-transport-security" in report.headers
        assert browser.get("/openapi.json").json()["servers"] == [{"url": "/gpus"}]
        assert b"plotly" in browser.get("/static/plotly.min.js").content[:200]
        assert browser.get(site.url.removesuffix("/gpus") + "/healthz").status_code == 200


def test_only_known_host_names_are_answered(own_site):
    with own_site('[service]\nhosts = ["*.example.org"]\n') as site, site.client("admin") as client:

        def status(host, path="/api/v1/me"):
            return client.get(path, headers={"Host": host}).status_code

        assert {status(host) for host in ("localhost:1", "[::1]:80", "10.1.2.3", "GPUs.example.org:443")} == {200}
        assert {status(host) for host in ("example.com", "a.example.org.example.com", "localhost@x", "")} == {400}
        assert {status("example.com", path) for path in ("/healthz", "/readyz", "/metrics")} == {200}


@pytest.mark.parametrize("path", ["/sign-in", "/", "/api/v1/me", "/static/nothing", "/healthz"])
def test_every_answer_has_the_security_headers(site, path):
    with site.client() as client:
        headers = client.get(path).headers
    assert "script-src 'self';" in headers["content-security-policy"]
    assert (headers["x-content-type-options"], headers["x-frame-options"]) == ("nosniff", "DENY")


def test_a_ledger_that_cannot_be_read_is_not_ready_and_shows_a_tenant_no_path(own_site):
    with own_site() as site, site.client("nlp") as client:
        for file in site.path.glob("usage/*/*.parquet"):
            file.unlink()
        assert str(site.path) in site.get("admin", "report", 503)["message"]
        assert str(site.path) not in site.get("nlp", "report", 503)["message"]
        (site.path / "catalog.sqlite").rename(site.path / "gone")
        ready = client.get("/readyz")
        assert (client.get("/healthz").status_code, ready.status_code) == (200, 503)
        assert str(site.path) not in ready.text


def test_a_token_that_is_printed_is_a_success(run, own_site):
    with own_site() as site:
        for file in site.path.glob("*/*/*.parquet"):
            file.unlink()
        where = ["--ledger", site.path]
        made = run("token", "create", "--team", "new", *where)
        assert made.stdout.strip() and "could not be checked" in made.stderr
        before = site.ledger.tokens()
        assert run("token", "create", "--team", "new", *where, "--config", "none.toml", expect=2).stdout == ""
        assert site.ledger.tokens() == before
