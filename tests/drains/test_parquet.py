"""Parquet in a folder and in S3, on simulated rows."""

import itertools
import json
import math
import os
import random
import shutil
import subprocess
import sys
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import duckdb
import pyarrow.parquet
import pytest

from gateway.drains.destination import Outage, Parcel, Span
from gateway.drains.destinations.lake import encoding, folder
from gateway.errors import ConfigError
from gateway.times import DAY, EARLIEST, LATEST, SPANS
from gateway.values import INT_MAX, INT_MIN
from tests.drains.parcels import GATEWAY, ORIGIN, OWN_COLUMNS, T0, notes, parcel, samples

both = pytest.mark.parametrize("upstream", ["folder", "s3"], indirect=True)
in_a_folder = pytest.mark.parametrize("upstream", ["folder"], indirect=True)
NULL = "__HIVE_DEFAULT_PARTITION__"
LOGIN = {"access_key_id": "box", "secret_access_key": "hush"}


def timed(times, after=0, until=None):
    rows = [(f"{ORIGIN}-{seq}", GATEWAY, seq, time) for seq, time in enumerate(times, after + 1)]
    span = Span("readings", ORIGIN, after, until or after + len(rows))
    return Parcel(
        span, OWN_COLUMNS, lambda: (list(zip(*rows[at : at + 7], strict=True)) for at in range(0, len(rows), 7))
    )


def seqs_by_folder(upstream):
    root, found = upstream.folder() / "readings", {}
    for file in sorted(root.rglob("*.parquet")):
        seqs = pyarrow.parquet.ParquetFile(file).read()["_seq"].to_pylist()
        found.setdefault(str(file.parent.relative_to(root)), []).extend(seqs)
    return found


def duck(upstream, what):
    db = duckdb.connect(config={"autoinstall_known_extensions": False, "threads": 1})
    files = f"{upstream.folder()}/readings/**/*.parquet"
    return db.sql(f"SELECT {what} FROM read_parquet(?, hive_partitioning = true) ORDER BY _seq", params=[files])


@in_a_folder
def test_duckdb_reads_the_types(upstream, courier):
    columns = {"n": "int", "x": "float", "date": "text", "ok": "bool", "seen": "time", "wave": "floats"}
    sent = parcel(columns, [(7, 0.1, "a", 1, T0 + 5, samples(0.5, math.nan)), (None,) * 6])
    courier(upstream.keys() | {"partition": "hour"}).send(sent)
    table = duck(upstream, "* EXCLUDE (_row_id, _gateway, _seq, _time)")
    assert dict(zip(table.columns, map(str, table.types), strict=True)) == {
        "n": "BIGINT",
        "x": "DOUBLE",
        "date": "VARCHAR",
        "ok": "BOOLEAN",
        "seen": "TIMESTAMP WITH TIME ZONE",
        "wave": "FLOAT[]",
        "event_date": "DATE",
        "event_hour": "BIGINT",
    }
    rows = duck(upstream, "n, x, date, ok, epoch_us(seen), wave, event_date::TEXT").fetchall()
    assert rows == [(7, 0.1, "a", True, T0 + 5, [0.5, None], "2026-01-01"), (*[None] * 6, "2026-01-01")]
    assert pyarrow.parquet.read_table(upstream.folder()).num_rows == 2


@in_a_folder
@pytest.mark.parametrize(
    ("grain", "folders"),
    [
        ("month", ["event_month=2026-01", "event_month=2025-12", "event_month=1969-12", "event_month=0001-01"]),
        ("day", ["event_date=2026-01-01", "event_date=2025-12-31", "event_date=1969-12-31", "event_date=0001-01-02"]),
        ("hour", [f"event_date={day}/event_hour={hour}" for day, hour in [
            ("2026-01-01", 0), ("2025-12-31", 23), ("1969-12-31", 23), ("0001-01-02", 0)]]),
    ],
)  # fmt: skip
def test_partitions_and_times_beyond_the_calendar(upstream, courier, grain, folders):
    times = [T0, T0 - 1, -1, EARLIEST, INT_MIN, T0 + SPANS["hour"] - 1, INT_MAX, LATEST + DAY * 9]
    courier(upstream.keys() | {"partition": grain}).send(timed(times))
    elsewhere = "/".join(f"{part.partition('=')[0]}={NULL}" for part in folders[0].split("/"))
    assert seqs_by_folder(upstream) == dict(zip([*folders, elsewhere], [[1, 6], [2], [3], [4], [5, 7, 8]], strict=True))
    assert duck(upstream, "_seq").fetchall() == [(seq,) for seq in range(1, 9)]


@in_a_folder
def test_a_key_never_hides_a_column(upstream, courier):
    courier(upstream.keys()).send(parcel({"Event_Date": "text"}, [("mine",)]))
    assert duck(upstream, "Event_Date, event_date_::TEXT").fetchall() == [("mine", "2026-01-01")]


@in_a_folder
def test_a_broken_clock_makes_a_bounded_number_of_files_and_a_retry_keeps_to_them(upstream, courier, monkeypatch):
    monkeypatch.setattr(encoding, "MOST_PARTITIONS", 5)
    monkeypatch.setattr(encoding, "_BYTES_PER_GROUP", 1_000)
    chance = random.Random(1)
    times = [chance.randrange(T0) if at % 2 == 0 else T0 for at in range(200)]
    courier(upstream.keys()).send(timed(times))
    whole = seqs_by_folder(upstream)
    assert len(whole) == 6 and whole["event_date=2026-01-01"] == list(range(2, 201, 2))
    assert sorted(itertools.chain(*whole.values())) == list(range(1, 201))
    assert duck(upstream, "event_date").fetchall().count((None,)) == 96

    # The retry has lost its first rows to the disk's budget, so other partitions come first.
    shutil.rmtree(upstream.folder() / "readings/event_date=2026-01-01")
    rest = timed(times[50:], 50)
    courier(upstream.keys()).send(Parcel(rest.span._replace(after=0), rest.columns, rest.pages))
    assert seqs_by_folder(upstream) == whole | {"event_date=2026-01-01": list(range(52, 201, 2))}


@both
def test_a_restored_backup_follows_the_marks(upstream, courier):
    times = [T0 + seq % 2 * DAY for seq in range(12)]
    before = courier(upstream.keys())
    for each in (timed(times[:4]), timed([], 4, 6), timed(times[6:], 6)):
        before.send(each)
    whole = seqs_by_folder(upstream)

    # The backup has rows up to 8, knows of no span, and has other settings.
    lake = courier(upstream.keys() | {"partition": "hour"}).destination
    lake.connect()
    spans = [Span("readings", ORIGIN, after, 8) for after in (0, 4, 6)]
    assert list(map(lake.settle, spans)) == [(4, True), (6, True), (12, False)]
    lake.send(timed(times[6:8], 6, until=12))
    assert seqs_by_folder(upstream) == whole
    assert lake.settle(spans[0]._replace(origin="another")) == (8, False)
    with pytest.raises(Outage, match="another drain"):
        lake.send(timed(times[:3]))


class Killed(BaseException):
    pass


def test_a_crash_at_every_step(make_upstream, courier, monkeypatch):
    parcels = [timed([T0, T0 + DAY, T0]), timed([T0 + DAY], 3)]

    def dying(function, steps):
        def step(*arguments, **options):
            if next(steps) == 0:
                raise Killed
            return function(*arguments, **options)

        return step

    monkeypatch.setattr(os, "fsync", lambda _: None)
    for fatal in itertools.count():
        upstream, steps = make_upstream("folder"), itertools.count(-fatal)
        with monkeypatch.context() as patch:
            for name in ("fsync", "replace", "mkdir"):
                patch.setattr(os, name, dying(getattr(os, name), steps))
            try:
                list(map(courier(upstream.keys()).send, parcels))
                break
            except Killed:
                pass
        seen = [row["_seq"] for row in upstream.rows()]
        assert len(seen) == len(set(seen))
        list(map(courier(upstream.keys()).send, parcels))
        assert seqs_by_folder(upstream) == {"event_date=2026-01-01": [1, 3], "event_date=2026-01-02": [2, 4]}
        assert not list(upstream.folder().rglob(".*"))
    assert fatal > 30


@in_a_folder
def test_what_a_killed_writer_left_is_made_durable_before_it_counts(upstream, courier, monkeypatch):
    courier(upstream.keys()).send(notes("a"))
    synced = set()
    monkeypatch.setattr(folder, "sync_folder", synced.add)
    courier(upstream.keys()).send(notes("a"))
    root = upstream.folder()
    assert synced == {root.parent, root, *(each for each in root.rglob("*") if each.is_dir())}


@in_a_folder
def test_a_damaged_mark_is_named(upstream, courier):
    courier(upstream.keys()).send(notes("a"))
    (upstream.folder() / f"_marks/readings/{ORIGIN}/0").write_bytes(b"\xff{")
    with pytest.raises(Outage, match=f"_marks/readings/{ORIGIN}/0 is damaged"):
        courier(upstream.keys()).send(notes("a"))


def test_a_disk_that_is_not_mounted(tmp_path, courier, monkeypatch):
    monkeypatch.setattr(folder, "FSTAB", tmp_path / "fstab")
    sender = courier({"url": "file://usb%20stick/lake"})
    with pytest.raises(Outage, match=r"there is no folder .*usb stick"):
        sender.send(notes("a"))
    (tmp_path / "usb stick").mkdir()
    folder.FSTAB.write_text(f"# x {tmp_path}\n\n/dev/a / ext4\nb none swap\n/dev/c {tmp_path}/usb\\040stick vfat\n")
    with pytest.raises(Outage, match=r"usb stick is in .* and is not mounted"):
        sender.send(notes("a"))
    assert not list((tmp_path / "usb stick").iterdir())
    folder.FSTAB.write_text("/dev/a / ext4\n")
    sender.send(notes("a"))
    assert len(list(tmp_path.glob("usb stick/lake/readings/*/*.parquet"))) == 1


@in_a_folder
@pytest.mark.parametrize(("total", "left"), [(1_000 << 20, 200 << 20), (1 << 40, 2 << 30)])
def test_the_last_of_a_disk_is_left_alone(upstream, courier, monkeypatch, total, left):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: (total, 0, left + 500))
    with pytest.raises(Outage, match="nearly full"):
        courier(upstream.keys()).send(notes("a"))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: (total, 0, left + 50_000))
    courier(upstream.keys()).send(notes("a"))
    assert len(upstream.rows()) == 1


def test_a_file_in_the_way(tmp_path, courier):
    (tmp_path / "lake").touch()
    with pytest.raises(Outage, match="lake: File exists"):
        courier({"url": "file://lake"}).send(notes("a"))


@in_a_folder
def test_files_are_a_third_of_the_json_and_paid_for(upstream, courier):
    chance, columns = random.Random(0), {"device": "text", "ts": "time"} | {f"c{at}": "float" for at in range(8)}
    rows = [
        (f"pump-{chance.randrange(100)}", T0 + at * 200, *(round(chance.uniform(0, 100), 2) for _ in range(8)))
        for at in range(20_000)
    ]
    sender = courier(upstream.keys())
    sender.send(parcel(columns, rows, page_size=5_000))
    as_json = len(json.dumps(dict(zip(columns, rows[0], strict=True)), separators=(",", ":"))) * len(rows)
    stored = sum(file.stat().st_size for file in upstream.folder().rglob("*") if file.is_file())
    assert sum(sender.spent) == stored < as_json / 3 and max(sender.spent) <= 64 * 1024


def test_it_starts_no_thread_and_leaves_pandas_alone(tmp_path):
    (tmp_path / "pandas.py").write_text("raise SystemExit('imported')")
    script = f"""
import os, sys, pathlib
sys.path.insert(0, {str(tmp_path)!r})
from gateway.drains.destination import Parcel
from tests.drains.parcels import *
sender = Courier(pathlib.Path(sys.path[0]), {{"url": "file://lake"}})
before, columns = len(os.listdir("/proc/self/task")), OWN_COLUMNS | {{"wave": "floats", "ok": "bool"}}
page = [["a", "b"], ["g", "g"], [1, 2], [T0, 0], [samples(1), None], [1, None]]
sender.send(Parcel(Span("s", ORIGIN, 0, 2), columns, lambda: iter([page])))
assert len(os.listdir("/proc/self/task")) == before
"""
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2], check=True)


@pytest.mark.parametrize(
    ("keys", "key"),
    [
        ({"url": "file://"}, "url"),
        ({"url": "file://a%00"}, "url"),
        ({"url": "s3://"}, "url"),
        ({"url": "s3://key:hush@bucket/a"}, "url"),
        ({"url": "s3://bucket/a/../b"}, "url"),
        ({"url": "s3://bucket", "access_key_id": "a"}, "access_key_id"),
        ({"url": "s3://bucket", **LOGIN, "endpoint": "localhost:9000"}, "endpoint"),
        ({"url": "s3://bucket", **LOGIN, "endpoint": "http://127.0.0.1:port"}, "endpoint"),
        ({"url": "s3://bucket", "access_key_id": "a", "secret_access_key_file": "absent"}, "secret_access_key_file"),
    ],
)
def test_settings_that_cannot_work(courier, keys, key):
    with pytest.raises(ConfigError) as raised:
        courier(keys)
    assert raised.value.key == f"drains.up.{key}" and "hush" not in str(raised.value)


def test_a_missing_bucket_and_a_renewed_secret(make_upstream, courier, tmp_path):
    upstream, file = make_upstream("s3"), tmp_path / "secret"
    file.write_text("old")
    keys = upstream.keys() | {"url": f"s3://{upstream.bucket}-later", "secret_access_key_file": file}
    del keys["secret_access_key"]
    sender = courier(keys)
    file.unlink()
    with pytest.raises(Outage, match="cannot read"):
        sender.send(notes("a"))
    file.write_text(f"{upstream.secret}\n")
    with pytest.raises(Outage, match="404 NoSuchBucket: make the bucket"):
        sender.send(notes("a"))
    upstream.server.make_bucket(f"{upstream.bucket}-later")
    sender.send(notes("a"))
    assert upstream.server.keys(f"{upstream.bucket}-later") == [
        f"_marks/readings/{ORIGIN}/0",
        f"readings/event_date=2026-01-01/{ORIGIN}-0-1.parquet",
    ]


def test_a_body_that_is_cut_short_is_no_object(make_upstream, courier):
    upstream = make_upstream("s3")
    upstream.proxy.most_per_connection = 20_000
    with pytest.raises(Outage):
        courier(upstream.keys()).send(notes(random.Random(0).randbytes(50_000).hex()))
    assert [key.rpartition("/")[2] for key in upstream.server.keys(upstream.bucket)] == ["0"]


@pytest.mark.parametrize(
    ("status", "code", "headers", "words"),
    [
        (403, "AccessDenied", {}, "403 AccessDenied: it needs s3:GetObject, and s3:ListBucket"),
        (403, "AccessDenied", {"Date": -7_200}, "clock is 120 minutes ahead of"),
        (403, "SignatureDoesNotMatch", {}, "check `secret_access_key`"),
        (301, "PermanentRedirect", {"x-amz-bucket-region": "eu-west-1"}, 'set region = "eu-west-1"'),
        (503, "SlowDown", {"Retry-After": "7"}, "503 SlowDown$"),
        (200, "", {}, "not how S3 answers"),
        (404, "", {}, "not how S3 answers"),
    ],
)
def test_refusals_are_explained_without_the_signature(courier, status, code, headers, words):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response_only(status)
            for name, value in headers.items():
                self.send_header(name, formatdate(time.time() + value, usegmt=True) if name == "Date" else value)
            self.end_headers()
            self.wfile.write(f"<Error><Code>{code}</Code><Message>{self.path}</Message></Error>".encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        keys = {"url": "s3://bucket", "endpoint": f"http://127.0.0.1:{server.server_port}", "region": "us-east-1"}
        with pytest.raises(Outage, match=words) as raised:
            courier(keys | LOGIN).send(notes("a"))
    assert "X-Amz" not in str(raised.value)
    assert raised.value.retry_after == (7 if status == 503 else None)
