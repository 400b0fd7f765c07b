"""HTTP to one server: credentials, TLS, retries, and errors that name the remedy. No secret reaches a message."""

import contextlib
import gzip
import io
import re
import socket
import ssl
import threading
import time
import weakref
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar
from urllib.parse import quote, quote_plus

import httpx
import msgspec
import tenacity

from gpuledger import __version__
from gpuledger.core.connection import Connection
from gpuledger.core.errors import InputError, SourceError
from gpuledger.core.retry_after import parse_retry_after_seconds
from gpuledger.sources.credentials import cloud_auth_for, headers_for, is_loopback, tls_context_for
from gpuledger.sources.prometheus.replies import Incomplete

MAX_REPLY_BYTES = 256 * 2**20
_ENCODINGS = ("", "identity", "none", "utf-8", "gzip")
_LONGEST_WAIT_SECONDS = 60.0
_TRANSIENT_STATUSES = {408, 425, 429, 500, 502, 503, 504}
# Limits are known by their words, since their statuses differ between servers and versions. "Number of series" alone
# is not enough: it is also in the advice that comes with limits on samples.
_SERIES_LIMIT = re.compile(
    r"number of matching (unique )?time ?series|max(imum)? number of series|series limit|max-series-per-query|"
    r"failed to send series|maxUniqueTimeseries|maxExportSeries|too long query|max-query-expression-size",
    re.I,
)
_SAMPLE_LIMIT = re.compile(
    r"too many samples|maxSamplesPer|samples? limit|failed to send samples|(chunks?|bytes|size) limit|max-chunks|"
    r"max-estimated|ResourceExhausted|larger than max|not enough memory|max-(total-)?query-length|time range exceeds|"
    r"response size exceeds",
    re.I,
)
_TIME_LIMIT = re.compile(r"query timed out|timeout exceeded|deadline exceeded", re.I)
# These are the words of Google's and Azure's services.
_NAME_PATTERN_REFUSED = re.compile(r"for the __name__ label|exact matcher on __name__|name only supports? equal", re.I)
# VictoriaMetrics can fail after it has sent 200 and some of the data. It then appends its error.
_APPENDED_ERROR = b'{"status":"error","errorType"'
_LONGEST_ERROR_BYTES = 2**17
_CHECK_THE_ADDRESS = (
    "Check that this is the address of a Prometheus-compatible server, not of an exporter, with its path prefix "
    "(Mimir: /prometheus; a VictoriaMetrics cluster: /select/0/prometheus)."
)

T = TypeVar("T")


class TooLarge(SourceError):
    """The server, or this client, will not handle so much in one reply."""


class TooManySeries(TooLarge):
    """The server refuses so many series, so a shorter range would hardly help."""


class TooSlow(TooLarge):
    """The server gave up on the query: it is too large, or the server is unwell."""


class Refused(SourceError):
    """Something answers at this address, and it is not the query API."""


class NeedsExactName(Refused):
    """The server takes no pattern for a metric's name."""


class Denied(SourceError):
    """The server does not let these credentials make the request."""


class BeyondRetention(SourceError):
    """The server refuses a range that starts before its retention."""


class _Transient(SourceError):
    """A failure that may pass, so that the request is tried again."""

    def __init__(self, message: str, wait_seconds: float = 0.0) -> None:
        super().__init__(message)
        self.wait_seconds = wait_seconds


@dataclass(frozen=True)
class Reply:
    body: bytes
    headers: Mapping[str, str]


def is_url(source: str) -> bool:
    return source.lower().startswith(("http://", "https://"))


class HttpClient:
    """A client for one server, which several threads may use. `address` is the URL without credentials or query."""

    def __init__(self, url: str, connection: Connection) -> None:
        try:
            parsed = httpx.URL(url)
            # An @ out of place is the end of a password that has a /, ? or # in it.
            if not parsed.host or "@" in parsed.path + parsed.fragment or re.match(rb"[^=]*@", parsed.query):
                raise httpx.InvalidURL("")
        except (httpx.InvalidURL, UnicodeError):
            raise InputError(
                "That is not a server's address. Write it as http://host:9090, and percent-encode a password in it."
            ) from None
        self.address = str(parsed.copy_with(userinfo=b"", query=None, fragment=None)).rstrip("/")
        self.parameters = parsed.params
        self._retries = max(0, connection.retries)
        self._timeout_seconds = connection.timeout_seconds
        self._closed = threading.Event()
        self._sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()
        self._sockets_lock = threading.Lock()
        local = is_loopback(parsed.host)
        headers = headers_for(parsed, connection)
        secrets = [*headers.values(), *(value.split()[-1] for value in headers.values() if value.strip())]
        secrets += [parsed.password or parsed.username, connection.password or "", parsed.query.decode()]
        secrets += [value for _, value in parsed.params.multi_items()]
        encodings = {encode(secret) for secret in secrets if len(secret) > 3 for encode in (str, quote, quote_plus)}
        self._secrets = sorted(encodings, key=len, reverse=True)
        self._cloud_auth = cloud_auth_for(parsed, connection, headers)
        if connection.tenant:
            headers["X-Scope-OrgID"] = connection.tenant
        for name, value in headers.items():
            if not re.fullmatch(r"[\w-]+", name, re.A) or not re.fullmatch(r"[ -~]*", value) or value != value.strip():
                raise InputError(f"The header {name[:30]!r} has a line break or a character that HTTP forbids.")
        # gzip costs the server four times the CPU, which only a network pays back.
        compress = not local if connection.compress is None else connection.compress
        headers |= {"Accept-Encoding": "gzip" if compress else "identity", "User-Agent": f"gpuledger/{__version__}"}
        self._client = httpx.Client(
            auth=self._cloud_auth,
            headers=headers,
            verify=tls_context_for(connection, parsed.scheme == "https"),
            timeout=httpx.Timeout(connection.timeout_seconds, connect=min(10.0, connection.timeout_seconds)),
            trust_env=not local,
        )

    def close(self) -> None:
        """Closes the client, and ends other threads' requests, which would otherwise keep the process alive."""
        self._closed.set()
        self._hang_up()
        self._client.close()

    def get(self, url: str, *, retry: bool = True) -> bytes:
        return self._retrying(retry)(self._request_once, "GET", url, None).body

    def ask(self, url: str, form: Mapping[str, str], parse: Callable[[Reply], T], method: str = "POST") -> T:
        """Asks the query API. A reply that `parse` finds incomplete is asked for again."""
        return self._retrying(True)(lambda: self._ask_once(method, url, form, parse))

    def post_bytes(self, url: str, content: bytes, headers: Mapping[str, str]) -> Reply:
        """Posts a body that is not a form, with no retry."""
        try:
            response, body = self._exchange("POST", url, None, content, headers)
        except (httpx.RequestError, ssl.SSLError) as error:
            raise self._transport_error(error) from None
        if response.status_code != 200:
            raise self._status_error(response, body)
        return Reply(body, response.headers)

    def _retrying(self, retry: bool) -> tenacity.Retrying:
        backoff = tenacity.wait_exponential(multiplier=0.25, max=15) + tenacity.wait_random(0, 0.1)

        def wait_seconds(state: tenacity.RetryCallState) -> float:
            error = state.outcome and state.outcome.exception()
            return max(backoff(state), error.wait_seconds if isinstance(error, _Transient) else 0.0)

        def sleep(seconds: float) -> None:
            self._closed.wait(seconds)

        return tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(_Transient),
            stop=tenacity.stop_after_attempt(1 + self._retries if retry else 1)
            | tenacity.stop_when_event_set(self._closed),
            wait=wait_seconds,
            sleep=sleep,
            reraise=True,
        )

    def _ask_once(self, method: str, url: str, form: Mapping[str, str], parse: Callable[[Reply], T]) -> T:
        reply = self._request_once(method, url, form)
        if reply.body[:512].strip() and not reply.body[:512].lstrip().startswith(b"{"):
            raise Refused(f"{self.address} answered with text that is not JSON. {_CHECK_THE_ADDRESS}")
        try:
            return parse(reply)
        except SourceError as error:
            kind = _Transient if isinstance(error, Incomplete) else Refused
            raise kind(self._redact(str(error))) from None

    def _request_once(self, method: str, url: str, form: Mapping[str, str] | None) -> Reply:
        try:
            response, body = self._exchange(method, url, form)
            if method == "POST" and response.status_code == 405:
                response, body = self._exchange("GET", url, form)
        except httpx.TimeoutException:
            raise _Transient(f"{self.address} did not answer in time. Check its load, or raise --timeout.") from None
        except (httpx.RequestError, ssl.SSLError) as error:
            raise self._transport_error(error) from None
        if response.status_code != 200:
            raise self._status_error(response, body)
        if form and body[-8:].rstrip().endswith(b'"}') and _APPENDED_ERROR in (tail := body[-_LONGEST_ERROR_BYTES:]):
            server_message = self._redact(_api_error(tail[tail.rindex(_APPENDED_ERROR) :]) or "")
            failed = f"{self.address} failed during its reply ({_shorten(server_message)})"
            raise _limit_error(server_message, failed) or _Transient(f"{failed}. Try again when it has recovered.")
        if body[:512].lstrip().startswith(b"<"):
            raise Refused(
                f"{self.address} answered with an HTML page, perhaps a sign-in page, in place of data. Give the "
                "server's own address with its path prefix, and credentials (--bearer-token-file or --user)."
            )
        return Reply(body, response.headers)

    def _exchange(
        self,
        method: str,
        url: str,
        form: Mapping[str, str] | None,
        content: bytes | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> tuple[httpx.Response, bytes]:
        parameters = self.parameters.merge(form) if method == "GET" else self.parameters
        data, deadline = form if method == "POST" else None, time.monotonic() + self._timeout_seconds
        with self._client.stream(
            method,
            url,
            params=parameters,
            data=data,
            content=content,
            headers=headers,
            extensions={"trace": self._trace},
        ) as reply:
            if reply.headers.get("content-encoding", "").strip().lower() not in _ENCODINGS:
                raise Refused(f"{self.address} packed its reply in a way that was not asked for. Check any proxy.")
            blocks, size = [], 0
            for block in reply.iter_raw():
                blocks.append(block)
                size += len(block)
                if size > MAX_REPLY_BYTES:
                    break
                if time.monotonic() > deadline:
                    raise httpx.ReadTimeout("")
        body = b"".join(blocks)
        if size <= MAX_REPLY_BYTES and "gzip" in reply.headers.get("content-encoding", "").lower():
            body = _unzip(body)
        if len(body) > MAX_REPLY_BYTES:
            raise TooLarge(f"{self.address} sent over {MAX_REPLY_BYTES // 2**20} MiB in one reply.")
        return reply, body

    def _trace(self, event: str, details: Mapping[str, Any]) -> None:
        if event.endswith(("connect_tcp.complete", "start_tls.complete")):
            with self._sockets_lock:
                self._sockets.add(details["return_value"].get_extra_info("socket"))
            if self._closed.is_set():
                self._hang_up()

    def _hang_up(self) -> None:
        with self._sockets_lock:
            for connected in self._sockets:
                # Closing a socket does not wake a thread that waits on it. This does, and leaves TLS state alone.
                with contextlib.suppress(OSError):
                    socket.socket.shutdown(connected, socket.SHUT_RDWR)

    def _transport_error(self, error: Exception) -> SourceError:
        cause = self._redact(str(error) or type(error).__name__)
        if "CERTIFICATE_VERIFY_FAILED" in cause and "mismatch" in cause:
            return SourceError(f"Cannot trust {self.address}: {cause}. Use the host name that its certificate has.")
        if "CERTIFICATE_VERIFY_FAILED" in cause:
            return SourceError(f"Cannot trust {self.address}: {cause}. Pass its CA's certificate with --ca-file.")
        if "SSL" in cause and "EOF" not in cause:
            return SourceError(
                f"TLS with {self.address} failed: {cause}. Check that it speaks https, and pass --cert-file and "
                "--key-file if it wants a client certificate."
            )
        if isinstance(error, httpx.ConnectError):
            return _Transient(
                f"Cannot reach {self.address}: {cause}. Check the address, and that the server is running."
            )
        hint = " It may want a client certificate (--cert-file)." if self.address.startswith("https") else ""
        return _Transient(f"{self.address} broke off its reply: {cause}. Check it and any proxy, then try again.{hint}")

    def _status_error(self, response: httpx.Response, body: bytes) -> SourceError:
        status, api_error = response.status_code, _api_error(body)
        server_message = self._redact(api_error or _plain_text(body))
        answered = f"{self.address} answered {status} {httpx.codes.get_reason_phrase(status)}".strip()
        answered += f" ({_shorten(server_message)})" if server_message else ""
        if status in (401, 403, 407):
            return Denied(f"{answered}. {self._remedy_for_denial(server_message)}")
        if _NAME_PATTERN_REFUSED.search(server_message):
            return NeedsExactName(f"{answered}.")
        if response.is_redirect:
            target = re.sub(r"(?<=//)[^/]*@|[?#].*|/api/v1/.*", "", response.headers.get("location", "")) or "/"
            return Refused(
                f"{answered} and points to {self._redact(target)}. If that is the server, give that address; "
                "if it is a sign-in page, give credentials (--bearer-token-file or --user)."
            )
        if "denyQueriesOutsideRetention" in server_message:
            return BeyondRetention(f"{answered}. Give a period within its retention.")
        if status in (413, 414):
            return TooManySeries(f"{answered}.")
        if status != 429 and (limit := _limit_error(server_message, answered)):
            return limit
        if api_error and re.search("pars(e|ing)|regexp", api_error) and status in (400, 422):
            return SourceError(f"{answered}. Check --selector, and the names under [telemetry] in the settings.")
        # 422 is any failure while a query runs, such as a store that does not answer.
        if status in _TRANSIENT_STATUSES or (status == 422 and api_error):
            asked_seconds = parse_retry_after_seconds(response.headers.get("retry-after", ""))
            return _Transient(
                f"{answered}. Try again when it has recovered.", min(asked_seconds, _LONGEST_WAIT_SECONDS)
            )
        if "HTTP request to an HTTPS server" in server_message:
            return SourceError(f"{answered}. Write its address with https://.")
        return Refused(f"{answered}. {_CHECK_THE_ADDRESS}")

    def _remedy_for_denial(self, server_message: str) -> str:
        if self._cloud_auth:
            return self._cloud_auth.permission
        if "org id" in server_message.lower():
            return "Name the tenant with --tenant."
        return "Give valid credentials: --bearer-token-file, or --user and --password-file."

    def _redact(self, text: str) -> str:
        for secret in (*(self._cloud_auth.secrets if self._cloud_auth else ()), *self._secrets):
            text = text.replace(secret, "***")
        return text


def _unzip(body: bytes) -> bytes:
    """Unzips a body, up to just past the limit. httpx would expand any amount, and accept a stream that was cut."""
    unzipped, stream = io.BytesIO(), gzip.GzipFile(fileobj=io.BytesIO(body))
    try:
        while unzipped.tell() <= MAX_REPLY_BYTES and (block := stream.read(2**20)):
            unzipped.write(block)
        return unzipped.getvalue()
    except (EOFError, gzip.BadGzipFile, zlib.error):
        raise httpx.DecodingError("its gzip stream is cut or damaged") from None


def _limit_error(server_message: str, answered: str) -> TooLarge | None:
    for words, kind in ((_SERIES_LIMIT, TooManySeries), (_SAMPLE_LIMIT, TooLarge), (_TIME_LIMIT, TooSlow)):
        if words.search(server_message):
            return kind(f"{answered}.")
    return None


def _api_error(body: bytes) -> str | None:
    with contextlib.suppress(msgspec.DecodeError, UnicodeError, RecursionError, KeyError, TypeError):
        return " ".join(str(msgspec.json.decode(body)["error"]).split())
    return None


def _plain_text(body: bytes) -> str:
    text = " ".join(body[:_LONGEST_ERROR_BYTES].decode(errors="replace").split())
    return "" if text.startswith("<") else text


def _shorten(server_message: str) -> str:
    """Keeps both ends of a long error, since Mimir gives the cause first and VictoriaMetrics gives it last."""
    return server_message if len(server_message) <= 500 else f"{server_message[:130]} ... {server_message[-300:]}"
