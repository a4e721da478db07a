import io

import pytest

from gateway.errors import ConfigError
from gateway.mesh.log import read_records
from gateway.mesh.members import remove_member
from tests.mesh.conftest import everywhere
from tests.mesh.world import T0, World, copy_of

CONFIG = '''
[streams.payments]
id = "id"
time = "ts"
replicate = true
fields = { id = "int", ts = "time", card = "text", amount = "int" }

[streams.local]
fields = { n = "int" }

[tables.cards]
columns = "card TEXT PRIMARY KEY, balance INTEGER NOT NULL, uses INTEGER NOT NULL"
replicate = { balance = "escrow", uses = "counter" }

[tables.receipts]
columns = "number INT PRIMARY KEY, id INT"
replicate = true

[tables.own]
columns = "id INT"

[pipelines.pay]
sql = "SELECT id, card, amount, count(*) OVER (PARTITION BY card) AS velocity FROM payments"
procedure = """
INSERT INTO cards VALUES (:card, 0, 0) ON CONFLICT DO NOTHING;
UPDATE cards SET balance = balance - :amount, uses = uses + 1 WHERE card = :card;
INSERT INTO receipts VALUES (random(), :id);
INSERT INTO own VALUES (:id)
"""
publish = { topic = "decision/{card}", payload = ["id", "velocity"] }

[pipelines.chained]
sql = "SELECT id, sum(ok) OVER (PARTITION BY card) AS accepted FROM pay"

[pipelines.spent]
sql = "SELECT card, sum(amount) AS total FROM payments GROUP BY card"

[pipelines.minutes]
sql = "SELECT card, count(*) AS n FROM payments GROUP BY card, tumble(ts, INTERVAL '1' MINUTE)"
'''


def event(id, amount=0, second=0):
    return {"id": id, "ts": T0 // 10**6 + second, "card": "x", "amount": amount}


def pay(node, *arguments):
    return node.decide("payments", **event(*arguments))


def take_turns(world, *nodes):
    answers = []
    for node in nodes:
        answers.append(pay(node, node.value("SELECT count(*) FROM payments"), -1))
        world.settle()
    return [(each["pay"][0]["velocity"], each["chained"][0]["accepted"]) for each in answers]


def test_a_card_has_one_velocity_and_peers_do_not_decide_again(mesh):
    world, a, b = mesh(CONFIG)
    assert take_turns(world, a, b, a) == [(1, 1), (2, 2), (3, 3)]
    assert take_turns(world, b.restart()) == [(4, 4)]
    assert b.rows("SELECT id, velocity, _peer FROM pay") == [(0, 1, "a"), (1, 2, None), (2, 3, "a"), (3, 4, None)]
    assert b.rows("SELECT id FROM own") == [(1,), (3,)]
    assert [body["id"] for _, body in b.published] == [1, 3]
    assert everywhere(world, "SELECT card, total FROM spent") == [("x", -4)]


def test_other_streams_stay_local(mesh):
    world, a, b = mesh(CONFIG)
    written = a.replica.counts["records_written"]
    a.decide("local", n=1)
    world.settle()
    assert (b.rows("SELECT * FROM local"), a.replica.counts["records_written"]) == ([], written)


def test_a_time_window_is_answered_by_the_gateway_whose_event_closes_it(mesh):
    world, a, b = mesh(CONFIG)
    for id, (node, second) in enumerate([(a, 1), (b, 2), (a, 61), (b, 62), (b, 121)]):
        pay(node, id, 0, second)
        world.settle()
    assert a.rows("SELECT n, _peer FROM minutes") == [(2, None), (2, "b")]
    assert b.rows("SELECT n, _peer FROM minutes") == [(2, "a"), (2, None)]


def test_a_repeat_at_another_gateway_gets_the_first_decision(mesh):
    world, a, b = mesh(CONFIG)
    first = pay(a, 1, -50)
    world.settle()
    assert pay(b, 1, -50) == first
    assert b.published == a.published
    assert "whose fields differ" in pay(b, 1, -51)
    assert everywhere(world, "SELECT balance, uses FROM cards") == [(50, 1)]


@pytest.mark.parametrize("amount", [10, -10])
def test_an_event_decided_on_both_sides_takes_effect_once(mesh, amount):
    world, a, b, c = mesh(CONFIG, 3)
    pay(a, 1, -90)
    world.settle()
    world.split(b)
    pay(b, 2)
    winner = pay(a, 3, amount)
    world.run(1)
    assert pay(b, 3, amount) != winner
    world.heal()
    assert everywhere(world, "SELECT balance, uses FROM cards") == [(90 - amount, 3)]
    assert [id for _, id in everywhere(world, "SELECT * FROM receipts ORDER BY id")] == [1, 2, 3]
    assert b.published[-1] == ("decision/x", {"id": 3, "velocity": 3, "ok": False, "reason": "reversed"})
    assert len(a.published) == 2
    assert b.rows("SELECT what, name, key, gateway FROM _conflicts") == [("reversed", "payments", "[3]", "b")]
    assert [pay(node, 3, amount) for node in (a, b, c)] == [winner] * 3
    assert pay(c, 4)["pay"][0]["velocity"] == 4


def test_an_acceptance_beats_an_earlier_refusal(mesh):
    world, a, b = mesh(CONFIG)
    pay(a, 1, -100)
    world.settle()
    world.split(a)
    pay(a, 2, 50)
    assert pay(a, 3, 40)["pay"][0]["reason"] == "no local share"
    world.run(1)
    assert pay(b, 3, 40)["pay"][0]["ok"]
    world.heal()
    assert everywhere(world, "SELECT balance FROM cards") == [(10,)]
    assert pay(a, 3, 40)["pay"][0]["ok"]
    assert all("reason" not in body for _, body in a.published + b.published)


def test_a_credit_is_spendable_once_it_cannot_be_reversed(mesh):
    world, a, _ = mesh(CONFIG)
    world.split(a)
    answers = []
    a.submit([("payments", event(1, -50)), ("payments", event(2, 50))], answers.extend)
    a.step()
    answers += [pay(a, 3, 50), pay(a.restart(), 4, 50)]
    assert [each["pay"][0]["reason"] for each in answers] == [None, *["no local share"] * 3]
    world.heal()
    assert [pay(a, *each)["pay"][0]["reason"] for each in [(5, -50), (6, 100)]] == [None, None]


def test_an_event_may_spend_what_it_has_just_credited(mesh):
    fee = "INSERT INTO own VALUES (:id); UPDATE cards SET balance = balance - 1"
    world, a, _ = mesh(CONFIG.replace("INSERT INTO own VALUES (:id)", fee))
    world.split(a)
    assert pay(a, 1, -50)["pay"][0]["ok"]


def test_the_heir_reverses_what_a_dead_gateway_could_not(mesh):
    world, a, b, c = mesh(CONFIG, 3)
    world.split(a)
    pay(a, 1, -50)
    world.run(1)
    pay(c, 1, -50)
    world.run(1)
    c.crash()
    world.heal()
    assert b.value("SELECT balance FROM cards") == 100
    world.remove(c, by=b)
    world.settle()
    assert everywhere(world, "SELECT balance, uses FROM cards") == [(50, 1)]


def test_a_restored_gateway_that_decides_an_old_event_again_is_reversed(mesh):
    world, a, b = mesh(CONFIG)
    backup = copy_of(b.db)
    pay(a, 1, -50)
    world.settle()
    world.cut(b)
    b.restore(backup).skew = -(10**12)
    assert pay(b, 1, -50)["pay"][0]["ok"]
    world.heal()
    assert everywhere(world, "SELECT balance, uses FROM cards") == [(50, 1)]
    assert b.published[-1][1]["reason"] == "reversed"


def test_an_id_older_than_a_snapshots_history_is_reversed_by_a_member_that_remembers_it(mesh):
    world, a, b, c = mesh('peers = { history_size = "1B", log_size = "1kB" }\n' + CONFIG, 3)
    pay(a, 0, -50)
    a.submit([("payments", event(id)) for id in range(1, 600)])
    a.step()
    world.settle()
    b.lose_database(), c.lose_database()
    world.settle()
    world.split(a)
    assert pay(b, 0, -50)["pay"][0]["ok"]
    world.run(1)
    c.replica.write_snapshot(c.db, file := io.BytesIO())
    a.take("snapshot", file)
    a.step()
    world.heal()
    assert everywhere(world, "SELECT balance, uses FROM cards") == [(50, 600)]


def test_an_id_may_be_used_again_once_forgotten_even_while_a_peer_is_away(mesh):
    world, a, b = mesh(CONFIG.replace('id = "id"', 'id = "id"\nremember = "10s"'))
    b.crash()
    pay(a, 1, -5)
    world.run(15)
    pay(a, 1, -7)
    b.start()
    world.settle()
    assert everywhere(world, "SELECT balance, uses FROM cards") == [(12, 2)]
    assert everywhere(world, "SELECT amount FROM payments") == [(-5,), (-7,)]


def test_a_new_gateway_starts_with_the_windows_and_ids_of_the_site():
    world = World(CONFIG)
    a = world.found().enter(is_founder=True)
    a.submit([("payments", event(id, -1)) for id in range(1_200)])
    world.settle()
    b = world.invite(a).enter()
    a.step(tick=True)
    world.settle()
    assert b.replica.counts["snapshots"] == 1
    assert pay(b, 7, -1) == pay(a, 7, -1)
    assert take_turns(world, b) == [(1_201, 1_201)]
    a.lose_database()
    assert take_turns(world, b) == [(1_202, 1_202)]
    assert a.rows("SELECT _peer, count(*) FROM payments GROUP BY 1") == [("a", 1_200), ("b", 2)]


def test_a_snapshot_brings_only_the_events_that_are_missing_and_at_most_history_size(mesh):
    config = 'peers = { log_size = "1B", history_size = "1B" }\n' + CONFIG.replace('id = "id"\n', "")
    world, a, b = mesh(config)
    pay(a, 0)
    world.settle()
    for ids in (range(1, 10), range(10, 1_000)):
        world.split(a)
        a.submit([("payments", event(id)) for id in ids])
        a.step()
        world.heal()
    assert [id for (id,) in b.rows("SELECT id FROM payments")] == [0, *range(6, 10), *range(996, 1_000)]
    assert everywhere(world, "SELECT uses FROM cards") == [(1_000,)]


def test_peers_may_declare_a_stream_differently():
    world = World(CONFIG)
    a = world.found(CONFIG.replace('amount = "int" }', 'amount = "float", extra = "int" }'))
    b = world.invite(a.enter(is_founder=True)).enter()
    a.step(tick=True)
    world.settle()
    a.decide("payments", **event(1), extra=5), a.decide("payments", **event(2, 0.5))
    world.settle()
    assert b.rows("SELECT id, _peer FROM payments") == [(1, "a")]
    ((stream, reason),) = b.rows("SELECT stream, reason FROM rejects")
    assert stream == "_peer" and "payments.amount" in reason


def test_a_stream_can_begin_to_replicate(mesh):
    world, a, b = mesh(CONFIG.replace("replicate = true\nfields", "fields"))
    pay(a, 1), pay(b, 2)
    a.reload(CONFIG)
    pay(a, 3)
    world.settle()
    assert b.replica.unfollowed == {"payments"}
    b.reload(CONFIG)
    pay(a, 4)
    world.settle()
    assert b.rows("SELECT id, _peer FROM payments") == [(2, None), (4, "a")]
    with pytest.raises(ConfigError, match="the site replicates this table"):
        b.reload(CONFIG.replace('id INT"\nreplicate = true', 'id INT"'))
    assert pay(b, 5)["pay"][0]["velocity"] == 3


def test_a_rival_that_a_removed_gateway_leaves_with_a_third_still_counts_once(mesh):
    world, a, b, c = mesh(CONFIG, 3)
    world.split(c)
    pay(c, 1, -50)
    world.run(1)
    pay(a, 1, -50)
    world.run(2)
    world.cuts = {(a.id, b.id), (b.id, a.id), (a.id, c.id), (c.id, a.id)}
    remove_member(a.db, c.id)
    world.run(3)
    world.nodes.remove(c)
    world.heal()
    assert everywhere(world, "SELECT balance, uses FROM cards") == [(50, 1)]


def test_a_new_members_events_bear_its_name_though_they_come_with_its_invitation_and_a_reversal(mesh):
    world, a, b, away = mesh(CONFIG, size=3)
    world.split(away)
    new = world.invite(a).enter()
    a.step(tick=True)
    world.cut(away)
    world.settle()
    pay(new, 1, -1)
    world.settle()
    pay(a, 2, -1)
    b.submit([("payments", event(2, -1))])
    b.step()
    world.settle()
    for origin in a.replica.log.cursors:
        after = away.replica.inbox.received(origin)
        for number, record in enumerate(read_records(a.db, origin, after, 2**20), after + 1):
            away.take("record", origin, number, record)
    away.step()
    assert away.value("SELECT _peer FROM payments WHERE id = 1") == new.name
