"""One verdict on a server, from what the running gateway says of it and from a connection of our own."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from gateway.config.settings import Settings
from gateway.config.types import Section
from gateway.doctor import advice
from gateway.doctor.certificates import judge_server
from gateway.doctor.finding import Check, Finding, Topic
from gateway.doctor.probe import Server, Unreached, reach
from gateway.errors import ConfigError

_FILE_KEYS = ("ca", "cert", "password_file", "token_file", "secret_access_key_file")
# By the words of a server's refusal. The first that fits counts.
_FIXES = {
    r"NoSuchBucket|database .* does not exist": "Create it on the server, or correct `{0}.url`.",
    r"AccessKey|Signature|AccessDenied|s3:": "Check the keys and `region` under [{0}], and what those keys may do.",
    r"proxy": "Check `{0}.proxy`, and what that proxy allows.",
    r"certificate|TLS|SSL": "Check the address, `ca`, `cert` and `key` under [{0}], and this machine's clock.",
    r"password|authori[sz]|authenticat|credential|HTTP 40[13]|pg_hba|role .* not exist|permission denied": (
        "Check the login under [{0}], and what the server lets it do."
    ),
    r"HTTP 404": "Correct the path in `{0}.url`.",
    r"timeout expired|no answer|cannot connect: (No such file|Connection refused)": (
        "Check that the server is up and not overloaded, and that `{0}.url` leads to it."
    ),
}


class Said(NamedTuple):
    """By the running gateway. With neither, it does not know yet."""

    problem: str | None = None
    # Such as "the gateway is connected to".
    success: str | None = None


def judge(
    topic: Topic, server: Server, said: Said, settings: Settings, log_in: Callable[[], None] | None = None
) -> Iterator[Finding]:
    """`log_in` raises Unreached. It is spared if the gateway has done that."""
    try:
        certificate = reach(server)
    except Unreached as fault:
        if said.success:
            yield topic.warning(f"{said.success} {server.shown}, but for a new connection {fault.finding}", fault.fix)
        else:
            yield topic.problem(fault.finding, fault.fix)
        return
    if said.problem:
        yield topic.problem(f"{server.shown}: {said.problem}", fix_for(said.problem, server.section, settings))
    elif said.success:
        yield topic.ok(f"{said.success} {server.shown}")
    elif log_in:
        yield logged_in(topic, server.shown, log_in)
    elif server.proxy and not server.tls:
        yield topic.ok(f"the proxy accepts connections; {server.shown} itself was not tried")
    else:
        how = " TLS" * bool(server.tls) + " connections" + " through the proxy" * bool(server.proxy)
        yield topic.ok(f"{server.shown} accepts{how}" + "; no login was tried" * (topic.check != "peer"))
    if certificate:
        yield from judge_server(server.section, certificate)


def logged_in(topic: Topic, shown: str, log_in: Callable[[], None]) -> Finding:
    try:
        log_in()
    except Unreached as fault:
        return topic.problem(f"{shown}: {fault.finding}", fault.fix)
    return topic.ok(f"{shown} accepts the login")


def fix_for(problem: str, section: str, settings: Settings) -> str:
    for words, fix in _FIXES.items():
        if re.search(words, problem, re.IGNORECASE):
            return fix.format(section)
    return f"Check the keys under [{section}]. The server's log and {advice.its_log(settings)} may say more."


def unusable_file(topic: Topic, error: ConfigError, config: Section) -> Check:
    """A file that cannot be used is a finding. Any other fault of the configuration is raised again."""
    key = error.key.rpartition(".")[2]
    if key not in _FILE_KEYS or (not error.cause.startswith("cannot read") and "cannot be used" not in error.cause):
        raise error
    if key in ("ca", "cert"):
        found, fix = "it was not tried", f"See to the certificate `{error.key}` first."
        return Check(topic, partial(list, [topic.warning(found, fix)]))
    finding = topic.problem(f"{advice.user_name()} {error.cause}", advice.to_read(getattr(config, key), error.key))
    return Check(topic, partial(list, [finding]))
