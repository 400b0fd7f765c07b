"""A real OpenID provider, npm's oidc-provider, and the real oauth2-proxy, on free loopback ports."""

import json
import os
import re
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import httpx

from tests.testbed.servers import _free_address, _running, require

_HOME = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "gpuledger-tests/sign-in")
CLIENT_ID, CLIENT_SECRET = "gpuledger", "the-secret-of-the-client"


def _program(name: str) -> str:
    require(path := str(_HOME / "bin" / name), ".ci/install-sign-in")
    return path


@contextmanager
def openid_provider(
    folder: Path,
    accounts: dict[str, dict],
    redirect_urls: Sequence[str],
    *,
    claims_in_id_token: bool = False,
    auth_method: str = "client_secret_basic",
) -> Iterator[str]:
    """Gives the issuer. `accounts` has each login's claims, which by default only the userinfo endpoint gives."""
    node, address = _program("node"), _free_address()
    settings = {
        "library": (_HOME / "provider/node_modules/oidc-provider/lib/index.js").as_uri(),
        "issuer": f"http://{address}",
        "clients": [
            {
                "client_id": CLIENT_ID,
                "client_secret": CLIENT_SECRET,
                "redirect_uris": list(redirect_urls),
                "token_endpoint_auth_method": auth_method,
            }
        ],
        "accounts": accounts,
        "claimsInIdToken": claims_in_id_token,
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "provider.json").write_text(json.dumps(settings))
    command = [node, str(Path(__file__).with_name("openid_provider.mjs")), str(folder / "provider.json")]
    with _running(command, folder, address, "The provider is ready"):
        yield settings["issuer"]


@contextmanager
def oauth2_proxy(folder: Path, address: str, issuer: str, upstream: str, *flags: str) -> Iterator[str]:
    """Gives the proxy's URL. The provider must know `http://ADDRESS/oauth2/callback`."""
    folder.mkdir(parents=True, exist_ok=True)
    command = [
        _program("oauth2-proxy"),
        *("--provider=oidc", f"--oidc-issuer-url={issuer}", "--scope=openid profile email groups"),
        *(f"--client-id={CLIENT_ID}", f"--client-secret={CLIENT_SECRET}", "--code-challenge-method=S256"),
        *(f"--http-address={address}", f"--redirect-url=http://{address}/oauth2/callback", f"--upstream={upstream}"),
        *(f"--cookie-secret={secrets.token_hex(16)}", "--cookie-secure=false", "--email-domain=*"),
        *("--skip-provider-button", *flags),
    ]
    with _running(command, folder, address, "Cookie settings"):
        yield f"http://{address}"


def pass_provider(browser: httpx.Client, response: httpx.Response, login: str) -> str:
    """Follows redirects and fills in the provider's forms. Returns the callback's address, which is not yet visited."""
    while "/callback?" not in (location := response.headers.get("location", "")):
        if location:
            response = browser.get(response.url.join(location))
        else:
            assert response.status_code == 200, response.text
            action, prompt = (
                re.search(f'{before}="(.*?)"', response.text)[1] for before in ("action", '"prompt" value')
            )
            response = browser.post(response.url.join(action), data={"prompt": prompt, "login": login, "password": "x"})
    return location
