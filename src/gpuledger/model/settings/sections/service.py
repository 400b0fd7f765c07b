"""The settings of the web service."""

import re
from ipaddress import ip_address, ip_network
from typing import Annotated

from msgspec import Meta, Struct

from gpuledger.model.settings.types import Name

HeaderName = Annotated[str, Meta(pattern=r"^[A-Za-z0-9-]+$")]
PathPrefix = Annotated[str, Meta(pattern=r"^(/[A-Za-z0-9_~-][A-Za-z0-9._~-]*)*/?$")]


class Proxy(Struct, frozen=True, kw_only=True):
    """A reverse proxy that signs users in. Its identity headers are read only if some group is mapped."""

    addresses: tuple[Name, ...] = ()
    """The proxy's IP addresses or networks. Forwarded headers are believed only from these."""
    user_header: HeaderName = "X-Forwarded-User"
    """The header in which the proxy names the user."""
    groups_header: HeaderName = "X-Forwarded-Groups"
    """The header in which the proxy lists the user's groups."""
    groups_separator: Name = ","
    """The text between two groups in that list."""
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

    @property
    def signs_in(self) -> bool:
        tenants = self.team_groups or self.team_group_prefix or self.department_groups
        return bool(self.admin_groups or self.finance_groups or tenants)

    def is_at(self, address: str) -> bool:
        """Returns whether a connection from this IP address comes from the proxy."""
        try:
            peer = ip_address(address)
        except ValueError:
            return False
        return any((getattr(peer, "ipv4_mapped", None) or peer) in ip_network(one) for one in self.addresses)

    def teams_of(self, group: str) -> list[str]:
        mapped = self.team_groups.get(group, [])
        teams = [mapped] if isinstance(mapped, str) else list(mapped)
        if self.team_group_prefix and group.startswith(self.team_group_prefix):
            teams.append(group.removeprefix(self.team_group_prefix))
        return [team for team in teams if team]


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
