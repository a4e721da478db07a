"""Rows in PostgreSQL, each exactly once: a parcel is copied to a temporary table, and inserted unless it is there."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import psycopg

from gateway.drains.destination import ROW_ID, Outage, Parcel, Refusal, Setup, Span
from gateway.drains.destinations.postgresql_session import Session, connection_keys, in_words
from gateway.drains.destinations.postgresql_tables import Table, TableNames, identifier, prepare_table
from gateway.values import Columns, Kind, for_json

_NULL = "\\N"
_ESCAPES = str.maketrans({"\\": "\\\\", "\t": "\\t", "\n": "\\n", "\r": "\\r"})
# Classes of SQLSTATE: bad data, broken constraints, and a row or an index entry that is too large.
_ABOUT_A_ROW = ("22", "23", "54000")
_DURABLE = (
    "SELECT set_config('synchronous_commit', 'on', true) WHERE current_setting('synchronous_commit') <> 'remote_apply'"
)
_LONGEST_LIMIT_MS = 2**31 - 1


class Postgresql:
    def __init__(self, setup: Setup) -> None:
        self._setup, self._keys, self._names = setup, connection_keys(setup), TableNames(setup)
        self._session: Session | None = None
        self._tables: dict[str, tuple[Columns, Table]] = {}
        # The server gives up before we do, so that it can say why, and keeps no lock for a client that has gone.
        ms = min(setup.config.timeout // 1_000, _LONGEST_LIMIT_MS)
        self._limits = (
            f"SET LOCAL lock_timeout = {ms // 2}; SET LOCAL statement_timeout = {ms * 9 // 10}; "
            f"SET LOCAL idle_in_transaction_session_timeout = {ms}"
        )

    def connect(self) -> None:
        if self._session and self._session.is_alive():
            return
        self.close()
        self._session = Session(self._setup, self._keys)
        if (encoding := self._session.encoding) not in ("UTF8", "SQL_ASCII"):
            self.close()
            raise Outage(f"the database's encoding is {encoding}, which cannot hold all text; use one in UTF8")

    def settle(self, span: Span) -> tuple[int, bool]:
        return span.until, False

    def send(self, parcel: Parcel) -> list[Refusal]:
        if not self._session:
            self.connect()
        assert self._session
        try:
            return self._send(self._session, parcel)
        except psycopg.Error as error:
            self.close()
            raise Outage(in_words(error)) from None
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if self._session:
            self._session.close()
        self._session, self._tables = None, {}

    def _send(self, session: Session, parcel: Parcel) -> list[Refusal]:
        refusals: list[Refusal] = []
        counts: list[int] = []
        blocks = _copy_blocks(parcel, refusals, counts)
        if (first := next(blocks, None)) is None:
            return refusals
        table, width = self._table(session, parcel), len(parcel.columns)
        # All text, so that COPY takes every row, and those at fault can be sought without sending any again.
        stage = f"pg_temp._gateway_rows_{width}"
        begin = (
            f"BEGIN ISOLATION LEVEL READ COMMITTED; {self._limits}; SET LOCAL statement_timeout = 0; {_DURABLE}; "
            f"SET CONSTRAINTS ALL IMMEDIATE; CREATE TEMP TABLE IF NOT EXISTS {stage} "
            f"(n int, {', '.join(f'c{at} text' for at in range(width))}) ON COMMIT DELETE ROWS"
        )
        # In one message, so that a lost link cannot leave the rows locked for the retry.
        end = f"{self._limits}; SAVEPOINT attempt; {_insert(table, stage, 'true')}; COMMIT"
        session.pay_for(begin, end)
        session.run(begin)
        session.copy(f"COPY {stage} FROM STDIN", chain([first], blocks))
        if _fault_of_a_row(session, table, end) is None:
            return refusals
        at = list(parcel.columns).index(ROW_ID)
        reasons = _insert_by_halves(session, table, stage, sum(counts))
        ids = session.run(f"SELECT c{at}, n FROM {stage} WHERE n = ANY(%s)", [list(reasons)])
        session.run("COMMIT")
        by_id = {row_id: reasons[number] for row_id, number in ids}
        rows = (row for page in parcel.pages() for row in zip(*page, strict=True))
        return refusals + [Refusal(row, by_id[row[at]]) for row in rows if row[at] in by_id]

    def _table(self, session: Session, parcel: Parcel) -> Table:
        source, columns = parcel.span.source, parcel.columns
        if source not in self._tables or list(self._tables[source][0].items()) != list(columns.items()):
            self._tables[source] = columns, prepare_table(session, self._names.of(source), columns, self._limits)
        return self._tables[source][1]


def _insert(table: Table, stage: str, condition: str) -> str:
    """It names the index, or a row that broke another of the user's would vanish without a word."""
    names = ", ".join(identifier(name) for name, _ in table.columns)
    values = ", ".join(f"c{at}{cast}" for at, (_, cast) in enumerate(table.columns))
    return (
        f"INSERT INTO {table.name} ({names}) SELECT {values} FROM {stage} WHERE {condition} ORDER BY n "
        f"ON CONFLICT ({', '.join(map(identifier, table.key))}) DO NOTHING"
    )


def _insert_by_halves(session: Session, table: Table, stage: str, count: int) -> dict[int, str]:
    """Gives the reason for each row that was left out, by its number."""
    index = f"{stage.partition('.')[2]}_n"
    session.run(f"ROLLBACK TO attempt; CREATE INDEX IF NOT EXISTS {index} ON {stage} (n); SAVEPOINT attempt")
    reasons, waiting = {}, [(0, count)]
    while waiting:
        start, end = waiting.pop()
        insert = _insert(table, stage, f"n >= {start} AND n < {end}")
        attempt = f"ROLLBACK TO attempt; {insert}; RELEASE attempt; SAVEPOINT attempt"
        if (reason := _fault_of_a_row(session, table, attempt)) is None:
            continue
        if end - start == 1:
            reasons[start] = reason
        else:
            waiting += [((start + end) // 2, end), (start, (start + end) // 2)]
    session.run("ROLLBACK TO attempt")
    return reasons


def _fault_of_a_row(session: Session, table: Table, statements: str) -> str | None:
    try:
        session.run(statements)
    except psycopg.Error as error:
        if not (error.sqlstate or "").startswith(_ABOUT_A_ROW):
            raise
        # These two have the code of a broken constraint, but it is the table that must change.
        if error.diag.source_function == "ExecFindPartition":
            raise Outage(f"{in_words(error)}; add one, or a default partition") from None
        if isinstance(error, psycopg.errors.NotNullViolation) and error.diag.column_name not in dict(table.columns):
            raise Outage(f"{in_words(error)}; no row has that column, so give it a default") from None
        return in_words(error)
    return None


def _copy_blocks(parcel: Parcel, refusals: list[Refusal], counts: list[int]) -> Iterator[bytes]:
    """Numbered rows in COPY's text format. Those that it cannot express go to `refusals`."""
    for page in parcel.pages():
        faults: dict[int, str] = {}
        texts = [_texts(*column, values, faults) for column, values in zip(parcel.columns.items(), page, strict=True)]
        numbers = map(str, range(sum(counts), sum(counts) + len(page[0])))
        counts.append(len(page[0]))
        refusals += [Refusal([values[at] for values in page], faults[at]) for at in sorted(faults)]
        lines = [line for at, line in enumerate(map("\t".join, zip(numbers, *texts, strict=True))) if at not in faults]
        if lines:
            yield "\n".join([*lines, ""]).encode()


def _texts(name: str, kind: Kind, values: Sequence[Any], faults: dict[int, str]) -> list[str]:
    shown = for_json(kind, values)
    if kind == "text":
        whole = "".join(filter(None, values))
        if "\0" in whole:
            reason = f"`{name}` holds a NUL character, which PostgreSQL's text cannot"
            faults |= {at: reason for at, value in enumerate(values) if value and "\0" in value}
        if any(chr(code) in whole for code in _ESCAPES):
            shown = [value and value.translate(_ESCAPES) for value in values]
    elif kind == "time":
        reason = f"`{name}` is outside the years 1 to 9999"
        faults |= {at: reason for at, value in enumerate(shown) if type(value) is int}
    elif kind == "bool":
        shown = [None if value is None else "true" if value else "false" for value in values]
    elif kind == "floats":
        shown = [None if wave is None else "{" + str(wave)[1:-1].replace("None", "NULL") + "}" for wave in shown]
    return [_NULL if value is None else str(value) for value in shown]
