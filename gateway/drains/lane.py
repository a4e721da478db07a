"""One connection upstream, and the sources that take turns on it."""

import sqlite3
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from gateway.drains.aside import packed, size_set_aside, unpacked
from gateway.drains.backoff import Backoff
from gateway.drains.destination import Destination, Outage, Page, Parcel, Refusal, Span
from gateway.drains.messages import Order, Progress
from gateway.drains.reader import Reader, sent_columns
from gateway.drains.values import conformed
from gateway.errors import GatewayError
from gateway.store.feeds import Feed, first_seq_after, newest_seq, read_feeds
from gateway.store.runs import run_of
from gateway.times import SECOND

# So that a storm of alarms does not make a file of each.
_SECONDS_FOR_URGENT_FILES = 2.0


@dataclass
class Shared:
    """By a drain's lanes."""

    # Upstream has asked for quiet until then.
    quiet_until: float = 0.0
    failures: int = 0
    is_stopping: bool = False


@dataclass
class _Gathering:
    """The rows that the next parcel has so far."""

    span: Span
    size: int
    since: float


class Lane:
    def __init__(
        self,
        order: Order,
        sources: Sequence[str],
        is_urgent: bool,
        destination: Destination,
        store: Callable[[Progress], None],
        shared: Shared,
    ) -> None:
        """`store` returns once it is on disk."""
        self._order, self._is_urgent, self._destination = order, is_urgent, destination
        self._store, self._shared, self._reader = store, shared, Reader(order.database)
        self._seconds_to_gather = order.config.longest_wait / SECOND
        if is_urgent:
            most = _SECONDS_FOR_URGENT_FILES if order.config.writes_files else 0
            self._seconds_to_gather = min(self._seconds_to_gather, most)
        self._link, self._backoffs = Backoff(), {source: Backoff() for source in sources}
        self._gatherings: dict[str, _Gathering] = {}
        # Rows up to these wait for no company.
        self._hurried: dict[str, int] = {}
        self._is_told_to_hurry = False
        self._busy = threading.Lock()
        # The lane whose rows go before this one's.
        self.before: Lane | None = None

    @property
    def problem(self) -> str | None:
        problems = (f"{source}: {each.problem}" for source, each in self._backoffs.items() if each.problem)
        return self._link.problem or next(problems, None)

    def hurry(self) -> None:
        self._is_told_to_hurry = True

    def send_round(self, is_link_up: bool = False) -> bool:
        """A parcel of each source that has one due. Says whether any went."""
        with self._busy:
            try:
                feeds = {feed.source: feed for feed in read_feeds(self._reader.db, self._order.name)}
                own = [feeds[source] for source in self._backoffs if source in feeds]
                if self._is_told_to_hurry:
                    self._is_told_to_hurry = False
                    self._hurried = {feed.source: newest_seq(self._reader.db, feed.log) for feed in own}
                    for backoff in (self._link, *self._backoffs.values()):
                        backoff.until = 0
            except sqlite3.Error as error:
                self._link.fail(f"cannot read the database: {error}", time.monotonic())
                return False
            if is_link_up:
                self._link.until = 0
            return any([self._try(feed) for feed in own])  # noqa: C419 - each must have its turn

    def close(self) -> None:
        with self._busy:
            self._destination.close()
            self._reader.db.close()

    def _try(self, feed: Feed) -> bool:
        own = blamed = self._backoffs[feed.source]
        if self._shared.is_stopping or time.monotonic() < max(own.until, self._link.until, self._shared.quiet_until):
            return False
        try:
            retries = self._due_retries(feed)
            if not (span := None if retries else self._due_span(feed)) and not retries:
                own.succeed()
                return False
            blamed = self._link
            self._destination.connect()
            self._link.succeed()
            blamed = own
            while self.before and self.before.send_round(is_link_up=True):
                pass
            if self._shared.is_stopping or time.monotonic() < self._shared.quiet_until:
                return False
            if span:
                self._send(feed, span)
            else:
                self._send_again(feed, retries)
        except (Outage, GatewayError, sqlite3.Error) as error:
            self._destination.close()
            self._shared.failures += 1
            blamed.fail(str(error), now := time.monotonic())
            if isinstance(error, Outage) and error.retry_after:
                self._shared.quiet_until = now + error.retry_after
            return False
        own.succeed()
        return True

    def _due_span(self, feed: Feed) -> Span | None:
        db, order, now = self._reader.db, self._order, time.monotonic()
        is_reserved = feed.sending > feed.done
        first = feed.sending if is_reserved else first_seq_after(db, feed.log, feed.done)
        if first is None:
            return None
        if size_set_aside(db, feed.drain, feed.source) >= order.set_aside_size:
            raise Outage("its rows that were set aside fill limits.set_aside_size; retry or discard them")
        # In this order, or a run that began in between would have its rows taken for this one's.
        newest, run = newest_seq(db, feed.log), run_of(db, first)
        span = Span(feed.source, run.origin, after := max(feed.done, run.after), after)
        if is_reserved:
            return span._replace(until=feed.sending)
        gathering = self._gatherings.get(feed.source)
        if not gathering or gathering.span[:3] != span[:3] or gathering.span.until < first:
            gathering = self._gatherings[feed.source] = _Gathering(span, 0, now)
        until, more = self._reader.measure(
            feed, gathering.span.until, min(newest, run.until), order.parcel_size - gathering.size
        )
        gathering.span, gathering.size = span._replace(until=until), gathering.size + more
        is_full, has_waited = gathering.size >= order.parcel_size, now - gathering.since >= self._seconds_to_gather
        is_due = is_full or has_waited or run.has_ended or first <= self._hurried.get(feed.source, 0)
        return gathering.span if is_due and until > after else None

    def _send(self, feed: Feed, span: Span) -> None:
        order, progress = self._order, Progress(self._is_urgent, feed.source, feed.place)
        until, is_upstream = self._destination.settle(span)
        # What an earlier life of this database sent may reach past the end of its run.
        end = min(until, run_of(self._reader.db, span.until).until)
        if order.reserves and end != feed.sending:
            self._store(replace(progress, sending=end))
        unfit: list[Refusal] = []
        rows, is_read = 0, False

        def pages() -> Iterator[Page]:
            nonlocal rows, is_read
            rows, is_read, unfit[:] = 0, False, []
            for page in self._reader.pages(feed, span._replace(until=end), order.gateway, unfit):
                rows += len(page[0])
                yield page
            is_read = True

        columns = sent_columns(feed)
        refused = [] if is_upstream else self._destination.send(Parcel(span._replace(until=until), columns, pages))
        if not is_read:
            for _ in pages():
                pass
        set_aside = [packed(columns, each) for each in unfit + refused]
        self._store(replace(progress, done=end, delivered=rows - len(refused), set_aside=set_aside))
        self._gatherings.pop(feed.source, None)

    def _due_retries(self, feed: Feed) -> list[tuple[int, bytes]]:
        query = "SELECT id, row FROM _set_aside WHERE drain = ? AND source = ? AND is_due = 1 ORDER BY id LIMIT 16"
        return self._reader.db.execute(query, (feed.drain, feed.source)).fetchall()

    def _send_again(self, feed: Feed, retries: list[tuple[int, bytes]]) -> None:
        for number, row in retries:
            columns, values = unpacked(row)
            refusals: list[Refusal] = []
            page = conformed(columns, [[value] for value in values], refusals)
            if not refusals:
                origin, seq, *_ = values[0].split("-")
                span = Span(feed.source, origin, int(seq) - 1, int(seq))
                refusals = self._destination.send(Parcel(span, columns, [page].__iter__))
            set_aside = [packed(columns, each) for each in refusals]
            progress = Progress(self._is_urgent, feed.source, feed.place, set_aside=set_aside, retried=[number])
            self._store(replace(progress, delivered=1 - len(refusals)))
