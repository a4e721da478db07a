"""Talking to the running daemon."""

import hashlib
import http.client
import io
import os
import ssl
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import msgspec

from gateway.config import packaged
from gateway.config.settings import Settings
from gateway.daemon.contact import Contact, find_daemon, reachable, token
from gateway.errors import ConfigError, GatewayError
from gateway.tls import fingerprint

TOKEN_VARIABLE = "GATEWAY_TOKEN"
_SECONDS_TO_ANSWER = 30


class Unreachable(GatewayError):
    """The daemon gave no answer, or broke it off."""


class NotRunning(Unreachable):
    def __init__(self, settings: Settings) -> None:
        command = packaged.start_command(settings.file)
        super().__init__(f"no gateway is running on {settings.data_dir}\n  Start it with `{command}`.")


def running_daemon(settings: Settings) -> Contact:
    try:
        contact = find_daemon(settings)
    except GatewayError:
        # Someone with a token of their own need not be able to read data_dir.
        if not (os.environ.get(TOKEN_VARIABLE) and (config := settings.http).port):
            raise
        certificate = fingerprint(config.tls.cert) if config.tls else None
        return Contact(0, reachable(config.host), config.port, "", None, certificate)
    if contact is None:
        raise NotRunning(settings)
    return contact


def own_token(settings: Settings) -> str:
    given = os.environ.get(TOKEN_VARIABLE, "").strip()
    if not given.isprintable():
        raise ConfigError(f"{TOKEN_VARIABLE} must be one line of text")
    return given or token(settings)


def call(settings: Settings, path: str, body: Any = None) -> Iterator[Any]:
    """The answer's JSON values, a line at a time."""
    return _exchange(settings, path, body, _SECONDS_TO_ANSWER + settings.limits.query_time / 1e6)


def operate(settings: Settings, path: str, body: Any, method: str | None = None) -> Any:
    """Ask for a change, and wait for as long as it takes. An open file is sent as it is."""
    (outcome,) = _exchange(settings, path, body, None, method)
    return outcome


def _connect(contact: Contact, seconds: float | None) -> http.client.HTTPConnection:
    if not contact.http_certificate:
        return http.client.HTTPConnection(contact.http_host, contact.http_port, timeout=seconds)
    # The certificate is pinned, in place of a check of its names and dates. Nothing is sent until it has matched.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    connection = http.client.HTTPSConnection(contact.http_host, contact.http_port, timeout=seconds, context=context)
    connection.connect()
    connection.auto_open = False
    if hashlib.sha256(connection.sock.getpeercert(binary_form=True) or b"").hexdigest() != contact.http_certificate:
        connection.close()
        raise GatewayError(f"the server on port {contact.http_port} does not have the certificate of http.tls")
    return connection


def _exchange(
    settings: Settings, path: str, body: Any, seconds: float | None, method: str | None = None
) -> Iterator[Any]:
    contact = running_daemon(settings)
    content = body if body is None or isinstance(body, io.BufferedReader) else msgspec.json.encode(body)
    try:
        with closing(_connect(contact, seconds)) as connection:
            headers = {"Authorization": b"Bearer " + own_token(settings).encode()}
            connection.request(method or ("GET" if body is None else "POST"), path, content, headers)
            response = connection.getresponse()
            for value in map(msgspec.json.decode, response):
                if isinstance(value, dict) and "error" in value:
                    is_given = response.status in (401, 403) and bool(os.environ.get(TOKEN_VARIABLE))
                    hint = f"\n  The token is the one in {TOKEN_VARIABLE}." * is_given
                    raise (ConfigError if response.status == 400 else GatewayError)(value["error"] + hint)
                yield value
    except ConnectionRefusedError:
        raise NotRunning(settings) from None
    except (OSError, http.client.HTTPException, msgspec.DecodeError) as error:
        raise Unreachable(f"the gateway on port {contact.http_port} did not answer: {error}") from None
