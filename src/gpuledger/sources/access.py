"""Reads the secrets that the settings point to. Relative paths start in the settings' folder."""

import os
from pathlib import Path

from gpuledger.core.connection import Connection
from gpuledger.core.errors import InputError
from gpuledger.model.settings.file import limited_content
from gpuledger.model.settings.sections.schedule import Access


def connection_for(access: Access, folder: Path, timeout_seconds: float) -> Connection:
    headers = {name: read_secret(folder, file, None) or "" for name, file in access.header_files.items()}
    headers |= {name: read_secret(folder, None, variable) or "" for name, variable in access.header_envs.items()}
    return Connection(
        bearer_token=read_secret(folder, access.bearer_token_file, access.bearer_token_env),
        username=access.user,
        password=read_secret(folder, access.password_file, access.password_env),
        ca_file=access.ca_file and path_in(folder, access.ca_file),
        cert_file=access.cert_file and path_in(folder, access.cert_file),
        key_file=access.key_file and path_in(folder, access.key_file),
        tenant=access.tenant,
        headers=headers,
        timeout_seconds=timeout_seconds,
    )


def path_in(folder: Path, name: str) -> Path:
    return folder / os.path.expanduser(name)  # noqa: PTH111 - Path's raises for an unknown user.


def read_secret(folder: Path, file: str | None, variable: str | None) -> str | None:
    if file:
        try:
            secret = limited_content(path_in(folder, file)).decode("utf-8-sig").rstrip("\r\n")
        except ValueError as error:
            cause = "it is not UTF-8 text" if isinstance(error, UnicodeError) else error
            raise InputError(f"Cannot read {path_in(folder, file)}: {cause}. Check the path and its rights.") from None
    elif variable:
        secret = os.environ.get(variable, "")
    else:
        return None
    if not secret:
        raise InputError(f"{path_in(folder, file) if file else f'${variable}'} holds no secret. Put it there.")
    return secret
