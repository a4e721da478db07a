"""The port that MQTT clients connect to."""

import asyncio
import time

from gateway.core.site import Site
from gateway.crowd import Crowd
from gateway.mqtt.broker import Broker
from gateway.mqtt.connection import Connection
from gateway.mqtt.packets import Reason
from gateway.tls import server_context

_SECONDS_BETWEEN_CHECKS = 0.5
_BACKLOG = 1_024
_BYTES_BETWEEN_WEIGHINGS = 8 * 2**20


class Listener:
    def __init__(self, broker: Broker) -> None:
        self.broker = broker
        self.tls = server_context(broker.config.tls) if broker.config.tls else None
        self.connections: set[Connection] = set()
        # Those that have not logged in.
        self.strangers: Crowd[Connection] = Crowd()
        # So much waits in buffers that backlogs had better stay in their queues.
        self.is_congested = False
        self._has_skipped = False
        self._unweighed = 0

    async def start(self) -> int:
        """Gives the port."""
        config, loop = self.broker.config, asyncio.get_running_loop()
        self._server = await loop.create_server(lambda: Connection(self), config.host, config.port, backlog=_BACKLOG)
        self._check(time.monotonic())
        return int(self._server.sockets[0].getsockname()[1])

    def admits(self, connection: Connection, address: str) -> bool:
        if len(self.connections) >= self.broker.config.max_connections:
            if not self.strangers:
                return False
            # Not the oldest: in a rush, each would be pushed out before its login was through.
            self.strangers.middle().give_way()
        self.connections.add(connection)
        self.strangers.add(connection, address)
        return True

    def forget(self, connection: Connection) -> None:
        self.connections.discard(connection)
        self.strangers.discard(connection)

    def note_buffered(self, size: int) -> None:
        """Each connection's buffers have a limit, but thousands of them together need one too."""
        self._unweighed += size
        if self._unweighed > _BYTES_BETWEEN_WEIGHINGS:
            self._weigh()

    def reconfigure(self, site: Site) -> None:
        self.broker.reconfigure(site)
        for connection in self.connections:
            connection.renew_rights()

    async def stop(self) -> None:
        """Call it once the last batch is over. A restart is not the clients' fault, so no will is sent."""
        self._server.close()
        self._timer.cancel()
        self.broker.access.close()
        for connection in list(self.connections):
            connection.drop(Reason.SERVER_SHUTTING_DOWN)
        for _ in range(50):
            if self.connections:
                await asyncio.sleep(0.01)

    def _weigh(self) -> None:
        config, self._unweighed = self.broker.config, 0
        sizes = {connection: connection.buffered for connection in self.connections}
        total, limit = sum(sizes.values()), max(config.max_total_queue_size, 2 * config.max_packet_size)
        excess, self.is_congested = total - limit, total > limit // 4
        for connection in sorted(sizes, key=sizes.__getitem__, reverse=True) if excess > 0 else ():
            if excess > 0:
                excess -= sizes[connection]
                connection.shed()
                self.broker.send_later()

    def _check(self, due: float) -> None:
        now = time.monotonic()
        # After a stall of ours, what the clients sent in time is still unread. They get one more round.
        was_stalled = now - due > _SECONDS_BETWEEN_CHECKS and not self._has_skipped
        for connection in () if was_stalled else list(self.connections):
            connection.check(now)
        self._has_skipped = was_stalled
        if self.is_congested:
            self._weigh()
        self._timer: asyncio.TimerHandle = asyncio.get_running_loop().call_later(
            _SECONDS_BETWEEN_CHECKS, self._check, now + _SECONDS_BETWEEN_CHECKS
        )
