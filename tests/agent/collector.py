"""An OTLP receiver on loopback that keeps what it is sent."""

import gzip
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest


def attributes(message):
    return {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in message.attributes}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body, status = self.rfile.read(int(self.headers["Content-Length"])), self.server.status
        body = gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body
        self.server.requests.append((self.path, self.headers))
        if status == 200 and self.path.endswith("logs"):
            self.server.logs += ExportLogsServiceRequest.FromString(body).resource_logs
        elif status == 200:
            self.server.metrics += ExportMetricsServiceRequest.FromString(body).resource_metrics
        self.send_response(status)
        self.send_header("Location", "/elsewhere")
        for name, value in self.server.reply_headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(self.server.reply)

    def log_message(self, *_):
        pass


class Collector(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.status, self.requests, self.logs, self.metrics = 200, [], [], []
        self.reply, self.reply_headers = b"", {}
        self.url = f"http://127.0.0.1:{self.server_port}"

    def points(self, name):
        metrics = (metric for resource in list(self.metrics) for metric in resource.scope_metrics[0].metrics)
        return [
            point for one in metrics if one.name == name for point in (*one.gauge.data_points, *one.sum.data_points)
        ]


@contextmanager
def collecting(tls=None):
    with Collector() as server:
        if tls:
            server.socket, server.url = tls.wrap_socket(server.socket, True), server.url.replace("http", "https")
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
