"""What the tests of the periodic run share."""

import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from prometheus_client.parser import text_string_to_metric_families

from gpuledger.api.schedule import PeriodicRun


def until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.02)
    return result


@contextmanager
def running(ledger, **options):
    periodic = PeriodicRun(ledger, **options)
    periodic.start()
    try:
        yield periodic
    finally:
        periodic.stop()


def by_name(status):
    return {task.name: task for task in status.tasks}


def one_round(books):
    """Each is a new run, as after a restart."""
    return by_name(PeriodicRun(books.ledger).once())


def series(text, name):
    """Its values, by those of its labels in the order of their names."""
    samples = (sample for family in text_string_to_metric_families(text.decode()) for sample in family.samples)
    return {tuple(v for _, v in sorted(s.labels.items())): s.value for s in samples if s.name == f"gpuledger_{name}"}


def stored_bytes(books):
    return b"".join(path.read_bytes() for path in books.path.rglob("*") if path.is_file())


@contextmanager
def webhook():
    """`taken` has the path and JSON of each post that was answered with 200. Set `status` to refuse them."""
    hook = SimpleNamespace(taken=[], status=200)
    hook.texts = lambda path: [body["text"] for own, body in hook.taken if own == path]

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            hook.taken += [(self.path, body)] * (hook.status == 200)
            self.send_response(hook.status)
            self.end_headers()
            self.wfile.write(self.path.encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        hook.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hook
        finally:
            server.shutdown()
