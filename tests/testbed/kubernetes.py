"""A real Kubernetes control plane on free loopback ports, with kubectl and Helm.

There is no kubelet: pods are admitted and bound to made-up nodes, and no container runs. Call `shared_cluster()`, and
work in a `new_namespace()`.
"""

import atexit
import functools
import gzip
import json
import os
import secrets
import shutil
import ssl
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
import pytest
import trustme

from tests.testbed.servers import _free_address, _wait

_PROGRAMS = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "gpuledger-tests/kubernetes/bin")
_START_SECONDS = 240


def program(name: str) -> str:
    """Skips the test when it is missing. In CI, where a skip would go unnoticed, fails it."""
    if not (found := shutil.which(name, path=_PROGRAMS)):
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop(f"{name} is not installed: run .ci/install-kubernetes")
    return found


def helm_alone(*arguments: object, check: bool = True) -> subprocess.CompletedProcess[str]:
    """For `template` and `lint`. It is given no cluster, not even the user's."""
    with tempfile.TemporaryDirectory() as home:
        return _run("helm", arguments, Path(home), check)


@dataclass(frozen=True)
class Cluster:
    folder: Path
    """It has the `kubeconfig`, and each server's log."""
    etcd: str
    """The address of its store."""

    def kubectl(self, *arguments: object, stdin: str = "", check: bool = True) -> subprocess.CompletedProcess[str]:
        return _run("kubectl", arguments, self.folder, check, stdin)

    def helm(self, *arguments: object, check: bool = True) -> subprocess.CompletedProcess[str]:
        return _run("helm", arguments, self.folder, check)

    def get(self, kind: str, namespace: str) -> list[dict]:
        return json.loads(self.kubectl("get", kind, "--namespace", namespace, "--output=json").stdout)["items"]

    def create(self, *manifests: dict) -> None:
        self.kubectl(
            "create", "--filename=-", stdin=json.dumps({"apiVersion": "v1", "kind": "List", "items": manifests})
        )

    def new_namespace(self, pod_security: str = "privileged") -> str:
        name, labels = f"test-{secrets.token_hex(4)}", {"pod-security.kubernetes.io/enforce": pod_security}
        self.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}})
        return name

    def add_node(self, name: str, gpus: int = 0, labels: dict[str, str] | None = None) -> None:
        """It stays for the rest of the session, unless the test deletes it."""
        capacity = {"cpu": "64", "memory": "512Gi", "pods": "110"} | ({"nvidia.com/gpu": str(gpus)} if gpus else {})
        status = {"capacity": capacity, "conditions": [{"type": "Ready", "status": "True"}]}
        metadata = {"name": name, "labels": {"kubernetes.io/os": "linux", **(labels or {})}}
        self.create({"apiVersion": "v1", "kind": "Node", "metadata": metadata, "status": status})

    def add_definitions(self, *files: Path) -> None:
        """Of custom resources. The largest are too large for a plain apply."""
        named = [f"--filename={file}" for file in files]
        self.kubectl("apply", "--server-side", *named)
        self.until(lambda: not self.kubectl("wait", "--for=condition=Established", *named, check=False).returncode)

    def add_scheduler_definitions(self, field_data: Path, pattern: str = "*") -> None:
        """Installs the real definitions of Kueue, JobSet and the like whose file names match, such as `kueue.*`."""
        files = []
        for source in sorted((field_data / "kubernetes/crds").glob(pattern)):
            files.append(self.folder / source.name.removesuffix(".gz"))
            files[-1].write_bytes(
                gzip.decompress(source.read_bytes()) if source.suffix == ".gz" else source.read_bytes()
            )
        self.add_definitions(*files)

    def set_status(self, kind: str, name: str, status: dict, namespace: str = "default") -> None:
        """Plays the kubelet or a controller, by merging into an object's status."""
        patch = json.dumps({"status": status})
        self.kubectl("patch", kind, name, "--namespace", namespace, "--subresource=status", "--type=merge", "-p", patch)

    def kubeconfig_for(self, token: str, path: Path, address: str | None = None) -> Path:
        """Writes a kubeconfig with another token, and perhaps another way to the same server."""
        config = json.loads((self.folder / "kubeconfig").read_text())
        config["users"][0]["user"]["token"] = token or config["users"][0]["user"]["token"]
        config["clusters"][0]["cluster"]["server"] = f"https://{address or self.address}"
        path.write_text(json.dumps(config))
        return path

    @property
    def address(self) -> str:
        server = json.loads((self.folder / "kubeconfig").read_text())["clusters"][0]["cluster"]["server"]
        return server.removeprefix("https://")

    def until(self, condition: Callable[[], object], seconds: float = 120) -> None:
        if not _wait(lambda: bool(condition()), seconds):
            logs = (f"{log.name}:\n{log.read_text(errors='replace')[-800:]}" for log in self.folder.glob("*.log"))
            raise TimeoutError("\n".join(["The cluster did not get there in time.", *logs]))


@functools.cache
def shared_cluster() -> Cluster:
    """Started when first asked for, and stopped when the process ends."""
    stack = ExitStack()
    atexit.register(stack.close)
    folder = Path(tempfile.mkdtemp(prefix="gpuledger-kubernetes-"))
    stack.callback(shutil.rmtree, folder)
    return stack.enter_context(kubernetes(folder))


@contextmanager
def kubernetes(folder: Path, api_server_only: bool = False) -> Iterator[Cluster]:
    etcd, peer, api = (_free_address() for _ in range(3))
    cluster, token, authority = Cluster(folder, etcd), secrets.token_hex(16), trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(folder / "ca.pem")
    certificate.cert_chain_pems[0].write_to_path(folder / "server.pem")
    certificate.private_key_pem.write_to_path(key := folder / "server.key")
    (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    _write_kubeconfig(folder, api, token)
    api_flags = [
        f"--etcd-servers=http://{etcd}",
        *(f"--{kind}-address=127.0.0.1" for kind in ("bind", "advertise")),
        f"--secure-port={api.partition(':')[2]}",
        f"--tls-cert-file={folder / 'server.pem'}",
        *(f"--{use}-file={key}" for use in ("tls-private-key", "service-account-key", "service-account-signing-key")),
        f"--token-auth-file={folder / 'tokens.csv'}",
        "--authorization-mode=RBAC",
        "--service-account-issuer=https://localhost",
        "--service-cluster-ip-range=10.96.0.0/24",
        "--endpoint-reconciler-type=none",
        "--allow-privileged",
        "--disable-admission-plugins=TaintNodesByCondition",
    ]
    as_client = [f"--kubeconfig={folder / 'kubeconfig'}", "--secure-port=0", "--leader-elect=false"]
    # With no kubelet to report, that controller would mark every node as gone.
    controllers = ["--controllers=*,-node-lifecycle-controller", f"--service-account-private-key-file={key}"]
    trust = ssl.create_default_context(cafile=folder / "ca.pem")
    with ExitStack() as stack:
        client = httpx.Client(verify=trust, headers={"Authorization": f"Bearer {token}"}, trust_env=False)
        stack.enter_context(client)

        def start(name: str, *flags: str) -> None:
            with (folder / f"{name}.log").open("wb") as log:
                command = [program(name), *flags]
                process = subprocess.Popen(command, cwd=folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
            stack.callback(process.wait)
            # Nothing of theirs is kept, and the API server's own way of stopping takes long.
            stack.callback(process.kill)

        def answers(path: str) -> bool:
            try:
                return client.get(f"https://{api}{path}").is_success
            except httpx.TransportError:
                return False

        listeners = [f"--{kind}-client-urls=http://{etcd}" for kind in ("listen", "advertise")]
        start("etcd", "--data-dir=etcd", f"--listen-peer-urls=http://{peer}", *listeners)
        start("kube-apiserver", *api_flags)
        cluster.until(lambda: answers("/readyz"), _START_SECONDS)
        if not api_server_only:
            start("kube-scheduler", *as_client)
            start("kube-controller-manager", *as_client, *controllers, f"--flex-volume-plugin-dir={folder / 'plugins'}")
            cluster.until(lambda: answers("/api/v1/namespaces/default/serviceaccounts/default"), _START_SECONDS)
        yield cluster


def _write_kubeconfig(folder: Path, address: str, token: str) -> None:
    server = {"server": f"https://{address}", "certificate-authority": str(folder / "ca.pem")}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "testbed", "cluster": server}],
        "users": [{"name": "admin", "user": {"token": token}}],
        "contexts": [{"name": "testbed", "context": {"cluster": "testbed", "user": "admin"}}],
        "current-context": "testbed",
    }
    (folder / "kubeconfig").touch(0o600)
    (folder / "kubeconfig").write_text(json.dumps(config))


def _run(
    name: str, arguments: tuple[object, ...], home: Path, check: bool, stdin: str = ""
) -> subprocess.CompletedProcess[str]:
    """With nothing of the user's environment, which may name a real cluster."""
    environment = {"HOME": str(home), "KUBECONFIG": str(home / "kubeconfig"), "PATH": str(_PROGRAMS)}
    command = [program(name), *map(str, arguments)]
    done = subprocess.run(command, input=stdin, env=environment, capture_output=True, text=True, timeout=180)
    assert not (check and done.returncode), done.stdout + done.stderr
    return done
