"""Posts OTLP messages over HTTP, as the standard OTEL_* variables say.

No error shows a header or a URL's query.

It uses urllib, since httpx would add a third to the agent's memory (10 MiB, with the libraries of its command line).
"""

import gzip
import os
import re
import ssl
import urllib.request
from http.client import HTTPException
from urllib.error import HTTPError
from urllib.parse import unquote, urlsplit

from gpuledger.agent.sinks import values
from gpuledger.agent.sinks.outbox import Refused, Unavailable
from gpuledger.core.errors import InputError
from gpuledger.core.retry_after import parse_retry_after_seconds

_DEFAULT_TIMEOUT_SECONDS = 10
# The standard counts the time-out in milliseconds, and GCM and the Python SDK in seconds.
_LEAST_MILLISECONDS = 500
# OTLP forbids retrying any other status, and a window that always failed would hold up all that follow it.
_WORTH_RETRYING = (429, 502, 503, 504)


def pairs_in(variable: str) -> dict[str, str]:
    """Parses an environment variable of the form key=value,key=value, with percent-encoded values."""
    pairs = [item.partition("=") for item in os.environ.get(variable, "").split(",") if item.strip()]
    if not all(key.strip() and equals for key, equals, _ in pairs):
        raise InputError(f"{variable} is not a list of pairs. Write it as key=value,key=value.")
    return {key.strip(): unquote(value.strip()) for key, _, value in pairs}


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """Refuses redirects, since a redirected POST would lose its body, and take its credentials along."""

    def redirect_request(self, *_: object, **__: object) -> None:
        return None


class Exporter:
    """Posts the messages of one signal, "metrics" or "logs"."""

    def __init__(self, signal: str, endpoint: str | None, timeout_seconds: float | None) -> None:
        self._signal = signal
        if self._setting("PROTOCOL") not in ("", "http/protobuf"):
            raise InputError(f"{self._variable('PROTOCOL')} must be http/protobuf. Use the collector's port 4318.")
        if self._setting("COMPRESSION") not in ("", "none", "gzip"):
            raise InputError(f"{self._variable('COMPRESSION')} must be gzip or none.")
        self._url = self._find_url(endpoint)
        self._shown = self._url.partition("?")[0]
        self._timeout_seconds = timeout_seconds or self._find_timeout()
        self._compress = self._setting("COMPRESSION") == "gzip"
        self._headers = pairs_in(self._variable("HEADERS")) | {"Content-Type": "application/x-protobuf"}
        if not all(re.fullmatch(r"[\w.-]+:[ -~]*", f"{k}:{v}", re.ASCII) for k, v in self._headers.items()):
            raise InputError(f"{self._variable('HEADERS')} has a character that no HTTP header may have. Remove it.")
        if self._compress:
            self._headers["Content-Encoding"] = "gzip"
        # Loading the system's certificates takes memory that plain HTTP does not need.
        tls = self._tls() if self._url.lower().startswith("https") else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self._opener = urllib.request.build_opener(_NoRedirects, urllib.request.HTTPSHandler(context=tls))

    def send(self, body: bytes) -> bytes:
        """Posts a message, and returns the body of the server's reply."""
        request = urllib.request.Request(self._url, gzip.compress(body, 1) if self._compress else body, self._headers)
        try:
            with self._opener.open(request, timeout=self._timeout_seconds) as reply:
                return bytes(reply.read(2**16))
        except HTTPError as error:
            error.close()
            cause = f"{self._shown} answered {error.code}."
            if error.code in _WORTH_RETRYING:
                wait_seconds = parse_retry_after_seconds(error.headers.get("Retry-After", ""))
                raise Unavailable(f"{cause} Check that server.", wait_seconds) from None
            if error.code >= 500 or error.code in (401, 403, 408):
                raise Refused(f"{cause} Check that server, and {self._variable('HEADERS')}.") from None
            switch = f"OTEL_{self._signal.upper()}_EXPORTER=none"
            raise Refused(f"{cause} Check the address or, if it takes no {self._signal}, set {switch}.") from None
        except OSError as error:
            raise Unavailable(f"Cannot reach {self._shown}: {getattr(error, 'reason', error)}.") from None
        except (HTTPException, UnicodeError):
            raise Unavailable(f"{self._shown} does not speak HTTP/1.1. Use the collector's port 4318.") from None

    def _variable(self, name: str) -> str:
        """Returns the name of the variable for a setting: the signal's own if that is set, or else the common one."""
        own = f"OTEL_EXPORTER_OTLP_{self._signal.upper()}_{name}"
        return own if os.environ.get(own) else f"OTEL_EXPORTER_OTLP_{name}"

    def _setting(self, name: str) -> str:
        return os.environ.get(self._variable(name), "").strip()

    def _find_url(self, endpoint: str | None) -> str:
        # A signal's own variable is the whole address.
        whole = not endpoint and self._signal.upper() in self._variable("ENDPOINT")
        if not (url := endpoint or self._setting("ENDPOINT")):
            raise InputError(
                "The otel sink needs an address. Add -o otel_endpoint=URL, or set OTEL_EXPORTER_OTLP_ENDPOINT."
            )
        try:
            parts = urlsplit(url)
            valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and "@" not in parts.netloc
        except ValueError:
            valid = False
        if not valid or not re.fullmatch(r"[!-~]+", url):
            raise InputError(
                "The otel sink's address must be like http://collector:4318, with any credentials in "
                "OTEL_EXPORTER_OTLP_HEADERS."
            )
        return url if whole else parts._replace(path=f"{parts.path.rstrip('/')}/v1/{self._signal}").geturl()

    def _find_timeout(self) -> float:
        given = self._setting("TIMEOUT")
        try:
            seconds = float(given) if given else _DEFAULT_TIMEOUT_SECONDS
            if seconds >= _LEAST_MILLISECONDS:
                seconds /= 1000
            return values.seconds(str(seconds))
        except ValueError:
            raise InputError(f"{self._variable('TIMEOUT')} must be a time of up to an hour, such as 10000.") from None

    def _tls(self) -> ssl.SSLContext:
        try:
            context = ssl.create_default_context(cafile=self._setting("CERTIFICATE") or None)
            if certificate := self._setting("CLIENT_CERTIFICATE"):
                context.load_cert_chain(certificate, self._setting("CLIENT_KEY") or None, password="")
        except OSError as error:
            raise InputError(
                f"Cannot load the otel sink's certificates: {error.strerror}. Check the files in "
                "OTEL_EXPORTER_OTLP_CERTIFICATE, and in the variables for a client's certificate and key."
            ) from None
        return context
