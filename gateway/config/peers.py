"""Settings for replication. Who the peers are is not configured: `gateway peer` keeps that."""

from typing import Literal

from gateway.config.types import Bytes, Microseconds, Section, default

Rule = Literal["lww", "counter", "max", "min", "escrow"]


class Peers(Section):
    # A name on the PATH or in /usr/sbin, or else a path.
    server: str = "nats-server"
    # By default the gateway's own address if that is one of this machine's, and otherwise all of them.
    host: str | None = None
    server_memory: Bytes = default("256MiB")
    log_size: Bytes = default("1GiB")
    history_size: Bytes = default("16MiB")
    borrow_time: Microseconds = default("500ms")
