"""What a table's `mirror` must be."""

from gateway.config.settings import Settings
from gateway.errors import ConfigError, located, suggest
from gateway.sql.sandbox import Sandbox
from gateway.topics import TopicPattern, overlap


def check_mirror(name: str, settings: Settings, sandbox: Sandbox) -> None:
    if not (mirror := settings.tables[name].mirror):
        return
    with located(f"tables.{name}.mirror"):
        topic, key = TopicPattern(mirror.topic), sandbox.primary_key(name)
        if not key:
            raise ConfigError("the table has no key to make a topic of", "Give it a PRIMARY KEY.")
        if topic.has_wildcards or topic.shares_a_level or {*topic.names} != {*key}:
            fitting = "/".join([name, *(f"{{{column}}}" for column in key)])
            raise ConfigError("its topic must have the key's columns, and a level for each", f'Write "{fitting}", say.')
        if mirror.to is not None and mirror.to not in settings.brokers:
            raise ConfigError(f"[sources] has no broker `{mirror.to}`", suggest(mirror.to, settings.brokers))
        if mirror.to is None and not settings.mqtt.enabled:
            raise ConfigError("the built-in listener is off", "Set mqtt.enabled = true, or name a source in `to`.")
        for other, table in settings.tables.items():
            its = table.mirror
            if its and other != name and its.to == mirror.to and overlap(TopicPattern(its.topic).filter, topic.filter):
                raise ConfigError(f"`{other}` is mirrored to the same topics", "Give each a prefix of its own.")
