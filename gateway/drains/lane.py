"""One connection upstream, and the sources that take turns on it."""

import sqlite3
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from gateway.drains.aside import packed, size_set_aside, unpacked
from gateway.drains.backoff import Backoff
from gateway.drains.destination import Destination, Outage, Page, Parcel, Refusal, Span
from gateway.drains.messages import Order, Progress
from gateway.drains.reader import Flood, Reader, sent_columns
from gateway.drains.values import conformed
from gateway.errors import GatewayError
from gateway.store.feeds import Feed, first_seq_after, newest_seq, read_feeds
from gateway.store.runs import Run, run_of
from gateway.times import SECOND
from gateway.values import INT_MAX

# So that a storm of alarms does not make a file of each.
_SECONDS_FOR_URGENT_FILES = 2.0
# A parcel ends soon after this many, since one commit stores them all.
_MOST_UNFIT_ROWS = 2_000

Sending = Callable[[], None]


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


class _Backlog(NamedTuple):
    # With the kinds that `run` wrote.
    feed: Feed
    run: Run
    first: int
    newest: int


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
        self._sources, self._link = sources, Backoff()
        # Rows that are sent again fail apart from their source's new ones. A Parquet file cannot take them.
        duties = [self._due_parcel, *[self._due_retries] * (not order.config.writes_files)]
        self._backoffs = {(source, find_due): Backoff() for source in sources for find_due in duties}
        self._gatherings: dict[str, _Gathering] = {}
        # Rows up to these wait for no company.
        self._hurried: dict[str, int] = {}
        self._is_told_to_hurry = False
        self._busy = threading.Lock()
        # The lane whose rows go before this one's.
        self.before: Lane | None = None

    @property
    def problem(self) -> str | None:
        problems = (f"{source}: {each.problem}" for (source, _), each in self._backoffs.items() if each.problem)
        return self._link.problem or next(problems, None)

    def hurry(self) -> None:
        self._is_told_to_hurry = True

    def send_round(self, is_link_up: bool = False) -> bool:
        """A parcel of each source that has one due. Says whether any went."""
        with self._busy:
            try:
                own = {feed.source for feed in self._feeds()}
                if self._is_told_to_hurry:
                    self._is_told_to_hurry = False
                    self._hurried = self._newest()
                    for backoff in (self._link, *self._backoffs.values()):
                        backoff.until = 0
            except sqlite3.Error as error:
                self._link.fail(f"cannot read the database: {error}", time.monotonic())
                return False
            if is_link_up:
                self._link.until = 0
            # A list, so that each has its turn.
            outcomes = [self._try(*duty, backoff) for duty, backoff in self._backoffs.items() if duty[0] in own]
            return any(outcomes)

    def catch_up(self) -> None:
        """Send what waits now. What comes meanwhile must not keep the other lane waiting for ever."""
        with self._busy:
            ends = self._newest()
        while self.send_round(is_link_up=True):
            with self._busy:
                if all(feed.done >= ends.get(feed.source, 0) for feed in self._feeds()):
                    return

    def close(self) -> None:
        with self._busy:
            self._destination.close()
            self._reader.db.close()

    def _feeds(self) -> list[Feed]:
        """After a reload they may be for another place, and so for the process that takes over from this one."""
        feeds, place = read_feeds(self._reader.db, self._order.name), self._order.config.place
        return [feed for feed in feeds if feed.source in self._sources and feed.place == place]

    def _newest(self) -> dict[str, int]:
        return {feed.source: newest_seq(self._reader.db, feed.log) for feed in self._feeds()}

    def _try(self, source: str, find_due: Callable[[str], Sending | None], own: Backoff) -> bool:
        blamed = own
        if self._shared.is_stopping or time.monotonic() < max(own.until, self._link.until, self._shared.quiet_until):
            return False
        try:
            if not (send := find_due(source)):
                own.succeed()
                return False
            blamed = self._link
            self._destination.connect()
            self._link.succeed()
            blamed = own
            if self.before:
                self.before.catch_up()
            if self._shared.is_stopping or time.monotonic() < self._shared.quiet_until:
                return False
            send()
        except (Outage, GatewayError, sqlite3.Error) as error:
            self._destination.close()
            self._shared.failures += 1
            blamed.fail(str(error), now := time.monotonic())
            if isinstance(error, Outage) and error.retry_after:
                self._shared.quiet_until = now + error.retry_after
            return False
        own.succeed()
        return True

    def _backlog(self, source: str, after: int | None = None) -> _Backlog | None:
        """From one snapshot, since a reload changes columns and begins a run."""
        with self._reader.db as db:
            db.execute("BEGIN")
            if not (feed := next((each for each in self._feeds() if each.source == source), None)):
                return None
            is_reserved = after is None and feed.sending > feed.done
            if not (first := feed.sending if is_reserved else first_seq_after(db, feed.log, after or feed.done)):
                return None
            run = run_of(db, first)
            as_written = feed._replace(columns=run.as_written(feed.log, feed.columns))
            return _Backlog(as_written, run, first, newest_seq(db, feed.log))

    def _due_parcel(self, source: str) -> Sending | None:
        if (backlog := self._backlog(source)) and (span := self._due_span(backlog)):
            return partial(self._send, backlog.feed, span)
        return None

    def _due_span(self, backlog: _Backlog) -> Span | None:
        (feed, run, first, newest), db, order, now = backlog, self._reader.db, self._order, time.monotonic()
        if size_set_aside(db, feed.drain, feed.source) >= order.set_aside_size:
            raise Outage("its rows that were set aside fill limits.set_aside_size; retry or discard them")
        span = Span(feed.source, run.origin, after := max(feed.done, run.after), after)
        if feed.sending > feed.done:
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
        try:
            self._send_whole(feed, span, _MOST_UNFIT_ROWS)
        except Flood as flood:
            self._destination.close()
            self._destination.connect()
            self._send_whole(feed, span._replace(until=flood.until), INT_MAX)

    def _send_whole(self, feed: Feed, span: Span, most_unfit: int) -> None:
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
            for page in self._reader.pages(feed, span._replace(until=end), order.gateway, unfit, most_unfit):
                rows += len(page[0])
                yield page
            is_read = True

        columns = sent_columns(feed)
        parcel = Parcel(span._replace(until=until), columns, pages, partial(self._rows_after, feed.source, end))
        refused = [] if is_upstream else self._destination.send(parcel)
        if not is_read:
            for _ in pages():
                pass
        set_aside = [packed(columns, each) for each in unfit + refused]
        self._store(replace(progress, done=end, delivered=rows - len(refused), set_aside=set_aside))
        self._gatherings.pop(feed.source, None)

    def _rows_after(self, source: str, after: int) -> Parcel | None:
        if not (later := self._backlog(source, after)):
            return None
        span = Span(source, later.run.origin, later.first - 1, min(later.newest, later.run.until))
        pages = partial(self._reader.pages, later.feed, span, self._order.gateway, [])
        return Parcel(span, sent_columns(later.feed), pages)

    def _due_retries(self, source: str) -> Sending | None:
        query = "SELECT id, row FROM _set_aside WHERE drain = ? AND source = ? AND is_due = 1 ORDER BY id LIMIT 16"
        retries = self._reader.db.execute(query, (self._order.name, source)).fetchall()
        return partial(self._send_again, source, retries) if retries else None

    def _send_again(self, source: str, retries: list[tuple[int, bytes]]) -> None:
        place = self._order.config.place
        for number, row in retries:
            columns, values = unpacked(row)
            refusals: list[Refusal] = []
            page = conformed(columns, [[value] for value in values], refusals)
            if not refusals:
                origin, seq = values[0].partition("-")[0], values[list(columns).index("_seq")]
                span = Span(source, origin, seq - 1, seq)
                refusals = self._destination.send(Parcel(span, columns, [page].__iter__))
            set_aside = [packed(columns, each) for each in refusals]
            progress = Progress(self._is_urgent, source, place, set_aside=set_aside, retried=[number])
            self._store(replace(progress, delivered=1 - len(refusals)))
