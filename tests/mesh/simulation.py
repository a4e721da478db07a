"""A bank on several gateways, through whatever a seed does to it. `python -m tests.mesh.simulation FIRST END`."""

import sys
import traceback
from collections import Counter
from contextlib import closing

from gateway.mesh.records import encode
from tests.mesh.world import SECOND, World, copy_of

CONFIG = '''
[streams.transfers]
id = "id"
replicate = true
fields = { id = "int", payer = "text", payee = "text", amount = "int" }

[streams.edits]
fields = { what = "text", item = "int", value = "int" }

[tables.accounts]
columns = "name TEXT PRIMARY KEY, balance INTEGER NOT NULL, last INTEGER"
replicate = { balance = "escrow" }

[tables.totals]
columns = "name TEXT PRIMARY KEY, total INTEGER NOT NULL"
replicate = { total = "counter" }

[tables.done]
columns = "id INT PRIMARY KEY, times INTEGER NOT NULL"
replicate = { times = "counter" }

[tables.items]
columns = "shelf INT, item INT, label TEXT, count INTEGER NOT NULL, high INT, low INT, PRIMARY KEY (shelf, item)"
replicate = { count = "counter", high = "max", low = "min" }

[pipelines.transfer]
sql = "SELECT id, payer, payee, amount FROM transfers"
procedure = """
SELECT abort('no such payer') WHERE :payer NOT NULL AND NOT EXISTS (SELECT 1 FROM accounts WHERE name = :payer);
UPDATE accounts SET balance = balance - :amount, last = :id WHERE name = :payer;
INSERT INTO accounts SELECT :payee, :amount, :id WHERE :payee NOT NULL
  ON CONFLICT DO UPDATE SET balance = balance + :amount;
INSERT INTO totals VALUES ('money', :amount * ((:payer IS NULL) - (:payee IS NULL))), ('transfers', 1)
  ON CONFLICT DO UPDATE SET total = total + excluded.total;
INSERT INTO done VALUES (:id, 1) ON CONFLICT DO UPDATE SET times = times + 1
"""
alarm = { key = "payee", when = "amount > 80" }

[pipelines.edit]
sql = "SELECT what, item, value FROM edits"
procedure = """
INSERT INTO items SELECT 1, :item, 'v' || :value, 1, :value, :value WHERE :what = 'put'
  ON CONFLICT DO UPDATE SET label = excluded.label, count = count + 1, high = :value, low = :value;
REPLACE INTO items SELECT 1, :item, 'r' || :value, 7, :value, :value WHERE :what = 'replace';
UPDATE OR IGNORE items SET item = :value % 3 WHERE item = :item AND :what = 'move';
DELETE FROM items WHERE item = :item AND :what = 'delete';
DELETE FROM accounts WHERE name = char(112 + :item) AND balance = 0 AND :what = 'close';
INSERT INTO totals VALUES ('edits', 1) ON CONFLICT DO UPDATE SET total = total + 1
"""
'''
# So small that splits outgrow it, and both sides need snapshots.
SHORT_LOG = 'peers.log_size = "1500B"\n' + CONFIG
ACCOUNTS = ["p", "q", "r"]
STEPS = 40
_TABLES = [
    *(f"SELECT * FROM {table} ORDER BY 1, 2" for table in ("accounts", "totals", "done", "items", "_peers")),
    "SELECT _id, name, key, raised_at, cleared_at FROM alarms ORDER BY 1",
]
_BOOKS = """
SELECT coalesce(min(balance), 0), total(balance), (SELECT total(total) FROM totals WHERE name = 'money') FROM accounts
"""


class Simulation:
    def __init__(self, seed):
        self.has_short_log = seed % 5 == 0
        self.world = World(SHORT_LOG if self.has_short_log else CONFIG, seed)
        self.random, self.seen = self.world.random, Counter()
        self.transfers = {}
        # What each gateway has acknowledged as done and still has on its disk: transfers' ids, and None for edits.
        self.kept, self.edits, self.backups = {}, 0, {}

    def run(self):
        with closing(self.world):
            return self._run()

    def _run(self):
        world = self.world
        world.on_commit = self._check_books
        first, *_ = world.site(self.random.choice([2, 3, 3, 4]))
        self._submit(first, [self._transfer(None, name, 100) for name in ACCOUNTS[:2]])
        for _ in range(6):
            world.step(0.26)
        world.trouble = self.random.choice([0, 0.1, 0.3])
        for _ in range(STEPS):
            if self.random.random() < 0.25:
                self._fault()
            for node in world.nodes:
                if node.is_up and not node.batch and self.random.random() < 0.3:
                    self._submit(node, [self._event(node) for _ in range(self.random.choice([1, 1, 2, 4]))])
            world.step(self.random.choice([0.01, 0.06, 0.3, 0.3]), failures=0.04)
        world.trouble = 0
        for node in world.nodes:
            if not node.is_up:
                node.start()
        world.heal()
        self._audit()
        return self.seen

    def _transfer(self, payer, payee, amount):
        body = {"id": len(self.transfers), "payer": payer, "payee": payee, "amount": amount}
        return "transfers", self.transfers.setdefault(body["id"], body)

    def _event(self, node):
        choose, chance = self.random.choice, self.random.random()
        if chance < 0.2 and not self.has_short_log:
            return "transfers", choose(list(self.transfers.values())[-6:])
        if chance < 0.35 and (funded := node.rows("SELECT name, balance FROM accounts WHERE balance > 0")):
            payer, everything = choose(funded)
            return self._transfer(payer, choose([None, *(name for name in ACCOUNTS if name != payer)]), everything)
        if chance < 0.45:
            return self._transfer(None, choose(ACCOUNTS), 60)
        if chance < 0.7:
            return self._transfer(*self.random.sample([*ACCOUNTS, None], 2), choose([1, 10, 25, 50, 50, 100]))
        what = choose(["put", "put", "put", "replace", "move", "delete", "close", "close"])
        return "edits", {"what": what, "item": self.random.randrange(3), "value": self.random.randrange(100)}

    def _submit(self, node, events):
        def answered(answers):
            for (_, body), answer in zip(events, answers, strict=True):
                # A gateway that remembers only the id answers with no row.
                for row in [row for rows in answer.values() for row in rows]:
                    self.seen[row["reason"] or "ok"] += 1
                    if row["ok"]:
                        self.kept.setdefault(node.id, []).append(body.get("id"))
                        self.edits += "id" not in body

        node.submit(events, answered)

    def _fault(self):
        world, node = self.world, self.random.choice(self.world.nodes)
        other = self.random.choice([each for each in world.nodes if each is not node])
        kinds = {"split": 4, "one way": 2, "heal": 4, "crash": 3, "skew": 2, "backup": 3, "restore": 3, "wipe": 1}
        (kind,) = self.random.choices([*kinds, "replace"], [*kinds.values(), 4])
        if not node.is_up:
            node.start()
        elif kind == "split":
            world.cut(node)
        elif kind == "one way":
            world.cuts.add((node.id, other.id))
        elif kind == "heal":
            world.cuts.clear()
        elif kind == "crash":
            node.crash()
        elif kind == "skew":
            node.skew = self.random.choice([-5, 5, -86_400, 86_400 * 365, -1_767_225_000]) * SECOND
        elif kind == "backup":
            self.backups[node.id] = (copy_of(node.db), list(self.kept.get(node.id, [])))
        elif not self._can_spare(node):
            return
        elif kind == "restore" and node.id in self.backups:
            backup, kept = self.backups[node.id]
            self.kept[node.id] = list(kept)
            node.restore(backup)
        elif kind == "wipe":
            self.kept[node.id] = []
            node.lose_database()
        elif kind == "replace" and other is world.nodes[0] and other.is_up and not other.wait:
            self.kept[node.id] = []
            world.remove(node, by=other)
            world.invite(by=other).enter()
            other.step(tick=True)
        self.seen[kind] += 1

    def _can_spare(self, node):
        """One disk is never lost, or the site could forget its members."""
        return node is not self.world.nodes[0]

    def _check_books(self, node):
        lowest, balances, money = node.rows(_BOOKS)[0]
        assert lowest >= 0, "a balance is negative"
        for name in ACCOUNTS:
            held = Counter()
            for holder, amount in node.replica.escrow.shares(("accounts", encode([name]), "balance")).items():
                held[node.replica.standing.owner(holder)] += amount
            assert min(held.values(), default=0) >= 0, "a share is negative"
        assert balances == money, "money is not conserved"

    def _audit(self):
        first, *others = nodes = self.world.nodes
        for query in _TABLES:
            assert all(node.rows(query) == first.rows(query) for node in others), f"replicas differ: {query}"
        done, totals = dict(first.rows("SELECT * FROM done")), Counter(dict(first.rows("SELECT * FROM totals")))
        kept = [each for own in self.kept.values() for each in own]
        assert set(done.values()) <= {1}, "a transfer did not take effect once"
        assert set(kept) - {None} <= set(done), "an acknowledged transfer is lost"
        assert totals["transfers"] == len(done)
        assert kept.count(None) <= totals["edits"] <= self.edits
        balances = Counter()
        for transfer in map(self.transfers.get, done):
            balances[transfer["payer"]] -= transfer["amount"]
            balances[transfer["payee"]] += transfer["amount"]
        stored = Counter(dict(first.rows("SELECT name, balance FROM accounts")))
        assert [stored[name] for name in ACCOUNTS] == [balances[name] for name in ACCOUNTS]
        ids = "SELECT id, count(*) FROM transfers GROUP BY id"
        assert all(node.rows(ids) == [(id, 1) for id, _ in first.rows(ids)] for node in nodes), "streams differ"
        for node in nodes:
            assert not node.replica.standing.is_frozen
            for table in ("_mesh_log", "_mesh_claims"):
                assert not (left := node.rows(f"SELECT * FROM {table}")), f"{table} is not cleared: {left}"
            self.seen += Counter({name: node.replica.counts[name] for name in ("snapshots", "borrows", "reversals")})
        name = max(ACCOUNTS, key=stored.__getitem__)
        if stored[name]:
            stream, body = self._transfer(name, None, stored[name])
            assert self.random.choice(nodes).decide(stream, **body)["transfer"][0]["ok"], "a share is stranded"


if __name__ == "__main__":
    seen = Counter()
    for seed in range(int(sys.argv[1]), int(sys.argv[2])):
        try:
            seen += Simulation(seed).run()
        except AssertionError as failure:
            print(f"seed {seed}: {failure}: {traceback.extract_tb(failure.__traceback__)[-1].line}")
    print(dict(seen))
