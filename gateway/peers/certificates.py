"""A member's self-signed certificate. There is no authority: each gateway trusts its members' own certificates."""

import ipaddress
import re
import secrets
from datetime import UTC, datetime

import msgspec
from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from gateway.errors import GatewayError
from gateway.mesh.members import Member

# A gateway without a battery wakes in 1970. Removal, not expiry, ends a membership.
VALID_FROM = datetime(1960, 1, 1, tzinfo=UTC)
VALID_UNTIL = datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC)
HOST_NAME = re.compile(r"[\w-]{1,63}(\.[\w-]{1,63})*", re.ASCII)
LOGIN = re.compile(r"m[0-9a-f]{8}", re.IGNORECASE)
_UNREADABLE = (ValueError, TypeError, UnsupportedAlgorithm, x509.InvalidVersion, x509.DuplicateExtension)


def make_member(name: str, host: str, port: int, seniority: int) -> tuple[Member, str]:
    """A new member, and its private key in PEM."""
    member = Member(1 + secrets.randbelow(2**32 - 1), name, host, port, "", seniority)
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, member.login)])
    uses = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH])
    certificate = (
        x509.CertificateBuilder(subject, subject, key.public_key(), x509.random_serial_number())
        .not_valid_before(VALID_FROM)
        .not_valid_after(VALID_UNTIL)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(uses, critical=False)
        .add_extension(x509.SubjectAlternativeName(_names(member)), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return msgspec.structs.replace(member, certificate=certificate.public_bytes(pem).decode()), private.decode()


def matches(member: Member, key: str) -> bool:
    """Whether the key fits the certificate, and the certificate the member."""
    if not is_sound(member):
        return False
    try:
        public = serialization.load_pem_private_key(key.encode(), None).public_key()
        return public == x509.load_pem_x509_certificate(member.certificate.encode()).public_key()
    except _UNREADABLE:
        return False


def is_sound(member: Member) -> bool:
    """Whether trusting its certificate admits that member and nobody else."""
    try:
        (certificate,) = x509.load_pem_x509_certificates(member.certificate.encode())
        names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        constraints = certificate.extensions.get_extension_for_class(x509.BasicConstraints).value
        return list(names) == _names(member) and not constraints.ca
    except (*_UNREADABLE, x509.ExtensionNotFound, x509.UnsupportedGeneralNameType, GatewayError):
        return False


def _names(member: Member) -> list[x509.GeneralName]:
    """The server takes the first DNS name that is one of its users, so the host must never look like one."""
    login = x509.DNSName(member.login)
    try:
        if "%" not in member.host:
            return [login, x509.IPAddress(ipaddress.ip_address(member.host))]
    except ValueError:
        if HOST_NAME.fullmatch(member.host) and not LOGIN.fullmatch(member.host):
            return [login, x509.DNSName(member.host)]
    raise GatewayError(f"`{member.host}` cannot be a gateway's address. Give an IP address or a plain host name.")
