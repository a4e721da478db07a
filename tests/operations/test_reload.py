import itertools
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

from gateway.passwords import hash_password
from hil.harness import wait_until
from tests.mqtt.helpers import SITE, reading, stored
from tests.operations.support import edit, operate, readings
from tests.sources.support import config, connected, state, stored_up_to

COUNTING = """
[pipelines.counted]
sql = "SELECT count(*) OVER (PARTITION BY device) AS so_far, 'old' AS version FROM readings"
"""


def test_reloads_under_load_lose_no_event_no_client_and_no_window(start, join):
    gateway, stop, numbers = start(SITE + COUNTING), threading.Event(), itertools.count()
    flood = (reading(next(numbers)) for _ in iter(stop.is_set, True))
    with ThreadPoolExecutor() as pool:
        flooding = pool.submit(join(gateway).publish_all, "in/a", flood)
        try:
            wait_until(lambda: gateway.status()["seq"])
            edit(gateway, "'old'", "'new'")
            operate(gateway, "reload")
            wait_until(lambda: gateway.sql("SELECT 1 FROM counted WHERE version = 'new' LIMIT 1"))
            edit(gateway, "'new'", "'newer'")
            gateway.process.send_signal(signal.SIGHUP)
            wait_until(lambda: gateway.sql("SELECT 1 FROM counted WHERE version = 'newer' LIMIT 1"))
        finally:
            stop.set()
        flooding.result()
    total = next(numbers)
    assert stored(gateway, "a") == list(range(total))
    assert gateway.sql("SELECT max(so_far) FROM counted") == [(total,)]
    assert gateway.status()["streams"]["readings"]["rows"] == total


def test_a_bad_configuration_is_refused_and_the_old_one_goes_on(start):
    good = SITE + COUNTING + """procedure = "SELECT abort('refused')" \n"""
    gateway = start(good)
    gateway.post("readings", readings(0))
    (gateway.folder / "bad.csv").write_text("k\nx\n")
    faults = {
        good + "[": "not valid TOML",
        good.replace("FROM readings", "FROM nothing"): "nothing",
        good.replace('n = "int"', 'n = "float"'): "has stored values",
        good.replace("'old'", "'new'") + '[tables.t]\ncolumns = "k INTEGER PRIMARY KEY"\nload = "bad.csv"': "line 2",
        'data_dir = "elsewhere"' + good: "data_dir: changing it needs a restart",
        'mqtt.host = "localhost"' + good: "mqtt.host: changing it needs a restart",
        good + '[sources.plant]\nkind = "mqtt"\nurl = "mqtt://127.0.0.1:1"': "sources.plant: changing it",
    }
    for so_far, (text, words) in enumerate(faults.items(), 2):
        gateway.file.write_text(text)
        status, answer = gateway.request("/v1/reload", {})
        assert (status, words in answer.decode()) == (400, True), answer
        row = {"so_far": so_far, "version": "old", "ok": False, "reason": "refused"}
        assert gateway.post("readings", readings(0)[0])[1]["counted"] == [row]
    result = gateway.cli("reload")
    assert (result.returncode, "sources.plant" in result.stderr) == (2, True)
    gateway.file.write_text(good + "[")
    gateway.process.send_signal(signal.SIGHUP)
    wait_until(lambda: gateway.log.count("not valid TOML") == 2)
    assert gateway.post("readings", readings(0))[0] == 200


def test_procedure_files_and_new_tables_are_taken_up(site):
    gateway = site(SITE + COUNTING + 'procedure = "rules.py:judge"\n')
    rules = gateway.folder / "rules.py"
    rules.write_text("def judge(row, db):\n    db.abort('first')\n")
    gateway.start()
    rules.write_text("def judge(row, db):\n    db.abort(db.value('SELECT word FROM words'))\n")
    (gateway.folder / "words.csv").write_text("word\nsecond\n")
    edit(
        gateway, "[pipelines.counted]", '[tables.words]\ncolumns = "word TEXT"\nload = "words.csv"\n[pipelines.counted]'
    )
    assert gateway.post("readings", readings(0)[0])[1]["counted"][0]["reason"] == "first"
    assert gateway.cli("reload").returncode == 0
    assert gateway.post("readings", readings(0)[0])[1]["counted"][0]["reason"] == "second"


def test_users_change_for_clients_that_stay_connected(start, join, dial):
    old_hash, new_hash = hash_password(b"old"), hash_password(b"new")
    leaver = f'[mqtt.users.leaver]\npassword_hash = "{old_hash}"\n'
    gateway = start(f'{SITE}{leaver}[mqtt.users."*"]\n[mqtt.users.till]\npassword_hash = "{old_hash}"\npublish = []\n')
    till, gone = (join(gateway, user=user, password="old", to="out/#") for user in ("till", "leaver"))
    assert (till.publish("in/a", reading(1)), gone.publish("in/a", reading(2))) == (0x87, 0)
    edit(gateway, leaver, "")
    edit(gateway, f'{old_hash}"\npublish = []', f'{new_hash}"')
    operate(gateway, "reload")
    assert (till.publish("in/a", reading(3)), gone.publish("in/a", reading(4))) == (0, 0x87)
    assert (till.payloads(), gone.payloads()) == ([reading(2), reading(3)], [reading(2)])
    assert [dial(gateway).connect(user="till", password=word).connack.reason for word in ("old", "new")] == [0x86, 0]


def test_a_source_subscribes_anew_on_the_same_connection(mosquitto, start, device):
    broker = mosquitto()
    gateway, sender = connected(start(config(broker.port))), device(broker.port)
    edit(gateway, "in/{device}", "moved/{device}")
    operate(gateway, "reload")
    filters = "SELECT value FROM _meta WHERE key = 'filters of plant'"
    wait_until(lambda: gateway.stored(filters) == [('["moved/+"]',)], "the old filter to be given up")
    sender.send(1)
    sender.send(2, topic="moved/a")
    assert stored_up_to(gateway, 2) == [2]
    assert (state(gateway)["received"], gateway.log.count("is connected")) == (1, 1)
