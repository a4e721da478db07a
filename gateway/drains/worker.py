"""A drain's process. It reads the database by itself, so that no decision waits for its encoding or its network.

Its standard input is a socket to the daemon, which stores its progress. When that closes, it ends at once.
"""

import gc
import logging
import os
import pickle
import signal
import socket
import sqlite3
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from gateway.drains.catalog import make_destination
from gateway.drains.destination import Setup
from gateway.drains.lane import Lane, Shared
from gateway.drains.messages import EXPLAINED, LENGTH, Hurry, Order, Progress, Report, Stop, Stored, framed
from gateway.drains.pace import Pace
from gateway.drains.reader import Reader
from gateway.drains.tally import Tally
from gateway.errors import GatewayError
from gateway.store.feeds import read_feeds

_SECONDS_BETWEEN_LOOKS = {True: 0.1, False: 0.25}
_SECONDS_BETWEEN_REPORTS = 0.5


class Daemon:
    def __init__(self, connection: socket.socket) -> None:
        self._socket, self._incoming, self._sending = connection, connection.makefile("rb"), threading.Lock()

    def hear(self) -> Any:
        with suppress(OSError):
            if len(head := self._incoming.read(LENGTH.size)) == LENGTH.size:
                return pickle.loads(self._incoming.read(*LENGTH.unpack(head)))
        os._exit(0)

    def tell(self, message: Progress | Report) -> None:
        with self._sending:
            try:
                self._socket.sendall(framed(message))
            except OSError:
                os._exit(0)


class Worker:
    def __init__(self, daemon: Daemon, order: Order) -> None:
        self._daemon, self._order, self._shared = daemon, order, Shared()
        self._pace = Pace(order.config.bandwidth)
        self._stored = {is_urgent: threading.Semaphore(0) for is_urgent in (True, False)}
        self._alerts = {is_urgent: threading.Event() for is_urgent in (True, False)}
        self._has_tried = threading.Event()
        self._lanes: dict[bool, Lane] = {}
        config = order.config
        for is_urgent in (True, False):
            if sources := [each for each in config.sources if (each in config.first) == is_urgent]:
                spend = partial(self._pace.spend, is_urgent)
                destination = make_destination(Setup(order.name, config, order.folder, order.gateway, spend, is_urgent))
                lane = Lane(order, sources, is_urgent, destination, self._store, self._shared)
                lane.before, self._lanes[is_urgent] = self._lanes.get(True), lane

    def run(self) -> None:
        lanes = [_start(partial(self._drive, is_urgent)) for is_urgent in self._lanes]
        _start(self._listen)
        _start(self._report)
        for thread in lanes:
            thread.join()
        for lane in self._lanes.values():
            lane.close()

    def _drive(self, is_urgent: bool) -> None:
        while not self._shared.is_stopping:
            has_sent = self._lanes[is_urgent].send_round()
            if is_urgent == min(self._lanes):
                self._has_tried.set()
            if not has_sent:
                self._alerts[is_urgent].wait(_SECONDS_BETWEEN_LOOKS[is_urgent])
                self._alerts[is_urgent].clear()

    def _store(self, progress: Progress) -> None:
        self._daemon.tell(progress)
        self._stored[progress.is_urgent].acquire()

    def _listen(self) -> None:
        while True:
            message = self._daemon.hear()
            if isinstance(message, Stored):
                self._stored[message.is_urgent].release()
                continue
            self._shared.is_stopping |= isinstance(message, Stop)
            for is_urgent, lane in self._lanes.items():
                if isinstance(message, Hurry):
                    lane.hurry()
                self._alerts[is_urgent].set()

    def _report(self) -> None:
        db = Reader(self._order.database).db
        tally, told, waiting, never = Tally(db), None, {}, threading.Event()
        while True:
            with suppress(sqlite3.Error):  # the lanes report it
                waiting = {feed.source: tally.waiting(feed) for feed in read_feeds(db, self._order.name)}
            has_tried = self._has_tried.is_set()
            problem = next(filter(None, (lane.problem for lane in self._lanes.values())), None)
            report = Report(waiting, problem, self._pace.bytes_sent, self._shared.failures, has_tried)
            if report != told:
                self._daemon.tell(told := report)
            never.wait(_SECONDS_BETWEEN_REPORTS)


def _start(work: Callable[[], None]) -> threading.Thread:
    def work_or_exit() -> None:
        try:
            work()
        except BaseException as error:  # noqa: BLE001 - a bug; the daemon starts another process
            # Without its message, which may quote a secret.
            print(*traceback.format_tb(error.__traceback__), type(error).__name__, sep="", file=sys.stderr, flush=True)
            os._exit(1)

    thread = threading.Thread(target=work_or_exit, daemon=True)
    thread.start()
    return thread


def main() -> None:
    # A service manager signals every process of the service. The daemon says when to stop.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")  # Arrow's own holds on to what it frees
    logging.disable()  # a library's log might quote a secret
    # Rows come and go by the million, and none is in a cycle.
    gc.set_threshold(100_000)
    connection = socket.socket(fileno=0)
    connection.setblocking(True)
    daemon = Daemon(connection)
    order = daemon.hear()
    try:
        worker = Worker(daemon, order)
    except (GatewayError, sqlite3.Error) as error:
        daemon.tell(Report(problem=str(error)))
        os._exit(EXPLAINED)
    worker.run()
    os._exit(0)


if __name__ == "__main__":
    main()
