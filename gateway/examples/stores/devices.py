"""Nine simulated tills, 100 gift cards, and now and then a copied card that is used everywhere at once."""

import random
from collections.abc import Iterator
from itertools import count
from typing import Any

from gateway.examples.catalog import Reading

STORY = (
    "Nine simulated tills take payments from 100 gift cards, and top some up. Every 20 seconds a copied card is used\n"
    "at one till after another, until it is declined."
)
QUERY = "SELECT * FROM sales"
_STEPS_PER_SECOND, _CARDS, _TILLS = 2, 100, 9
_STEPS_BETWEEN_THEFTS, _STEPS_OF_A_THEFT, _STEPS_BETWEEN_TOP_UPS = 40, 7, 10


def simulate(start_ms: int, seed: int) -> Iterator[Reading]:
    rng, card = random.Random(seed), ""
    for step in count():
        if step % _STEPS_BETWEEN_THEFTS <= _STEPS_BETWEEN_THEFTS - _STEPS_OF_A_THEFT:
            card = f"gift-{rng.randint(1, _CARDS):03}"
        seconds, till = step / _STEPS_PER_SECOND, f"till-{rng.randint(1, _TILLS)}"
        # Counting on from the clock keeps a till's receipts new when it is started again.
        body = {"receipt": start_ms + step, "card": card}
        if step % _STEPS_BETWEEN_TOP_UPS == 2:
            yield Reading(seconds, f"till/{till}/top-up", body | {"cents": 5_000})
        else:
            ts = start_ms + round(seconds * 1_000)
            yield Reading(seconds, f"till/{till}/payment", body | {"ts": ts, "cents": rng.randint(100, 1_000)})


def narrate(topic: str, decision: dict[str, Any]) -> str | None:
    done = "topped up to" if topic.endswith("/credited") else "paid, leaving"
    outcome = f"{done} {decision['balance'] / 100:.2f}" if decision["ok"] else f"DECLINED: {decision['reason']}"
    return f"{decision['till']}  {decision['card']}  {decision['cents'] / 100:6.2f}  {outcome}"
