"""The configuration of this gateway's NATS server."""

import ipaddress
import os
import socket
from collections.abc import Sequence
from pathlib import Path

from gateway.mesh.members import Member
from gateway.peers import subjects
from gateway.peers.wire import MOST_MESSAGE_BYTES

CONFIG_FILE = "server.conf"
# The server answers a pull on any subject that the asker names, even one that deletes a stream. So the stream has an
# account of its own, which no peer enters, and which lends out nothing but pulls.
STREAM_ACCOUNT = "stream"
STREAM_BYTES = 8 << 20
# A silent link is closed after 6 to 8 s and dialled again each second. Otherwise TCP's back-off would keep it idle long
# after a split has healed. A ping waits behind whatever is in flight, which `Pace` keeps to a few seconds.
PING_SECONDS, MOST_PINGS = 2, 3
HANDSHAKE_SECONDS = 6


def local_user(account: str) -> str:
    """No certificate can be mapped to it: it is no host name, and not allowed to a leaf."""
    return f"gateway in {account}"


def listening_host(configured: str | None, me: Member) -> str:
    if configured:
        return configured
    try:
        # Other names are not looked up, since Debian gives a machine's own name as 127.0.1.1.
        address = ipaddress.ip_address("127.0.0.1" if me.host == "localhost" else me.host)
        with socket.socket(socket.AF_INET6 if address.version == 6 else socket.AF_INET) as probe:
            probe.bind((str(address), 0))
    except (ValueError, OSError):
        return "0.0.0.0"  # to the server this includes IPv6
    return str(address)


def server_files(
    me: Member, others: Sequence[Member], origin: int, key_file: Path, host: str, password: str
) -> dict[str, str]:
    """By name, in the folder where the server runs."""
    identity = f'cert_file: "{me.login}.pem", key_file: {_quoted(str(key_file.absolute()))}'
    pulls = f"$JS.API.CONSUMER.MSG.NEXT.{subjects.stream(origin)}.*"
    tls = f"{identity}, timeout: {HANDSHAKE_SECONDS}"

    def local(account: str) -> str:
        return f'{{ user: "{local_user(account)}", password: "{password}", allowed_connection_types: [STANDARD] }}'

    def leaf(peer: Member) -> str:
        publish = ", ".join(map(_quoted, subjects.peer_may_publish(origin, peer.login)))
        subscribe = ", ".join(map(_quoted, subjects.peer_may_subscribe(peer.login)))
        permissions = f"publish: {{ allow: [{publish}] }}, subscribe: {{ allow: [{subscribe}] }}"
        return f'{{ user: "{peer.login}", allowed_connection_types: [LEAFNODE], permissions: {{ {permissions} }} }}'

    def remote(peer: Member) -> str:
        url = _quoted(f"tls://{peer.address}")
        return f'{{ url: {url}, account: "{peer.login}", tls {{ {tls}, ca_file: "{peer.login}.pem" }} }}'

    lines = [
        f'server_name: "{me.login}-{origin:012x}"',
        'listen: "127.0.0.1:-1"',
        'ports_file_dir: "."',
        "logtime: false",
        f"max_payload: {MOST_MESSAGE_BYTES}",
        f'ping_interval: "{PING_SECONDS}s"',
        f"ping_max: {MOST_PINGS}",
        'write_deadline: "30s"',
        f'jetstream {{ store_dir: "store", domain: "{me.login}", max_memory_store: {2 * STREAM_BYTES} }}',
        "accounts {",
        f"  {STREAM_ACCOUNT} {{ jetstream: enabled, users: [ {local(STREAM_ACCOUNT)} ], exports: [",
        f'    {{ service: "{pulls}", response_type: stream, response_threshold: "3s" }}',
        "  ] }",
        f"  {me.login} {{ imports: [",
        f'    {{ service: {{ account: {STREAM_ACCOUNT}, subject: "{pulls}" }}, to: "{subjects.pull(origin, "*")}" }}',
        "  ], users: [",
        f"    {local(me.login)}",
        *(f"    {leaf(peer)}" for peer in others),
        "  ] }",
        *(f"  {peer.login} {{ users: [ {local(peer.login)} ] }}" for peer in others),
        "}",
        "leafnodes {",
        f"  host: {_quoted(host)}, port: {me.port}, no_advertise: true, reconnect: 1",
        f"  authorization {{ timeout: {HANDSHAKE_SECONDS + 1} }}",
        f'  tls {{ {tls}, ca_file: "members.pem", verify_and_map: true }}',
        "  remotes: [",
        *(f"    {remote(peer)}" for peer in others),
        "  ]",
        "}\n",
    ]
    return {
        CONFIG_FILE: "\n".join(lines),
        "members.pem": "\n".join(peer.certificate for peer in others),
        **{f"{member.login}.pem": member.certificate for member in (me, *others)},
    }


def _quoted(text: str) -> str:
    """Within quotes the server expands no variables."""
    escaped = (chr(byte) if 32 <= byte < 127 and byte not in b'"\\' else f"\\x{byte:02x}" for byte in os.fsencode(text))
    return f'"{"".join(escaped)}"'
