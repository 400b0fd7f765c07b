"""What a site expects of its nodes, and where the checks look."""

from pathlib import Path
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

from gpuledger.core.errors import InputError
from gpuledger.model.health import Check

DEFAULT_FILE = Path("/etc/gpuledger/health.toml")
_LARGEST_FILE_BYTES = 2**20
_Count = Annotated[int, Meta(ge=1, le=10_000)]
# NCCL's "mlx5_0:1,mlx5_1:1" would name no port, and so would drain every node.
_Port = Annotated[
    str, Meta(pattern=r"^[\w.-]+(/\d+)?\Z", description='one adapter or port, as in "mlx5_0" or "mlx5_0/1"')
]


class SiteCommand(Struct, frozen=True, kw_only=True):
    name: Annotated[
        str, Meta(pattern=r"^[A-Za-z0-9_-]{1,40}\Z", description="a name of up to 40 ASCII letters, digits, - and _")
    ]
    run: Annotated[tuple[str, ...], Meta(min_length=1)]


class HealthSettings(Struct, frozen=True, kw_only=True):
    """The keys of health.toml, which docs/guide/health.md explains."""

    gpus: _Count | None = None
    nvlinks: _Count | None = None
    pcie_width: Annotated[int, Meta(ge=1, le=16)] | None = None
    infiniband_ports: tuple[_Port, ...] = ()
    infiniband_rate_gbps: _Count | None = None
    most_retired_pages: _Count = 10
    skip: tuple[Check, ...] = ()
    timeout_seconds: Annotated[float, Meta(ge=0.1, le=300)] = 10
    resume: bool = False
    command: tuple[SiteCommand, ...] = ()


class Places(NamedTuple):
    """The files and folders that the checks read."""

    kernel_log: Path
    sysfs: Path
    proc: Path
    state: Path | None
    """The folder of the node's history. It is None when the other places may be copies from another node."""
    fabric_log: Path | None = None
    """A copy of Fabric Manager's log, to read in place of the node's own."""


def read_settings(path: Path | None) -> HealthSettings:
    """Reads the given file, or else the default file if there is one."""
    if path is None and not DEFAULT_FILE.exists():
        return HealthSettings()
    from gpuledger.core.documents import toml
    from gpuledger.core.documents.validation import Validator

    path = path or DEFAULT_FILE
    try:
        with path.open("rb") as file:
            if len(content := file.read(_LARGEST_FILE_BYTES + 1)) > _LARGEST_FILE_BYTES:
                raise InputError(f"{path} is over the limit of {_LARGEST_FILE_BYTES >> 20} MiB. Check --health-config.")
        document = toml.parse(toml.decode(content))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check --health-config.") from None
    except ValueError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None
    validator = Validator()
    settings: HealthSettings = validator.read_table(document, HealthSettings).struct
    if validator.errors:
        raise InputError("\n".join(f"{path}: {error.message} {error.remedy}" for error in validator.errors))
    if len({command.name for command in settings.command}) < len(settings.command):
        raise InputError(f"{path} has two commands with the same name. Rename one.")
    return settings
