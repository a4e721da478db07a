"""Simulated shoppers, several at a time, and a warehouse that delivers every 10 seconds."""

import random
from collections.abc import Iterator
from itertools import count
from typing import Any

from gateway.examples.catalog import Reading

STORY = "Simulated shoppers fill carts and check out. Kettles run out, and carts are told, until a delivery comes."
QUERY = "SELECT category, products, sold_out, value_cents FROM category_stock"
_STEPS_PER_SECOND, _STEPS_BETWEEN_DELIVERIES, _SHOPPERS = 4, 40, 3
_DELIVERY = {"kettle": 20, "mug": 12, "teapot": 8}


def simulate(start_ms: int, seed: int) -> Iterator[Reading]:
    rng = random.Random(seed)
    names = (f"cart-{number}" for number in count(start_ms))
    carts: dict[str, list[str]] = {next(names): [] for _ in range(_SHOPPERS)}
    for step in count(1):
        seconds, cart = step / _STEPS_PER_SECOND, rng.choice(list(carts))
        if len(carts[cart]) >= 3:
            del carts[cart]
            carts[next(names)] = []
            yield Reading(seconds, f"shop/{cart}/checkout", {})
        elif carts[cart] and rng.random() < 0.1:
            yield Reading(seconds, f"shop/{cart}/change", {"change_id": step, "sku": carts[cart].pop(), "quantity": -1})
        else:
            carts[cart].append(sku := rng.choices(list(_DELIVERY), list(_DELIVERY.values()))[0])
            yield Reading(
                seconds, f"shop/{cart}/change", {"change_id": step, "sku": sku, "quantity": rng.randint(1, 2)}
            )
        if step % _STEPS_BETWEEN_DELIVERIES == 0:
            for line, (sku, quantity) in enumerate(_DELIVERY.items()):
                body = {"delivery_id": start_ms + step + line, "quantity": quantity}
                yield Reading(seconds, f"warehouse/{sku}/delivery", body)


def narrate(topic: str, decision: dict[str, Any]) -> str | None:
    if topic.endswith("/stock"):
        return f"{decision['cart']}  is told     {decision['sku']} is {'sold out' if decision['sold_out'] else 'back'}"
    if topic.endswith("/order"):
        action, result = "checks out", f"pays {(decision['total_cents'] or 0) / 100:.2f}"
    else:
        action, result = f"{decision['quantity']:+} {decision['sku']}", f"{decision['available']} left"
    return f"{decision['cart']}  {action:10}  " + (result if decision["ok"] else f"REFUSED: {decision['reason']}")
