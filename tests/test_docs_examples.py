"""The configuration and SQL that the docs show are run.

A TOML block is taken for a whole gateway.toml. Any other fails until it has an entry in BEFORE or OTHER_FILES.
"""

import functools
import json
import re
import shutil
import socket
from contextlib import closing

import duckdb
import onnx.parser
import pytest

from gateway.bundles import keys
from gateway.cli.check import run_check
from gateway.cli.sql import run_sql
from gateway.core.log import Instant, Origin
from gateway.examples.catalog import example_folder
from gateway.files.drained import as_stored
from gateway.lifecycle.fetching.fleet import Access, read_targets
from gateway.passwords import hash_password
from hil.firmware.suite import load_suite
from tests.certificates import make_certificates
from tests.core.bench import SECOND, T0, Bench
from tests.drains.parcels import Courier, parcel
from tests.lifecycle.support import bundle, times
from tests.test_docs import PAGES, PROJECT, blocks
from tests.test_docs_commands import typed_lines


def _named(language):
    """By page and first line, which an edit elsewhere on the page leaves alone."""
    found = [
        (f"{page.name} {block.splitlines()[0].split('  #')[0].strip()}", block)
        for page in PAGES
        for block in blocks(page, language)
    ]
    names = [name for name, _ in found]
    return {name + " again" * names[:at].count(name): block for at, (name, block) in enumerate(found)}


TOML = _named("toml")
QUERIES = [
    (page.name, words[-1])
    for page in PAGES
    for words in typed_lines(page)
    if words[0] == "sql" and page.name != "recipes.md"  # formats/test_recipes.py runs those, with their messages
]

READINGS = '[streams.readings]\ntopic = "plant/{machine}"\nfields = { level = "float", spread = "float" }\n'
WEAR = READINGS + '[pipelines.health]\nsql = "SELECT level, spread FROM readings"\nmodel = "wear"\n'
WEAR_BUNDLE = WEAR + '[models.wear]\npath = "wear.bundle"\n'
FEATURES = """
[streams.features]
fields = { card = "text", amount = "int", payments_today = "int", usual_amount = "float" }
"""
TOP_UPS = """
[streams.calls]
fields = { name = "text", cents = "int" }
[tables.accounts]
columns = "name TEXT PRIMARY KEY, balance INTEGER"
[pipelines.top_ups]
sql = "SELECT name, cents FROM calls"
"""
FIRST_SITE = (PROJECT / "packaging/debian/gateway.toml").read_text()
FIRST_STREAM = FIRST_SITE + TOML["first-site.md [streams.readings]"]

# What a fragment takes for granted.
BEFORE = {
    "first-site.md [streams.readings]": FIRST_SITE,
    "first-site.md [mqtt.users.boiler]": FIRST_STREAM.replace('"127.0.0.1"', '"0.0.0.0"', 1),
    "first-site.md [drains.archive]": FIRST_STREAM,
    'procedures.md procedure = "rules.py:top_up"': TOP_UPS,
    "models.md [models.fraud]": FEATURES,
    'models.md outputs = { risk = "output_probability[1]", label = "output_label" }': WEAR
    + '[models.wear]\npath = "zipmap.onnx"\ninputs = ["level", "spread"]\n',
    "model-updates.md [models.wear]": WEAR,
    "model-delivery.md [models.wear.updates]": WEAR_BUNDLE,
    "model-delivery.md [models.wear.updates] again": WEAR_BUNDLE,
    "parquet.md [drains.lake]": READINGS,
    "destinations.md [drains.warehouse]": READINGS,
    "destinations.md [drains.cloud]": READINGS,
    "destinations.md [drains.api]": READINGS,
}
# For tables that no stream fills.
ROWS = {
    "sql.md [tables.stock]": "INSERT INTO stock VALUES ('a', 1); UPDATE stock SET available = 0",
    "sql.md [tables.products]": "INSERT INTO products VALUES ('a', 'north', 'tea', 2, 250)",
    'procedures.md procedure = "rules.py:top_up"': "INSERT INTO accounts VALUES ('a', 0)",
}
NUMBERS = (1, 100, 2, 95)
# Pipelines that the made-up events rightly leave empty.
UNMOVED = {"takeover", "never_confirmed"}
ZIPMAP = """
<ir_version: 8, opset_import: ["" : 17, "ai.onnx.ml" : 1]>
classifier (float[N, 2] X) => (int64[N] output_label, seq(map(int64, float)) output_probability) {
    shares = Softmax(X)
    output_label = ArgMax<axis = 1, keepdims = 0>(shares)
    output_probability = ai.onnx.ml.ZipMap<classlabels_int64s = [0, 1]>(shares)
}
"""


@pytest.fixture(scope="module")
def named_files(tmp_path_factory):
    """Stand-ins for all the files that the blocks name."""
    make_certificates(folder := tmp_path_factory.mktemp("docs"), servers=["gateway"])
    for name in ("devices-ca.pem", "db-ca.pem", "fleet-ca.pem"):
        shutil.copy(folder / "ca.pem", folder / name)
    for name in {name for block in TOML.values() for name in re.findall(r'_file = "(.*?)"', block)}:
        (folder / name).write_text("hush")
    (folder / "wear.onnx").write_bytes(times(1, width=2))
    (folder / "fraud.onnx").write_bytes(times(1, width=3))
    (folder / "zipmap.onnx").write_bytes(onnx.parser.parse_model(ZIPMAP).SerializeToString())
    (folder / "wear.bundle").write_bytes(bundle(times(1, 2), 1, "wear", ("level", "spread"), ("risk",)).to_bytes())
    (folder / "fleet.key").write_bytes(keys.new_private_key())
    (folder / "rules.py").write_text(*blocks(PROJECT / "docs/procedures.md", "python"))
    return folder


@pytest.fixture
def folder(named_files, tmp_path, monkeypatch):
    monkeypatch.setenv("GATEWAY_DATA_DIR", ".")
    monkeypatch.setattr(socket.socket, "connect", lambda _, address: pytest.fail(f"it contacted {address}"))
    return shutil.copytree(named_files, tmp_path / "site")


@functools.cache
def _password_hash():
    return hash_password(b"hush")


def filled_in(name, folder):
    text = re.sub('password_hash = ".*…"', lambda _: f'password_hash = "{_password_hash()}"', TOML[name])
    return BEFORE.get(name, "") + text.replace("ed25519:…", keys.public_key(folder / "fleet.key"))


def play(bench):
    """A made-up event for each number, a second apart, on every stream. Then windows close."""
    for stream in bench.site.streams.values():
        stream.table = as_stored(stream)  # so that one kind of row does for every format
    for step, number in enumerate(NUMBERS):
        values = {"int": number, "float": number + 0.5, "text": "a", "bool": True, "time": T0 + step * SECOND}
        values["floats"] = [at % 7 * number for at in range(256)]
        for name, stream in bench.site.streams.items():
            row = {column: values[kind] for column, kind in stream.columns.items()}
            row |= {"rate": 12_000, "shaft_hz": 30} if "rate" in row else {}
            row |= {column: str(step) for column in stream.config.id if stream.columns[column] == "text"}
            event = (Origin(name, is_row=True), json.dumps(row).encode())
            bench.engine.process([event], Instant(T0 + step * SECOND, step * SECOND), False, False)
    bench.finish()


def load_fleet(block, folder, monkeypatch):
    monkeypatch.setenv("QUARRY_TOKEN", "hush")
    (folder / "fleet.toml").write_text(block)
    assert [each.name for each in read_targets([str(folder / "fleet.toml")], Access())] == ["mill", "quarry"]


def load_scenario(block, folder, _):
    (folder / "mine.toml").write_text(block)
    assert list(load_suite(folder / "mine.toml", seed=1).scenarios) == ["mine"]


def load_rig(block, folder, _):
    door = '[sources.door]\nkind = "serial"\nport = "none"\n[streams.doors]\nsource = "door"\nformat = "value"\n'
    files = {"rig.toml": block, "site/gateway.toml": door, "build/door.elf": "\x7fELF", "slam.txt": "1\n2\n"}
    for name, text in (files | {"mine.toml": '[[step]]\nstimulus = "slam"\nexpect.pin = "low"'}).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    assert load_suite(folder / "mine.toml", seed=1).source == "door"


OTHER_FILES = {
    "model-delivery.md # fleet.toml": load_fleet,
    "firmware-rig.md description": load_scenario,
    "firmware-rig.md [[step]]": load_scenario,
    "firmware-rig.md site": load_rig,
}


@pytest.mark.parametrize("name", TOML)
def test_a_toml_block_runs(name, folder, monkeypatch):
    for start, load in OTHER_FILES.items():
        if name.startswith(start):
            load(TOML[name], folder, monkeypatch)
            return
    with socket.create_server(("127.0.0.1", 0)) as s3:
        if "s3://" in TOML[name] and "[drains.lake]" in TOML[name]:
            monkeypatch.setenv("GATEWAY_DRAINS__LAKE__ENDPOINT", f"http://127.0.0.1:{s3.getsockname()[1]}")
        with closing(Bench(folder, filled_in(name, folder))) as bench:
            run_check(bench.site.settings, as_json=True)
            bench.db.executescript(ROWS.get(name, ""))
            play(bench)
            assert bench.reasons() == []
            empty = {each for each in bench.site.pipelines if not bench.rows(f"SELECT 1 FROM {each}")}
            assert empty <= UNMOVED or name.startswith("recipes.md")


def test_no_entry_has_outlived_its_block():
    assert BEFORE.keys() | ROWS.keys() <= TOML.keys()
    assert [start for start in OTHER_FILES if not any(name.startswith(start) for name in TOML)] == []


def _example(name):
    def site(folder):
        shutil.copytree(example_folder(name), folder, dirs_exist_ok=True)
        return (folder / "gateway.toml").read_text()

    return site


# For each page that shows `gateway sql`: the site that it means, and the columns that come back.
ASKED = {
    "README.md": (_example("pump"), "pump risk"),
    "first-site.md": (lambda _: FIRST_STREAM, "machine level"),
    "sql.md": (lambda _: TOML["sql.md [streams.trades]"], "reason _seq _time _arrived symbol ts price"),
    "bridge.md": (lambda _: TOML["bridge.md [sources.motor]"], "_time device what count"),
    "backups.md": (lambda _: TOML["procedures.md [streams.transfers]"], "name balance"),
}


@pytest.mark.parametrize(("page", "query"), QUERIES)
def test_a_query_runs(page, query, folder, capsys):
    site, columns = ASKED[page]
    with closing(Bench(folder, site(folder))) as bench:
        play(bench)
    run_sql(bench.site.settings, query, as_json=False)
    assert set(capsys.readouterr().out.splitlines()[0].split()) >= set(columns.split())


def test_the_sql_block_reads_what_a_drain_wrote(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shown = _named("sql")
    assert list(shown) == ["parquet.md -- DuckDB"]
    with closing(Courier(tmp_path, {"url": "file://lake"})) as drain:
        drain.send(parcel({"level": "float"}, [(1.5,), (2.5,)]))
    with duckdb.connect(config={"autoinstall_known_extensions": False, "threads": 1}) as db:
        assert db.sql(*shown.values()).select("level").fetchall() == [(1.5,), (2.5,)]
