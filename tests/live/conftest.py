import pytest

from tests.live.clients import WebSocket

SITE = """
[streams.writes]
topic = "write/{k}"
fields = { k = "int", n = "int", note = "text", op = "text" }
[tables.t]
columns = "k INTEGER PRIMARY KEY, n INTEGER, note TEXT"
[pipelines.apply]
sql = "SELECT k, n, note, op FROM writes"
procedure = '''
DELETE FROM t WHERE k = :k AND :op = 'delete';
UPDATE OR REPLACE t SET k = :n WHERE k = :k AND :op = 'move';
UPDATE t SET n = n + 1 WHERE k % 7 = :k % 7 AND :op = 'many';
INSERT INTO t SELECT :k, :n, :note WHERE coalesce(:op, 'undo') = 'undo' ON CONFLICT DO UPDATE SET n = :n, note = :note;
SELECT abort('undone') WHERE :op = 'undo'
'''
alarm = { name = "negative", key = "k", when = "n < 0" }
"""


def write(gateway, *rows):
    status, answers = gateway.post("writes", [dict(zip(("k", "n", "op", "note"), row, strict=False)) for row in rows])
    assert status == 200 and not any("error" in each for each in answers), answers


@pytest.fixture
def dial():
    opened = []
    yield lambda gateway, **options: opened.append(WebSocket(gateway, **options)) or opened[-1]
    for each in opened:
        each.close()
