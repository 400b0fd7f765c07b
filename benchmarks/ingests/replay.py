"""The hour of 100,000 GPUs from saved replies, which stand in for a server that has a machine of its own."""

import hashlib
import shutil
import tempfile
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

from benchmarks.fleets.datasets import thousands_of_gpus
from benchmarks.harness.bench import Bench
from benchmarks.harness.cache import CACHE, served
from benchmarks.harness.commands import checked_ingest
from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.progress import say
from benchmarks.harness.table import Row, seconds
from benchmarks.ingests.scale import against_limits

TITLE = "the largest fleet of `scale`, from Prometheus' replies as an earlier ingest saved them"
_TIMEOUT_SECONDS = 900


def measure(bench: Bench) -> list[Row]:
    dataset, statuses = thousands_of_gpus(100, 1), dict[str, tuple[int, str]]()
    with tempfile.TemporaryDirectory(prefix="replies-", dir=CACHE) as folder:
        with served(dataset) as server, _replaying(Path(folder), statuses, server.url) as url:
            say(f"Saving the replies for {dataset}")
            checked_ingest(url, dataset)
        with _replaying(Path(folder), statuses, None) as url:
            (runs,) = bench.interleaved({"ingest from the saved replies": lambda: checked_ingest(url, dataset)})
        if (Path(folder) / "unknown").exists():
            raise BenchmarkError("The second ingest asked for something that the first did not.")
    return [*against_limits(dataset, runs), Row("CPU time of gpuledger", seconds([run.cpu_seconds for run in runs]))]


@contextmanager
def _replaying(folder: Path, statuses: dict[str, tuple[int, str]], server_url: str | None) -> Iterator[str]:
    """With a server, it saves that one's replies. Each one's file, status and type go by a hash of the request."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_GET(self) -> None:
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            key = hashlib.sha256(f"{self.command} {self.path} ".encode() + body).hexdigest()
            if server_url:
                with closing(HTTPConnection(urlsplit(server_url).netloc, timeout=_TIMEOUT_SECONDS)) as connection:
                    connection.request(self.command, self.path, body, dict(self.headers))
                    reply = connection.getresponse()
                    with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
                        shutil.copyfileobj(reply, file, 2**20)
                    Path(file.name).replace(folder / key)
                    statuses[key] = reply.status, reply.getheader("Content-Type", "")
            if key not in statuses:
                (folder / "unknown").touch()
                self.send_error(404)
                return
            status, content_type = statuses[key]
            self.send_response(status)
            self.send_header("Content-Type", content_type)
            self.send_header("Content-Length", str((folder / key).stat().st_size))
            self.end_headers()
            with (folder / key).open("rb") as saved:
                self.connection.sendfile(saved)

        do_POST = do_GET

        def log_message(self, *_: object) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
