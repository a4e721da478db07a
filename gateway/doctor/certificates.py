"""Certificates and their keys: the files in the configuration, and the dates of any."""

import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

from cryptography import x509

from gateway.config.settings import Settings
from gateway.config.types import Section
from gateway.doctor import advice
from gateway.doctor.finding import Check, Finding, Topic
from gateway.errors import ConfigError
from gateway.tls import client_context

NOTICE = timedelta(days=30)
_PEM = re.compile(rb"-----BEGIN CERTIFICATE-----.*?-----END CERTIFICATE-----", re.DOTALL)
_STATES = ("problem", "warning", "ok")

# Some public authorities have a serial number that cryptography frowns on.
warnings.filterwarnings("ignore", "Parsed a (negative )?serial number")


def checks(settings: Settings) -> Iterator[Check]:
    for section, config in _sections(settings).items():
        for key in ("cert", "ca", "client_ca"):
            if file := getattr(config, key, None):
                topic = Topic("certificate", f"{section}.{key}")
                yield Check(topic, partial(_check_file, topic, file, getattr(config, "key", None), settings))


def judge_server(section: str, certificate: bytes) -> Iterator[Finding]:
    """Of one in DER that a server has shown."""
    with suppress(ValueError, x509.InvalidVersion):
        topic, fix = Topic("certificate", f"{section}.url"), "Have whoever runs the server renew it."
        yield _judge_dates(topic, "the server's certificate", x509.load_der_x509_certificate(certificate), fix)


def _sections(settings: Settings) -> dict[str, Section | None]:
    return {
        "mqtt.tls": settings.mqtt.tls if settings.mqtt.enabled else None,
        "http.tls": settings.http.tls,
        **{f"sources.{name}": source for name, source in settings.sources.items()},
        **{f"models.{name}.updates": model.updates for name, model in settings.models.items()},
        **{f"drains.{name}": drain for name, drain in settings.drains.items()},
    }


def _check_file(topic: Topic, file: Path, key_file: Path | None, settings: Settings) -> Iterator[Finding]:
    section, _, key = topic.subject.rpartition(".")
    is_own = key == "cert"
    for name, each in {key: file, "key": key_file if is_own else None}.items():
        try:
            if each:
                each.open("rb").close()
        except OSError as error:
            found = f"{advice.user_name()} cannot read {each}: {error.strerror}"
            yield topic.problem(found, advice.to_read(each or file, f"{section}.{name}"))
            return
    try:
        client_context(section, file, file if is_own else None, key_file)
    except ConfigError as error:
        yield topic.failure(error, "")
        return
    certificates = list(_read_all(file))
    needs_restart = section.startswith(("sources.", "mqtt."))
    then = advice.restart(settings) if needs_restart else f"run `{advice.command(settings, 'reload')}`"
    fix = f"{'Renew it' if is_own else 'Replace it with the current one of that authority'}, then {then}."
    findings = []
    for certificate in sorted(certificates, key=lambda each: each.not_valid_after_utc):
        what = f"{certificate.subject.rfc4514_string()} in {file}" if len(certificates) > 1 else str(file)
        findings.append(_judge_dates(topic, what, certificate, fix))
    worst = min(findings, key=lambda each: _STATES.index(each.state), default=topic.ok(f"{file} can be used"))
    # A chain needs all its links, but of several authorities any one may be the one in use.
    if not is_own and worst.state == "problem" and any(each.state != "problem" for each in findings):
        worst = topic.warning(worst.finding, f"Remove it if nothing depends on it. Otherwise replace it, then {then}.")
    yield worst


def _read_all(file: Path) -> Iterator[x509.Certificate]:
    for block in _PEM.findall(file.read_bytes()):
        with suppress(ValueError, x509.InvalidVersion):  # OpenSSL, which has taken it, is more lenient
            certificate = x509.load_pem_x509_certificate(block)
            _ = certificate.subject
            yield certificate


def _judge_dates(topic: Topic, what: str, certificate: x509.Certificate, fix: str) -> Finding:
    now, start, end = datetime.now(UTC), certificate.not_valid_before_utc, certificate.not_valid_after_utc
    if now < start:
        fix = f"Check this machine's clock, which shows {now:%Y-%m-%d %H:%M} UTC, and that of the issuer."
        return topic.problem(f"{what} is not valid until {start:%Y-%m-%d %H:%M} UTC", fix)
    if now > end:
        return topic.problem(f"{what} expired on {end:%Y-%m-%d}", fix)
    if end - now <= NOTICE:
        days = (end - now).days
        left = f"in {days} day{'s' * (days > 1)}" if days else "within a day"
        return topic.warning(f"{what} expires {left}, on {end:%Y-%m-%d}", fix)
    return topic.ok(f"{what} is valid until {end:%Y-%m-%d}")
