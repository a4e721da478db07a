"""Brokers, polled devices and endpoints, and what the running gateway says of serial devices."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from gateway.config.network import MqttSource
from gateway.config.polling import HttpSource, ModbusSource
from gateway.config.settings import Settings
from gateway.doctor import advice
from gateway.doctor.daemon import Daemon
from gateway.doctor.finding import Check, Finding, Topic
from gateway.doctor.probe import Server, broker, server_at
from gateway.doctor.upstream import Said, judge, unusable_file
from gateway.errors import ConfigError
from gateway.logins import login_headers, read_secret

_TOO_EARLY = ("connecting", "opening", "not polled yet")


def checks(settings: Settings, daemon: Daemon) -> Iterator[Check]:
    for name, source in settings.sources.items():
        topic, section, status = Topic("source", name), f"sources.{name}", daemon.said_of("sources", name)
        try:
            if daemon.status and status is None:
                yield _known(topic.warning("the running gateway lacks it", f"To add it, {advice.restart(settings)}."))
            elif isinstance(source, MqttSource):
                read_secret(f"{section}.password", source.password, source.password_file)
                said = _said(status, "the gateway is connected to")
                yield Check(topic, partial(judge, topic, broker(section, source), said, settings))
            elif isinstance(source, HttpSource):
                login_headers(section, source)
                server = server_at(section, source.url.get_secret_value(), source)
                yield Check(topic, partial(judge, topic, server, _said(status, "the gateway polls"), settings))
            elif status:
                yield _known(_judge_device(topic, status, isinstance(source, ModbusSource) and bool(source.url)))
            elif isinstance(source, ModbusSource) and source.url and daemon.may_run:
                # Many devices take one connection, and drop the old one for a new one.
                found = "it was not tried, since that could cut off a running gateway"
                yield _known(topic.warning(found, "See to the gateway's process first."))
            elif isinstance(source, ModbusSource) and source.url:
                yield Check(topic, partial(judge, topic, Server(section, *source.address), Said(), settings))
        except ConfigError as error:
            yield unusable_file(topic, error, source)


def _known(finding: Finding) -> Check:
    return Check(Topic(finding.check, finding.subject), lambda: [finding])


def _said(status: dict[str, Any] | None, success: str) -> Said:
    if status is None or status["problem"] in _TOO_EARLY:
        return Said()
    return Said(status["problem"], success if status["connected"] else None)


def _judge_device(topic: Topic, status: dict[str, Any], is_remote: bool) -> Finding:
    problem, section = status["problem"], f"sources.{topic.subject}"
    if not problem:
        return topic.ok(f"the gateway reads {status['url']}")
    if problem.endswith(_TOO_EARLY):
        return topic.warning("the gateway has yet to hear from it", "Run this again in a moment.")
    if problem == "no stream reads it":
        return topic.warning(problem, f'Give a stream source = "{topic.subject}", or remove [{section}].')
    fix = f"Check the device's power and cable, and `baud` and `parity` under [{section}]."
    if is_remote:
        fix = f"Check the device's power and network, `{section}.url`, and the streams' `unit` and registers."
    elif "there is no" in problem:
        fix = "See to its port as above."
    elif "cannot open" in problem:
        fix = "See to its port as above. If that is ok, stop any other program that has it, such as ModemManager."
    elif "units" in status:
        fix = fix.removesuffix(".") + ", and the streams' `unit` and registers."
    return topic.problem(f"{status['url']}: {problem}" if is_remote else problem, fix)
