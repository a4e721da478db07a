import pytest

from gateway.mesh.records import encode
from tests.mesh.conftest import do, everywhere, scripted
from tests.mesh.world import copy_of

CONFIG = scripted(
    """
    [tables.cards]
    columns = "k TEXT PRIMARY KEY, balance INTEGER NOT NULL, owner TEXT NOT NULL"
    replicate = { balance = "escrow" }
    """,
    issue="INSERT INTO cards VALUES (:k, :v, 'owner of ' || :k)",
    spend="UPDATE cards SET balance = balance - :v WHERE k = :k",
    close="DELETE FROM cards WHERE k = :k",
)
BALANCE = "SELECT balance FROM cards"


def shares(node):
    held = node.replica.escrow.shares(("cards", encode(["x"]), "balance"))
    return {node.replica.standing.name(holder): amount for holder, amount in held.items() if amount}


@pytest.fixture
def bank(mesh):
    world, *nodes = mesh(CONFIG, 3)
    do(nodes[0], "issue", v=90)
    world.settle()
    return world, *nodes


def test_shares_even_out_by_themselves(bank):
    world, a, b, _ = bank
    assert shares(a) == {"a": 30, "b": 30, "c": 30}
    do(b, "spend", v=30)
    world.settle()
    assert min(shares(a).values()) >= 10 and len(shares(a)) == 3


def test_a_new_member_gets_shares_of_rows_that_nobody_touches(mesh):
    world, a, _ = mesh(CONFIG)
    a.submit([("issue", {"k": k, "v": 90}) for k in [*map(str, range(1_200)), "x"]])
    world.settle()
    world.invite(a).enter()
    a.step(tick=True)
    world.settle()
    assert shares(a) == {"a": 30, "b": 30, "c": 30}


@pytest.mark.parametrize("at", range(3))
def test_a_whole_balance_can_be_spent_at_any_gateway(bank, at):
    world, *nodes = bank
    assert do(nodes[at], "spend", v=91) == "insufficient funds"
    assert do(nodes[at], "spend", v=90) is None
    world.settle()
    assert everywhere(world, BALANCE) == [(0,)]


def test_of_two_that_want_the_whole_balance_at_once_one_gets_it(bank):
    world, a, b, _ = bank
    answers = []
    for node in (a, b):
        node.submit([("spend", {"k": "x", "v": 90})], answers.extend)
    while len(answers) < 2:
        world.step(0.005)
    assert sorted(answer["spend_done"][0]["ok"] for answer in answers) == [False, True]


def test_in_a_split_each_side_spends_what_it_holds(bank):
    world, a, b, _ = bank
    world.split(a)
    assert [do(a, "spend", v=v) for v in (31, 30, 1)] == ["no local share", None, "no local share"]
    assert [do(b, "spend", v=v) for v in (61, 60)] == ["no local share", None]
    assert a.replica.counts["borrows"] == 0
    world.heal()
    assert everywhere(world, BALANCE) == [(0,)]


def test_a_lender_that_hangs_costs_one_wait(bank):
    world, a, b, _ = bank
    b.is_up, began = False, world.age
    assert do(a, "spend", v=90) == "no local share"
    waited, began = world.age - began, world.age
    assert do(a, "spend", v=90) == "no local share"
    assert 500_000 <= waited < 700_000 and world.age == began
    b.is_up = True
    world.run(2)
    assert do(a, "spend", v=90) is None


def test_deleting_a_row_spends_its_balance(bank):
    world, a, *_ = bank
    world.split(a)
    assert do(a, "close") == "no local share"
    world.heal()
    assert do(a, "close") is None
    world.settle()
    assert everywhere(world, BALANCE) == []


def test_a_credit_that_a_delete_did_not_see_brings_the_row_back(bank):
    world, a, b, _ = bank
    do(a, "spend", v=90)
    world.settle()
    world.split(a)
    assert (do(a, "close"), do(b, "spend", v=-25)) == (None, None)
    world.heal()
    assert everywhere(world, "SELECT * FROM cards") == [("x", 25, "owner of x")]
    assert do(a, "spend", v=25) is None
    world.settle()
    assert everywhere(world, BALANCE) == [(0,)]


def test_a_dead_gateway_keeps_its_share_until_it_is_removed_and_all_know(bank):
    world, a, b, c = bank
    c.crash()
    world.run(600)
    assert do(a, "spend", v=61) == "no local share"
    world.split(b)
    world.remove(c, by=a)
    world.run(5)
    assert do(a, "spend", v=31) == "no local share"
    world.heal()
    assert do(b, "spend", v=90) is None


def test_what_a_removed_gateway_spent_is_not_inherited(bank):
    world, a, _, c = bank
    world.split(a)
    assert do(c, "spend", v=25) is None
    world.run(1)
    world.remove(c, by=a)
    world.heal()
    assert (do(a, "spend", v=66), do(a, "spend", v=65)) == ("insufficient funds", None)


def test_a_restored_gateway_spends_nothing_until_every_peer_has_confirmed_it(bank):
    world, a, b, c = bank
    backup = copy_of(a.db)
    world.split(b)
    assert do(a, "spend", v=30) is None
    world.run(1)
    world.cuts.clear()
    world.split(c)
    a.restore(backup)
    world.run(5)
    assert a.replica.standing.is_frozen and a.replica.upkeep.unconfirmed_by() == [c.id]
    assert (do(a, "spend", v=1), do(a, "spend", v=-5)) == ("no local share", None)
    world.heal()
    assert everywhere(world, BALANCE) == [(65,)]
    assert do(a, "spend", v=65) is None


def test_a_restore_that_goes_unnoticed_may_overdraw_but_still_converges(bank):
    world, a, b, _ = bank
    backup = copy_of(a.db)
    do(a, "spend", v=90)
    world.settle()
    world.cut(a)
    assert do(a.restore(backup, is_noticed=False), "spend", v=30) is None
    world.heal()
    assert everywhere(world, BALANCE) == [(-30,)]
    assert [do(b, "spend", v=v) for v in (1, -10)] == ["insufficient funds", None]


def test_a_restart_in_a_split_keeps_the_share(bank):
    world, a, *_ = bank
    world.split(a)
    assert do(a.restart(), "spend", v=30) is None
