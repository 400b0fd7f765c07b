"""Single reads of the real API server, and what can go wrong with them."""

import json
import socket
import sys
import threading
from contextlib import contextmanager, suppress

import pytest

from gpuledger import InputError, SourceError
from gpuledger.sources.kubernetes.client import ApiServer, Expired, Forbidden
from gpuledger.sources.kubernetes.objects import Object
from tests.scenario import period
from tests.schedule.helpers import by_name, running, until
from tests.sources.kubernetes.site import around_now
from tests.sources.kubernetes.stand_in import ScriptedServer, node
from tests.sources.kubernetes.test_real_cluster import wait_for_round
from tests.testbed.servers import _free_address


def use_kubeconfig(monkeypatch, path, change=lambda config: None):
    config = json.loads(path.read_text())
    change(config)
    path.write_text(json.dumps(config))
    monkeypatch.setenv("KUBECONFIG", str(path))


@contextmanager
def relay(address, to):
    """Passes connections on until the block ends, and then cuts them all."""
    sockets = [listener := socket.create_server(("127.0.0.1", int(address.partition(":")[2])))]

    def copy(source, target):
        with suppress(OSError):
            while data := source.recv(65536):
                target.sendall(data)

    def accept():
        with suppress(OSError):
            while True:
                near, far = listener.accept()[0], socket.create_connection(("127.0.0.1", int(to.partition(":")[2])))
                sockets.extend([near, far])
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=copy, args=ends, daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    try:
        yield
    finally:
        for one in sockets:
            with suppress(OSError), one:
                one.shutdown(socket.SHUT_RDWR)


def test_reads_from_cron_miss_nothing_while_the_server_has_the_changes(site, books, run):
    site.add_node("a", 8)
    labels = {"app": "chat"}
    template = {"metadata": {"labels": labels}, "spec": site.pod_spec("a", 1, restartPolicy="Always")}
    spec = {"selector": {"matchLabels": labels}, "template": template}
    metadata = {"name": "chat", "namespace": site.namespace}
    site.cluster.create({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": spec})
    site.cluster.until(lambda: site.cluster.get("pods", site.namespace))
    # Kueue and the like are not installed, which is no matter.
    first = json.loads(run("ingest", "kubernetes", "--context=testbed", "--ledger", books.path, "--format=json").stdout)
    assert (first["ingests"][0]["source"], first["findings"]) == ("kubernetes context testbed", [])
    site.submit("brief", "a", 2)
    site.start("brief")
    ended = site.finish("brief")
    site.delete_at_once("brief")
    second = books.ledger.ingest("kubernetes")
    assert site.held_seconds(books)["brief"] == 2 * (ended - site.scheduled("brief"))
    assert "Deployment/chat" in site.held_seconds(books, "owner")
    assert books.ledger.reconcile(around_now()).breaks == []
    books.ledger.retract(second.ingest.id)
    assert "brief" not in site.held_seconds(books)
    assert not books.ledger.verify(deep=True).findings


def test_a_server_that_goes_away_loses_nothing(site, books, tmp_path):
    address = _free_address()
    site.cluster.kubeconfig_for("", books.folder / "kubeconfig", address)
    books.configure('[[source]]\nkubernetes = true\nkubeconfig = "kubeconfig"\nevery = "1s"')
    site.add_node("a", 8)
    with running(books.ledger) as periodic:
        until(lambda: by_name(periodic.status())["kubernetes"].state == "failing")
        with relay(address, site.cluster.address):
            site.submit("train", "a")
            site.start("train")
            wait_for_round(books)
        until(lambda: "All that was seen" in by_name(periodic.status())["kubernetes"].last_error)
        assert site.held_seconds(books)["train"] > 0
        ended = site.delete_at_once("train")
        with relay(address, site.cluster.address):
            wait_for_round(books)
    assert site.held_seconds(books) == {"train": ended - site.scheduled("train")}
    assert books.ledger.reconcile(around_now()).breaks == []


def test_a_forbidden_resource_names_its_permission_and_the_rest_is_read(site, books, tmp_path, monkeypatch):
    site.add_node("a", 8)
    site.submit("train", "a")
    site.start("train")
    site.kubectl("create", "clusterrole", site.namespace, "--verb=list,watch", "--resource=pods")
    token = site.kubectl("create", "token", "default").stdout.strip()
    use_kubeconfig(monkeypatch, site.cluster.kubeconfig_for(token, tmp_path / "kubeconfig"))
    with pytest.raises(SourceError, match=r"resources: \[pods\], verbs: \[list, watch\]"):
        books.ledger.ingest("kubernetes")
    binding = f"--clusterrole={site.namespace}", f"--serviceaccount={site.namespace}:default"
    site.kubectl("create", "clusterrolebinding", site.namespace, *binding)
    findings = {finding.subject: finding for finding in books.ledger.ingest("kubernetes").findings}
    assert '{apiGroups: ["batch"], resources: [jobs], verbs: [list, watch]}' in findings["jobs.batch"].remedy
    assert findings.keys().isdisjoint({"pods", "rayclusters.ray.io"})
    assert "train" in site.held_seconds(books)


def test_an_ingest_fails_if_it_may_read_nodes_but_not_pods(books, monkeypatch):
    server = ScriptedServer(monkeypatch).put(-1, "nodes", node())
    list_pages = server.list_pages

    def refuse_pods(path, *more):
        if path == "pods":
            raise Forbidden(path)
        return list_pages(path, *more)

    monkeypatch.setattr(server, "list_pages", refuse_pods)
    with pytest.raises(SourceError, match=r"resources: \[pods\]"):
        server.read(books, 0)


def test_a_version_that_the_server_does_not_have_is_told_apart(site, tmp_path):
    """The server has no changes of a resource from before that was defined."""
    version = {"name": "v1", "served": True, "storage": True, "schema": {"openAPIV3Schema": {"type": "object"}}}
    spec = {
        "group": "example.org",
        "scope": "Cluster",
        "names": {"plural": "things", "kind": "Thing"},
        "versions": [version],
    }
    definition = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", "spec": spec}
    (tmp_path / "things.json").write_text(json.dumps(definition | {"metadata": {"name": "things.example.org"}}))
    site.cluster.add_definitions(tmp_path / "things.json")
    server = ApiServer(None)
    assert server.newest_version("/apis/example.org/v1/things") != "1"
    with pytest.raises(Expired):
        list(server.watch("/apis/example.org/v1/things", Object, "1", 1))


def test_a_plugin_can_give_the_token(site, books, tmp_path, monkeypatch):
    def use_plugin(config):
        version, user = "client.authentication.k8s.io/v1", config["users"][0]
        reply = json.dumps({"apiVersion": version, "kind": "ExecCredential", "status": user["user"]})
        user["user"] = {"exec": {"apiVersion": version, "command": sys.executable, "args": ["-c", f"print({reply!r})"]}}

    use_kubeconfig(monkeypatch, site.cluster.kubeconfig_for("", tmp_path / "kubeconfig"), use_plugin)
    assert books.ledger.ingest("kubernetes").findings == []


def test_wrong_credentials_contexts_and_periods_are_named(site, books, tmp_path, monkeypatch):
    with pytest.raises(InputError, match=r"no context 'tesbed'\. Did you mean 'testbed'"):
        books.ledger.ingest("kubernetes", context="tesbed")
    with pytest.raises(InputError, match="has no history"):
        books.ledger.ingest("kubernetes", period(0, 3600))
    use_kubeconfig(monkeypatch, site.cluster.kubeconfig_for("stale-secret", tmp_path / "kubeconfig"))
    with pytest.raises(SourceError, match="refused the credentials"):
        books.ledger.ingest("kubernetes")
    assert books.ledger.ingests() == []


@pytest.mark.parametrize("text", [None, "", "[]", "users: [{token: secret", "contexts: secret", "clusters: []"])
def test_a_bad_kubeconfig_gets_one_message_that_does_not_quote_it(books, tmp_path, monkeypatch, text):
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))
    if text is not None:
        (tmp_path / "kubeconfig").write_text(text)
    with pytest.raises(InputError, match="kubeconfig") as raised:
        books.ledger.ingest("kubernetes")
    assert "secret" not in str(raised.value)
