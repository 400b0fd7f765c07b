"""Starts a server on a free loopback port, loads series into it, and stops it again.

All of a server's state is in its folder: starting one on the same folder finds what was loaded before.
"""

import json
import os
import shutil
import socket
import subprocess
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
import numpy as np
import pytest

from gpuledger.simulator import Fleet, Series
from tests.testbed import remote_write

# Prometheus refuses a sample more than an hour older than its newest.
_WINDOW_MS = 3_600_000
_START_SECONDS = 300
_STOP_SECONDS = 120
_SEARCHABLE_SECONDS = 60


def require(program: str, script: str = ".ci/install-services") -> None:
    """Skip the test when a program is missing. In CI, where a skip would go unnoticed, fail it."""
    if shutil.which(program) is None:
        reason = f"{program} is not installed: run {script}"
        if os.environ.get("CI") == "true":
            pytest.fail(reason)
        pytest.skip(reason)


@dataclass
class Server:
    """`url` includes any path prefix. Loading goes through `client`: replace it to add credentials or a CA."""

    url: str
    pid: int
    client: httpx.Client

    def load(self, series: Iterable[Series]) -> None:
        """Load series of any length. They are held in memory, and can be queried when this returns."""
        held = [one for one in series if len(one.times_ms)]
        if held:
            start_ms = min(int(one.times_ms[0]) for one in held)
            end_ms = max(int(one.times_ms[-1]) for one in held) + 1
            self._write(part for first in range(start_ms, end_ms, _WINDOW_MS) for part in _window(held, first))

    def load_fleet(self, fleet: Fleet, *, metrics: Sequence[str] | None = None, stale_markers: bool = False) -> None:
        """Load a fleet of any size, an hour at a time."""
        self._write(
            one
            for first in range(fleet.start_ms, fleet.end_ms, _WINDOW_MS)
            for one in fleet.series(first, first + _WINDOW_MS, metrics, stale_markers=stale_markers)
        )

    def _write(self, series: Iterable[Series]) -> None:
        # One request in flight keeps the order, while the next is being encoded.
        with ThreadPoolExecutor(max_workers=1) as sender:
            sending = None
            for body in remote_write.requests(series):
                if sending:
                    sending.result()
                sending = sender.submit(self._post, body)
            if sending:
                sending.result()

    def _post(self, body: bytes) -> None:
        reply = self.client.post(f"{self.url}/api/v1/write", content=body, headers=remote_write.HEADERS)
        if not reply.is_success:
            raise RuntimeError(f"{self.url} refused a remote write with {reply.status_code}: {reply.text.strip()}")


class _VictoriaMetrics(Server):
    def _write(self, series: Iterable[Series]) -> None:
        """Ends with one sample of `testbed_loaded`: once that can be found, so can all that came before it."""
        last: Series | None = None

        def watched() -> Iterator[Series]:
            nonlocal last
            for one in series:
                last = one
                yield one

        super()._write(watched())
        if last is None:
            return
        load = uuid.uuid4().hex
        super()._write([Series({"__name__": "testbed_loaded", "load": load}, last.times_ms[-1:], np.ones(1))])

        def searchable() -> bool:
            self.client.get(f"{self.url}/internal/force_flush").raise_for_status()
            # A selector that was never asked before cannot be answered from the cache.
            match = f'testbed_loaded{{load="{load}",poll!="{uuid.uuid4().hex}"}}'
            asked = {"match[]": match, "start": str(int(last.times_ms[-1]) // 1000 - 1)}
            return bool(self.client.get(f"{self.url}/api/v1/export", params=asked).raise_for_status().text)

        if not _wait(searchable, _SEARCHABLE_SECONDS):
            raise RuntimeError(f"{self.url} took the samples but does not show them: are they within its retention?")


def _window(series: Sequence[Series], start_ms: int) -> Iterator[Series]:
    for one in series:
        first, last = one.times_ms.searchsorted((start_ms, start_ms + _WINDOW_MS))
        if first < last:
            yield Series(one.labels, one.times_ms[first:last], one.values[first:last])


@contextmanager
def prometheus(
    folder: Path,
    *,
    flags: Sequence[str] = (),
    web_config: str | Path | None = None,
    scrape: Sequence[dict] = (),
    storage: dict | None = None,
    external_labels: dict[str, str] | None = None,
) -> Iterator[Server]:
    """`flags` are `--name=value`, and replace defaults of the same name. `web_config` is YAML text or its file.

    `scrape` is its scrape_configs, and `storage` that section of its configuration.
    Prometheus only loads forward in time: to load two fleets of one period, pass both fleets' series to one `load`.
    """
    require("prometheus")
    folder.mkdir(parents=True, exist_ok=True)
    sections = {"global": {"external_labels": external_labels or {}}, "scrape_configs": list(scrape)}
    (folder / "prometheus.yml").write_text(json.dumps(sections | {"storage": storage or {}}))
    address = _free_address()
    defaults = [
        f"--config.file={folder / 'prometheus.yml'}",
        f"--storage.tsdb.path={folder / 'data'}",
        "--storage.tsdb.retention.time=100y",
        "--web.enable-remote-write-receiver",
        f"--web.listen-address={address}",
    ]
    if isinstance(web_config, str):
        (folder / "web.yml").write_text(web_config)
        web_config = folder / "web.yml"
    if web_config:
        defaults.append(f"--web.config.file={web_config}")
    scheme = "https" if web_config and "tls_server_config" in web_config.read_text() else "http"
    url = f"{scheme}://{address}{_path_prefix(flags, '--web.route-prefix')}"
    command = ["prometheus", *_merge(defaults, flags)]
    with _running(command, folder, address, "Server is ready to receive web requests") as pid, _client() as client:
        yield Server(url, pid, client)


@contextmanager
def victoria_metrics(folder: Path, *, flags: Sequence[str] = ()) -> Iterator[Server]:
    """`flags` are `-name=value`, and replace defaults of the same name."""
    require("victoria-metrics")
    folder.mkdir(parents=True, exist_ok=True)
    address = _free_address()
    defaults = [f"-storageDataPath={folder / 'data'}", "-retentionPeriod=100y", f"-httpListenAddr={address}"]
    url = f"http://{address}{_path_prefix(flags, '-http.pathPrefix')}"
    command = ["victoria-metrics", *_merge(defaults, flags)]
    with _running(command, folder, address, "started VictoriaMetrics") as pid, _client() as client:
        yield _VictoriaMetrics(url, pid, client)


def _client() -> httpx.Client:
    return httpx.Client(timeout=120, trust_env=False)


def _free_address() -> str:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


def _merge(defaults: Sequence[str], flags: Sequence[str]) -> list[str]:
    return list({flag.partition("=")[0]: flag for flag in (*defaults, *flags)}.values())


def _path_prefix(flags: Sequence[str], name: str) -> str:
    return next((flag.partition("=")[2].rstrip("/") for flag in flags if flag.startswith(f"{name}=")), "")


def _wait(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True


def _listening(address: str) -> bool:
    host, _, port = address.partition(":")
    with socket.socket() as probe:
        return probe.connect_ex((host, int(port))) == 0


@contextmanager
def _running(command: Sequence[str], folder: Path, address: str, ready_line: str) -> Iterator[int]:
    """Readiness is read from the log, since asking over HTTP would need the server's credentials."""
    log = folder / "server.log"
    with log.open("wb") as output:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=subprocess.STDOUT)

    def ready() -> bool:
        return ready_line in log.read_text(errors="replace") and _listening(address)

    try:
        if not _wait(lambda: process.poll() is not None or ready(), _START_SECONDS) or process.poll() is not None:
            raise RuntimeError(f"{command[0]} did not start:\n{log.read_text(errors='replace')[-2000:]}")
        yield process.pid
    finally:
        process.terminate()
        try:
            process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
