"""Drains at the gateways of a site."""

import shutil

from tests.drains.commands import drain, flush, reload
from tests.peers.sites import BANK, account, agree, in_step, pay, site_of

SOURCES = ["pay", "decide", "accounts"]


def test_a_site_sends_each_event_once_also_after_a_restore(tmp_path, make_upstream):
    each, whole = make_upstream("postgresql"), make_upstream("postgresql")
    own = {name: BANK + drain(each, SOURCES, gateway=name) for name in "ab"}
    own["a"] += drain(whole, SOURCES, "whole", peers=True)
    with site_of(tmp_path, **own) as (a, b):
        card = account([a, b], 100)
        assert (pay(a, card, 1, "a1"), pay(b, card, 2, "b1")) == ("ok", "ok")
        assert b.cli("backup", tmp_path / "backup").returncode == 0
        assert pay(b, card, 4, "b2") == "ok"
        agree([a, b], card, 93)
        flush(b)
        assert b.stop() == 0 and b.cli("restore", "--replace", tmp_path / "backup").returncode == 0
        in_step(a, b.start())
        assert pay(b, card, 8, "b3") == "ok"
        agree([a, b], card, 85)

        # Without room, b takes no record; with it, it catches up.
        reload(b, f"disk.reserve = {2 * shutil.disk_usage(tmp_path).total}\n{own['b']}")
        assert pay(a, card, 16, "a2") == "ok"
        assert b.post("pay", {"id": "never"})[0] == 503 and b.sql("SELECT balance FROM accounts") == [(85,)]
        reload(b, own["b"])
        agree([a, b], card, 69)
        flush(a), flush(b)
    ids = ["a1", "a2", "b1", "b2", "b3"]
    for source in SOURCES[:2]:
        assert sorted((row["id"], row["_gateway"]) for row in each.rows(source)) == [(id, id[0]) for id in ids]
        assert sorted((row["id"], row["_peer"] or "a") for row in whole.rows(source)) == [(id, id[0]) for id in ids]
    updates = [row for row in each.rows("accounts") if row["_op"] == "update"]
    assert sorted(row["_old_balance"] - row["balance"] for row in updates) == [1, 2, 4, 8, 16]
    assert whole.rows("accounts")[-1]["balance"] == 69
