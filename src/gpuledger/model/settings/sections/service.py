"""The settings of the web service."""

import re
from ipaddress import ip_address, ip_network
from typing import Annotated
from urllib.parse import urlsplit

from msgspec import Meta, Struct

from gpuledger.model.settings.sections.schedule import check_duration, check_url
from gpuledger.model.settings.types import Name

HeaderName = Annotated[str, Meta(pattern=r"^[A-Za-z0-9-]+$")]
PathPrefix = Annotated[str, Meta(pattern=r"^(/[A-Za-z0-9_~-][A-Za-z0-9._~-]*)*/?$")]
EVERYONE = "*"
CALLBACK_PATH = "/sign-in/callback"


class Groups(Struct, frozen=True, kw_only=True):
    """What the members of each group may see. Someone who is in none of these groups sees nothing."""

    admin_groups: tuple[Name, ...] = ()
    """The groups whose members are administrators."""
    finance_groups: tuple[Name, ...] = ()
    """The groups whose members have the finance role."""
    team_groups: dict[Name, Name | list[Name]] = {}
    """For each group, the team or teams whose usage its members may see."""
    team_group_prefix: Name | None = None
    """A group whose name starts with this prefix stands for the team that the rest names."""
    department_groups: dict[Name, Name | list[Name]] = {}
    """For each group, the department or departments whose usage its members may see."""
    user_groups: tuple[Name, ...] = ()
    """The groups whose members may see their own workloads. `*` stands for everyone who is signed in."""

    @property
    def signs_in(self) -> bool:
        tenants = self.team_groups or self.team_group_prefix or self.department_groups
        return bool(self.admin_groups or self.finance_groups or tenants or self.user_groups)

    def teams_of(self, group: str) -> list[str]:
        mapped = self.team_groups.get(group, [])
        teams = [mapped] if isinstance(mapped, str) else list(mapped)
        if self.team_group_prefix and group.startswith(self.team_group_prefix):
            teams.append(group.removeprefix(self.team_group_prefix))
        return [team for team in teams if team]


class Proxy(Groups, frozen=True, kw_only=True):
    """A reverse proxy that signs users in. Its identity headers are read only if some group is mapped."""

    addresses: tuple[Name, ...] = ()
    """The proxy's IP addresses or networks. Forwarded headers are believed only from these."""
    user_header: HeaderName = "X-Forwarded-User"
    """The header in which the proxy names the user."""
    groups_header: HeaderName = "X-Forwarded-Groups"
    """The header in which the proxy lists the user's groups."""
    groups_separator: Name = ","
    """The text between two groups in that list."""

    def __post_init__(self) -> None:
        for address in self.addresses:
            try:
                network = ip_network(address)
            except ValueError:
                raise ValueError(f"{address!r} is no address or network, such as 10.0.0.7 or 10.0.0.0/24") from None
            if not network.prefixlen:
                raise ValueError(f"{address} would let anyone claim to be anyone; give the proxy's own address")
        if self.signs_in and not self.addresses:
            raise ValueError("groups count only from a known proxy; give its `addresses`")

    def is_at(self, address: str) -> bool:
        """Returns whether a connection from this IP address comes from the proxy."""
        try:
            peer = ip_address(address)
        except ValueError:
            return False
        return any((getattr(peer, "ipv4_mapped", None) or peer) in ip_network(one) for one in self.addresses)


class Oidc(Groups, frozen=True, kw_only=True):
    """An OpenID Connect provider that signs people in. Paths start at the settings' folder."""

    issuer: Name
    """The provider's address, exactly as it gives it as `issuer`."""
    client_id: Name
    """The id under which the service is registered with the provider."""
    redirect_url: Name
    """The address of the service as browsers reach it, followed by `/sign-in/callback`. Register it there too."""
    client_secret_file: Name | None = None
    """A file that holds the client's secret. A public client has none."""
    client_secret_env: Name | None = None
    """An environment variable that holds the client's secret."""
    ca_file: Name | None = None
    """The certificate of the provider's private certificate authority."""
    name: Name = "your company account"
    """What the sign-in page calls the account."""
    scopes: tuple[Name, ...] = ("profile", "email")
    """The scopes to ask for beside `openid`. Some providers give groups only for the scope `groups`."""
    user_claim: Name = "preferred_username"
    """The claim that names the user as jobs and pods do. People must not be able to change it themselves."""
    groups_claim: Name = "groups"
    """The claim that lists the user's groups."""
    session: str = "8h"
    """How long a sign-in lasts. A change to someone's groups at the provider counts from their next sign-in."""

    def __post_init__(self) -> None:
        for name, url in (("issuer", self.issuer), ("redirect_url", self.redirect_url)):
            check_url(name, url)
            parts = urlsplit(url)
            if parts.scheme != "https" and parts.hostname not in ("localhost", "127.0.0.1", "::1"):
                raise ValueError(f"{name} needs https, unless it is on this machine")
        if not self.redirect_url.endswith(CALLBACK_PATH):
            raise ValueError(f"redirect_url must end in {CALLBACK_PATH}")
        if self.client_secret_file and self.client_secret_env:
            raise ValueError("the secret is in one place; give client_secret_file or client_secret_env")
        if not self.signs_in:
            raise ValueError("nobody could sign in; map a group, as with admin_groups, team_groups or user_groups")
        check_duration(self, "session", "1m", "7d")


class Service(Struct, frozen=True, kw_only=True):
    """The settings of `gpuledger serve`. They are never stored in the ledger."""

    listen: str = "127.0.0.1:8080"
    """The address to listen on, as HOST:PORT."""
    path_prefix: PathPrefix = ""
    """The path under which the service is reached, such as `/gpus`."""
    hosts: tuple[Name, ...] = ()
    """Globs of the host names to answer to. IP addresses, localhost and the machine's own name always pass."""
    tls_cert: Name | None = None
    """The path of a certificate for HTTPS, from the settings' folder."""
    tls_key: Name | None = None
    """The path of that certificate's key."""
    proxy: Proxy = Proxy()
    """A reverse proxy that signs users in."""
    oidc: Oidc | None = None
    """An OpenID Connect provider that signs people in."""

    def __post_init__(self) -> None:
        host_and_port(self.listen)
        if bool(self.tls_cert) != bool(self.tls_key):
            raise ValueError("tls_cert and tls_key go together; give both")


def host_and_port(listen: str) -> tuple[str, int]:
    """Reads `host:port`, `[::1]:port`, or `:port` for every address. Anything else raises ValueError."""
    match = re.fullmatch(r"(?:\[([0-9A-Fa-f:.]+)\]|([A-Za-z0-9._-]*)):([0-9]{1,5})", listen.strip())
    if not match or int(match[3]) > 65535:
        raise ValueError(f"{listen!r} is not HOST:PORT, such as 127.0.0.1:8080")
    return match[1] or match[2] or "0.0.0.0", int(match[3])
