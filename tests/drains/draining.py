"""A real engine and a real drain to a folder, in one thread, with no daemon between them."""

import pyarrow.parquet

from gateway.drains.aside import listed
from gateway.drains.catalog import make_destination
from gateway.drains.destination import Setup
from gateway.drains.lane import Lane, Shared
from gateway.drains.orders import drain_orders
from gateway.drains.progress import store_progress
from gateway.store.feeds import read_feeds
from tests.core.bench import Bench


class Draining(Bench):
    def __init__(self, folder, config):
        self.lanes = {}
        # Called before each progress is stored.
        self.before_storing = lambda progress: None
        super().__init__(folder, config)

    def restart(self, config=None):
        super().restart(config and f'data_dir = "."\n{config}')
        for name, drain in self.site.settings.drains.items():
            self.lanes[name] = self.make_lane(name, drain.sources)

    def make_lane(self, name, sources, is_urgent=False):
        order = drain_orders(self.site.settings)[name]
        destination = make_destination(Setup(name, order.config, order.folder, order.gateway, lambda _: None))
        return Lane(order, sources, is_urgent, destination, self._storer(name), Shared())

    def close(self):
        while self.lanes:
            self.lanes.popitem()[1].close()
        super().close()

    def send_round(self, name="lake"):
        self.lanes[name].hurry()
        return self.lanes[name].send_round()

    def drain(self, name="lake"):
        while self.send_round(name):
            pass
        assert self.lanes[name].problem is None

    def upstream(self, source, *columns, name="lake"):
        rows = parquet_rows(self.folder / name / source)
        return [tuple(row.get(column) for column in columns) for row in rows] if columns else rows

    def counts(self, source, name="lake"):
        return next(feed for feed in read_feeds(self.db, name) if feed.source == source)

    def set_aside(self, name="lake"):
        return list(listed(self.db, name))

    def _storer(self, name):
        def store(progress):
            self.before_storing(progress)
            store_progress(self.db, name, progress, self.wall)

        return store


def parquet_rows(folder):
    rows = [row for file in folder.rglob("*.parquet") for row in pyarrow.parquet.ParquetFile(file).read().to_pylist()]
    return sorted(rows, key=lambda row: (row["_seq"], row.get("_n", 0)))


def lake(sources, more="", name="lake"):
    return f'\n[drains.{name}]\nfrom = {sources!r}\nurl = "file://{name}"\n{more}\n'
