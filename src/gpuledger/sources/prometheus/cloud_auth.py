"""Signs requests to the managed Prometheus services of Amazon, Google and Azure, through their own libraries.

Each library finds credentials in its usual way, and renews them. gpuledger never stores one.
"""

import logging
import re
import threading
from collections.abc import Callable, Generator, Mapping
from urllib.parse import quote, urlencode

import httpx
from cachetools.func import ttl_cache

from gpuledger.core.connection import Cloud
from gpuledger.core.errors import InputError, SourceError, needing_extra

# A function that returns the headers which prove who sends a request.
_Signer = Callable[[httpx.Request], Mapping[str, str]]

_HOSTS: dict[Cloud, re.Pattern[str]] = {
    "aws": re.compile(
        r"(?:[\w-]+\.)?aps-workspaces(?:-fips)?\.(?P<region>[a-z-]+-\d+)\.(?:(?:vpce\.)?amazonaws\.com(?:\.cn)?|api\.aws)"
    ),
    "google": re.compile(r"monitoring\.googleapis\.com"),
    "azure": re.compile(r".+\.(?P<audience>prometheus\.monitor\.azure\.(?:com|cn|us))"),
}
_PERMISSIONS: dict[Cloud, str] = {
    "aws": "Give the AWS identity the policy AmazonPrometheusQueryAccess, and check this machine's clock.",
    "google": "Give the Google account the role roles/monitoring.viewer in the project.",
    "azure": "Give the Azure identity the role Monitoring Data Reader on the workspace.",
}
# Looking credentials up is slow, and each task of an ingest opens its own client. A service still meets new ones.
_CREDENTIALS_KEPT_SECONDS = 600


def cloud_of(host: str) -> Cloud | None:
    """Returns the cloud whose managed service has this host name, or None for any other host."""
    return next((cloud for cloud, pattern in _HOSTS.items() if pattern.fullmatch(host)), None)


class CloudAuth(httpx.Auth):
    """Adds a cloud's proof of identity to each request."""

    requires_request_body = True

    def __init__(self, cloud: Cloud, host: str) -> None:
        self._cloud, self._host = cloud, host
        self._lock = threading.Lock()
        self.permission = _PERMISSIONS[cloud]
        """What to do if the service refuses the identity."""
        self.secrets: frozenset[str] = frozenset()
        """The tokens that were sent, which an error must not repeat."""

    def auth_flow(self, request: httpx.Request) -> Generator[httpx.Request, httpx.Response, None]:
        # Amazon signs the query string with every reserved character escaped, so it is sent that way.
        if query := urlencode(request.url.params.multi_items(), quote_via=quote):
            request.url = request.url.copy_with(query=query.encode())
        with self._lock:
            headers = httpx.Headers(load_signer(self._cloud, self._host)(request))
            scheme, _, bearer_token = headers["Authorization"].partition(" ")
            token = bearer_token if scheme == "Bearer" else headers.get("X-Amz-Security-Token")
            self.secrets |= {token} if token else set()
        request.headers.update(headers)
        yield request


@ttl_cache(ttl=_CREDENTIALS_KEPT_SECONDS)
def load_signer(cloud: Cloud, host: str) -> _Signer:
    """Returns the function that signs requests to a host, with the credentials that the cloud's library finds."""
    match = _HOSTS[cloud].fullmatch(host)
    if cloud == "aws":
        return _aws_signer(match["region"] if match else None)
    if cloud == "azure":
        return _azure_signer(match["audience"] if match else "prometheus.monitor.azure.com")
    return _google_signer()


def _aws_signer(region_in_host: str | None) -> _Signer:
    with needing_extra("aws", "Signing in to Amazon's service"):
        from botocore.auth import SigV4Auth
        from botocore.awsrequest import AWSRequest
        from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError
        from botocore.session import Session

    session = Session()

    def sign(request: httpx.Request) -> Mapping[str, str]:
        try:
            if not (region := region_in_host or session.get_config_variable("region")):
                raise InputError("The address names no AWS region, which a signature needs. Set $AWS_DEFAULT_REGION.")
            if (credentials := session.get_credentials()) is None:
                raise NoCredentialsError
            unsigned = AWSRequest(request.method, str(request.url), data=request.content)
            SigV4Auth(credentials.get_frozen_credentials(), "aps", region).add_auth(unsigned)
        except (BotoCoreError, ClientError) as error:
            remedy = "Give the pod or machine a role, or set $AWS_PROFILE or the variables of an access key."
            raise _failure("AWS", error, remedy) from None
        return dict(unsigned.headers)

    return sign


def _google_signer() -> _Signer:
    with needing_extra("google", "Signing in to Google's service"):
        import google.auth
        from google.auth.exceptions import GoogleAuthError
        from google.auth.transport.requests import Request

    remedy = "Give the pod or machine a service account, or set $GOOGLE_APPLICATION_CREDENTIALS."
    try:
        credentials, _ = google.auth.default(scopes=["https://www.googleapis.com/auth/monitoring.read"])
    except GoogleAuthError as error:
        raise _failure("Google", error, remedy) from None

    def sign(_: httpx.Request) -> Mapping[str, str]:
        headers: dict[str, str] = {}
        try:
            if not credentials.valid:
                credentials.refresh(Request())
        except GoogleAuthError as error:
            raise _failure("Google", error, remedy) from None
        credentials.apply(headers)
        return headers

    return sign


def _azure_signer(audience: str) -> _Signer:
    with needing_extra("azure", "Signing in to Azure's service"):
        from azure.core.exceptions import AzureError
        from azure.identity import DefaultAzureCredential, get_bearer_token_provider

    # The library logs each failure that it raises, which would print it twice.
    logging.getLogger("azure.identity").setLevel(logging.ERROR)
    current_token = get_bearer_token_provider(DefaultAzureCredential(), f"https://{audience}/.default")

    def sign(_: httpx.Request) -> Mapping[str, str]:
        try:
            return {"Authorization": f"Bearer {current_token()}"}
        except AzureError as error:
            raise _failure("Azure", error, "Give the pod or machine an identity, or run `az login`.") from None

    return sign


def _failure(cloud_name: str, error: Exception, remedy: str) -> SourceError:
    cause = " ".join(str(error).split())[:400].rstrip(".")
    return SourceError(f"Cannot sign in to {cloud_name}: {cause}. {remedy}")
