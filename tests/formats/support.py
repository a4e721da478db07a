from gateway.core.log import Instant, Origin


def stream(options, fields):
    return f"[streams.s]\n{options}\n[streams.s.fields]\n" + fields.replace("; ", "\n")


def rows(gateway):
    names = ", ".join(f"`{name}`" for name in gateway.site.streams["s"].columns)
    return gateway.rows(f"SELECT {names} FROM s")


def on_topics(gateway, *messages, **origin):
    """As the broker would hand them over. Each is a topic and a payload."""
    reader = gateway.site.streams["s"]
    routed = [(topic, reader.route(topic), payload) for topic, payload in messages]
    return [(Origin("s", topic, found, **origin), payload) for topic, found, payload in routed if found is not None]


def publish(gateway, *messages, **origin):
    return gateway.engine.process(on_topics(gateway, *messages, **origin), Instant(gateway.wall, gateway.age))
