"""Speaks OpenID Connect to the site's provider. Authlib runs the code flow with PKCE, and checks the ID token.

The provider's tokens are used once, to learn who has signed in, and are then dropped. No message quotes one.
"""

import logging
import ssl
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import requests
from authlib.common.errors import AuthlibBaseError
from authlib.common.urls import add_params_to_uri
from authlib.integrations.base_client import BaseApp, FrameworkIntegration, OAuth2Mixin, OpenIDMixin
from authlib.integrations.requests_client import OAuth2Session
from cachetools.func import ttl_cache
from joserfc.errors import JoseError

from gpuledger.api.sessions import Person
from gpuledger.core.errors import InputError
from gpuledger.model.settings.sections.service import Oidc
from gpuledger.sources.access import path_in, read_secret

_log = logging.getLogger("gpuledger.service")
_TIMEOUT_SECONDS = 10
# The provider's description of itself and its keys are read again after this long. An unknown key is fetched at once.
_KEPT_SECONDS = 300


class SignInFailed(InputError):
    """The provider did not vouch for anyone. The message is for the person who tried to sign in."""


class Attempt(NamedTuple):
    """The secrets of one sign-in, which only the browser that began it holds."""

    state: str
    nonce: str
    code_verifier: str


class _Client(OAuth2Mixin[requests.Response], OpenIDMixin, BaseApp[requests.Response]):
    client_cls = OAuth2Session


class Provider:
    def __init__(self, settings: Oidc, folder: Path) -> None:
        """Paths in the settings start at `folder`."""
        self._settings, self._folder = settings, folder

    def begin(self) -> tuple[str, Attempt]:
        """Returns the address to send the browser to, and what is needed to finish the sign-in."""
        with self._asking() as client:
            begun = client.create_authorization_url(self._settings.redirect_url)
        return begun["url"], Attempt(begun["state"], begun["nonce"], begun["code_verifier"])

    def finish(self, attempt: Attempt, code: str) -> Person:
        """Exchanges the code that the browser brought back, and returns whom the provider vouches for."""
        settings = self._settings
        with self._asking() as client:
            token = client.fetch_access_token(settings.redirect_url, code=code, code_verifier=attempt.code_verifier)
            if not (claims := client.parse_id_token(token, nonce=attempt.nonce)):
                raise ValueError("Its answer has no ID token")
            is_lacking = {settings.user_claim, settings.groups_claim} - claims.keys()
            if is_lacking and "userinfo_endpoint" in client.server_metadata:
                # Given the ID token's claims, Authlib checks that the answer is about the same person.
                claims.update(client.userinfo(token={**token, "userinfo": claims}))
        return _read_person(claims, settings)

    def sign_out_url(self) -> str | None:
        """Returns the provider's own page for signing out, if it has one."""
        with self._asking() as client:
            endpoint = client.load_server_metadata().get("end_session_endpoint")
        return add_params_to_uri(endpoint, {"client_id": self._settings.client_id}) if endpoint else None

    def read_client_secret(self) -> str | None:
        return read_secret(self._folder, self._settings.client_secret_file, self._settings.client_secret_env)

    @contextmanager
    def _asking(self) -> Iterator[_Client]:
        """Gives the client, and turns whatever goes wrong into `SignInFailed` and a line in the log."""
        settings = self._settings
        ca_file = settings.ca_file and str(path_in(self._folder, settings.ca_file))
        try:
            yield _connect(settings.issuer, settings.client_id, self.read_client_secret(), settings.scopes, ca_file)
        except (AuthlibBaseError, JoseError) as error:
            # Anyone can bring a code that is wrong or used, so that is not worth a line.
            if error.error != "invalid_grant":
                _log.warning("A sign-in at %s failed: %r", settings.issuer, str(error)[:300])
            raise SignInFailed(f"The sign-in was not accepted ({str(error.error)[:60]}). Try again.") from None
        except (OSError, ValueError, InputError) as error:
            _log.warning("The provider %s could not be asked: %s", settings.issuer, error)
            raise SignInFailed("The provider of your account could not be asked. The service's log says why.") from None


@ttl_cache(maxsize=4, ttl=_KEPT_SECONDS)
def _connect(issuer: str, client_id: str, secret: str | None, scopes: tuple[str, ...], ca_file: str | None) -> _Client:
    options = {
        "scope": " ".join(dict.fromkeys(("openid", *scopes))),
        "code_challenge_method": "S256",
        "default_timeout": _TIMEOUT_SECONDS,
        # The machine's own authorities include a company's, and those that come with Requests do not.
        "verify": ca_file or ssl.get_default_verify_paths().cafile or True,
    }
    client = _Client(
        FrameworkIntegration("gpuledger"),
        client_id=client_id,
        client_secret=secret,
        issuer=issuer,
        server_metadata_url=f"{issuer.rstrip('/')}/.well-known/openid-configuration",
        client_kwargs=options,
    )
    methods = client.load_server_metadata().get("token_endpoint_auth_methods_supported")
    if secret and methods and "client_secret_basic" not in methods:
        client.client_kwargs["token_endpoint_auth_method"] = "client_secret_post"
    return client


def _read_person(claims: Mapping[str, Any], settings: Oidc) -> Person:
    user, groups = claims.get(settings.user_claim), claims.get(settings.groups_claim)
    if not isinstance(user, str) or not user.strip() or not user.isprintable():
        raise SignInFailed(
            f"The provider gave no name in the claim {settings.user_claim}. "
            "An administrator can set service.oidc.user_claim, or the scopes."
        )
    if settings.user_claim == "email" and claims.get("email_verified") in (False, "false"):
        raise SignInFailed(f"The provider has not verified that {user} is your address.")
    # Some providers give a single group as a text.
    listed = groups if isinstance(groups, list) else [groups]
    return Person(settings.issuer, user, tuple(sorted({group for group in listed if isinstance(group, str)})))
