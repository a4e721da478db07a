"""Starting everything that the configuration asks for, and stopping it in order."""

import asyncio
import errno
import gc
import logging
import os
import signal
import socket
import sqlite3
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from typing import Any

from msgspec.structs import replace

from gateway import __version__
from gateway.access.audit import Entry
from gateway.api.console import ConsoleRoutes
from gateway.api.drains import DrainRoutes
from gateway.api.live import LiveRoutes
from gateway.api.models import ModelRoutes
from gateway.api.operations import OperationRoutes
from gateway.api.peers import PeerRoutes
from gateway.api.requests import Requests
from gateway.api.route import Routes
from gateway.api.rules import RuleRoutes
from gateway.api.server import HttpServer
from gateway.api.site import SiteRoutes
from gateway.config.load import load_settings
from gateway.core.engine import Engine
from gateway.core.port import Port
from gateway.core.site import Site
from gateway.core.steps.alarm import DISK_ALARM, DRAIN_ALARM, DRIFT_ALARM, MODEL_ALARM, PEER_ALARM, SOURCE_ALARM
from gateway.daemon.contact import Contact, announce, contact_file, reachable, token, url
from gateway.daemon.runner import Runner, Unavailable
from gateway.drains.service import Drains
from gateway.errors import ConfigError, GatewayError, located
from gateway.files.tables import load_initial_tables
from gateway.lifecycle.models import Models
from gateway.live.hub import Hub
from gateway.live.mirror import Mirrors
from gateway.mqtt.broker import Broker
from gateway.mqtt.listener import Listener
from gateway.operations import disk
from gateway.operations.alarms import Acknowledgements
from gateway.operations.health import HealthAlarm
from gateway.operations.holding import Holding
from gateway.operations.reload import check_reloadable, successor
from gateway.operations.retries import Retries
from gateway.peers.operations import PeerOperations, open_peering
from gateway.rules.book import RuleBook
from gateway.rules.keeping import Rules
from gateway.sources.catalog import make_source
from gateway.store.database import explained, inspecting
from gateway.tls import Certificate, http_certificate

log = logging.getLogger(__name__)

_STREAM_COUNTS = ("rows", "from_peers", "repeats", "ignored", "clock_unset", "rebirths", "rejects", "rejects_dropped")


class Service:
    def __init__(self, site: Site, db: sqlite3.Connection) -> None:
        self._settings, self._started = site.settings, time.monotonic()
        site = (book := RuleBook.load(site)).site
        peering = open_peering(site, db)
        self._runner = runner = Runner(
            Engine(site, db, time.monotonic, replicate=peering.replicate if peering else None)
        )
        self._peers = PeerOperations(runner, peering, self._rebuild_engine, self._fail)
        self._rules = Rules(runner, book, self._change_alarms)
        load_initial_tables(site, db)
        self._holding = Holding(runner)
        self._reloads: set[asyncio.Task[None]] = set()
        self._requests = Requests(runner.wake, lambda: runner.no_room)
        self._disk, self._drains = disk.DiskWatch(runner), Drains(runner)
        runner.check_room = self._disk.check_room
        self._listener = Listener(Broker(site, db, runner.age, runner.wake)) if site.settings.mqtt.enabled else None
        self._sources = [make_source(name, site, db, runner.age, runner.wake) for name in site.settings.sources]
        retained = self._listener.broker.retained if self._listener else {}
        self._live = Hub(runner, self.status, Mirrors(retained))
        self._models = Models(runner, self._fail)
        self._contact = Contact(
            os.getpid(), reachable(site.settings.http.host), 0, reachable(site.settings.mqtt.host), None
        )

    async def run(self, on_ready: Callable[[Runner, str], None]) -> None:
        settings, contact = self._settings, self._contact
        for stop_signal in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(stop_signal, self._runner.stop)
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, self._hung_up)
        runner, holding = self._runner, self._holding
        retries, acknowledgements = Retries(runner, holding), Acknowledgements(runner)
        routes = OperationRoutes(runner, holding, retries, acknowledgements, self._reload_when_settled)
        ports: list[Port] = [*self._sources, self._requests, self._drains]
        async with AsyncExitStack() as stack:
            live = LiveRoutes(self._live)
            more_routes = ModelRoutes(self._models), PeerRoutes(self._peers), DrainRoutes(self._drains), live
            all_routes: list[Routes] = [routes, *more_routes]
            all_routes += [SiteRoutes(runner, self._own_name), RuleRoutes(self._rules)]
            all_routes.append(ConsoleRoutes())
            http = HttpServer(runner, token(settings, create=True), self._requests, all_routes, self.status)
            self._http = http
            self._peers.start()
            stack.push_async_callback(self._peers.stop)
            stack.push_async_callback(self._models.stop)
            stack.callback(self._live.close)
            stack.push_async_exit(lambda _, error, __: http.stop(error or self._failure))
            stack.callback(live.close)
            stack.callback(self._requests.close)
            contact.http_port = await _bound("http", settings.http.host, settings.http.port, http.start())
            contact.http_certificate = http.listener.certificate.sha256 if http.listener.certificate else None
            if listener := self._listener:
                contact.mqtt_port = await _bound("mqtt", settings.mqtt.host, settings.mqtt.port, listener.start())
                stack.push_async_callback(listener.stop)
                ports.insert(0, listener.broker)
            for source in self._sources:
                task = asyncio.create_task(source.run())
                stack.callback(task.cancel)
                task.add_done_callback(self._source_ended)
            self._drains.reconfigure(settings)
            stack.push_async_callback(self._drains.stop)
            _freeze_what_lasts()
            announce(settings, contact)
            stack.callback(contact_file(settings).unlink, missing_ok=True)
            gc.set_threshold(20_000, 10, 10)
            log.info("ready: %s", addresses := ", ".join(self._addresses().values()))
            on_ready(runner, addresses)
            writers: list[Port] = [holding, retries, acknowledgements, self._models, *self._health_alarms()]
            await runner.run([*writers, self._live, *ports])
        if self._failure:
            raise self._failure
        log.info("stopped")

    _failure: BaseException | None = None

    def _hung_up(self) -> None:
        async def reload() -> None:
            failure: Exception | None = None
            try:
                await self._reload_when_settled()
            except GatewayError as error:  # it is in the log already
                failure = error
            except Unavailable as error:
                log.error("not reloaded: %s", failure := error)
            await self._http.trail.record(Entry.of("reload", failure, signal="SIGHUP"))

        self._reloads.add(task := asyncio.create_task(reload()))
        task.add_done_callback(self._reloads.discard)

    def _health_alarms(self) -> list[HealthAlarm]:
        db, sources, models = self._runner.engine.db, self._sources, self._models
        return [
            HealthAlarm(
                SOURCE_ALARM,
                db,
                lambda: {key: trouble for source in sources for key, trouble in source.health.items()},
                lambda: [key for source in sources for key in source.alarm_keys],
            ),
            HealthAlarm(MODEL_ALARM, db, models.troubles, lambda: models.supervisors),
            HealthAlarm(DRIFT_ALARM, db, models.drifts, lambda: models.supervisors),
            HealthAlarm(PEER_ALARM, db, self._peers.health, self._peers.names),
            HealthAlarm(DRAIN_ALARM, db, self._drains.health, self._drains.names),
            HealthAlarm(DISK_ALARM, db, self._disk.health, lambda: disk.KEYS, critical=[disk.FULL]),
        ]

    async def _reload_when_settled(self) -> None:
        async with self._models.changing:
            await self._runner.between_batches(self._reload)

    def _reload(self) -> None:
        """Call it between batches."""
        runner, file = self._runner, self._settings.file
        try:
            with located(file=str(file)), explained(self._settings.database):
                site = (book := RuleBook.load(self._next_site())).site
                certificate = http_certificate(site.settings.http)
                runner.engine = successor(runner.engine, site, runner.age(), self._peers.replicate)
        except GatewayError as error:
            log.error("not reloaded, and the old configuration goes on: %s", error)
            raise
        self._settings = site.settings
        self._renew(certificate)
        self._holding.hold_streams()
        self._models.reconfigure(site)
        self._drains.reconfigure(site.settings)
        self._rules.adopt(book)
        self._route(site)
        # The old engine was frozen at the start, and would never be freed.
        gc.unfreeze()
        _freeze_what_lasts()
        log.info("reloaded %s", file)
        try:
            load_initial_tables(site, runner.engine.db)
        except GatewayError as error:
            log.error("a table's `load` failed: %s", error)
            raise GatewayError(f"the new configuration is in effect, but a table's `load` failed: {error}") from None

    def _renew(self, certificate: Certificate | None) -> None:
        """Commands pin the certificate that was announced, so that comes first."""
        if certificate and certificate.sha256 != self._contact.http_certificate:
            contact = replace(self._contact, http_certificate=certificate.sha256)
            try:
                announce(self._settings, contact)
            except OSError as error:
                log.error("the old certificate goes on: cannot write to data_dir: %s", error.strerror)
            else:
                self._contact, self._http.listener.certificate = contact, certificate

    def _rebuild_engine(self) -> None:
        """Call it between batches, once the gateway has entered a site."""
        runner = self._runner
        runner.engine = successor(runner.engine, runner.engine.site, runner.age(), self._peers.replicate)
        self._holding.hold_streams()

    def _change_alarms(self, site: Site) -> None:
        """Call it between batches. If it fails, nothing has changed."""
        runner = self._runner
        if replicate := self._peers.replicate:
            runner.engine = successor(runner.engine, site, runner.age(), replicate)
            self._holding.hold_streams()
            gc.unfreeze()
            _freeze_what_lasts()
        else:
            runner.engine.change_alarms(site, runner.age())
        self._route(site)

    def _route(self, site: Site) -> None:
        if self._listener:
            self._listener.reconfigure(site)
        for source in self._sources:
            source.reconfigure(site)

    def _next_site(self) -> Site:
        settings = load_settings(self._settings.file)
        check_reloadable(self._settings, settings)
        for name in self._settings.streams.keys() - settings.streams.keys():
            if held := self._holding.status(name)["held"]:
                cause = f"it is gone, but has {held:,} held events"
                raise ConfigError(cause, "Resume it or skip them first.", f"streams.{name}")
        return Site(settings)

    def _source_ended(self, task: "asyncio.Task[None]") -> None:
        """A source never ends by itself. Running on without it would be running deaf."""
        if not task.cancelled():
            self._fail(task.exception())

    def _fail(self, failure: BaseException | None) -> None:
        self._failure = failure
        self._runner.stop()

    def _own_name(self) -> str:
        return next(iter(self._peers.names()), None) or socket.gethostname()

    def _addresses(self) -> dict[str, str]:
        settings, contact = self._settings, self._contact
        addresses = {"http": url("https" if settings.http.tls else "http", settings.http.host, contact.http_port)}
        if contact.mqtt_port:
            addresses["mqtt"] = url("mqtts" if settings.mqtt.tls else "mqtt", settings.mqtt.host, contact.mqtt_port)
        return addresses

    def status(self) -> dict[str, Any]:
        """Counts are since the start."""
        engine, database, addresses = self._runner.engine, self._settings.database, self._addresses()
        files = {"database_bytes": database, "wal_bytes": database.with_name(database.name + "-wal")}

        def counts(owner: str, *names: str) -> dict[str, int]:
            return {name: engine.counts[owner, name] for name in names}

        # Not on the writer's connection, which may be in the middle of a commit.
        with inspecting(database) as db:
            open_alarms = db and db.execute("SELECT count(*) FROM alarms WHERE cleared_at IS NULL").fetchone()[0]
            drains = self._drains.status(db) if db else {}
        listener, timings, now = self._listener, self._runner.timings, time.monotonic()
        return {
            "version": __version__,
            "pid": os.getpid(),
            "uptime_seconds": round(now - self._started),
            "monotonic_seconds": round(now - self._started, 4),
            "stalled": self._runner.why_unacknowledged,
            "seq": engine.last_seq,
            "commits": self._runner.commits,
            "latency": timings.recent_latency(now),
            **{name: file.stat().st_size if file.exists() else 0 for name, file in files.items()},
            "disk": self._disk.status(),
            "http": {"url": addresses["http"]} | self._http.counts(),
            "mqtt": listener
            and {"url": addresses.get("mqtt"), "connections": len(listener.connections)} | listener.broker.status(),
            "sources": {source.name: source.status() for source in self._sources},
            "streams": {
                name: counts(name, *_STREAM_COUNTS) | self._holding.status(name) for name in engine.site.streams
            },
            "pipelines": {
                name: counts(name, "rows", "unscored", "refused", "late", "alarms", "unsent", "unwatched", "rejects")
                | timings.of_pipeline(name, now)
                for name in engine.site.pipelines
            },
            "models": {name: _briefly(each.status()) for name, each in self._models.supervisors.items()},
            "peers": self._peers.status(),
            "drains": drains,
            "live": self._live.counts(),
            "open_alarms": open_alarms,
            "rules": {"from_console": len(self._rules.book.plans), "set_aside": len(self._rules.book.problems)},
            "windows": {
                "keys": sum(len(window.resident) for window in engine.windows),
                "memory_bytes": sum(window.memory for window in engine.windows),
                "loads": sum(window.loads for window in engine.windows),
            },
        }


def _briefly(model: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in model.items() if key not in ("kept", "history")}


def _freeze_what_lasts() -> None:
    """Sparing the collector from walking what exists now removes a pause of tens of milliseconds."""
    gc.collect()
    gc.freeze()


async def _bound(section: str, host: str, port: int, starting: Awaitable[int]) -> int:
    try:
        return await starting
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else str(error)
        fix = f"Check {section}.host and {section}.port."
        if error.errno == errno.EADDRINUSE:
            fix = f"Stop the program that has it, or set {section}.port (or GATEWAY_{section.upper()}__PORT)."
            fix += ' To read from a broker that is already there, add a kind = "mqtt" source.' * (section == "mqtt")
        # An address may yet come up, so only then is it worth a service manager's while to try again.
        if error.errno in (errno.EADDRINUSE, errno.EACCES):
            raise ConfigError(f"cannot listen on {host}:{port}: {cause}", fix) from None
        raise GatewayError(f"cannot listen on {host}:{port}: {cause}\n  {fix}") from None
