"""The addresses from which models are fetched. Nothing is downloaded."""

from collections.abc import Iterator
from functools import partial

from gateway.config.settings import Settings
from gateway.doctor.daemon import Daemon
from gateway.doctor.finding import Check, Topic
from gateway.doctor.probe import broker, server_at
from gateway.doctor.upstream import Said, judge, unusable_file
from gateway.errors import ConfigError
from gateway.lifecycle.fetching.catalog import broker_of, check_fetching
from gateway.s3 import endpoint_of

_FAILING = "; trying again"


def checks(settings: Settings, daemon: Daemon) -> Iterator[Check]:
    for name, model in settings.models.items():
        topic, section, keys = Topic("model", name), f"models.{name}.updates", model.updates
        if keys.source:
            broker_of(name, settings)  # which is checked as a source
        if not keys.url:
            continue
        try:
            check_fetching(name, settings)
            if keys.way == "mqtt":
                server = broker(section, keys.as_mqtt_source())
            elif keys.way == "s3":
                server = server_at(section, endpoint_of(keys), keys, "endpoint")
            else:
                server = server_at(section, keys.url.get_secret_value(), keys)
        except ConfigError as error:
            yield unusable_file(topic, error, keys)
        else:
            said = _said((daemon.said_of("models", name) or {}).get("fetching") or "")
            yield Check(topic, partial(judge, topic, server, said, settings))


def _said(fetching: str) -> Said:
    """The status begins with the address, whose path may be a secret."""
    words = fetching.partition(": ")[2]
    if words.endswith(_FAILING):
        return Said(problem=words.removesuffix(_FAILING))
    return Said() if words in ("", "asking", "connecting") else Said(success="the gateway looks for new versions at")
