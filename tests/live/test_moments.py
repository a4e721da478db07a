"""Moments that a daemon passes through too quickly to be caught in. Here the test takes the runner's place."""

import asyncio
from contextlib import asynccontextmanager, closing
from types import SimpleNamespace

import msgspec
import pytest

from gateway.live.hub import Hub
from gateway.live.mirror import Mirrors
from gateway.live.outlet import Outlet
from gateway.live.shapes import Shape
from gateway.live.view import View
from gateway.live.wanted import Wanted
from tests.core.bench import Bench
from tests.live.clients import Copy
from tests.live.conftest import SITE

TOTALS = '[pipelines.totals]\nsql = "SELECT count(*) AS events FROM t"'


class Scene:
    def __init__(self, bench):
        self.bench, self._arrived = bench, asyncio.Event()
        self.hub = Hub(SimpleNamespace(engine=bench.engine, wake=lambda: None, stalled=None), dict, Mirrors({}))
        self.outlet, self._copies = Outlet(self.hub), {}
        self.tasks = [asyncio.create_task(work) for work in self.outlet.works(self._receive)]

    def commit(self, *rows):
        """Until `release`, the rows can be read, and no subscriber has been told."""
        self.hub.collect([], None, False)
        if rows:
            self.bench.feed(*(dict(zip(("k", "n", "op", "note"), row, strict=False)) for row in rows))
        self.hub.write(self.bench.engine, None)

    def release(self):
        self.hub.release(None)

    def batch(self, *rows):
        self.commit(*rows), self.release()

    def subscribe(self, source, copy=None, **wanted):
        copy = self._copies[source] = copy or Copy()
        self.outlet.subscribe(source, Wanted(source=source, after=copy.cursor, **wanted))
        return copy

    async def until(self, condition):
        async with asyncio.timeout(20):
            while not condition():
                self._arrived.clear()
                await self._arrived.wait()

    async def _receive(self, _, text):
        message = msgspec.json.decode(text)
        self._copies[message["id"]].take(message | {"size": len(text)})
        self._arrived.set()


@pytest.fixture
def scene(tmp_path):
    @asynccontextmanager
    async def make(limits=""):
        with closing(Bench(tmp_path, f'data_dir = "."\n{limits}{SITE}{TOTALS}')) as bench:
            made = Scene(bench)
            with closing(made.hub), closing(made.outlet):
                yield made

    return make


def test_a_filtered_copy_that_resumes_between_a_commit_and_its_release_loses_the_row(scene):
    async def play():
        async with scene() as it:
            copy = it.subscribe("t", where="n > 0")
            it.batch((1, 1), (2, 1))
            await it.until(lambda: copy.is_ready)
            it.outlet.close()
            it.commit((1, 0))
            it.subscribe("t", copy, where="n > 0")
            await it.until(lambda: copy.count("ready") == 2)
            it.release(), it.batch((3, 1))
            await it.until(lambda: (3,) in copy.rows)
            assert copy.values("k") == [(2,), (3,)]

            it.batch(), it.batch((4, 1))
            await it.until(lambda: (4,) in copy.rows)
            it.batch((5, 1), (6, 0))
            await it.until(lambda: (5,) in copy.rows)
            assert copy.messages[-1]["deleted"] == []

    asyncio.run(play())


def test_alarms_and_single_keys_pass_a_table_that_waits_for_its_turn(scene):
    async def play():
        async with scene() as it:
            table, alarms, one = it.subscribe("t"), it.subscribe("alarms"), it.subscribe("totals", key=[])
            it.batch()
            await it.until(lambda: table.is_ready and alarms.is_ready and one.is_ready)
            async with it.hub.heavy_turns.take():
                it.batch((1, 1))
                await it.until(lambda: one.values("events") == [(1,)])
                it.batch((1, -1))
                await it.until(lambda: alarms.rows)
                assert not table.rows
            await it.until(lambda: table.values("n") == [(-1,)])

    asyncio.run(play())


@pytest.mark.parametrize("source", ["t", "apply"])
def test_rows_that_turn_out_large_still_come_in_small_messages(scene, source):
    async def play():
        async with scene() as it:
            copy = it.subscribe(source)
            it.batch(*((k, 0, None, "x" * 100_000 * (k >= 300)) for k in range(340)))
            await it.until(lambda: copy.is_ready)
            it.batch(*((k, 1, None, "x" * 100_000 * (k >= 300)) for k in range(340)))
            await it.until(lambda: copy.values("n") == [(1,)] * 340)
            assert max(each["size"] for each in copy.messages) < 300_000

    asyncio.run(play())


def test_a_latest_row_with_a_very_long_key_is_left_out_and_the_subscriber_is_told(scene):
    async def play():
        async with scene() as it:
            it.batch(*((1, n, None, note) for n, note in enumerate([None, "a" * 1_024, "é" * 513, "b"])))
            copy = it.subscribe("writes", by=["k", "note"])
            await it.until(lambda: copy.is_ready)
            assert (copy.values("n"), copy.messages[-1]["complete"]) == ([(0,), (1,), (3,)], False)

    asyncio.run(play())


def test_a_long_key_counts_as_several_of_the_changed_ones():
    view = View(Shape("t", {"k": "text"}, ("k",)), None, most_keys=5)
    for key in ["a", "b", "a", "c" * 800]:
        view.note([(key,)])
    assert (view.changed_since(0), view.floor) == ([("a",), ("c" * 800,)], 2)


@pytest.mark.parametrize("most", [1, 100])
def test_latest_rows_keep_to_live_keys(scene, most):
    async def play():
        async with scene(f"limits.live_keys = {most}\n") as it:
            it.batch(*((k, 0) for k in range(3_000)))
            copy = it.subscribe("writes")
            await it.until(lambda: copy.is_ready)
            assert 1 <= len(copy.rows) <= most
            assert copy.values("k") == [(k,) for k in range(3_000 - len(copy.rows), 3_000)]

    asyncio.run(play())
