"""`gateway replay`."""

import time
from collections.abc import Sequence
from contextlib import ExitStack

from gateway.cli.faults import Faults, warn
from gateway.cli.output import print_json
from gateway.cli.publisher import Credentials, Publisher
from gateway.config.settings import Settings
from gateway.decode.paths import follow
from gateway.decode.stream import Stream
from gateway.errors import ConfigError, GatewayError, located
from gateway.files.recordings import Record, allow_many_open_files, find_recordings, merged_records
from gateway.times import EARLIEST, SECOND
from gateway.topics import TopicPattern


def run_replay(
    settings: Settings,
    arguments: Sequence[str],
    speed: float,
    delays: Sequence[str],
    credentials: Credentials,
    as_json: bool,
) -> None:
    with located(file=str(settings.file)):
        streams = {
            name: Stream(name, each, settings.sources.get(each.source or "")) for name, each in settings.streams.items()
        }
    recordings = find_recordings(streams, arguments, delays)
    allow_many_open_files()
    topics = {
        recording.stream.name: _topic(settings, streams[recording.stream.name], speed) for recording in recordings
    }
    faults, began, first_arrival = Faults(), time.monotonic(), None
    with ExitStack() as stack:
        sources = {streams[recording.stream.name].config.source for recording in recordings}
        publishers = {source: stack.enter_context(Publisher(settings, source, credentials)) for source in sources}
        for record in merged_records(recordings, warn):
            stream = streams[record.recording.stream.name]
            if record.recording.configured and record.message is None:
                cause = f"{record.recording.path} is a table, and `{stream.name}` does not take its values as they are"
                raise ConfigError(cause, "Replay the messages as the device sent them, or use `gateway batch`.")
            if speed and record.arrival != EARLIEST:
                first_arrival = record.arrival if first_arrival is None else first_arrival
                time.sleep(max(0.0, began + (record.arrival - first_arrival) / SECOND / speed - time.monotonic()))
            topic, fault = _addressed(record, topics[stream.name], settings.mqtt.max_packet_size)
            if fault:
                faults.add(record.recording.path, record.line, fault)
            if topic and record.message != b"":
                publishers[stream.config.source].publish(topic, record.message or record.payload)
    faults.report()
    acknowledged = sum(publisher.acknowledged for publisher in publishers.values())
    if as_json:
        print_json({"files": len(recordings), "acknowledged": acknowledged, "rejected": faults.count})
    else:
        print(f"{acknowledged:,} events from {len(recordings):,} file(s) acknowledged; {faults.count:,} rows rejected")
    for publisher in publishers.values():
        for reason, count in publisher.refusals.items():
            raise GatewayError(f"the broker refused {count:,} events: {reason}")


def _topic(settings: Settings, stream: Stream, speed: float) -> TopicPattern:
    if stream.config.source != settings.broker_for(stream.config.source):
        raise ConfigError(f"`{stream.name}` does not read MQTT", "Use `gateway batch`, or post the events over HTTP.")
    if stream.pattern is None:
        raise ConfigError(f"`{stream.name}` has no topic to publish to", f"Set streams.{stream.name}.topic.")
    if speed and not stream.has_clock:
        raise ConfigError(f"`{stream.name}` has no event time to keep pace with", "Leave out --speed.")
    return TopicPattern(stream.pattern.text.replace("+", "replay").replace("#", "replay"))


def _addressed(record: Record, pattern: TopicPattern, size_limit: int) -> tuple[str | None, str | None]:
    """The topic, unless it cannot be sent at all; and what the gateway will hold against it."""
    stream = record.recording.stream
    if record.fault and not record.message:
        return None, record.fault
    captures = [follow(record.body or dict(record.recording.given), (name,)) for name in pattern.names]
    if None in captures:
        name = pattern.names[captures.index(None)]
        return None, f"the topic needs `{name}`: give it a column, or write {{{name}}} in the path"
    try:
        topic = pattern.fill([str(value) for value in captures])
    except ValueError as error:
        return None, f"it has no topic: {error}"
    if len(record.message or record.payload) + len(topic.encode()) + 16 > size_limit:
        return None, "it is over mqtt.max_packet_size"
    return topic, record.fault or stream.decode(None, [record.payload])[1].get(0)
