"""The options for reaching a server. The command line and the settings' sources both produce these."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, get_args

from gpuledger.core.errors import InputError

Cloud = Literal["aws", "google", "azure"]
CLOUDS: tuple[Cloud, ...] = get_args(Cloud)


@dataclass(frozen=True, kw_only=True)
class Connection:
    """Credentials and options for a Prometheus-compatible server. Secrets are left out of `repr`."""

    bearer_token: str | None = field(default=None, repr=False)
    username: str | None = None
    password: str | None = field(default=None, repr=False)
    cloud: Cloud | None = None
    """The cloud whose identity signs the requests. A managed service's own address needs no such word."""
    ca_file: str | Path | None = None
    cert_file: str | Path | None = None
    key_file: str | Path | None = None
    tenant: str | None = None
    """The tenant of Mimir or Cortex, which is sent as X-Scope-OrgID."""
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    selector: str | None = None
    """Label matchers added to every query, such as `cluster="prod"`."""
    timeout_seconds: float = 120.0
    """The limit for one request, from its start to the end of its reply."""
    retries: int = 4
    compress: bool | None = None
    """Whether to ask for gzip. By default it is asked for unless the server is on this machine."""
    remote_read: bool = True
    """Whether to read raw samples by remote read where the server has it. The result is the same, only sooner."""

    def __post_init__(self) -> None:
        if self.cloud not in (None, *CLOUDS):
            raise InputError(f"There is no cloud {self.cloud!r} to sign in to. Use {', '.join(CLOUDS)}.")
