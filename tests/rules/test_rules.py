"""Rules that are applied to a running gateway."""

import json
import tomllib

import pytest

from gateway.store.database import inspecting
from hil.harness import Gateway, free_port, wait_until
from tests.operations.support import edit, operate, printed
from tests.rules.support import done, get, refusal

SITE = """
[limits]
console_rules = 3
watched_keys = 5

[streams.readings]
topic = "plant/{motor}/reading"
fields = { degrees = "float", note = "text" }

[streams.panel]
topic = "alarms/panel/{lamp}"
fields = { lit = "bool" }

[pipelines.watch]
sql = "SELECT motor, degrees, note, count(*) OVER (PARTITION BY motor) AS n FROM readings"
columns = ["motor", "degrees", "note"]
alarm = [
  { name = "hot", key = "motor", when = "degrees > 90", clear = "degrees < 80" },
  { name = "odd", when = "hex(note) = '21' AND n > 0" },
]
publish = { topic = "plant/{motor}/command", on = "raise", payload = "STOP", retain = true }

[streams.beats]
fields = { motor = "text", degrees = "float" }

[pipelines.pulse]
sql = "SELECT motor, degrees FROM beats"

[pipelines.copy]
sql = "SELECT motor, degrees FROM readings"
"""


def over(limit, pipeline="watch", **more):
    conditions = [{"column": "degrees", "op": ">", "value": limit}]
    return {"pipeline": pipeline, "key": ["motor"], "conditions": conditions} | more


def rules(gateway):
    return {rule["name"]: rule for rule in get(gateway, "/v1/rules")}


def feed(gateway, stream="readings", **degrees):
    assert gateway.post(stream, [{"motor": motor, "degrees": each} for motor, each in degrees.items()])[0] == 200


def open_alarms(gateway):
    return gateway.sql("SELECT name, key FROM alarms WHERE cleared_at IS NULL ORDER BY 1, 2")


def stored(gateway, what):
    with inspecting(gateway.data_dir / "gateway.db") as db:
        return [value for (value,) in db.execute(f"SELECT {what}")]


def commanded(gateway):
    return stored(gateway, "CAST(topic AS TEXT) FROM _mqtt_retained")


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Gateway(tmp_path_factory.mktemp("site"), SITE) as gateway:
        yield gateway
        assert "Traceback" not in gateway.log


def test_a_rule_takes_effect_at_once_and_outlives_kills_reloads_and_table_loads(start):
    gateway = start(SITE + '[tables.notes]\ncolumns = "id INTEGER PRIMARY KEY"')
    feed(gateway, a=95)
    written, runs = gateway.file.read_text(), stored(gateway, "origin FROM _runs")
    edit(gateway, "degrees > 90", "degrees > half-made [")
    assert done(gateway, "PUT", "/v1/rules/warm", over(50))["sends_commands"] is False
    hot = rules(gateway)["hot"]
    assert (hot["origin"], hot["is_simple"], hot["sends_commands"]) == ("file", True, True)
    hot["conditions"][0]["value"] = 70
    hot["clear"]["conditions"][0]["value"] = 40
    hot = done(gateway, "PUT", "/v1/rules/hot", hot)
    assert (hot["when"], hot["overrides_file"], hot["sends_commands"]) == ("degrees > 70", True, True)
    feed(gateway, a=45, b=60, c=75)
    raised = [("hot", "a"), ("hot", "c"), ("warm", "b"), ("warm", "c")]
    assert (open_alarms(gateway), commanded(gateway)) == (raised, ["plant/a/command", "plant/c/command"])
    assert stored(gateway, "origin FROM _runs") == runs, "the engine was made anew"

    gateway.kill()
    gateway.file.write_text(written)
    (gateway.folder / "notes.csv").write_text("id\n1\n")
    assert gateway.cli("table", "load", "notes", gateway.folder / "notes.csv").returncode == 0
    operate(gateway.start(), "reload")
    assert (open_alarms(gateway), rules(gateway)["hot"]) == (raised, hot)

    done(gateway, "DELETE", "/v1/rules/warm")
    done(gateway, "DELETE", "/v1/rules/hot")
    assert open_alarms(gateway) == raised[:2]
    feed(gateway, a=79, c=85, d=75)
    assert (open_alarms(gateway), rules(gateway)["hot"]["origin"]) == ([("hot", "c")], "file")
    assert "only be removed there" in refusal(gateway, "DELETE", "/v1/rules/hot")


def test_a_rule_that_an_edit_makes_impossible_is_set_aside_and_comes_back(start):
    gateway = start(SITE)
    done(gateway, "PUT", "/v1/rules/warm", over(50, "copy", hold="1500ms"))
    gateway.stop()
    edit(gateway, "motor, degrees FROM readings", "motor FROM readings")
    problem = "the pipeline has no column `degrees`"
    assert f"SET ASIDE: {problem}" in (checked := gateway.cli("check")).stdout
    assert checked.returncode == 0
    assert rules(gateway.start())["warm"]["problem"] == problem
    assert f"`warm` is set aside: {problem}" in gateway.log
    done(gateway, "PUT", "/v1/rules/other", over(1))
    edit(gateway, "motor FROM readings", "motor, degrees FROM readings")
    operate(gateway, "reload")
    listed = printed(gateway.cli("alarms", "rules", "--json"))[-1]
    pasted = {"name": "warm", "key": ["motor"], "when": "degrees > 50", "hold": "1500ms", "severity": "warning"}
    assert (listed["problem"], tomllib.loads(f"alarm = {listed['toml']}")["alarm"]) == (None, pasted)

    (gateway.data_dir / "alarm-rules.json").write_text("{")
    assert "alarm-rules.json" in refusal(gateway, "POST", "/v1/reload")
    assert "warm" in rules(gateway)


def test_a_rule_is_applied_at_a_gateway_that_has_entered_a_site(start):
    gateway = start(SITE)
    operate(gateway, "peers/create", name="north", address=f"127.0.0.1:{free_port()}")
    feed(gateway, a=95)
    done(gateway, "PUT", "/v1/rules/hot", over(70))
    feed(gateway, a=75, b=75)
    assert (open_alarms(gateway), get(gateway, "/v1/site")["name"]) == ([("hot", "a"), ("hot", "b")], "north")
    assert gateway.stop() == 0


@pytest.mark.parametrize(
    ("name", "rule", "cause"),
    [
        ("a%20b", over(1), "a name starts with a letter"),
        ("_disk", over(1), "a name starts with a letter"),
        ("new", over(1, "wach"), "Did you mean `watch`"),
        ("hot", over(1, "copy"), "in pipeline `watch`"),
        ("panel", over(1), "so no device may"),
        ("new", over("warm"), "must be compared with a number"),
        ("new", over(None), "needs a value"),
        ("new", over(1, key=["moter"]), "Did you mean `motor`"),
        ("new", over(1, key=["degrees"]), "an alarm of its own"),
        ("new", over(1, hold="soon"), "hold: "),
        ("new", over(1, silent="5s"), "one of `conditions`, `when` and `silent`"),
        ("new", over(1, colour="red"), "unknown field `colour`"),
        ("new", {"pipeline": "watch", "silent": "0s"}, "needs a time"),
        ("new", {"pipeline": "watch", "when": "hex(note) = '22'"}, "cannot use hex()"),
    ],
)
def test_a_bad_rule_changes_nothing(shared, name, rule, cause):
    before = rules(shared)
    assert cause in refusal(shared, "PUT", f"/v1/rules/{name}", rule)
    assert rules(shared) == before


def test_a_rule_that_cannot_be_written_down_is_not_applied(shared):
    (file := shared.data_dir / "alarm-rules.json").unlink(missing_ok=True)
    file.mkdir()
    assert "cannot write" in refusal(shared, "PUT", "/v1/rules/new", over(1))
    file.rmdir()
    assert "new" not in rules(shared)


def test_sql_from_the_file_may_be_kept_and_rules_and_their_keys_are_bounded(shared):
    odd = rules(shared)["odd"]
    assert not odd["is_simple"]
    assert "does not store `n`" in refusal(shared, "POST", "/v1/rules/preview", odd)
    assert done(shared, "PUT", "/v1/rules/odd", odd | {"severity": "info"})["when"] == odd["when"]
    done(shared, "PUT", "/v1/rules/one", over(1))
    assert "has a rule `one`" in refusal(shared, "PUT", "/v1/rules/one", over(1, "copy"))
    done(shared, "PUT", "/v1/rules/two", over(100))
    assert "limits.console_rules, 3" in refusal(shared, "PUT", "/v1/rules/three", over(1))
    done(shared, "PUT", "/v1/rules/two", over(200))
    feed(shared, **dict.fromkeys("abcdefg", 2))
    assert (len(open_alarms(shared)), shared.status()["pipelines"]["watch"]["unwatched"]) == (5, 2)
    kept = json.loads((shared.data_dir / "alarm-rules.json").read_text())["rules"]
    assert kept["two"] == over(200)
    for name in kept:
        done(shared, "DELETE", f"/v1/rules/{name}")


def test_a_preview_of_silence_and_holds_is_what_the_running_gateway_raised(shared):
    timed = {
        "quiet": {"pipeline": "pulse", "key": ["motor"], "silent": "300ms"},
        "long": over(50, "pulse", hold="200ms"),
    }
    for name, rule in timed.items():
        done(shared, "PUT", f"/v1/rules/{name}", rule)
    feed(shared, "beats", x=60, y=10)
    wait_until(lambda: len(open_alarms(shared)) == 3, "the timers")
    feed(shared, "beats", x=10)
    wait_until(lambda: len(open_alarms(shared)) == 2 and ("quiet", "x") in open_alarms(shared), "the timers")
    for name, rule in timed.items():
        # A live timer is looked at once a second, so a silence is stamped later.
        columns = ["key", "cleared_at", *["raised_at"] * (name == "long")]
        live = shared.sql(f"SELECT {', '.join(columns)} FROM alarms WHERE name = '{name}' ORDER BY rowid DESC")
        tried = done(shared, "POST", "/v1/rules/preview", rule)["alarms"]
        assert [tuple(each[column] for column in columns) for each in tried] == live
        done(shared, "DELETE", f"/v1/rules/{name}")
