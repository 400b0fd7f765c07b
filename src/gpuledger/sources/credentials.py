"""Turns the credentials of a connection into what an HTTP client needs: headers, a signer and a TLS context."""

import base64
import contextlib
import ipaddress
import ssl
from collections.abc import Mapping

import httpx

from gpuledger.core.connection import Connection
from gpuledger.core.errors import InputError
from gpuledger.sources.prometheus.cloud_auth import CloudAuth, cloud_of


def headers_for(url: httpx.URL, connection: Connection) -> dict[str, str]:
    headers = dict(connection.headers)
    username = connection.username or url.username
    if connection.bearer_token and not username:
        headers["Authorization"] = f"Bearer {connection.bearer_token.strip()}"
    elif username:
        credentials = f"{username}:{url.password or connection.password or ''}"
        headers["Authorization"] = f"Basic {base64.b64encode(credentials.encode()).decode()}"
    return headers


def cloud_auth_for(url: httpx.URL, connection: Connection, headers: Mapping[str, str]) -> CloudAuth | None:
    """Returns the signer for the cloud that was named, or that the address tells if no credentials were given."""
    has_credentials = "authorization" in map(str.lower, headers)
    if connection.cloud and has_credentials:
        raise InputError("Give a cloud to sign in with, or a token or user, but not both.")
    if not (cloud := connection.cloud or (None if has_credentials else cloud_of(url.host))):
        return None
    if url.scheme != "https" and not is_loopback(url.host):
        raise InputError("A cloud's credentials are never sent in the clear. Write the address with https://.")
    return CloudAuth(cloud, url.host)


def tls_context_for(connection: Connection, https: bool) -> ssl.SSLContext:
    if connection.key_file and not connection.cert_file:
        raise InputError("--key-file needs the certificate that goes with it. Add --cert-file.")
    if not https:
        # Loading the system's authorities takes longer than a small ingest.
        return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        context = ssl.create_default_context(cafile=connection.ca_file)
    except OSError as error:
        raise InputError(f"Cannot use --ca-file {connection.ca_file}: {error.strerror}. Give a PEM file.") from None
    try:
        if connection.cert_file:
            context.load_cert_chain(connection.cert_file, connection.key_file, password="")
    except OSError as error:
        raise InputError(
            f"Cannot use --cert-file {connection.cert_file} and its key: {error.strerror}. Give unencrypted PEM files."
        ) from None
    return context


def is_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"
