"""A loopback HTTP server that a test scripts: an exporter, or a proxy that changes what a real server says."""

import json
import socket
import struct
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit


@dataclass
class Request:
    method: str
    path: str
    query_string: str
    form: dict[str, str]
    headers: Message
    client_port: int = 0
    body: bytes = b""

    @property
    def reads_at(self):
        """The instant up to which it asks for raw samples, or 0 if it asks for something else."""
        return 0 if "count_over_time" in self.form.get("query", "") else float(self.form.get("time", 0))


@dataclass
class Response:
    body: bytes = b""
    status: int = 200
    headers: dict[str, str] = field(default_factory=dict)
    """A Content-Length beyond the body makes a reply that breaks off. One of "" is left out."""
    resets: bool = False

    def with_json(self, **fields):
        return Response(json.dumps(json.loads(self.body) | fields).encode())


def api_error(status, text):
    return Response(json.dumps({"status": "error", "errorType": "execution", "error": text}).encode(), status)


def forward(server, request):
    """Drops the reply's headers, and passes only the query API's own requests, as some proxies do."""
    if request.path.endswith("/status/config"):
        return Response(b"not found", 404)
    return forward_all(server, request)


def forward_all(server, request):
    """Like `forward`, but lets a client find and use remote read."""
    if request.path.endswith("/read"):
        reply = server.client.post(server.url + request.path, content=request.body)
    else:
        reply = server.client.get(server.url + request.path, params=request.form)
    return Response(reply.content, reply.status_code, {"Content-Type": reply.headers.get("content-type", "")})


@dataclass
class StandIn:
    url: str = ""
    requests: list[Request] = field(default_factory=list)
    ended: threading.Event = field(default_factory=threading.Event)


@contextmanager
def stand_in(answer):
    """`answer` turns a Request into a Response, or into None to say nothing until the stand-in ends."""
    state = StandIn()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            target = urlsplit(self.path)
            posted = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            is_form = "protobuf" not in self.headers.get("Content-Type", "")
            form = dict(parse_qsl(target.query) + parse_qsl(posted.decode() if is_form else ""))
            request = Request(self.command, target.path, target.query, form, self.headers, self.client_address[1])
            request.body = posted
            state.requests.append(request)
            if (response := answer(request)) is None:
                state.ended.wait()
                return
            with suppress(ConnectionError):
                self.send_response(response.status)
                for name, value in ({"Content-Length": str(len(response.body))} | response.headers).items():
                    if value:
                        self.send_header(name, value)
                self.end_headers()
                self.wfile.write(response.body)
            if response.resets:
                self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                self.connection.close()

        do_POST = do_DELETE = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        state.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield state
        finally:
            state.ended.set()
            server.shutdown()
