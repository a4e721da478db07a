"""The configuration under test. Its tables keep a row for each event, so that the audit can count effects."""

from pathlib import Path

ACCOUNTS, OPENING_CENTS = 40, 100_000
# A payment above this raises the alarm, and is often more than one gateway's share.
LARGE_CENTS = 30_000
REPLICATED_TABLES = ("accounts", "tills", "holds", "receipts", "payments_seen", "readings_seen")


def write_accounts(folder: Path, accounts: int = ACCOUNTS, cents: int = OPENING_CENTS) -> None:
    rows = "".join(f"{account},{cents}\n" for account in range(accounts))
    (folder / "accounts.csv").write_text(f"account,balance\n{rows}")


def shop(name: str) -> str:
    """The gateway's name is in its decisions, which tells a second decision from the first one sent again."""
    return f"""
[streams.payments]
topic = "shop/payment"
id = "event"
replicate = true
fields = {{ event = "int", till = "int", payer = "int", payee = "int", cents = "int" }}

[streams.readings]
topic = "shop/reading"
id = "event"
fields = {{ event = "int" }}

[tables.accounts]
columns = "account INTEGER PRIMARY KEY, balance INTEGER NOT NULL CHECK (balance >= 0), spent INTEGER NOT NULL DEFAULT 0"
replicate = {{ balance = "escrow", spent = "counter" }}
load = "accounts.csv"

[tables.tills]
columns = "till INTEGER PRIMARY KEY, cents INTEGER NOT NULL, largest INTEGER, smallest INTEGER, last_event INTEGER"
replicate = {{ cents = "counter", largest = "max", smallest = "min", last_event = "lww" }}

[tables.holds]
columns = "account INTEGER PRIMARY KEY, event INTEGER, renewals INTEGER NOT NULL"
replicate = {{ renewals = "counter" }}

[tables.receipts]
columns = "event INTEGER PRIMARY KEY, times INTEGER NOT NULL, cents INTEGER NOT NULL"
replicate = {{ times = "counter", cents = "counter" }}

[tables.payments_seen]
columns = "event INTEGER PRIMARY KEY, times INTEGER NOT NULL"
replicate = {{ times = "counter" }}

[tables.readings_seen]
columns = "event INTEGER PRIMARY KEY, times INTEGER NOT NULL"
replicate = {{ times = "counter" }}

[pipelines.outcomes]
sql = "SELECT event, till, payer, payee, cents, '{name}' AS decider FROM payments"
procedure = '''
SELECT abort('insufficient funds') FROM accounts WHERE account = :payer AND balance < :cents;
UPDATE accounts SET balance = balance + :cents WHERE account = :payee;
UPDATE accounts SET balance = balance - :cents, spent = spent + :cents WHERE account = :payer;
INSERT INTO receipts VALUES (:event, 1, :cents) ON CONFLICT DO UPDATE SET times = times + 1, cents = cents + :cents;
INSERT INTO tills VALUES (:till, :cents, :cents, :cents, :event) ON CONFLICT DO UPDATE
  SET cents = cents + :cents, largest = max(largest, :cents), smallest = min(smallest, :cents), last_event = :event;
INSERT INTO holds VALUES (:payer, :event, 0) ON CONFLICT DO UPDATE SET event = :event, renewals = renewals + 1;
DELETE FROM holds WHERE account = :payee
'''
alarm = {{ name = "large", key = "till", when = "cents > {LARGE_CENTS}", clear = "cents < 50" }}
columns = ["event", "decider", "ok", "reason"]
publish = "shop/answer"

[pipelines.count_payments]
sql = "SELECT event FROM payments"
procedure = "INSERT INTO payments_seen VALUES (:event, 1) ON CONFLICT DO UPDATE SET times = times + 1"

[pipelines.count_readings]
sql = "SELECT event, '{name}' AS decider FROM readings"
procedure = "INSERT INTO readings_seen VALUES (:event, 1) ON CONFLICT DO UPDATE SET times = times + 1"
publish = "shop/answer"
"""
