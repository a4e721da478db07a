"""Talking to the running daemon."""

import http.client
import io
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import msgspec

from gateway.config.settings import Settings
from gateway.daemon.contact import Contact, find_daemon, token
from gateway.errors import ConfigError, GatewayError

_SECONDS_TO_ANSWER = 30


class Unreachable(GatewayError):
    """The daemon gave no answer, or broke it off."""


class NotRunning(Unreachable):
    def __init__(self, settings: Settings) -> None:
        super().__init__(
            f"no gateway is running on {settings.data_dir}\n  Start it with `gateway run -c {settings.file}`."
        )


def running_daemon(settings: Settings) -> Contact:
    if contact := find_daemon(settings):
        return contact
    raise NotRunning(settings)


def call(settings: Settings, path: str, body: Any = None) -> Iterator[Any]:
    """The answer's JSON values, a line at a time."""
    return _exchange(settings, path, body, _SECONDS_TO_ANSWER + settings.limits.query_time / 1e6)


def operate(settings: Settings, path: str, body: Any) -> Any:
    """Ask for a change, and wait for as long as it takes. An open file is sent as it is."""
    (outcome,) = _exchange(settings, path, body, None)
    return outcome


def _exchange(settings: Settings, path: str, body: Any, seconds: float | None) -> Iterator[Any]:
    contact = running_daemon(settings)
    content = body if body is None or isinstance(body, io.BufferedReader) else msgspec.json.encode(body)
    try:
        with closing(http.client.HTTPConnection(contact.http_host, contact.http_port, timeout=seconds)) as connection:
            headers = {"Authorization": b"Bearer " + token(settings).encode()}
            connection.request("GET" if body is None else "POST", path, content, headers)
            response = connection.getresponse()
            for value in map(msgspec.json.decode, response):
                if isinstance(value, dict) and "error" in value:
                    raise (ConfigError if response.status == 400 else GatewayError)(value["error"])
                yield value
    except ConnectionRefusedError:
        raise NotRunning(settings) from None
    except (OSError, http.client.HTTPException, msgspec.DecodeError) as error:
        raise Unreachable(f"the gateway on port {contact.http_port} did not answer: {error}") from None
