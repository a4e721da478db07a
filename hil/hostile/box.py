"""A gateway with the limits of a small box, under a cap on its memory."""

import datetime
import http.client
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from gateway.passwords import hash_password
from hil.harness import COMMAND, Gateway
from hil.hostile.clients import Door
from hil.programs import find

MIB = 2**20
CAP = 512 * MIB
MQTT_CONNECTIONS, HTTP_CONNECTIONS, SESSIONS, LIVE_SUBSCRIPTIONS = 1_024, 512, 500, 100
EVENT_SIZE, BODY_SIZE, PACKET_SIZE = MIB // 4, 4 * MIB, MIB
TOKEN, PASSWORD = "a-token-for-this-rig-only", "right"
# `rogue` has been taken over. `latecomer` first logs in during the flood of wrong passwords.
USERS = ("device", "latecomer", "rogue")

_SITE = f"""
[mqtt]
max_connections = {MQTT_CONNECTIONS}
connect_timeout = "2s"
max_sessions = {SESSIONS}
max_queue_size = "4MiB"
max_total_queue_size = "16MiB"
max_retained_size = "4MiB"

[http]
token = "{TOKEN}"
max_connections = {HTTP_CONNECTIONS}
header_timeout = "2s"

[limits]
event_size = {EVENT_SIZE}
rejects_size = "8MiB"
window_memory = "8MiB"
subscriptions = {LIVE_SUBSCRIPTIONS}
live_keys = 10000

[streams.readings]
topic = "in/{{device}}"
id = ["device", "n"]
fields = {{ n = "int", note = "text" }}

[pipelines.decisions]
sql = "SELECT device, n, count(*) OVER (PARTITION BY device ROWS 9 PRECEDING) AS recent FROM readings"
publish = "out/{{device}}"
"""
_TLS = 'cert = "box.pem"\nkey = "box.key"\n'


class Box(Gateway):
    def __init__(self, folder: Path, has_tls: bool = False, env: Mapping[str, str] | None = None) -> None:
        hashed = hash_password(PASSWORD.encode())
        site = _SITE + "".join(f'[mqtt.users.{user}]\npassword_hash = "{hashed}"\n' for user in USERS)
        super().__init__(folder, site + (f"[mqtt.tls]\n{_TLS}[http.tls]\n{_TLS}" if has_tls else ""), env)
        self.certificate = _make_certificate(folder) if has_tls else None
        # RLIMIT_AS would count libraries and address space that is only reserved.
        self.command = [find("prlimit"), f"--data={CAP}", *COMMAND]

    @property
    def mqtt(self) -> Door:
        return Door(self.mqtt_port, self.certificate)

    @property
    def http(self) -> Door:
        return Door(self.http_port, self.certificate)

    def status(self) -> Any:
        connection = http.client.HTTPConnection("127.0.0.1")
        with self.http.open(is_hostile=False) as connection.sock:
            connection.request("GET", "/v1/status", headers={"Authorization": f"Bearer {TOKEN}"})
            return json.loads(connection.getresponse().read())

    def memory(self, name: str) -> int:
        """A line of /proc/PID/status, in bytes. It is 0 once the process has ended."""
        assert self.process
        found = re.search(rf"{name}:\s*(\d+)", Path(f"/proc/{self.process.pid}/status").read_text())
        return int(found[1]) * 1_024 if found else 0


def _make_certificate(folder: Path) -> Path:
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=localhost"), datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    builder = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName("localhost")]), critical=False)
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    (folder / "box.key").write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain))
    (file := folder / "box.pem").write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(pem))
    return file
