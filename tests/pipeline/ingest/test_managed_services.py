"""Amazon's, Google's and Azure's services, as stand-ins in front of a real Prometheus. The real libraries sign in."""

import hashlib
import hmac
import json
import os
import re
import socket
import time
from urllib.parse import parse_qsl, quote

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

import gpuledger
from gpuledger.sources.prometheus import cloud_auth
from gpuledger.sources.prometheus.selectors import parse_matchers, read_matcher
from tests.pipeline.fleets import PERIOD_FLAGS, accounts, one_message, read
from tests.pipeline.splits import split_everything
from tests.pipeline.stand_in import Response, api_error, forward, stand_in

TOKEN = "a-token-that-stays-secret"
AWS_SECRET = "an-example-secret-key"
GOOGLE_REFUSAL = "convert vector selector failed: =~ is an unsupported matchtype for the __name__ label"
AZURE_REFUSAL = "Not implemented: Metric name only support equality(=) filter."


@pytest.fixture(autouse=True)
def only_static_credentials(monkeypatch, tmp_path):
    """Keeps the libraries from this machine's credentials, and from any address but loopback."""
    for name in [name for name in os.environ if re.match("AWS_|GOOGLE_|AZURE_|CLOUDSDK_|(?i:.*_proxy)", name)]:
        monkeypatch.delenv(name)
    turned_off = {"AWS_EC2_METADATA_DISABLED": "true", "NO_GCE_CHECK": "true", "HOME": str(tmp_path)}
    turned_off |= {"AZURE_TOKEN_CREDENTIALS": "AzureCliCredential", "GOOGLE_APPLICATION_CREDENTIALS": "missing.json"}
    for name, value in turned_off.items():
        monkeypatch.setenv(name, value)
    look_up = socket.getaddrinfo

    def look_up_loopback(host, *arguments, **options):
        assert host == "127.0.0.1"
        return look_up(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", look_up_loopback)
    cloud_auth.load_signer.cache_clear()


def has_pattern(request):
    return "__name__=~" in request.form.get("query", "") + request.form.get("match[]", "")


def aws_signature(request):
    """Works the signature out as Amazon's documentation of Signature Version 4 describes it."""
    scope, names = re.search(r"Credential=\w+/(\S+), SignedHeaders=(\S+),", request.headers["Authorization"]).groups()
    query = sorted((quote(name, safe=""), quote(value, safe="")) for name, value in parse_qsl(request.query_string))
    headers = "".join(f"{name}:{request.headers[name]}\n" for name in names.split(";"))
    parts = request.method, request.path, "&".join(map("=".join, query)), headers, names
    canonical = "\n".join([*parts, hashlib.sha256(request.body).hexdigest()])
    signed = "AWS4-HMAC-SHA256", request.headers["X-Amz-Date"], scope, hashlib.sha256(canonical.encode()).hexdigest()
    key = f"AWS4{AWS_SECRET}".encode()
    for part in (request.headers["X-Amz-Date"][:8], "eu-west-1", "aps", "aws4_request", "\n".join(signed)):
        key = hmac.digest(key, part.encode(), "sha256")
    return key.hex()


@pytest.fixture
def aws_identity(monkeypatch):
    identity = {"ACCESS_KEY_ID": "AKIDEXAMPLE", "SECRET_ACCESS_KEY": AWS_SECRET, "SESSION_TOKEN": TOKEN}
    for name, value in (identity | {"DEFAULT_REGION": "eu-west-1"}).items():
        monkeypatch.setenv(f"AWS_{name}", value)


def test_every_request_to_amazon_is_signed(small, undisturbed, aws_identity, tmp_path):
    def answer(request):
        is_signed = request.headers["Authorization"].endswith(f"Signature={aws_signature(request)}")
        return forward(small, request) if is_signed else Response(b"", 403)

    with stand_in(answer) as amazon:
        assert accounts(read(tmp_path / "ledger", amazon.url, cloud="aws")) == undisturbed
    assert {request.method for request in amazon.requests} == {"GET", "POST"}
    assert all(one.headers["Authorization"].endswith(aws_signature(one)) for one in amazon.requests)
    assert all(one.headers["X-Amz-Security-Token"] == TOKEN for one in amazon.requests)


def test_a_refused_identity_is_told_which_permission_it_needs_and_no_token(aws_identity, run):
    with stand_in(lambda _: api_error(403, f"the token {TOKEN} may not query")) as amazon:
        done = run("ingest", amazon.url, "--cloud", "aws", "--ledger", "ledger", *PERIOD_FLAGS, expect=2)
    one_message(done, "AmazonPrometheusQueryAccess", "the token *** may not query")


def write_service_account(path, token_url):
    key = rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    account = {"type": "service_account", "client_email": "ledger@example.org", "project_id": "example"}
    path.write_text(json.dumps(account | {"private_key": key.decode(), "token_uri": token_url}))
    return path


@pytest.mark.parametrize("in_shares", [False, True])
def test_google_is_asked_for_one_name_at_a_time(in_shares, small, undisturbed, tmp_path, monkeypatch):
    def answer(request):
        if request.path == "/token":
            return Response(json.dumps({"access_token": TOKEN, "expires_in": 3600}).encode())
        if request.headers["Authorization"] != f"Bearer {TOKEN}":
            return Response(b"", 401)
        return api_error(400, GOOGLE_REFUSAL) if has_pattern(request) else forward(small, request)

    if in_shares:
        split_everything(monkeypatch)
    with stand_in(answer) as google:
        account = write_service_account(tmp_path / "account.json", f"{google.url}/token")
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(account))
        assert accounts(read(tmp_path / "ledger", google.url, cloud="google")) == undisturbed
    assert sum(has_pattern(request) for request in google.requests if "query" in request.form) == 1
    assert in_shares or sum(request.path == "/token" for request in google.requests) == 1


def test_azure_is_read_despite_its_limits_and_its_lower_case(small, undisturbed, tmp_path, monkeypatch):
    token = json.dumps({"accessToken": TOKEN, "expires_on": int(time.time()) + 3600})
    (az := tmp_path / "az").write_text(f"#!/bin/sh\necho \"$@\" >>{tmp_path}/asked\necho '{token}'\n")
    az.chmod(0o700)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    listed_hours = []

    def answer(request):
        if request.headers["Authorization"] != f"Bearer {TOKEN}":
            return Response(b"", 401)
        if has_pattern(request) or ("/label/" in request.path and "__name__" not in request.path):
            return api_error(501, AZURE_REFUSAL)
        if request.path.endswith("/series"):
            listed_hours.append((float(request.form["end"]) - float(request.form["start"])) / 3600)
        # Azure matches a name in any letter case, and gives some back in lower case.
        request.form = {key: re.sub(r"dcgm_fi_\w+", lambda m: m[0].upper(), text) for key, text in request.form.items()}
        return Response(
            re.sub(rb'DCGM_FI_\w+|"UUID"|"modelName"', lambda m: m[0].lower(), forward(small, request).body)
        )

    with stand_in(answer) as azure:
        assert accounts(read(tmp_path / "ledger", azure.url, cloud="azure")) == undisturbed
    assert max(listed_hours) <= 12
    (asked,) = (tmp_path / "asked").read_text().splitlines()
    assert "https://prometheus.monitor.azure.com" in asked


@pytest.mark.parametrize(("cloud", "name"), [("aws", "AWS"), ("google", "Google"), ("azure", "Azure")])
def test_missing_credentials_get_one_message(cloud, name, run, monkeypatch, tmp_path):
    monkeypatch.setenv("AWS_DEFAULT_REGION", "eu-west-1")
    monkeypatch.setenv("PATH", str(tmp_path))
    with stand_in(lambda _: Response(b"", 401)) as server:
        done = run("ingest", server.url, "--cloud", cloud, "--ledger", "ledger", *PERIOD_FLAGS, expect=2)
    one_message(done, f"Cannot sign in to {name}")
    assert not server.requests


@pytest.mark.parametrize(
    ("host", "cloud"),
    [
        ("aps-workspaces.eu-west-1.amazonaws.com", "aws"),
        ("monitoring.googleapis.com", "google"),
        ("gpus-1a2b.westeurope.prometheus.monitor.azure.com", "azure"),
        ("monitoring.googleapis.com.example.org", None),
        ("aps-workspaces.s3.amazonaws.com", None),
        ("prometheus.example.org", None),
    ],
)
def test_only_a_services_own_address_tells_its_cloud(host, cloud):
    assert cloud_auth.cloud_of(host) == cloud


def test_a_cloud_and_a_token_together_or_an_unknown_cloud_are_refused(tmp_path):
    with stand_in(lambda _: Response(b"", 401)) as server, pytest.raises(gpuledger.InputError, match="not both"):
        read(tmp_path, server.url, cloud="aws", bearer_token=TOKEN)
    with pytest.raises(gpuledger.InputError, match="aws, google, azure"):
        gpuledger.Connection(cloud="gcp")


@pytest.mark.parametrize("status", [403, 500])
def test_a_role_that_may_only_run_queries_is_enough(status, small, undisturbed, tmp_path):
    def answer(request):
        is_a_list = "/label" in request.path or (status == 403 and request.path.endswith("/series"))
        return Response(b"", status) if is_a_list else forward(small, request)

    with stand_in(answer) as proxy:
        assert accounts(read(tmp_path / "ledger", proxy.url, retries=1)) == undisturbed
    assert {request.method for request in proxy.requests if "/label" in request.path} == {"GET"}


def test_a_reply_that_is_too_large_for_cortex_is_asked_for_in_halves(small, undisturbed, tmp_path):
    def answer(request):
        seconds = re.search(r"\}\[(\d+)s\]$", request.form.get("query", ""))
        if seconds and int(seconds[1]) > 4000:
            return api_error(422, "the query response size exceeds limit (limit: 1000 bytes)")
        return forward(small, request)

    with stand_in(answer) as cortex:
        assert accounts(read(tmp_path / "ledger", cortex.url, retries=0)) == undisturbed


def test_a_selector_can_have_a_quoted_label_name():
    matchers = parse_matchers('{"k8s.cluster.name"="prod", job=~`a|b`}')
    assert list(map(read_matcher, matchers)) == [("k8s.cluster.name", "=", "prod"), ("job", "=~", "a|b")]
