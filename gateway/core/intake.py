"""From messages' bytes to numbered events, and a frame of them for each stream."""

import sqlite3
from collections import defaultdict
from collections.abc import Iterator, Sequence, Set
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from gateway.core.frame import Frame
from gateway.core.log import Effects, Event, Origin
from gateway.core.site import Site
from gateway.decode.parts import Part
from gateway.decode.stream import Decoded, Stream, or_else

if TYPE_CHECKING:
    from gateway.core.sparkplug import Nodes

_stream_of, _captures_of = attrgetter("stream"), attrgetter("captures")
_is_unusual = attrgetter("arrived", "fault", "is_row", "received")
# Small messages may hold thousands of events each. So many are decided before more are split, to bound memory.
_EVENTS_AT_ONCE = 16_384
_USUAL = {(None, None, False, None)}

# The `_seq`s of events that can be decoded together: by stream, whether they have a topic, and whether they are rows.
_Groups = dict[tuple[str, bool, bool], list[int]]


class Intake:
    """Call it inside the batch's transaction."""

    def __init__(self, site: Site, db: sqlite3.Connection) -> None:
        self._streams, self._limits = site.streams, site.settings.limits
        self._whole = {name for name, stream in site.streams.items() if not stream.is_split}
        self._nodes: Nodes | None = None
        if any(stream.sparkplug for stream in site.streams.values()):
            from gateway.core import sparkplug  # protobuf takes memory

            self._nodes = sparkplug.Nodes(site, db)

    def take(
        self, messages: Sequence[Event], effects: Effects, holding: Set[str], is_live: bool
    ) -> Iterator[dict[str, Frame]]:
        """Extends `effects.events` as it goes. Those in no frame are in `effects.rejects` or `effects.held`."""
        origins, payloads = zip(*messages, strict=True)
        names, captures = set(map(_stream_of, origins)), list(map(_captures_of, origins))
        if (
            len(names) == 1
            and names <= self._whole - holding
            and set(map(_is_unusual, origins)) == _USUAL
            and captures.count(None) in (0, len(messages))
            and max(map(len, payloads)) <= self._limits.event_size
        ):
            stream, effects.events = self._streams[names.pop()], messages
            decoded = stream.decode(None if captures[0] is None else captures, payloads)
            seqs = range(effects.first_seq, effects.first_seq + len(messages))
            yield {stream.name: _frame(stream, seqs, decoded, [effects.now.wall] * len(seqs), effects, is_live)}
            return
        for groups in self._number(messages, effects, holding):
            frames: dict[str, Frame] = {}
            for (name, has_topic, is_row), own_seqs in groups.items():
                frame = self._decode(self._streams[name], own_seqs, has_topic, is_row, effects, is_live)
                frames[name] = _merged(frames[name], frame) if name in frames else frame
            yield frames
            effects.parts = {seq: part for seq, part in effects.parts.items() if seq in effects.rejects}
        if self._nodes:
            self._nodes.save()

    def committed(self) -> None:
        if self._nodes:
            self._nodes.committed()

    def rolled_back(self) -> None:
        if self._nodes:
            self._nodes.rolled_back()

    def _number(self, messages: Sequence[Event], effects: Effects, holding: Set[str]) -> Iterator[_Groups]:
        groups: _Groups = defaultdict(list)
        events: list[Event] = []
        effects.events, effects.starts, seq = events, [], effects.first_seq
        enough = seq + _EVENTS_AT_ONCE
        for message in messages:
            if seq >= enough:
                yield groups
                groups, enough = defaultdict(list), seq + _EVENTS_AT_ONCE
            origin, payload = message
            effects.starts.append(seq)
            if fault := origin.fault or self._refusal(origin, payload):
                effects.rejects[seq] = fault
            elif origin.stream in holding and origin.arrived is None:
                effects.held.add(seq)
            elif origin.stream in self._whole or origin.is_row:
                groups[origin.stream, origin.captures is not None, origin.is_row].append(seq)
            else:
                for own_origin, part in self._split(origin, payload, seq, effects):
                    events.append(message if own_origin is origin else (own_origin, payload))
                    effects.parts[seq] = part
                    if part.fault:
                        effects.rejects[seq] = part.fault
                    else:
                        groups[origin.stream, own_origin.captures is not None, False].append(seq)
                    seq += 1
                continue
            events.append(message)
            seq += 1
        effects.starts.append(seq)
        yield groups

    def _refusal(self, origin: Origin, payload: bytes) -> str | None:
        if len(payload) > (limit := self._limits.event_size):
            return f"the payload has {len(payload):,} bytes; limits.event_size is {limit:,}"
        return None if origin.stream in self._streams else "its stream is no longer configured"

    def _split(self, origin: Origin, payload: bytes, seq: int, effects: Effects) -> list[tuple[Origin, Part]]:
        stream = self._streams[origin.stream]
        if self._nodes and stream.sparkplug and origin.topic:
            found = []
            for part in self._nodes.split(stream, origin, payload, seq, effects):
                topic = part.topic or origin.topic
                found.append((replace(origin, topic=topic, captures=stream.sparkplug.captures(topic)), part))
        else:
            arrived = origin.arrival(effects.now)
            found = [(origin, part) for part in stream.split(payload, arrived, self._limits.events_per_message)]
        if not found:
            effects.counts[stream.name, "ignored"] += 1
        return found

    def _decode(
        self, stream: Stream, seqs: list[int], has_topic: bool, is_row: bool, effects: Effects, is_live: bool
    ) -> Frame:
        origins, payloads = zip(*(effects.events[seq - effects.first_seq] for seq in seqs), strict=True)
        captures = list(map(_captures_of, origins)) if has_topic else None
        if is_row:
            decoded = stream.table.decode(None, payloads)
        elif stream.is_split:
            decoded = stream.decode_parts(captures, [effects.parts[seq] for seq in seqs])
        else:
            decoded = stream.decode(captures, payloads)
        arrivals = [origin.arrival(effects.now) for origin in origins]
        # A drained row says when it arrived, so it is known to have been live.
        was_live = is_live or (is_row and origins[0].arrived is not None)
        return _frame(stream, seqs, decoded, arrivals, effects, was_live)


def _frame(
    stream: Stream, seqs: Sequence[int], decoded: Decoded, arrivals: list[int], effects: Effects, is_live: bool
) -> Frame:
    values, bad = decoded
    columns: dict[str, Any] = dict(zip(stream.columns, values, strict=False))
    times: Sequence[int] = or_else(values[-1], arrivals) if stream.has_timestamps else arrivals
    if stream.config.time:
        times = or_else(columns[stream.config.time], times)
    if stream.has_clock:
        columns["_clock_unset"] = unset = [0] * len(times)
        # A file may rightly be that old.
        if is_live and min(times) < (earliest := stream.config.earliest):
            unset[:] = [int(time < earliest and time != arrived) for time, arrived in zip(times, arrivals, strict=True)]
            times = [arrived if flag else time for time, arrived, flag in zip(times, arrivals, unset, strict=True)]
            effects.counts[stream.name, "clock_unset"] += sum(unset) - sum(unset[at] for at in bad)
    frame = Frame({"_seq": list(seqs), "_time": times, "_arrived": arrivals} | columns)
    effects.rejects.update((seqs[at], reason) for at, reason in bad.items())
    return frame.take([at for at in range(len(seqs)) if at not in bad]) if bad else frame


def _merged(one: Frame, other: Frame) -> Frame:
    names = list(one.columns)
    return Frame.of_rows(names, sorted([*one.rows(names), *other.rows(names)]))
