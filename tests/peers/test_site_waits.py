"""Batches that wait: for a peer to have their record, or to lend a share."""

import json
from functools import partial

import pytest

from hil.harness import wait_until
from tests.mqtt import raw
from tests.mqtt.conftest import dial, join
from tests.operations.support import edit, operate
from tests.peers.sites import (
    BANK,
    FOREVER,
    account,
    agree,
    at_once,
    balance,
    fresh,
    in_step,
    pay,
    site_of,
    standing,
    suspended,
)

__all__ = ["dial", "join"]

CONFIG = f"""{BANK}
[streams.sure]
topic = "sure"
replicate = true
wait_for_peer = "{FOREVER}"
fields = {{ tag = {{ type = "text", required = true }} }}

[streams.hasty]
topic = "hasty"
replicate = true
wait_for_peer = "300ms"
fields = {{ tag = "text" }}

[streams.heat]
fields = {{ oven = "text" }}

[pipelines.hot]
sql = "SELECT oven FROM heat"
alarm = {{ key = "oven", when = "1" }}
"""


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    with site_of(tmp_path_factory.mktemp("pair"), a=CONFIG, b=CONFIG) as gateways:
        yield gateways


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    with site_of(tmp_path_factory.mktemp("trio"), a=CONFIG, b=CONFIG, c=CONFIG) as gateways:
        yield gateways


@pytest.fixture
def pair(two):
    in_step(*two)
    return two


@pytest.fixture
def trio(three):
    in_step(*three)
    return three


@pytest.fixture(params=["http", "mqtt"])
def send(request, join):
    """Returns once the event is acknowledged."""

    def send_one(gateway, stream, tag):
        if request.param == "http":
            assert gateway.post(stream, {"tag": tag})[0] == 200
        else:
            assert join(gateway).publish(stream, json.dumps({"tag": tag})) == 0

    return send_one


def has(gateway, stream, tag):
    return bool(gateway.sql(f"SELECT 1 FROM {stream} WHERE tag = '{tag}'"))


def count(gateway, name):
    return standing(gateway)[name]


def test_the_acknowledgement_is_held_until_the_peer_has_the_event(pair, send):
    (a, b), tag, unconfirmed = pair, fresh(), count(pair[0], "unconfirmed")
    with suspended(b) as pool:
        sending = pool.submit(send, a, "sure", tag)
        wait_until(lambda: has(a, "sure", tag), "the commit")
        wait_until(lambda: standing(a)["members"]["b"]["lag_seconds"] > 0.3, "some time to pass")
        assert not sending.done()
    sending.result()
    assert has(b, "sure", tag)
    assert count(a, "unconfirmed") == unconfirmed


def test_a_silent_peer_costs_one_time_out_and_is_waited_for_again_once_it_is_back(pair, send):
    (a, b), unconfirmed = pair, count(pair[0], "unconfirmed")
    with suspended(b):
        send(a, "hasty", fresh())
        assert count(a, "unconfirmed") == unconfirmed + 1
        send(a, "sure", missed := fresh())
        assert a.post("sure", {})[0] == 422
        assert count(a, "unconfirmed") == unconfirmed + 2

    def is_waited_for():
        before = count(a, "unconfirmed")
        send(a, "sure", fresh())
        return count(a, "unconfirmed") == before

    wait_until(is_waited_for, "waiting to resume")
    assert has(b, "sure", missed)


def test_two_gateways_that_wait_for_each_other_do_not_stall(pair, send):
    unconfirmed = [count(each, "unconfirmed") for each in pair]

    def stream(sender, other):
        for tag in [f"{sender.folder.name}{fresh()}" for _ in range(25)]:
            send(sender, "sure", tag)
            assert has(other, "sure", tag)

    at_once(partial(stream, *pair), partial(stream, *reversed(pair)))
    assert [count(each, "unconfirmed") for each in pair] == unconfirmed


def test_a_wait_does_not_hold_up_a_stop(pair):
    (a, b), tag = pair, fresh()
    with suspended(b) as pool:
        sending = pool.submit(a.post, "sure", {"tag": tag})
        wait_until(lambda: has(a, "sure", tag), "the commit")
        assert (a.stop(), sending.result()[0]) == (0, 200)
    a.start()


def test_one_peer_is_witness_enough(trio):
    (a, b, c), tag = trio, fresh()
    with suspended(b):
        assert a.post("sure", {"tag": tag})[0] == 200
        assert has(c, "sure", tag)


def test_a_whole_balance_can_be_spent_at_any_gateway_and_no_more(trio):
    for gateway in trio:
        card = account(trio, 900)
        assert pay(gateway, card, 901) != "ok"
        assert pay(gateway, card, 900) == "ok"
        agree(trio, card, 0)


def test_of_gateways_that_race_for_one_balance_exactly_one_wins(trio):
    for racers in (trio[:2], trio[1:], trio, trio):
        card = account(trio, 900)
        assert at_once(*(partial(pay, each, card, 900) for each in racers)).count("ok") == 1
        agree(trio, card, 0)


def test_a_silent_lender_costs_one_time_out(pair):
    (a, b), card = pair, account(pair, 100)
    edit(a, f'borrow_time = "{FOREVER}"', 'borrow_time = "200ms"')
    operate(a, "reload")
    borrows = count(a, "borrows")
    with suspended(b):
        assert pay(a, card, 80) == "no local share"
        edit(a, 'borrow_time = "200ms"', f'borrow_time = "{FOREVER}"')
        operate(a, "reload")
        assert [pay(a, card, 80), pay(a, card, 50)] == ["no local share", "ok"]
        assert count(a, "borrows") == borrows + 1
    wait_until(lambda: pay(a, card, 50) == "ok", "lending to resume")
    agree(pair, card, 0)


def test_what_happens_while_a_batch_borrows_is_seen_to_afterwards(trio, join):
    (a, b, c), card, oven = trio, account(trio, 900), fresh()
    listener, payer, borrows = join(a, to="alarms/hot/#"), join(a, to="decided"), count(a, "borrows")
    with suspended(b) as pool:
        payer.send(raw.publish(raw.V5, "pay", json.dumps({"id": fresh(), "card": card, "amount": 900})))
        wait_until(lambda: count(a, "borrows") > borrows, "the borrowing")
        jobs = [pool.submit(operate, a, path) for path in ("reload", "streams/heat/pause", "rejects/retry")]
        c.post("heat", {"oven": oven})
        wait_until(lambda: a.sql(f"SELECT 1 FROM alarms WHERE key = '{oven}'"), "the alarm, while the batch waits")
        assert balance(a, card) == 900
        assert not any(job.done() for job in jobs)
    assert all(job.result() for job in jobs)
    payer.expect(raw.PUBACK)
    assert [json.loads(each)["ok"] for each in payer.payloads()] == [True]
    assert [(each["key"], each["peer"]) for each in map(json.loads, listener.payloads())] == [(oven, "c")]
    operate(a, "streams/heat/resume")
    agree(trio, card, 0)


def test_a_backlog_that_borrows_is_decided_once(pair):
    a, card = pair[0], account(pair, 100)
    operate(a, "streams/pay/pause")
    assert [a.post("pay", {"id": fresh(), "card": card, "amount": 25})[0] for _ in range(4)] == [202] * 4
    operate(a, "streams/pay/resume")
    agree(pair, card, 0)
    assert a.sql(f"SELECT ok FROM decide WHERE card = '{card}'") == [(1,)] * 4
    assert a.sql("SELECT count(*) FROM _held") == [(0,)]


def test_a_retried_reject_that_borrows_is_decided_once(pair):
    a, card = pair[0], account(pair, 100)
    strict = 'amount = "int", pin = { type = "int", required = true } }'
    edit(a, 'amount = "int" }', strict)
    operate(a, "reload")
    assert a.post("pay", {"id": fresh(), "card": card, "amount": 100})[0] == 422
    edit(a, strict, 'amount = "int" }')
    operate(a, "reload")
    assert operate(a, "rejects/retry", stream="pay") == {"passed": 1, "failed": 0, "not_retried": {}}
    assert a.sql(f"SELECT ok FROM decide WHERE card = '{card}'") == [(1,)]
    assert a.sql("SELECT count(*) FROM rejects WHERE stream = 'pay'") == [(0,)]
    agree(pair, card, 0)
