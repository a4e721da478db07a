"""What a backup holds besides the database."""

from tests.access.support import SITE, ask, make_token, trail, works

RULE = {"pipeline": "high", "conditions": [{"column": "n", "op": "<", "value": 0}]}


def test_a_restore_brings_back_that_days_rules_tokens_and_trail(start, tmp_path):
    gateway = start(SITE)
    earlier = make_token(gateway, "earlier", "operate")
    assert ask(gateway, "PUT /v1/rules/low", RULE, earlier).status == 200
    assert gateway.cli("backup", tmp_path / "backup.zip").returncode == 0
    later = make_token(gateway, "later", "read")
    assert ask(gateway, "DELETE /v1/rules/low").status == 200
    gateway.kill()
    assert gateway.cli("restore", tmp_path / "backup.zip", "--replace").returncode == 0

    gateway.start()
    assert [each["action"] for each in trail(gateway)] == ["start", "rule set", "token create", "start"]
    assert [rule["name"] for rule in ask(gateway, "GET /v1/rules").json] == ["high", "low"]
    assert (works(gateway, earlier), works(gateway, later)) == (True, False)
    (former,) = gateway.data_dir.glob("replaced/*/access/changes.jsonl")
    assert "rule remove" in former.read_text()
