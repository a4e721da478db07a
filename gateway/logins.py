"""Passwords and tokens, from settings or from the files that they name."""

import base64
from pathlib import Path

from pydantic import SecretStr

from gateway.config.packaged import to_read
from gateway.config.polling import HttpAccessKeys
from gateway.errors import ConfigError


def read_secret(key: str, written: SecretStr | None, file: Path | None) -> str:
    """`key` is the whole key of the written form, such as `sources.plant.password`."""
    if file is None:
        return written.get_secret_value() if written else ""
    try:
        return file.read_text(encoding="utf-8-sig").rstrip("\r\n")
    except OSError as error:
        cause, fix = f"cannot read {file}: {error.strerror}", to_read(error)
    except UnicodeDecodeError:
        cause, fix = f"{file} is not UTF-8 text", ""
    raise ConfigError(cause, fix, f"{key}_file")


def login_headers(section: str, config: HttpAccessKeys) -> dict[str, str]:
    headers = {name: value.get_secret_value() for name, value in config.headers.items()}
    if config.username is not None:
        pair = f"{config.username}:{read_secret(f'{section}.password', config.password, config.password_file)}"
        headers["Authorization"] = f"Basic {base64.b64encode(pair.encode()).decode()}"
    elif config.token is not None or config.token_file:
        token = read_secret(f"{section}.token", config.token, config.token_file).strip()
        if not token or not token.isprintable():
            key = "token_file" if config.token_file else "token"
            raise ConfigError("a token is one line of text", key=f"{section}.{key}")
        headers["Authorization"] = f"Bearer {token}"
    return headers
