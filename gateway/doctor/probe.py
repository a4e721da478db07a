"""Connecting to a server and leaving again. Beyond TLS nothing is said to it, so no session or client id is touched."""

import errno
import re
import socket
import ssl
import struct
import time
from contextlib import ExitStack, suppress
from functools import partial
from typing import NamedTuple
from urllib.parse import SplitResult, urlsplit

from pydantic import SecretStr

from gateway.config.network import MqttSource
from gateway.config.polling import HttpAccessKeys
from gateway.doctor.waiting import begin
from gateway.drains.destinations.web import proxy_login, status_in_words
from gateway.tls import client_context

SECONDS = 3.0
# TLS 1.3 refuses a client's certificate only after the handshake.
_SECONDS_FOR_AN_ALERT = 0.25
_POSTGRESQL_ASKS_FOR_TLS = struct.pack(">II", 8, 80_877_103)
_LONGEST_PROXY_REPLY = 16_384
# OpenSSL's X509_V_ERR_… codes.
_NOT_YET_VALID, _EXPIRED, _OTHER_NAME = 9, 10, (62, 64)


class Server(NamedTuple):
    # Where its keys are, such as `drains.lake`.
    section: str
    host: str
    port: int
    tls: ssl.SSLContext | None = None
    proxy: SecretStr | None = None
    address_key: str = "url"
    is_postgresql: bool = False

    @property
    def shown(self) -> str:
        return _joined(self.host, self.port)


class Unreached(Exception):
    def __init__(self, finding: str, fix: str) -> None:
        super().__init__(finding)
        self.finding, self.fix = finding, fix


def broker(section: str, config: MqttSource) -> Server:
    tls = client_context(section, config.ca, config.cert, config.key) if config.uses_tls else None
    return Server(section, *config.address, tls)


def server_at(section: str, address: str, keys: HttpAccessKeys, address_key: str = "url") -> Server:
    parts = urlsplit(address)
    port = parts.port or {"http": 80, "https": 443, "mqtt": 1883, "mqtts": 8883}[parts.scheme]
    tls = client_context(section, keys.ca, keys.cert, keys.key) if parts.scheme.endswith("s") else None
    return Server(section, parts.hostname or "", port, tls, keys.proxy, address_key)


def reach(server: Server) -> bytes | None:
    """Gives its certificate, if it has TLS. Raises Unreached."""
    deadline = time.monotonic() + SECONDS
    with ExitStack() as stack:
        if server.proxy:
            proxy = urlsplit(server.proxy.get_secret_value())
            middle = Server(server.section, proxy.hostname or "", proxy.port or 80, address_key="proxy")
            link = stack.enter_context(_connect(middle, f"the proxy {middle.shown}", deadline))
            if server.tls:
                _tunnel(link, server, proxy, deadline)
        else:
            link = stack.enter_context(_connect(server, server.shown, deadline))
        return _shake_hands(link, server, server.tls, deadline) if server.tls else None


def _connect(server: Server, who: str, deadline: float) -> socket.socket:
    key = _address_key(server)
    lookup = begin(partial(socket.getaddrinfo, server.host, server.port, type=socket.SOCK_STREAM))
    try:
        places = lookup.result(_left(deadline))
    except (OSError, UnicodeError) as error:
        if isinstance(error, TimeoutError) or getattr(error, "errno", None) == socket.EAI_AGAIN:
            fix = f"Check the network, the name servers in /etc/resolv.conf, and the spelling in {key}."
            raise Unreached(f"DNS gives no answer for {server.host}", fix) from None
        raise Unreached(f"DNS does not know {server.host}", f"Correct {key}, or add the name to DNS.") from None
    faults: list[OSError] = []
    for at, (family, *_, address) in enumerate(places):
        with ExitStack() as stack:
            try:
                link = stack.enter_context(socket.socket(family))
                link.settimeout(_left(deadline) / min(2, len(places) - at))
                link.connect(address)
            except OSError as error:
                faults.append(error)
            else:
                stack.pop_all()
                return link
    if any(each.errno == errno.ECONNREFUSED for each in faults):
        fix = f"Start the server there and have it listen on that address, or correct {key}."
        raise Unreached(f"{who} refuses the connection", fix)
    if any(isinstance(each, TimeoutError) for each in faults):
        fix = f"Check that it is switched on, that no firewall drops port {server.port}, and {key}."
        raise Unreached(f"{who} gives no answer within {SECONDS:g} s", fix)
    fix = f"Check that it is switched on, this machine's cable and `ip route`, and {key}."
    raise Unreached(f"{who} cannot be reached: {faults[0].strerror}", fix)


def _tunnel(link: socket.socket, server: Server, proxy: SplitResult, deadline: float) -> None:
    target, reply = _joined(server.host.encode("idna").decode(), server.port), b""
    headers = "".join(f"{name}: {value}\r\n" for name, value in ({"Host": target} | proxy_login(proxy)).items())
    fix = f"Check that `{server.section}.proxy` is an HTTP proxy that can reach {server.shown}, and allows that."
    try:
        link.sendall(f"CONNECT {target} HTTP/1.1\r\n{headers}\r\n".encode())
        while b"\r\n\r\n" not in reply and len(reply) < _LONGEST_PROXY_REPLY and time.monotonic() < deadline:
            link.settimeout(_left(deadline))
            if not (piece := link.recv(4_096)):
                break
            reply += piece
    except OSError:
        pass
    if not (found := re.match(rb"HTTP/1\.\d (\d{3})", reply)):
        raise Unreached(f"the proxy gives no answer for {server.shown}", fix)
    if (status := int(found[1])) != 200:
        fix = f"Correct the login in `{server.section}.proxy`." if status == 407 else fix
        raise Unreached(f"the proxy answers {status_in_words(status)} for {server.shown}", fix)


def _shake_hands(link: socket.socket, server: Server, context: ssl.SSLContext, deadline: float) -> bytes | None:
    try:
        link.settimeout(_left(deadline))
        if server.is_postgresql:
            link.sendall(_POSTGRESQL_ASKS_FOR_TLS)
            if link.recv(1) != b"S":
                return None  # logging in says what is wrong
        with context.wrap_socket(link, server_hostname=server.host) as secured:
            certificate = secured.getpeercert(binary_form=True)
            secured.settimeout(_SECONDS_FOR_AN_ALERT)
            with suppress(TimeoutError, ConnectionError, ssl.SSLEOFError):
                secured.recv(1)
            return certificate
    except OSError as error:
        cause, fix = _tls_fault(error, server)
        raise Unreached(f"TLS with {server.shown} fails: {cause}", fix) from None


def _tls_fault(error: OSError, server: Server) -> tuple[str, str]:
    section, key = server.section, _address_key(server)
    if isinstance(error, ssl.SSLCertVerificationError):
        fix = f"Set `{section}.ca` to the certificate of the authority that signed the server's."
        if error.verify_code in (_NOT_YET_VALID, _EXPIRED):
            fix = (
                "Check this machine's clock. If it is right, have the server's certificate or its authority's renewed."
            )
        elif error.verify_code in _OTHER_NAME:
            fix = f"In {key}, use a name that the server's certificate has."
        return error.verify_message.rstrip("."), fix
    reason = (getattr(error, "reason", None) or "").lower().replace("_", " ")
    if "alert" in reason and re.search("certificate|unknown ca|handshake failure", reason):
        return reason, f"Set `{section}.cert` and `key` to a valid certificate that the server accepts."
    cause = f"no answer within {SECONDS:g} s" if isinstance(error, TimeoutError) else "it closed the connection"
    return reason if reason and "eof" not in reason else cause, f"Check that the port in {key} is one that speaks TLS."


def _address_key(server: Server) -> str:
    return f"`{server.section}.{server.address_key}`" if server.section else "its address"


def _joined(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _left(deadline: float) -> float:
    return max(0.05, deadline - time.monotonic())
