"""The settings of the schedule: its sources and its receivers. They say where a secret is, and never hold one."""

import re
from typing import Annotated, Literal
from urllib.parse import urlsplit

from msgspec import Meta, Struct, field

from gpuledger.core.connection import Cloud
from gpuledger.core.errors import InputError
from gpuledger.core.times import parse_duration_ms
from gpuledger.model.settings.types import Name

# How the ledger's name for a source of scraped samples begins.
SCRAPED = "exporters "
MAX_TARGETS = 5000
Event = Literal["budget", "waste", "break", "statement", "action"]
# An exporter's scheme, host and port, and path.
TARGET = re.compile(r"(?:(https?)://)?((?:[\w.-]+|\[[0-9a-fA-F:.]+\])(?::\d{1,5})?)(/[^\s@?#]*)?", re.ASCII)
_ADDRESS = re.compile(r"[\w.!#$%&'*+/=?^`{|}~-]+@[A-Za-z0-9.-]+", re.ASCII)


class Access(Struct, frozen=True, kw_only=True):
    """The credentials for an HTTP server. Paths start at the settings' folder, and files are read at each use."""

    bearer_token_file: Name | None = None
    """A file that holds a bearer token."""
    bearer_token_env: Name | None = None
    """An environment variable that holds a bearer token."""
    user: Name | None = None
    """The user for basic authentication."""
    password_file: Name | None = None
    """A file that holds the user's password."""
    password_env: Name | None = None
    """An environment variable that holds the user's password."""
    ca_file: Name | None = None
    """The certificate of a private certificate authority."""
    cert_file: Name | None = None
    """A client certificate."""
    key_file: Name | None = None
    """The client certificate's key."""
    tenant: Name | None = None
    """The tenant of Mimir or Cortex, which is sent as X-Scope-OrgID."""
    header_files: dict[Name, Name] = {}
    """For each further HTTP header, the file that holds its value."""
    header_envs: dict[Name, Name] = {}
    """For each further HTTP header, the environment variable that holds its value."""

    def __post_init__(self) -> None:
        _require_at_most_one(self, "bearer_token_file", "bearer_token_env", "user")
        _check_login(self)
        if self.key_file and not self.cert_file:
            raise ValueError("key_file needs its certificate. Add cert_file")


class Source(Access, frozen=True, kw_only=True):
    """A source that the schedule ingests. It has `url`, `sacct`, `kubernetes`, or `targets` or `targets_file`."""

    name: Annotated[str, Meta(min_length=1, max_length=100)] | None = None
    """The name in the status and the metrics. By default it is the URL's host, `sacct`, `kubernetes` or `default`."""
    url: Name | None = None
    """The address of a Prometheus-compatible server."""
    sacct: bool = False
    """Whether the source is Slurm's accounting, which is read with `sacct`."""
    kubernetes: bool = False
    """Whether the source is the Kubernetes API server, which is watched."""
    kubeconfig: Name | None = None
    """The kubeconfig for `kubernetes`. By default it is found as kubectl does, or the pod's service account is used."""
    context: Name | None = None
    """The kubeconfig's context. By default it is the current one."""
    targets: Annotated[tuple[Name, ...], Meta(max_length=MAX_TARGETS)] = ()
    """Exporters to scrape directly, each as `host:port` or a URL."""
    targets_file: Name | None = None
    """A file that lists exporters to scrape directly."""
    cluster: Name | None = None
    """The cluster of data that names none, as with `--cluster`."""
    every: str | None = None
    """The time between ingests. By default it is `schedule.every`, or 5m for exporters and 30s for Kubernetes."""
    scrape_every: str | None = None
    """The time between scrapes of exporters. By default it is 30s."""
    selector: Name | None = None
    """Label matchers that are added to every query to a server, such as `cluster="prod"`."""
    cloud: Cloud | None = None
    """The cloud whose identity signs the requests to a server. A managed service's own address needs no such word."""
    timeout: str | None = None
    """The limit for one request. By default it is 2m, or for exporters the lesser of 10s and `scrape_every`."""
    retries: Annotated[int, Meta(ge=0, le=100)] | None = None
    """How often a failed request to a server is tried again."""
    compress: bool | None = None
    """Whether to ask for gzip. By default it is asked for unless the server is on this machine."""
    remote_read: bool | None = None
    """Whether to read a server's samples by remote read where it has that. By default they are."""

    def __post_init__(self) -> None:
        scraped = bool(self.targets or self.targets_file)
        if sum((bool(self.url), self.sacct, self.kubernetes, scraped)) != 1:
            raise ValueError(
                "a source is of one kind. Give url, or sacct = true, or kubernetes = true, or targets or targets_file"
            )
        kind = "sacct" if self.sacct else "kubernetes" if self.kubernetes else "exporters" if scraped else "a server"
        if self.kubernetes:
            _forbid_keys(self, kind, *Access.__struct_fields__, "compress")
        else:
            _forbid_keys(self, kind, "kubeconfig", "context")
        if self.sacct:
            _forbid_keys(self, "sacct", *Access.__struct_fields__, "timeout", "compress")
        if not self.url:
            _forbid_keys(self, kind, "selector", "retries", "cloud", "remote_read")
        if not scraped:
            _forbid_keys(self, kind, "scrape_every")
        if self.url:
            check_url("url", self.url)
            _require_at_most_one(self, "cloud", "bearer_token_file", "bearer_token_env", "user")
        for target in self.targets:
            check_url("targets", target if "://" in target else f"http://{target}")
            if not TARGET.fullmatch(target):
                raise ValueError("targets has one that is not an exporter's address. Write it as gpu01:9400")
        check_duration(self, "every", "1s", "24h")
        check_duration(self, "scrape_every", "1s", "30m")
        check_duration(self, "timeout", "1s", "24h")
        super().__post_init__()


class Mail(Struct, frozen=True, kw_only=True):
    """The SMTP server through which notifications and statements are mailed."""

    host: Name
    """The server's name or address."""
    port: Annotated[int, Meta(ge=1, le=65535)] | None = None
    """The server's port. By default it is 587 for `starttls`, 465 for `tls` and 25 for `none`."""
    security: Literal["starttls", "tls", "none"] = "starttls"
    """How the connection is encrypted. With `none`, there can be no login."""
    sender: Name = field(name="from")
    """The address that the mail comes from."""
    user: Name | None = None
    """The user to log in as."""
    password_file: Name | None = None
    """A file that holds the user's password."""
    password_env: Name | None = None
    """An environment variable that holds the user's password."""
    ca_file: Name | None = None
    """The certificate of a private certificate authority."""
    user_domains: tuple[Annotated[str, Meta(pattern=r"^[A-Za-z0-9.-]+$", description="a domain")], ...] = ()
    """The domains of users' addresses. A user is mailed at the first, unless the name is an address in any of them."""
    user_addresses: dict[Name, Name] = {}
    """For a user's name, the address to use in place of that."""

    def __post_init__(self) -> None:
        _check_login(self)
        _check_addresses("user_addresses", *self.user_addresses.values())
        _check_addresses("from", self.sender)
        if self.user and self.security == "none":
            raise ValueError('security = "none" would send the password in the clear. Use starttls or tls')


class Schedule(Struct, frozen=True, kw_only=True):
    """When and how the scheduled tasks run."""

    every: str = "15m"
    """The time between rounds of ingests, metrics and notifications, from 1s to 24h."""
    look_back: str = "31d"
    """How far back a source's first ingest reads."""
    warehouse_at: str | None = None
    """The time of day, such as "02:30", for a daily export to the warehouse. Without it, there is none."""
    link: Name | None = None
    """A URL that ends each notification, such as that of the service."""
    mail: Mail | None = None
    """The SMTP server for notifications and statements by mail."""
    scheduler: Name | None = None
    """The address of a Dask scheduler, on whose cluster servers and Slurm are ingested."""

    def __post_init__(self) -> None:
        check_duration(self, "every", "1s", "24h")
        check_duration(self, "look_back", "1h", "5y")
        if self.warehouse_at is not None and not re.fullmatch(r"([01]\d|2[0-3]):[0-5]\d", self.warehouse_at):
            raise ValueError('warehouse_at is not a time of day. Write it as "02:30"')
        if self.link:
            check_url("link", self.link)


class Notify(Access, frozen=True, kw_only=True):
    """A receiver of notifications."""

    kind: Literal["slack", "alertmanager", "mail"]
    """How notifications are sent. `slack` suits any webhook that takes `{"text": ...}`."""
    team: Name | None = None
    """A glob of the teams whose notifications the receiver gets. Without it, it gets the fleet's own."""
    events: Annotated[tuple[Event, ...], Meta(min_length=1)] = ("budget", "waste", "break", "statement", "action")
    """The kinds of event that the receiver is notified of."""
    min_waste_gpu_hours: Annotated[float, Meta(ge=0, le=1e12)] = 8.0
    """Waste findings of fewer GPU-hours than this are not sent."""
    to: Annotated[tuple[Name, ...], Meta(max_length=100)] = ()
    """The addresses that mail is sent to."""
    to_users: bool = False
    """In place of `to`, each finding of waste is mailed to the user who ran the workload."""
    url: Name | None = None
    """Alertmanager's address. A Slack address is a secret, so it needs `url_file` or `url_env`."""
    url_file: Name | None = None
    """A file that holds the receiver's address."""
    url_env: Name | None = None
    """An environment variable that holds the receiver's address."""

    def __post_init__(self) -> None:
        if self.kind == "mail":
            _forbid_keys(self, "mail", *Access.__struct_fields__, "url", "url_file", "url_env")
            if self.to_users and (self.to or not self.team or "waste" not in self.events):
                raise ValueError('to_users mails waste, in place of to. Give it a team, such as "*", and no to')
            if not (self.to or self.to_users):
                raise ValueError('mail needs its recipients. Add to = ["team@example.org"]')
            _check_addresses("to", *self.to)
            return
        _forbid_keys(self, self.kind, "to")
        if self.to_users:
            raise ValueError(f"to_users does not apply to {self.kind}. Leave it out")
        if self.kind == "slack" and self.url:
            raise ValueError("the url of a webhook is a secret. Use url_file or url_env")
        if sum(map(bool, (self.url, self.url_file, self.url_env))) != 1:
            keys = "url_file or url_env" if self.kind == "slack" else "url, url_file or url_env"
            raise ValueError(f"it needs one address. Give {keys}")
        if self.url:
            check_url("url", self.url)
        super().__post_init__()


def _keys_given(section: Struct, names: tuple[str, ...]) -> list[str]:
    return [name for name in names if getattr(section, name) not in (None, (), {})]


def _require_at_most_one(section: Struct, *names: str) -> None:
    if len(given := _keys_given(section, names)) > 1:
        raise ValueError(f"{' and '.join(given)} exclude each other. Keep one")


def _forbid_keys(section: Struct, kind: str, *names: str) -> None:
    if given := _keys_given(section, names):
        raise ValueError(f"{given[0]} does not apply to {kind}. Leave it out")


def _check_login(section: Access | Mail) -> None:
    _require_at_most_one(section, "password_file", "password_env")
    if bool(section.user) != bool(section.password_file or section.password_env):
        raise ValueError("a login has two parts. Give user, with password_file or password_env")


def check_duration(section: Struct, name: str, least: str, most: str) -> None:
    if (text := getattr(section, name)) is not None:
        try:
            length_ms = parse_duration_ms(text)
        except InputError as error:
            raise ValueError(f"{name}: {error}") from None
        if not parse_duration_ms(least) <= length_ms <= parse_duration_ms(most):
            raise ValueError(f"{name} is out of range. Use from {least} to {most}")


def check_url(name: str, url: str) -> None:
    """Raises ValueError for a bad URL. The message never quotes the URL, since it may hold a password."""
    if "@" in url.partition("?")[0]:
        raise ValueError(f"{name} holds a password. Use user, with password_file or password_env")
    try:
        parts = urlsplit(url)
        good = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and not re.search(r"\s", url)
    except ValueError:
        good = False
    if not good:
        raise ValueError(f"{name} is not an address. Write it as http://host:9090")


def _check_addresses(name: str, *addresses: str) -> None:
    for address in addresses:
        if not _ADDRESS.fullmatch(address):
            raise ValueError(f"{name} has {address[:60]!r}, which is not a mail address. Write it as team@example.org")
