"""Sites of real gateways and NATS servers, on loopback."""

import itertools
import json
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from gateway.mesh.rows import shares_of
from gateway.mesh.state import decode_row
from gateway.mesh.tables import key_bytes
from gateway.store.database import inspecting
from hil.harness import Gateway, free_port, wait_until
from tests.operations.support import operate

# A wait that must end for another reason than its time-out.
FOREVER = "10m"
BANK = f"""
[peers]
borrow_time = "{FOREVER}"

[streams.pay]
topic = "pay"
id = "id"
replicate = true
fields = {{ id = "text", card = "text", amount = "int" }}

[tables.accounts]
columns = "card TEXT PRIMARY KEY, balance INTEGER NOT NULL CHECK (balance >= 0)"
replicate = {{ balance = "escrow" }}

[pipelines.decide]
sql = "SELECT id, card, amount FROM pay"
procedure = "UPDATE accounts SET balance = balance - :amount WHERE card = :card"
publish = [{{ topic = "decided" }}]
"""

_numbers = itertools.count()


def fresh():
    """A card or an id that no other test uses."""
    return f"n{next(_numbers)}"


def address():
    return f"127.0.0.1:{free_port()}"


def standing(gateway):
    return json.loads(gateway.request("/v1/peers")[1])


def refusal(gateway, path, **body):
    status, answer = gateway.request(f"/v1/{path}", body)
    assert 400 <= status < 500, answer
    return json.loads(answer)["error"]


def invite(inviter, name, at=None):
    return operate(inviter, "peers/invite", name=name, address=at or address())["invitation"]


def in_step(*gateways):
    """Waits until they are active, hear each other, and have all of each other's records."""

    def have_settled():
        sites = [standing(each) for each in gateways]
        views = [one["members"].get(other["name"], {}) for one, other in itertools.permutations(sites, 2)]
        return all(each["state"] == "active" for each in sites) and all(
            each.get("state") == "connected" and not (each["unsent"] or each["unreceived"] or each["is_frozen"])
            for each in views
        )

    wait_until(have_settled, "the gateways to be in step", pause=0.05)


def running_after(code):
    """A gateway's command."""
    return [sys.executable, "-c", f"{code}\nfrom gateway.cli.main import main\nmain()"]


def at_once(*jobs):
    with ThreadPoolExecutor(len(jobs)) as pool:
        return [each.result() for each in [pool.submit(job) for job in jobs]]


@contextmanager
def site_of(folder, **configs):
    """Gateways by name. The first is the eldest."""
    gateways = [Gateway(folder / name, config) for name, config in configs.items()]
    try:
        first, *others = at_once(*(each.start for each in gateways))
        operate(first, "peers/create", name=first.folder.name, address=address())
        for each, invitation in [(each, invite(first, each.folder.name)) for each in others]:
            operate(each, "peers/join", invitation=invitation, rows="replace")
        in_step(*gateways)
        yield gateways
    finally:
        for each in gateways:
            each.kill()
    for each in gateways:
        assert "Traceback" not in each.log, each.log


@contextmanager
def suspended(gateway):
    """Its peers take it for connected for a while yet. Gives a pool for requests that must wait for it."""
    with ThreadPoolExecutor() as pool:
        gateway.process.send_signal(signal.SIGSTOP)
        try:
            yield pool
        finally:
            gateway.process.send_signal(signal.SIGCONT)


def pay(gateway, card, amount, id=None):
    """Gives "ok", or the reason."""
    status, answer = gateway.post("pay", {"id": id or fresh(), "card": card, "amount": amount})
    assert status == 200, answer
    return answer["decide"][0]["reason"] or "ok"


def balance(gateway, card):
    return next((each for (each,) in gateway.sql(f"SELECT balance FROM accounts WHERE card = '{card}'")), None)


def agree(gateways, card, amount):
    wait_until(lambda: all(balance(each, card) == amount for each in gateways), f"a balance of {amount} everywhere")


def load(gateway, card, amount):
    return gateway.request("/v1/tables/accounts", f"card,balance\n{card},{amount}\n".encode())


def account(gateways, amount):
    """A new card, whose balance the first has shared out evenly."""
    first, card = gateways[0], fresh()
    in_step(*gateways)
    assert load(first, card, amount)[0] == 200
    agree(gateways, card, amount)
    wait_until(lambda: all(_holders(each, card) == len(gateways) for each in gateways), "the shares to be spread")
    return card


def _holders(gateway, card):
    with inspecting(gateway.data_dir / "gateway.db") as db:
        query = "SELECT state FROM _mesh_rows WHERE name = 'accounts' AND key = ?"
        (state,) = db.execute(query, (key_bytes((card,)),)).fetchone()
    return sum(share > 0 for share in shares_of(decode_row(state), "balance").values())
