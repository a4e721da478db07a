"""The engine's side of drains: their cursors and change logs, kept in line with the configuration."""

import sqlite3

from gateway.core.changes import IS_MERGED, ONLY_FOR, ChangeLog, change_logs
from gateway.core.drained import FeedPlan
from gateway.core.meta import read_meta
from gateway.core.schema import read_catalog
from gateway.core.site import Site
from gateway.core.tables import ALARMS, BUILT_IN, PEER_COLUMN
from gateway.sql.kinds import lookup
from gateway.store.feeds import Feed, first_seq_after, newest_seq, read_feeds, write_feed
from gateway.store.runs import begin_run
from gateway.values import Columns, quoted

# The key of `_meta` that `gateway restore` sets. Upstream may then know of changes that never happened here.
_RESTORED = "restored"


class Feeds:
    def __init__(self, site: Site, db: sqlite3.Connection) -> None:
        self._site, self._db = site, db
        self.change_logs = {plan.log for plan in site.feeds if plan.is_of_changes}
        self._last_change = self.last_event = 0

    def install(self) -> None:
        self._db.create_function("_next_change", 0, self._next_change)
        self._db.create_function("_last_event", 0, lambda: self.last_event)

    def begin_run(self) -> int:
        """Gives the highest number that any row has had."""
        db, catalog = self._db, read_catalog(self._db)
        logs = [name for name, each in catalog.items() if each.kind != "table" and "_key" not in each.columns]
        logs += change_logs(db)
        cursors = "SELECT max(max(done, sending)), min(sending) FILTER (WHERE sending > done) FROM _drains"
        drained, on_its_way = db.execute(cursors).fetchone()
        highest = max([read_meta(db, "seq") or 0, drained or 0, *(newest_seq(db, log) for log in logs)])
        firsts = [on_its_way, *(first_seq_after(db, log, 0) for log in logs)]
        begin_run(db, highest, min(filter(None, firsts), default=highest))
        self._last_change = self.last_event = highest
        return highest

    def open(self) -> None:
        """Once the site's tables are as configured."""
        db, site, catalog = self._db, self._site, read_catalog(self._db)
        self.install()
        for table in change_logs(db):
            if not lookup(dict.fromkeys(self.change_logs), table):
                db.execute(f"DROP TABLE {quoted(table)}")
        logs: dict[str, ChangeLog] = {}
        for source in dict.fromkeys(plan.source for plan in site.feeds if plan.is_of_changes):
            logs[source] = ChangeLog(db, source, BUILT_IN.get(source) or site.catalog[source])
            with_peers = any(plan.takes_peers_rows for plan in site.feeds if plan.source == source)
            logs[source].open(site.merging.get(source), with_peers)
        stored = {(feed.drain, feed.source, feed.place, feed.log): feed for feed in read_feeds(db)}
        was_restored = db.execute("DELETE FROM _meta WHERE key = ?", (_RESTORED,)).rowcount
        db.execute("DELETE FROM _drains")
        for plan in site.feeds:
            log = logs.get(plan.source)
            columns = log.columns if log else catalog[lookup(catalog, plan.log) or ""].columns
            feed, old = _feed(plan, columns), stored.get((plan.drain, plan.source, plan.place, plan.log))
            if old:
                feed = old._replace(columns=feed.columns, ownership=feed.ownership, filter=feed.filter)
            elif log:
                # Earlier changes are there for other drains. This one begins with the present.
                feed = feed._replace(done=self._last_change)
            if needs_reset := log and old and was_restored and plan.source != ALARMS:
                logs[plan.source].add_reset(plan.drain)
            if log and (needs_reset or not old):
                log.add_present_rows(plan.drain)
            write_feed(db, feed)

    def drained(self) -> dict[str, int]:
        """For each log that drains read, the `_seq` up to which all of them have it."""
        if not self._site.feeds:
            return {}
        return dict(self._db.execute("SELECT log, min(done) FROM _drains GROUP BY log"))

    def _next_change(self) -> int:
        self._last_change += 1
        return self._last_change


def _feed(plan: FeedPlan, columns: Columns) -> Feed:
    conditions = []
    if plan.is_of_changes:
        conditions += [f"coalesce({ONLY_FOR} = '{plan.drain}', 1)", *[f"NOT {IS_MERGED}"] * (not plan.takes_peers_rows)]
    elif PEER_COLUMN in columns and not plan.takes_peers_rows:
        conditions.append(f"{PEER_COLUMN} IS NULL")
        columns = {name: kind for name, kind in columns.items() if name != PEER_COLUMN}
    sent = {name: kind for name, kind in columns.items() if not name.startswith("_for_")}
    wanted = plan.filter
    if wanted and plan.is_of_changes and plan.source != ALARMS:
        wanted = f"(CASE _op WHEN 'reset' THEN 1 ELSE {wanted} END)"
    return Feed(plan.drain, plan.source, plan.place, plan.log, sent, " AND ".join(conditions) or "1", wanted)
