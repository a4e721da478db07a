"""What a drain asks of its upstream.

A destination lives in the drain's process, and one thread uses it. Its calls block, each for a bounded time.
Making one opens nothing, and raises ConfigError for settings that cannot work. No message of its may hold a secret.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from gateway.config.drains import Drain
from gateway.values import Columns

# Every row begins with these. The first is its identity: the same in each retry, and no other row's anywhere.
ROW_ID, GATEWAY = "_row_id", "_gateway"

# A few MiB of rows, as columns. Values are as SQLite stores them, and each is NULL or fits its column's kind: an int
# for `int` and `time`, 0 or 1 for `bool`, a finite float for `float`, str for `text`, bytes for `floats`.
# No kind is `any`.
Page = list[Sequence[Any]]


class Span(NamedTuple):
    """Of the rows of one source that one run of a gateway wrote: those with `after < _seq <= until`."""

    source: str
    origin: str
    after: int
    until: int


@dataclass(frozen=True)
class Parcel:
    span: Span
    # They include `_seq` and `_time`, which are never NULL. A later parcel of the source may have more, or other kinds.
    columns: Columns
    # In order. There may be none; none is empty. It can be called again.
    pages: Callable[[], Iterator[Page]]
    # The rows that come next, if any, with which to tell bad rows from a bad upstream. They will be sent again.
    following: Callable[[], "Parcel | None"] = lambda: None


class Refusal(NamedTuple):
    """A row that upstream will never take."""

    row: Sequence[Any]
    reason: str


class Outage(Exception):
    """Upstream cannot take rows now. It may have taken some of them, and the same span will be sent again."""

    def __init__(self, cause: str, retry_after: float | None = None) -> None:
        super().__init__(cause)
        self.retry_after = retry_after


@dataclass(frozen=True)
class Setup:
    name: str
    config: Drain
    # What relative paths start from.
    folder: Path
    # The value of `_gateway`.
    gateway: str
    # Call it before sending that many bytes, at most 64 KiB at a time where the protocol allows. It counts them, and
    # waits as long as the bandwidth cap and more urgent rows demand.
    spend: Callable[[int], None]
    # Whether this is the one for the rows that go `first`. A drain may have two at work at once.
    is_urgent: bool = False


class Destination(Protocol):
    def connect(self) -> None:
        """Raise Outage unless upstream can be reached. Called before each parcel, so it is quick if all is well."""

    def settle(self, span: Span) -> tuple[int, bool]:
        """Where the span must end, and whether upstream is known to have all of it.

        That is `(span.until, False)`, unless another span with the same beginning was sent before a backup was
        restored. Then the end may be earlier, or later than any row that is left.
        """

    def send(self, parcel: Parcel) -> list[Refusal]:
        """When it returns, upstream has durably taken every row but these. Otherwise it raises Outage."""

    def close(self) -> None:
        """Also called after each Outage. `connect` may follow."""
