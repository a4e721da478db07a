"""Recordings as people save them."""

import gzip

import pytest

from gateway.config import streams
from gateway.decode.stream import Stream
from gateway.errors import GatewayError
from gateway.files.recordings import find_recordings, merged_records
from gateway.files.tables import insert_missing, load_initial_tables, table_rows
from tests.core.bench import Bench

T = 1_715_263_509_000_000  # 2024-05-09 14:05:09 UTC
FIELDS = {"ts": "time", "client_name": "text", "amount": "float"}
PLAIN = "ts,client_name,amount\n2024-05-09 14:05:09,Zoë,1234.5\n"


@pytest.fixture
def read(tmp_path):
    def read(content, fields=FIELDS, **options):
        stream = Stream("s", streams.Stream(fields=fields, time="ts" if "ts" in fields else None, **options))
        (tmp_path / "file").write_bytes(content if isinstance(content, bytes) else content.encode())
        rows = []
        for record in merged_records(find_recordings({"s": stream}, [f"s={tmp_path}/file"], []), lambda _: None):
            columns, faults = stream.decode(None, [record.payload])
            fault = record.fault or faults.get(0)
            rows.append((record.line, fault) if fault else tuple(column[0] for column in columns))
        return rows

    return read


@pytest.mark.parametrize(
    "content",
    [
        PLAIN,
        PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
        PLAIN.replace("\n", "\r"),
        PLAIN.replace(",", "\t").encode("utf-16"),
        PLAIN.encode("utf-16-le"),
        PLAIN.encode("cp1252"),
        gzip.compress(PLAIN.encode()),
        "sep=;\n" + PLAIN.replace(",", ";").replace("1234.5", "1.234,5"),
        "Amount by client,,\nExported today\n\n" + PLAIN + "\n,,\n\x1a",
        PLAIN.replace("ts,client_name,amount", ' TS , "Client Name",AMOUNT ').replace("1234.5", '"1,234.50"'),
        "amount|other|ts|ClientName\n1 234.5|x|1715263509000| Zoë\n",
        '{"ts": "2024-05-09T14:05:09Z", "client_name": "Zoë", "amount": 1234.5}\n\n',
        '[\n {"ts": 1715263509,\n "client_name": "Zoë", "amount": "1234.5"}]',
    ],
    ids=range(13),
)
def test_the_same_row_however_it_is_saved(read, content):
    assert read(content) == [(T, "Zoë", 1234.5)]


@pytest.mark.parametrize(
    "spelled",
    [
        "2024-05-09T16:05:09+02:00",
        "2024/5/9 14:05:09",
        "20240509140509",
        "09.05.2024 14:05:09",
        "9 May 2024 14:05:09 UTC",
        "May 9, 2024 2:05:09 PM",
        "09-MAY-24 02:05:09 pm",
        "Thu, 09 May 2024 14:05:09 GMT",
        "2024-05-09 14:05:09,000",
    ],
)
def test_date_spellings(read, spelled):
    assert read(f"ts;amount\n{spelled};1\n") == [(T, None, 1)]


def test_an_ambiguous_date_is_settled_by_any_other_row_or_by_the_user(read):
    content = "ts,amount\n" + "05/09/2024 14:05:09,1\n" * 1_500
    with pytest.raises(GatewayError, match=r'line 2: "05/09/2024 14:05:09" could(.|\n)*date_order'):
        read(content)
    assert read(content + "05/13/2024,1\n")[0][0] == read(content, date_order="mdy")[0][0] == T


def test_an_ambiguous_number_is_settled_by_any_other_row_or_by_the_user(read):
    content = "ts;amount\n" + "1;1,234\n" * 1_500
    with pytest.raises(GatewayError, match=r'line 2: "1,234" could be 1.234 or 1234'):
        read(content)
    assert read(content + "1;0,5\n")[0][2] == read(content, decimal=",")[0][2] == 1.234
    assert read(content + "1;0.5\n")[0][2] == 1234


def test_bad_rows_are_told_by_line_and_the_rest_are_read(read):
    rows = read('ts,client_name,amount\n1,"two\nlines",1\n2,b\n3,c,1,5\n4,d,x\n5,e,N/A\n')
    assert rows == [
        (1_000_000, "two\nlines", 1),
        (4, "the row has 2 cells, not 3"),
        (5, "the row has 4 cells, not 3"),
        (6, 'field `amount`: "x" is not a number'),
        (5_000_000, "e", None),
    ]


def test_accountants_negatives_and_wide_digits(read):
    assert [row[2] for row in read("ts;amount\n1;0.5\n1;(1,020.25)\n1;20.25-\n1;\uff11\uff12\n")] == [
        0.5,
        -1020.25,
        -20.25,
        12,
    ]


def test_columns_by_number_with_no_header(read):
    fields = {"engine": {"type": "int", "column": 1}, "sensor": {"type": "float", "column": 3}}
    assert read("1 1  518.67  \n2 1 642.15  \n", fields, header=False) == [(1, 518.67), (2, 642.15)]


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        ("a,b\n1,2\n", "no header names a field"),
        ("when,amount\n1,2\n", "no column for `ts`"),
        ("ts,Amount,AMOUNT\n1,2,3\n", "columns 2 and 3 could both be `amount`"),
        ("ts,amount\n45421.58,2\n", "spreadsheet's day number"),
        ('ts,amount\n1,"2\n' + "1,2\n" * 100, "line 2: a quote is opened"),
        (gzip.compress(PLAIN.encode())[:-12], "cannot be read"),
        (b"PK\x03\x04", "Save the sheet as CSV"),
    ],
    ids=range(7),
)
def test_a_file_that_cannot_be_read_says_why(read, content, reason):
    with pytest.raises(GatewayError, match=reason):
        read(content)


@pytest.mark.parametrize(
    ("kind", "cells"),
    [
        ("time", ["2024-05-09 14:05:09", "2024-05-09T14:05:09.25Z"]),
        ("time", ["1971-01-01 00:00:00", "2024-05-09 14:05:09"]),
        ("time", ["1715263509", "1715263509000"]),
        ("float", ["1", "-0.10", "007.5"]),
        ("int", ["-12", "007", "999999999999999999"]),
        ("bool", ["0", "1"]),
    ],
)
def test_a_cell_means_the_same_among_plain_cells_and_among_odd_ones(read, kind, cells):
    plain = "v,w\n" + "".join(f"{cell},x\n" for cell in cells)
    assert read(plain, {"v": kind}) == read(plain + "N/A,x\n", {"v": kind})[:-1]


@pytest.fixture
def tables(tmp_path):
    columns = "card TEXT PRIMARY KEY, balance INTEGER CHECK (balance >= 0), since TIME, pin TEXT UNIQUE DEFAULT NULL"
    bench = Bench(tmp_path, f'[tables.accounts]\ncolumns = "{columns}"\nload = "accounts.csv"')
    yield bench
    bench.close()


def test_a_table_is_loaded_once(tables):
    (tables.folder / "accounts.csv").write_text("Card;Balance;Since\n007;1;9 May 2024 14:05:09\n007;2;\nb;3;\n")
    load_initial_tables(tables.site, tables.db)
    tables.db.execute("DELETE FROM accounts WHERE card = 'b'")
    load_initial_tables(tables.site, tables.db)
    assert tables.rows("SELECT * FROM accounts") == [("007", 1, T, None)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("card,balance\na,1\nb,lots\n", "line 3: field `balance`"),
        ("card,balance\na,1\nb,-1\n", r"row 2 \(card = 'b', balance = -1\).*CHECK"),
        ("card,balance\na,1\n,1\n", "row 2.*key is empty"),
        ('{"card": "a", "pin": 1}\n{"card": "b", "pin": 1, "balance": 2}\n', "row 2.*UNIQUE"),
        ("card,since\na,05/09/2024\n", "(?s)line 2.*dates as 2024-05-09"),
    ],
)
def test_a_bad_row_loads_nothing(tables, content, message):
    (file := tables.folder / "rows").write_text(content)
    with pytest.raises(GatewayError, match=message):
        insert_missing(tables.db, "accounts", *table_rows(tables.site, "accounts", file))
    assert tables.rows("SELECT * FROM accounts") == []


@pytest.mark.parametrize("ending", ["", "\n"])
def test_a_quote_left_open_near_the_end_swallows_nothing(read, ending):
    assert len(read('ts,client_name\n1,"Acme"\n2,"Bolt"' + ending)) == 2
    with pytest.raises(GatewayError, match="line 2: a quote is opened"):
        read('ts,client_name\n1,"Acme\n2,Bolt' + ending)
