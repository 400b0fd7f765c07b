"""The HTTP server, which checks its options, listens, and stops cleanly."""

import logging
import signal
import socket
import ssl
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ipaddress import ip_address
from pathlib import Path

import msgspec
import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from gpuledger.api import Ledger
from gpuledger.api.base import PathLike
from gpuledger.api.served_ledger import cache_rollups
from gpuledger.core.errors import InputError
from gpuledger.model.settings.sections.service import PathPrefix, host_and_port
from gpuledger.web import limits
from gpuledger.web.app import create_app
from gpuledger.web.auth.oidc import Provider
from gpuledger.web.connections import Connections, limit_repeated_warnings
from gpuledger.web.state import ADMIN_TOKEN_VARIABLE, AppState

_log = logging.getLogger("gpuledger.service")
# Requests under way get this long to finish. The periodic run then has up to 20 s, and Kubernetes waits 30 s in all.
_GRACE_SECONDS = 5


class Server(uvicorn.Server):
    """A server that binds its socket when it is made, so that `url` has the real port.

    An argument that is left out comes from `[service]` in the settings.
    """

    def __init__(
        self,
        ledger: Ledger,
        *,
        listen: str | None = None,
        path_prefix: str | None = None,
        tls_cert: PathLike | None = None,
        tls_key: PathLike | None = None,
        on_ready: Callable[[str], None] | None = None,
    ) -> None:
        settings = ledger._settings.service
        host, family, address = _resolve_address(listen or settings.listen)
        prefix = _check_prefix(settings.path_prefix if path_prefix is None else path_prefix)
        if not (tls_cert or tls_key) and settings.tls_cert and settings.tls_key and ledger._file:
            tls_cert, tls_key = (ledger._file.parent / name for name in (settings.tls_cert, settings.tls_key))
        cert, key = _check_tls(tls_cert, tls_key)
        if settings.oidc and ledger._file:
            # A missing secret is better found now than by the first person who signs in.
            Provider(settings.oidc, ledger._file.parent).read_client_secret()
        is_loopback = ip_address(address[0]).is_loopback
        self.app_state, self._on_ready = AppState(ledger, is_loopback=is_loopback), on_ready
        if not is_loopback and not self.app_state.can_sign_in:
            raise InputError(
                f"{host} can be reached from the network, and this ledger has no sign-in. Make a token first, with "
                f"`gpuledger token create --admin`; or set ${ADMIN_TOKEN_VARIABLE}, or set up single sign-on."
            )
        if not is_loopback and not cert and not settings.proxy.addresses:
            _log.warning("Tokens will cross the network unencrypted. Give --tls-cert, or put a TLS proxy in front.")
        try:
            self._socket = socket.create_server(address, family=family, backlog=512)
        except OSError as error:
            raise InputError(
                f"Cannot listen on {host}:{address[1]}: {error.strerror}. Give another --listen."
            ) from None
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        shown = f"[{host}]" if ":" in host else host
        self.url = f"http{'s' if cert else ''}://{shown}:{self._socket.getsockname()[1]}{prefix}"
        config = uvicorn.Config(
            create_app(self.app_state, prefix=prefix, host=host),
            ssl_certfile=cert,
            ssl_keyfile=key,
            # The middleware has to see the real peer, to know whether it is the proxy.
            proxy_headers=False,
            server_header=False,
            access_log=False,
            log_config=None,
            lifespan="on",
            ws="none",
            # Connections are dropped through their sockets, which uvloop would take over.
            loop="asyncio",
            # httptools, where it is installed, would take headers of any size.
            http="h11",
            h11_max_incomplete_event_size=limits.HEADER_BYTES + 4 * limits.URL_CHARACTERS,
            timeout_graceful_shutdown=_GRACE_SECONDS,
        )
        super().__init__(config)

    def run(self, sockets: list[socket.socket] | None = None) -> None:
        """Serves until SIGTERM or SIGINT, or in another thread until `should_exit` is set."""
        with self._socket:
            super().run([self._socket])

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        # Uvicorn gets no socket to accept on.
        await super().startup([])
        limit_repeated_warnings()
        self._connections = Connections(self._socket, self._new_protocol, self.config.ssl)
        self._connections.start()
        if self.started and self._on_ready:
            self._on_ready(self.url)

    def _new_protocol(self) -> H11Protocol:
        return H11Protocol(self.config, self.server_state, self.lifespan.state)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # Those who still wait for a query shortly before the end get an answer that says so.
        timer = threading.Timer(_GRACE_SECONDS - 2, self.app_state.cache.close)
        timer.start()
        try:
            await self._connections.stop()
            await super().shutdown(sockets)
        finally:
            timer.cancel()

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Stops the server on SIGINT or SIGTERM.

        Uvicorn's own version raises the signal again after stopping, but a stop that was asked for is a success.
        """
        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        before = {number: signal.signal(number, self.handle_exit) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)


def serve(
    ledger: Ledger,
    *,
    listen: str | None = None,
    path_prefix: str | None = None,
    tls_cert: PathLike | None = None,
    tls_key: PathLike | None = None,
    on_ready: Callable[[str], None] | None = None,
) -> bool:
    """Serves until SIGTERM or SIGINT, and returns false if a query was still running then.

    `on_ready` is called with the URL.
    """
    server = Server(
        ledger, listen=listen, path_prefix=path_prefix, tls_cert=tls_cert, tls_key=tls_key, on_ready=on_ready
    )
    cache_rollups(limits.ROLLUP_BYTES)
    server.run()
    return server.app_state.cache.is_idle


def _resolve_address(listen: str) -> tuple[str, socket.AddressFamily, tuple[str, int]]:
    try:
        host, port = host_and_port(listen)
        family, _, _, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
    except ValueError as error:
        raise InputError(f"--listen {error}.") from None
    except OSError as error:
        raise InputError(f"--listen {listen}: {error.strerror}. Give an address of this machine.") from None
    return host, family, (str(address[0]), port)


def _check_prefix(prefix: str) -> str:
    try:
        return str(msgspec.convert(prefix, PathPrefix)).rstrip("/")
    except msgspec.ValidationError:
        raise InputError(f"--path-prefix {prefix!r} is not a plain path, such as /gpus.") from None


def _check_tls(cert: PathLike | None, key: PathLike | None) -> tuple[str | None, str | None]:
    if not cert and not key:
        return None, None
    if not cert or not key:
        raise InputError("--tls-cert and --tls-key go together. Give both.")
    paths = str(Path(cert).expanduser()), str(Path(key).expanduser())
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(*paths, password=lambda: b"")
    except OSError as error:
        raise InputError(
            f"Cannot use the certificate {cert} with the key {key}: {error.strerror}. Both must be readable PEM files "
            "that belong together, and the key must have no passphrase."
        ) from None
    return paths
