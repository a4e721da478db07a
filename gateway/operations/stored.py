"""Turning stored events, held or rejected, back into a batch's events."""

import sqlite3
from contextlib import closing
from typing import Any

from gateway.core.log import Origin
from gateway.decode.stream import Stream

# One batch takes about this much, so that other streams are served meanwhile.
SLICE_EVENTS = 2_000
SLICE_BYTES = 4 * 2**20
TOPIC_UNFIT = "its topic no longer fits its stream's `topic`"


def take_slice(cursor: sqlite3.Cursor, most_bytes: int) -> list[Any]:
    """Rows whose last column is a payload, up to the one that reaches `most_bytes`."""
    rows = []
    with closing(cursor):
        for row in cursor:
            rows.append(row)
            if (most_bytes := most_bytes - len(row[-1])) <= 0:
                break
    return rows


def origin_again(stream: Stream, topic: str | None, arrived: int) -> Origin | None:
    """None if the stream takes fields from a topic, and this one no longer gives them."""
    if topic is None or not stream.pattern or not stream.pattern.names:
        return Origin(stream.name, topic, None, arrived)
    captures = stream.route(topic)
    return None if captures is None else Origin(stream.name, topic, captures, arrived)
