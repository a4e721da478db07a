"""One batch of events, one transaction. Results are those of taking the events one at a time."""

import sqlite3
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress

from gateway.core.answers import HELD, Answer, Answers
from gateway.core.assembly import arrivals, assemble, with_other_alarms
from gateway.core.attempts import Attempts, Frames
from gateway.core.catching_up import catch_up
from gateway.core.crashes import Crashes
from gateway.core.feeds import Feeds
from gateway.core.following import Following
from gateway.core.frame import Frame
from gateway.core.ids import Ids, ids_table
from gateway.core.intake import Intake
from gateway.core.log import Effects, Event, Instant
from gateway.core.meta import read_meta, write_meta
from gateway.core.queues import open_queues
from gateway.core.replication import Again, Parts, Replicate
from gateway.core.retention import Rejects, Retention
from gateway.core.schedule import Schedule
from gateway.core.schema import apply_schema
from gateway.core.shedding import Excess, Shedding
from gateway.core.site import Site
from gateway.core.steps.alarm import Alarm, retire_other_alarms
from gateway.core.steps.machines import Group, Pattern
from gateway.core.steps.publish import Publish
from gateway.core.steps.python import PythonProcedure
from gateway.core.steps.rollup import RollUp
from gateway.core.steps.select import Select
from gateway.core.steps.step import Step, TimedStep
from gateway.core.steps.watch import Watch
from gateway.core.stopwatch import Stopwatch
from gateway.core.usersql import Overtime, UserSql
from gateway.core.windows.registry import Windows
from gateway.core.windows.rollups import drop_other_roll_ups
from gateway.core.windows.state import Window, WindowLimits
from gateway.errors import EventError
from gateway.times import SECOND

# An idle gateway writes its age down this often, and otherwise leaves the disk alone.
_AGE_SAVED_EVERY = 600 * SECOND
_TIME_OUTS_PER_BATCH = 500


class Engine:
    """Call `begin` and `finish`, commit on the connection, then `committed`; or `roll_back` if either fails.

    While `has_chores` is set, it has more to do even if no event comes.
    """

    def __init__(
        self,
        site: Site,
        db: sqlite3.Connection,
        monotonic: Callable[[], float],
        event_by_event: bool = False,
        replicate: Replicate | None = None,
    ) -> None:
        self.site, self.db = site, db
        self.counts: Counter[tuple[str, str]] = Counter()
        self.has_chores = self._has_time_outs_left = False
        # Streams whose events are left in `Effects.held`, and whose timers stand still. See `hold`.
        self.holding: dict[str, int] = {}
        # Off for files, in which a key is never idle, and all rows are kept.
        self.is_live = True
        # Set while the disk's budget wants rows to go early.
        self.excess: Excess | None = None
        self._full_since = self.last_seq = 0
        self._feeds = Feeds(site, db)
        limits = site.settings.limits
        self._sql = UserSql(db, monotonic, limits.statement_time / SECOND)
        self._ids = {name: Ids(db, stream) for name, stream in site.streams.items() if stream.config.id}
        marked_age = db.execute("SELECT max(age) FROM _marks").fetchone()[0]
        self.saved_age: int = max(read_meta(db, "age") or 0, marked_age or 0)
        steps = list(assemble(site, self._sql, crashes := Crashes(db)))
        self._timed = [step for step in steps if isinstance(step, TimedStep)]
        self._alarms = [step for step in steps if isinstance(step, Alarm)]
        self._watches = [step for step in steps if isinstance(step, Watch)]
        self._sql.tracks_events = bool(self._watches)
        publishers, brokers = [step for step in steps if isinstance(step, Publish)], site.settings.brokers
        self._answers = {
            stream: [Answers(db, pipeline, publishers, brokers) for pipeline in site.downstream(stream)]
            for stream in site.streams
        }
        # A repeat changes nothing, so those that follow changes publish nothing for it.
        self._all_answers = {
            stream: [Answers(db, pipeline, [], brokers) for pipeline in site.set_off_by(stream)]
            for stream in site.streams
        }
        self._replication = replicate and replicate(
            Parts(site, self._sql, self._ids, Following(site, self._sql, steps, self._ids), self._alarms, self._answers)
        )
        self._open(steps, crashes)

        self._intake = Intake(site, db)
        self._retention = Retention(db, self._keeps(), self._feeds.change_logs)
        self.rejects = Rejects(db, limits.rejects_size, limits.event_size)
        self._taken_seq = self.last_seq
        self.stopwatch = Stopwatch(monotonic)
        self._schedule = Schedule(steps, event_by_event, self.stopwatch)
        self._steps, self._crashes = steps, crashes

    def change_alarms(self, site: Site, age: int) -> None:
        """Go over to a site that differs only in its alarms, between transactions. With peers, make a new engine."""
        assert not self._replication
        with self.db:
            self.db.execute("BEGIN IMMEDIATE")
            retire_other_alarms(self.db, site.alarms)
            steps = list(with_other_alarms(self._steps, assemble(site, self._sql, self._crashes), age))
        self.site, self._steps, self._schedule = site, steps, Schedule(steps, watch=self.stopwatch)
        self._timed = [step for step in steps if isinstance(step, TimedStep)]
        self._alarms = [step for step in steps if isinstance(step, Alarm)]

    def take_connection(self) -> None:
        """Needed only if another engine was made on the same connection meanwhile, and given up."""
        self._sql.install()
        self._feeds.install()
        if self._replication:
            self._replication.rolled_back()
            self._replication.install()

    def hold(self, stream: str, is_held: bool, age: int) -> None:
        """Call it between transactions."""
        if is_held:
            self.holding.setdefault(stream, age)
        elif (since := self.holding.pop(stream, None)) is not None:
            for step in self._timed:
                if stream in self._streams_of(step):
                    step.postpone(age - since)

    def process(self, events: Sequence[Event], now: Instant, tick: bool = False, is_end: bool = False) -> Effects:
        """A whole transaction, for callers that have nothing to add to it."""
        try:
            effects = self.begin(events, now, tick, is_end)
            self.finish(effects)
            self.db.execute("COMMIT")
        except BaseException:
            self.roll_back()
            raise
        self.committed(effects)
        return effects

    def begin(self, messages: Sequence[Event], now: Instant, tick: bool = False, is_end: bool = False) -> Effects:
        """Open a transaction and run the messages' events in it. They are numbered from `effects.first_seq`.

        `is_end` closes what is open. Repeat it, with no events, while there are chores.
        """
        self._stop_timers_while_full(now)
        return self._begin(messages, tick, lambda: Effects(now, (), 0, is_end, closes_windows=self.is_live or is_end))

    def begin_aside(self, now: Instant) -> Effects:
        """Open a transaction that only serves peers, while a batch waits for them."""
        return self._begin((), False, lambda: Effects(now, is_aside=True))

    def finish(self, effects: Effects) -> None:
        """The last thing before the commit."""
        if self._replication:
            self._replication.finish(effects)

    def answer(self, places: range, effects: Effects) -> Answer | str:
        """For the messages at these places of the open transaction: their rows by pipeline, HELD, or their fault.

        A repeat gets the rows of its first arrival.
        """
        seqs = effects.seqs(places)
        if faults := [effects.rejects[seq] for seq in seqs if seq in effects.rejects]:
            share = f"{len(faults):,} of its {len(seqs):,} events were rejected: " * (len(seqs) > len(places))
            return share + faults[0]
        if effects.held and not effects.held.isdisjoint(seqs):
            return HELD
        answer: Answer = {}
        for seq in seqs:
            for answers in self._all_answers[effects.events[seq - effects.first_seq][0].stream]:
                answer.setdefault(answers.pipeline.name, []).extend(answers.rows(effects.repeats.get(seq, seq)))
        return answer

    def save_age(self, age: int) -> None:
        write_meta(self.db, "age", age)
        self.saved_age = age

    def committed(self, effects: Effects) -> None:
        self.last_seq = self._taken_seq
        for what, count in effects.counts.items():
            self.counts[what] += count
        self.rejects.committed()
        self._intake.committed()
        for window in self.windows:
            window.committed()
        for alarm in self._alarms:
            alarm.committed()
        if self._replication:
            self._replication.committed()

    def roll_back(self) -> None:
        if self.db.in_transaction:
            self.db.execute("ROLLBACK")
        self.rejects.rolled_back()
        self._intake.rolled_back()
        self._undo(self.last_seq + 1)
        if self._replication:
            self._replication.rolled_back()

    def _begin(self, messages: Sequence[Event], tick: bool, no_effects: Callable[[], Effects]) -> Effects:
        attempts = Attempts(self.db, self._undo, self._sql.seconds)
        self._feeds.last_event = self.last_seq
        while True:
            effects = no_effects()
            now, effects.first_seq, self._sql.wall = effects.now, self.last_seq + 1, effects.now.wall
            self.db.execute("BEGIN IMMEDIATE")
            try:
                if self._replication:
                    self._replication.begin(attempts, effects)
                if self._watches and (now.has_room or messages):
                    catch_up(self._watches, self._sql, self._schedule.run, attempts, effects)
                self._taken_seq = effects.first_seq - 1
                if messages:
                    self._decide(attempts, messages, effects)
                if self._timed and not effects.is_aside and (tick or effects.is_end or self._has_time_outs_left):
                    self._time_out(attempts, effects)
                break
            except (Overtime, Again):
                self.roll_back()
        rows = effects.first_seq - 1 - self.last_seq + len(effects.events)
        if effects.rejects or effects.set_aside:
            self.rejects.record(effects)
        if tick and self.is_live:
            self._tick(now.age)
        has_time_outs = self._taken_seq > self.last_seq + rows
        if has_time_outs:
            self.save_age(now.age)  # or a crash would set the age back, and timers would wait for it to catch up
        # The streams' last rows tell a restart where the numbering stands, unless those rows go or never came.
        has_gaps = effects.repeats or effects.rejects or effects.held or has_time_outs or rows > len(effects.events)
        is_deleting = self._tidy(rows, bool(has_gaps), effects)
        has_forgotten = tick and now.has_room and any(watch.has_changes for watch in self._watches)
        self.has_chores = is_deleting or self._has_time_outs_left or has_forgotten
        return effects

    def _tidy(self, rows: int, has_gaps: bool, effects: Effects) -> bool:
        """Save windows, and delete what may go. Says whether more is due."""
        retention, last = self._retention, self.last_seq
        shedding = self.excess and Shedding(self.db, retention.tables, self.excess, last, rows)
        going = retention.expired
        if shedding:
            going = going | {t: max(each, shedding.warning, going.get(t, 0)) for t, each in shedding.horizons.items()}
        if has_gaps or going:
            write_meta(self.db, "seq", self._taken_seq)
        needed_after = self._windows.save(self._taken_seq, effects.now.age, rows, going)
        if going:
            # This transaction's rows have yet to be read for answers and peers, even if `keep` is 0.
            wanted = self._replication.needed_after(going.keys()) if self._replication else {}
            of_events = going.keys() - self._feeds.change_logs
            needed_after = {t: min(needed_after.get(t, last), wanted.get(t, last), last) for t in of_events}
        if shedding:
            shedding.delete(needed_after, effects)
            for table in shedding.horizons:
                retention.note_pruned(table)
        return retention.prune(rows, needed_after) or bool(shedding and shedding.has_rows_to_delete)

    def _open(self, steps: Sequence[Step], crashes: Crashes) -> None:
        """Bring the database in line with the site, and memory with the database: all or nothing."""
        site, memory = self.site, self.site.settings.limits.window_memory
        limits = {name: WindowLimits(memory, each.keep, each.forget) for name, each in site.pipelines.items()}
        self._windows = Windows(self.db, limits, self.saved_age)
        procedures = [each.procedure for each in site.pipelines.values() if isinstance(each.procedure, PythonProcedure)]
        with apply_schema(self.db, site, self._ids):
            self.last_seq = self._feeds.begin_run()
            self._feeds.open()
            retire_other_alarms(self.db, site.alarms)
            open_queues(self.db, site.watches)
            drop_other_roll_ups(self.db, [name for name, each in site.pipelines.items() if each.is_roll_up])
            for step in steps:
                if isinstance(step, Select | Group | Pattern):
                    step.open(self._windows)
                elif isinstance(step, Alarm):
                    step.open(self.saved_age)
                elif isinstance(step, RollUp):
                    step.open()
            self._windows.drop_others()
            if procedures:
                crashes.open(" ".join(procedure.digest for procedure in procedures))
            if self._replication:
                self._replication.open()
        if self._replication:
            self._replication.committed()
        self.windows: list[Window] = list(self._windows)

    def _undo(self, seq: int) -> None:
        for window in self.windows:
            window.undo(seq)
        for alarm in self._alarms:
            alarm.undo(seq)

    def _decide(self, attempts: Attempts, messages: Sequence[Event], effects: Effects) -> None:
        for frames in self._intake.take(messages, effects, self.holding.keys(), self.is_live):
            first, self._taken_seq = self._taken_seq + 1, effects.first_seq - 1 + len(effects.events)
            attempts.run(self._attempt, frames, first, self._taken_seq + 1, effects)

    def _stop_timers_while_full(self, now: Instant) -> None:
        """A device that is held back is not silent."""
        if not now.has_room:
            self._full_since = self._full_since or now.age
        elif self._full_since:
            for step in self._timed:
                step.postpone(now.age - self._full_since)
            self._full_since = 0

    def _time_out(self, attempts: Attempts, effects: Effects) -> None:
        self._has_time_outs_left = False
        for step in self._timed if effects.now.has_room else ():
            if self.holding.keys() & self._streams_of(step) or not (due := step.due(effects)):
                continue
            keys, first = due[:_TIME_OUTS_PER_BATCH], self._taken_seq + 1
            self._taken_seq += len(keys)
            frame = Frame({"_seq": list(range(first, self._taken_seq + 1)), "key": keys})
            attempts.run(self._schedule.run, {step.time_outs: frame}, first, self._taken_seq + 1, effects)
            for seq in effects.rejects.keys() & frame.values("_seq"):
                effects.set_aside[seq] = (step.owner, effects.rejects.pop(seq), b"")
            # At the end, a step must have all that those before it were holding before it closes too.
            self._has_time_outs_left |= effects.is_end or len(due) > len(keys)
            if effects.is_end:
                return

    def _streams_of(self, step: Step) -> set[str]:
        return {stream.name for stream in self.site.pipelines[step.owner].streams}

    def _attempt(self, frames: Frames, effects: Effects) -> None:
        flow, repeats = {}, []
        for stream, frame in frames.items():
            if stream in self._ids:
                new, clashes = self._ids[stream].admit(frame, effects)
                effects.rejects |= clashes
                if len(new) < len(frame):
                    repeats += [(stream, seq) for seq in frame.values("_seq") if seq in effects.repeats]
                frame = new
            if len(frame):
                flow[arrivals(stream)] = frame
        self._schedule.run(flow, effects)
        for stream, seq in repeats:
            for answers in self._answers[stream]:
                # A row from before the topic was changed may lack a value for it.
                with suppress(EventError):
                    answers.publish_again(effects.repeats[seq], seq, effects)

    def _tick(self, age: int) -> None:
        self._retention.tick(age, self._taken_seq, self._feeds.drained())
        if age - self.saved_age >= _AGE_SAVED_EVERY:
            self.save_age(age)
        self._windows.sweep(age)
        newest_to_go, limit = "(SELECT max(rowid) FROM alarms) - ?", self.site.settings.limits.alarms
        self.db.execute(f"DELETE FROM alarms WHERE rowid <= {newest_to_go} AND cleared_at NOT NULL", (limit,))

    def _keeps(self) -> dict[str, int]:
        keeps = {name: stream.config.keep for name, stream in self.site.streams.items()}
        for name in self._ids:
            remember = self.site.streams[name].config.remember
            keeps[ids_table(name)] = keeps[name] if remember is None else remember
        keeps |= {pipeline.log.table: pipeline.keep for pipeline in self.site.pipelines.values()}
        keeps |= {w.log: self.site.pipelines[w.pipeline].keep for w in self.site.watches if not w.is_roll_up}
        return keeps | dict.fromkeys(["_late", "_winners", "_mesh_spans"], max(keeps.values())) if keeps else keeps
