import datetime
import ipaddress
import json
import socket
import ssl
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import NameOID

from gateway.config.load import load_settings
from gateway.doctor.examine import examine
from gateway.doctor.finding import Finding

ANY_PORTS = "mqtt.port = 0\nhttp.port = 0\n"
STREAM = '[streams.s]\ntopic = "in"\nfields = { x = "int" }\n'
SECRET = "s3cret-word"
NOBODY = 65534
# It imports first, since that user may be unable to read the checkout.
_AS_NOBODY = f"""
import os, encodings.idna, gateway.doctor.examine, gateway.drains.destinations.parquet
from gateway.cli.main import main
os.setgroups([]), os.setgid({NOBODY}), os.setuid({NOBODY})
main()
"""


def write_site(folder, config="", ports=ANY_PORTS):
    (folder / "gateway.toml").write_text(ports + config)
    return folder / "gateway.toml"


def findings_of(file):
    """By "check subject"."""
    return _by_topic(list(examine(load_settings(file))))


def findings_as_nobody(file):
    command = [sys.executable, "-c", _AS_NOBODY, "doctor", "--json", "-c", file]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.stderr == ""
    return _by_topic([Finding(**json.loads(line)) for line in done.stdout.splitlines()])


def _by_topic(findings):
    found = {f"{each.check} {each.subject}": each for each in findings}
    assert len(found) == len(findings)
    assert all((each.fix is None) == (each.state == "ok") for each in findings)
    assert SECRET not in repr(findings)
    return found


def expect(finding, state, words, fix=""):
    assert finding.state == state and words in finding.finding and fix in (finding.fix or ""), finding


def self_signed(folder, name, first_day=-1, last_day=365):
    """Writes NAME.pem and NAME.key, for 127.0.0.1. Days count from now."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])
    certificate = (
        x509.CertificateBuilder(subject, subject, key.public_key(), x509.random_serial_number())
        .not_valid_before(now + datetime.timedelta(days=first_day))
        .not_valid_after(now + datetime.timedelta(days=last_day))
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    (folder / f"{name}.pem").write_bytes(certificate.public_bytes(pem))
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (folder / f"{name}.key").write_bytes(private)


def serving_context(folder, name):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / f"{name}.pem", folder / f"{name}.key")
    return context


@contextmanager
def refusing():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield bound.getsockname()[1]


@contextmanager
def serving(talk):
    """Gives its port. `talk` gets each connection."""

    def serve_one(link):
        with link, suppress(OSError):
            talk(link)

    def serve():
        with suppress(OSError):
            while True:
                threading.Thread(target=serve_one, args=[server.accept()[0]], daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as server:
        thread = threading.Thread(target=serve)
        thread.start()
        try:
            yield server.getsockname()[1]
        finally:
            server.shutdown(socket.SHUT_RDWR)
            thread.join()


def shaking_hands(context):
    def talk(link):
        with context.wrap_socket(link, server_side=True) as secured:
            secured.recv(1)

    return talk
