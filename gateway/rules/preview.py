"""What a rule would have raised on the hot rows. The work is done by `rehearsal.py`, in a process of its own."""

import asyncio
import time
from collections.abc import Callable
from itertools import count

import msgspec

from gateway.core.engine import Engine
from gateway.core.site import Site
from gateway.daemon.runner import Unavailable
from gateway.errors import ConfigError, GatewayError
from gateway.lifecycle.processes import run_module
from gateway.rules.compiling import compile_rule, owner_of
from gateway.rules.rehearsal import MOST_SECONDS, Order
from gateway.rules.rule import Rule

MOST_WAITING = 4
_SECONDS_TO_START = 30


class Previews:
    def __init__(self) -> None:
        self._turn, self._waiting = asyncio.Lock(), 0

    async def run(self, filed: Site, engine: Engine, rule: Rule, is_awaited: Callable[[], bool]) -> bytes:
        """Gives JSON."""
        order = order_for(filed, engine, rule)
        if self._waiting >= MOST_WAITING:
            raise Unavailable("too many previews are waiting")
        self._waiting += 1
        try:
            async with self._turn:
                return await _rehearse(order) if is_awaited() else b""
        finally:
            self._waiting -= 1


def order_for(filed: Site, engine: Engine, rule: Rule) -> Order:
    unused = next(f"preview{n}" for n in count() if not owner_of(filed, f"preview{n}"))
    plan, pipeline = compile_rule(filed, unused, rule), filed.pipelines[rule.pipeline]
    stored = {source: column for column, source in pipeline.stored.items()}
    needed = ["_seq", "_time", *rule.key, *(plan.conditions.inputs if plan.conditions else [])]
    for name in (name for name in needed if name not in stored):
        cause = f"pipeline `{pipeline.name}` does not store `{name}`, so there is nothing to try the rule on"
        raise ConfigError(cause, f"It can still be applied. To store it, add it to pipelines.{pipeline.name}.columns.")
    streams = [stream.name for stream in dict.fromkeys(pipeline.streams + pipeline.causes)]
    return Order(
        database=str(filed.settings.database.absolute()),
        table=pipeline.log.table,
        columns={name: stored[name] for name in needed},
        streams=streams,
        has_peers_rows=pipeline.is_replicated,
        key=rule.key,
        conditions=plan.conditions,
        hold=plan.config.hold,
        silent=plan.config.silent,
        most_keys=plan.most_keys,
        follows_state=plan.follows_state,
        last_seq=engine.last_seq,
        now=None if engine.holding.keys() & streams else time.time_ns() // 1_000,
    )


async def _rehearse(order: Order) -> bytes:
    arguments = ["gateway.rules.rehearsal", msgspec.json.encode(order).decode()]
    try:
        status, output, complaint = await run_module(arguments, MOST_SECONDS + _SECONDS_TO_START)
    except TimeoutError:
        raise Unavailable("the box is too busy for a preview") from None
    except OSError as error:
        raise GatewayError(f"the preview could not start: {error.strerror}") from None
    if status:
        raise GatewayError(f"the preview failed: {complaint or f'exit status {status}'}")
    return output
