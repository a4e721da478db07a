"""`gateway demo --peers`: real gateways as one site. All that it tells is read from their answers."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from itertools import count, cycle
from typing import Any

from gateway.cli.demo import console_links, play
from gateway.cli.demo_gateways import DemoGateway, demo_folder, free_ports
from gateway.config.load import load_settings
from gateway.errors import ConfigError, GatewayError
from gateway.examples.catalog import devices_of, example_folder
from gateway.peers.server import find_server

_EXAMPLE = "stores"
_SECONDS_TO_WAIT = 60
_SECONDS_BETWEEN_LOOKS = 0.02
# The example declines a card's sixth use in a minute.
_USES_ALLOWED = 5
_TABLES = ("SELECT * FROM cards ORDER BY card", "SELECT * FROM sales ORDER BY day")
_BOOKS = "SELECT sum(balance), (SELECT coalesce(sum(cents), 0) FROM sales), min(balance) FROM cards"


def run_story(example: str | None, peers: int, seconds: float | None) -> None:
    if example_folder(example or _EXAMPLE) != example_folder(_EXAMPLE):
        cause = f"the example `{example}` replicates nothing, so its gateways would have nothing to share"
        raise ConfigError(cause, f"Leave out --example, to run `{_EXAMPLE}`.")
    with demo_folder() as folder, ExitStack() as stack:
        find_server(load_settings(example_folder(_EXAMPLE) / "gateway.toml").peers)
        _say(f"Starting {peers} gateways, each with its own database and NATS server, in {folder}")
        names = [f"store-{number}" for number in range(1, peers + 1)]
        stores = [stack.enter_context(DemoGateway(_EXAMPLE, folder / name, name, name == names[0])) for name in names]
        _Story(stores).tell()
        gateways = {store.name: store.settings for store in stores}
        play(gateways, devices_of(_EXAMPLE), seconds, console_links(gateways))


class _Story:
    def __init__(self, stores: list[DemoGateway]) -> None:
        self._stores, self._first, self._last = stores, stores[0], stores[-1]
        self._receipts = count(1)

    def tell(self) -> None:
        self._make_a_site()
        ((issued, _, _),) = self._first.rows(_BOOKS)
        _say(f"Simulated gift cards hold {_money(issued)}. Each gateway has a share of each balance.")
        self._spend_a_whole_card("gift-001")
        self._use_a_card_everywhere("gift-002")
        with self._last.cut_off():
            self._go_on_apart("gift-003")
        self._come_together(issued)

    def _make_a_site(self) -> None:
        for store in self._stores:
            store.wait_for_start()
        for store, port in zip(self._stores, free_ports(len(self._stores)), strict=True):
            member = {"name": store.name, "address": f"127.0.0.1:{port}"}
            if store is self._first:
                _say(f"  {store.name}$ gateway peer create {store.name} {member['address']}")
                store.ask("/v1/peers/create", member)
            else:
                _say(f"  {self._first.name}$ gateway peer invite {store.name} {member['address']}")
                invitation = self._first.ask("/v1/peers/invite", member)
                _say(f"  {store.name}$ gateway peer join {store.name}.invitation --replace")
                store.ask("/v1/peers/join", invitation | {"rows": "replace"})
        took = _wait(lambda: all(map(self._is_settled, self._stores)), "the gateways to connect")
        _say(f"All are connected after {took}.")

    def _is_settled(self, store: DemoGateway) -> bool:
        site = store.ask("/v1/peers")
        ready = [each for each in site["members"].values() if each["state"] == "connected" and not each["is_frozen"]]
        return bool(site["state"] == "active" and len(ready) == len(self._stores) - 1)

    def _spend_a_whole_card(self, card: str) -> None:
        _say(f"\n1. A card is spent whole at {self._last.name}, which borrows the others' shares.")
        self._pay(self._last, card, self._balance(self._last, card))
        self._wait_for_the_same_tables()
        self._pay(self._first, card, 100)

    def _use_a_card_everywhere(self, card: str) -> None:
        _say("\n2. A copied card goes from store to store. Each gateway's window counts its uses at all of them.")
        seen = f"SELECT count(*) FROM payments WHERE card = '{card}'"
        for earlier, store in zip(range(_USES_ALLOWED + 1), cycle(self._stores)):
            _wait(lambda: store.rows(seen) == [[earlier]], f"the payments to reach {store.name}")  # noqa: B023
            self._pay(store, card, 200)
        raised = f"SELECT 1 FROM alarms WHERE name = 'velocity' AND key = '{card}'"
        took = _wait(lambda: all(store.rows(raised) for store in self._stores), "the alarm to reach every gateway")
        _say(f"  ALARM `velocity` for {card} is at every gateway after {took}.")

    def _go_on_apart(self, card: str) -> None:
        first, last = self._first, self._last
        _say(f"\n3. {last.name} is cut off: its NATS server is stopped.")
        took = _wait(lambda: first.ask("/v1/peers")["members"][last.name]["state"] == "unreachable", "the cut to show")
        _say(f"  {first.name} finds it unreachable after {took}. Both sides try to spend the same card whole:")
        for store in (first, last):
            self._pay(store, card, self._balance(store, card))
        _say("  Each can still spend its own share:")
        self._pay(first, card, 500)
        self._pay(last, card, 300)

    def _come_together(self, issued: int) -> None:
        _say(f"\n4. {self._last.name} is back.")
        took = self._wait_for_the_same_tables()
        ((held, sold, lowest),) = self._last.rows(_BOOKS)
        _say(f"  The tables are identical at all {len(self._stores)} gateways after {took}.")
        books = f"{_money(held)} on cards + {_money(sold)} in sales = {_money(held + sold)}"
        _say(f"  {books}; the lowest balance is {_money(lowest)}.")
        if held + sold != issued:
            raise GatewayError(f"the books should total {_money(issued)}\n  This is a bug: please report it.")

    def _pay(self, store: DemoGateway, card: str, cents: int) -> None:
        payment = {"till": "desk", "receipt": next(self._receipts), "card": card, "cents": cents}
        began = time.monotonic()
        (decision,) = store.ask("/v1/streams/payments", payment)["authorise"]
        outcome = f"{_outcome(decision)}  ({_since(began)})"
        _say(f"  {store.name}  {card}  {_money(cents):>6}  use {decision['uses']}  {outcome}")

    def _balance(self, store: DemoGateway, card: str) -> int:
        return int(store.rows(f"SELECT balance FROM cards WHERE card = '{card}'")[0][0])

    def _wait_for_the_same_tables(self) -> str:
        def are_the_same() -> bool:
            copies = [[store.rows(query) for query in _TABLES] for store in self._stores]
            return all(copy == copies[0] for copy in copies)

        return _wait(are_the_same, "the tables to become the same")


def _wait(is_met: Callable[[], bool], what: str) -> str:
    """Gives how long it took."""
    began = time.monotonic()
    while not is_met():
        if time.monotonic() - began > _SECONDS_TO_WAIT:
            raise GatewayError(f"waited {_SECONDS_TO_WAIT} s for {what}\n  If this machine is busy, try fewer --peers.")
        time.sleep(_SECONDS_BETWEEN_LOOKS)
    return _since(began)


def _since(began: float) -> str:
    seconds = time.monotonic() - began
    return f"{seconds * 1_000:.0f} ms" if seconds < 1 else f"{seconds:.1f} s"


def _outcome(decision: dict[str, Any]) -> str:
    return f"paid, leaving {_money(decision['balance'])}" if decision["ok"] else f"DECLINED: {decision['reason']}"


def _money(cents: int) -> str:
    return f"{cents / 100:,.2f}"


def _say(line: str) -> None:
    print(line, flush=True)
