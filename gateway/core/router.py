"""Which streams read a topic."""

from gateway.core.log import Origin
from gateway.core.site import Site

_TOPICS_CACHED = 20_000
_LONGEST_CACHED_TOPIC = 256


class Router:
    """For one source, or for the built-in listener."""

    def __init__(self, site: Site, source: str | None) -> None:
        # On a source of its own, a stream with no topic reads everything. On a broker it reads nothing.
        needs_topic = source is None or source in site.settings.brokers
        self.streams = [
            stream
            for stream in site.streams.values()
            if stream.config.source == source and (stream.pattern or not needs_topic)
        ]
        self._published = site.published_topics(source) if needs_topic else []
        self.cache: dict[bytes, tuple[Origin, ...] | None] = {}

    def origins(self, topic: bytes) -> tuple[Origin, ...] | None:
        """One for each stream that reads the topic. None if it is a topic that pipelines publish to."""
        if topic in self.cache:
            return self.cache[topic]
        text, origins = topic.decode(errors="replace"), None
        if all(pattern.match(text) is None for pattern in self._published):
            matches = ((stream.name, stream.route(text)) for stream in self.streams)
            origins = tuple(Origin(stream, text, captures) for stream, captures in matches if captures is not None)
        if len(self.cache) >= _TOPICS_CACHED:
            self.cache.clear()
        if len(topic) <= _LONGEST_CACHED_TOPIC:
            self.cache[topic] = origins
        return origins
