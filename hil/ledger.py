"""With retries and kills, money is conserved and each transfer takes effect once."""

import random
import sqlite3
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from hil.bank import Clients
from hil.failure import require
from hil.harness import Gateway

TRANSFERS, CLIENTS, KILLS = 100_000, 20, 20
_SECONDS_TO_GET_ON = 60
_SECONDS_OF_A_BATCH = 0.03


def run(folder: Path, seed: int) -> None:
    dice, clients, unanswered = random.Random(seed), Clients(CLIENTS, TRANSFERS, seed, repeated_share=0.05), 0
    with Gateway.from_example(folder, "ledger") as gateway:
        # The last stretch has no kill, so that there is always load to kill it under.
        for number, answers in enumerate(sorted(dice.sample(range(TRANSFERS * 8 // 10), KILLS))):
            clients.connect(gateway.mqtt_port)
            delay_seconds = dice.uniform(0, _SECONDS_OF_A_BATCH) if number % 2 else None
            _load_and_kill(clients, gateway, max(answers, clients.answered + 1), delay_seconds)
            unanswered += clients.audit(gateway.start()) - clients.answered
        clients.connect(gateway.mqtt_port)
        _exchange(clients, until=lambda: clients.is_settled)
        require(clients.audit(gateway) == clients.answered == TRANSFERS, "not every transfer was answered")
        ((paid,),) = gateway.sql("SELECT count(*) FROM outcomes WHERE ok")
        gateway.kill()
        clients.hang_up()
    require(unanswered, "no kill came between a commit and its answers")
    require(clients.answered_again, "no repeat was answered")
    print(
        f"  {KILLS} kills: {TRANSFERS:,} transfers took effect once, {paid:,} paid and the rest refused; money is"
        f" conserved; {clients.answered_again:,} repeats got their first answer, as did {unanswered:,} retries of"
        " transfers that a kill left stored but unanswered"
    )


def _load_and_kill(clients: Clients, gateway: Gateway, answers: int, delay_seconds: float | None) -> None:
    """With no delay, it aims between a commit and its answers, which chance may miss on a slow machine."""
    _exchange(clients, until=lambda: clients.answered >= answers or clients.is_settled)
    with closing(sqlite3.connect(f"{(gateway.data_dir / 'gateway.db').as_uri()}?mode=ro", uri=True)) as db:
        if delay_seconds is None:
            clients.exchange()
            before, deadline = db.execute("PRAGMA data_version").fetchone(), time.monotonic() + 1
            while db.execute("PRAGMA data_version").fetchone() == before and time.monotonic() < deadline:
                pass
        else:
            time.sleep(delay_seconds)
        gateway.kill()
    clients.hang_up()


def _exchange(clients: Clients, until: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _SECONDS_TO_GET_ON
    while not until():
        require(time.monotonic() < deadline, f"the gateway stopped answering after {clients.answered:,} transfers")
        clients.exchange()
