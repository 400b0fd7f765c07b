"""What the shipper makes of HAProxy's lines, under RE2 as in Alloy. Neither Alloy nor Loki is run."""

import json
import re

import pytest
import re2

from tests.monitoring.stack.history import panels_of
from tests.monitoring.stack.rendered import Stack

LOKI = {"cluster": "lab", "grafana": {"loki": "http://loki.example:3100/"}}
SYSLOG = "2027-01-04T11:30:00.123+00:00 lb haproxy[412]: "
CLIENT = "10.0.0.7:51234 [04/Jan/2027:11:30:00.101] "
END = ' - - ---- 1/1/0/0/0 0/0 "GET /v1/chat?key=secret HTTP/1.1"'
REQUEST = "/pod-1 0/0/1/240/245 200 1834"


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    return Stack(tmp_path_factory.mktemp("logs"), "bare-metal", LOKI)


def shipped(stack, line):
    expression = json.loads(re.search(r"expression = (.*)", stack.text("alloy/config.alloy"))[1])
    match = re2.search(expression, line)
    return match and (match.group("namespace"), match.group("request"))


@pytest.mark.parametrize("prefix", ["", SYSLOG])
@pytest.mark.parametrize("backend", ["team-a", "team-a_api_http", "be_edge_http:team-a:api", "be_secure:team-a:api"])
def test_a_request_goes_to_its_backends_tenant_without_its_client_or_path(stack, prefix, backend):
    assert shipped(stack, f"{prefix}{CLIENT}public~ {backend}{REQUEST}{END}") == ("team-a", backend + REQUEST)


def test_a_clients_text_names_no_tenant(stack):
    forged = f"{CLIENT}public rival{REQUEST} "
    assert shipped(stack, f'{CLIENT}public team-a{REQUEST} - - ---- 1/1/0/0/0 0/0 {{{forged}}} "GET /"')[0] == "team-a"
    assert shipped(stack, f'{CLIENT}public Stats{REQUEST} - - ---- 1/1/0/0/0 0/0 "GET /{forged}"') is None
    assert shipped(stack, f"{SYSLOG}Server team-a/pod-1 is DOWN") is None


def test_the_panels_read_what_is_shipped(stack):
    assert 'url = "http://loki.example:3100/loki/api/v1/push"' in stack.text("alloy/config.alloy")
    panels = panels_of(json.loads(stack.text("grafana/dashboards/tenant.json"))).values()
    queries = [panel["targets"][0]["expr"] for panel in panels if panel["datasource"]["type"] == "loki"]
    assert len(queries) == 3
    (pattern,) = {re.search("pattern `(.*?)`", expr)[1] for expr in queries}
    fields = re.fullmatch(re.sub(r"<(\w+)>", r"(?P<\1>.*?)", pattern.replace("<_>", ".*?")), f"team-a_api{REQUEST}")
    assert fields.groupdict() == {"backend": "team-a_api", "milliseconds": "245", "status": "200"}
