"""What the daemon and a drain's process tell each other, as pickles on a socket that only they have."""

import pickle
import struct
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from gateway.config.drains import Drain

LENGTH = struct.Struct(">I")
# The exit status of a process whose last report says why it cannot work.
EXPLAINED = 2


@dataclass(frozen=True)
class Order:
    """The first thing that the process hears. If it changes, another process takes over."""

    name: str
    config: Drain
    folder: Path
    database: Path
    gateway: str
    parcel_size: int
    set_aside_size: int
    # Whether a span must be on disk before it is sent: so that a retry is the same, or so that it is not dropped.
    reserves: bool


class Stored(NamedTuple):
    """The answer to a lane's last message, which is now on disk."""

    is_urgent: bool


@dataclass(frozen=True)
class Hurry:
    """Send what there is, however little, and try again now."""


@dataclass(frozen=True)
class Stop:
    """Finish the parcels that are on their way, and exit."""


class SetAside(NamedTuple):
    row_id: str
    reason: str
    # See `gateway.drains.aside`.
    row: bytes


@dataclass(frozen=True)
class Progress:
    """Of a lane, which waits until it is `Stored`."""

    is_urgent: bool
    source: str
    place: str
    sending: int = 0
    done: int = 0
    delivered: int = 0
    set_aside: list[SetAside] = field(default_factory=list)
    # The ids of rows that had been set aside, and were sent again.
    retried: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Report:
    # By source.
    waiting: dict[str, int] = field(default_factory=dict)
    problem: str | None = None
    bytes_sent: int = 0
    failures: int = 0
    # Until then, that there is no problem says nothing.
    has_tried: bool = False


def framed(message: object) -> bytes:
    body = pickle.dumps(message)
    return LENGTH.pack(len(body)) + body
