"""A `procedure` written in Python. It is trusted code: these guards are against mistakes, not malice."""

import hashlib
import signal
import sqlite3
import sys
import traceback
import types
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from gateway.config.packaged import to_read
from gateway.core.crashes import Crashes
from gateway.core.frame import Frame
from gateway.core.log import Effects
from gateway.core.steps.procedure import is_refusal
from gateway.core.steps.step import Step
from gateway.core.usersql import Overtime, UserSql, is_event_fault
from gateway.decode.fields import Field
from gateway.errors import ConfigError, EventError, suggest
from gateway.procedures import Abort, Parameters, Procedure, Row
from gateway.sql.procedure import compile_statement
from gateway.sql.sandbox import Access, Sandbox
from gateway.values import Columns, is_waveform
from gateway.waveforms.samples import pack, unpack

_STATEMENTS_REMEMBERED = 500
_SQL_VALUES = frozenset({int, float, str, bool, bytes, type(None)})


@dataclass
class PythonProcedure:
    function: Procedure
    file: Path
    returns: Columns
    # All that it may use, since what it will use cannot be known.
    access: Access
    sandbox: Sandbox
    may_write: frozenset[str]

    def __post_init__(self) -> None:
        self.digest = hashlib.sha256(self.file.read_bytes()).hexdigest()


def load_function(file: Path, name: str) -> Procedure:
    """The file is run afresh each time, so that a reload takes up its changes."""
    module = types.ModuleType(f"procedure_{file.stem}")
    module.__file__, sys.modules[module.__name__] = str(file), module
    sys.path.insert(0, str(file.parent))
    try:
        exec(compile(file.read_bytes(), file, "exec"), vars(module))
    except OSError as error:
        raise ConfigError(f"cannot read {error.filename}: {error.strerror}", to_read(error)) from None
    except (Exception, SystemExit) as error:  # noqa: BLE001 - users' code can raise anything
        raise ConfigError(f"cannot be loaded: {_describe(error, file)}") from None
    finally:
        sys.path.remove(str(file.parent))
    functions = {key: value for key, value in vars(module).items() if callable(value)}
    if name not in functions:
        raise ConfigError(f"{file.name} has no function `{name}`", suggest(name, functions))
    function: Procedure = functions[name]
    return function


def _describe(error: BaseException, file: Path) -> str:
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)]
    return f"{type(error).__name__}: {str(error)[:500]}" + (f" ({file.name}, line {lines[-1]})" if lines else "")


def _with_arrays(row: Row, waveforms: Collection[str]) -> Row:
    for name in waveforms:
        if is_waveform(row[name]):
            row[name] = unpack(row[name])
    return row


def _bindable(parameters: Parameters) -> Parameters:
    """sqlite3 would store the raw memory of numpy's arrays and numbers, whatever their type."""

    def convert(value: Any) -> Any:
        if isinstance(value, np.generic | np.ndarray) and value.ndim == 0:
            return value.item()
        return pack(value) if isinstance(value, np.ndarray | list) else value

    if isinstance(parameters, Mapping):
        is_plain = _SQL_VALUES.issuperset(map(type, parameters.values()))
        return parameters if is_plain else {name: convert(value) for name, value in parameters.items()}
    if not isinstance(parameters, Sequence) or _SQL_VALUES.issuperset(map(type, parameters)):
        return parameters
    return list(map(convert, parameters))


class _TimeIsUp(BaseException):
    """Not an Exception, so that users' `except Exception` does not swallow it."""


class _Tables:
    """The `Database` of gateway.procedures. A failure of the disk is remembered, even if the code swallows it."""

    def __init__(self, sql: UserSql, procedure: PythonProcedure) -> None:
        self.__sql, self.__procedure = sql, procedure
        # For each statement, the text that runs, and the places of the waveforms among its columns.
        self.__checked: dict[str, tuple[str, list[int]]] = {}
        self._fatal: BaseException | None = None
        self._is_open = False

    def execute(self, sql: str, parameters: Parameters = ()) -> list[Row]:
        if not self._is_open or self._fatal:
            raise self._fatal or RuntimeError("the tables can be used only while the procedure runs")
        try:
            text, places = self.__checked.get(sql) or self.__check(sql)
            cursor = self.__sql.db.execute(text, _bindable(parameters))
            rows = cursor.fetchall()
        except sqlite3.Error as error:
            if not is_event_fault(error):
                self._fatal = error
            error.args = (self.__sql.faults.explain(error),)
            raise
        names = [column[0] for column in cursor.description or ()]
        waveforms = [names[place] for place in places if place < len(names)]
        return [_with_arrays(Row(zip(names, row, strict=True)), waveforms) for row in rows]

    def one(self, sql: str, parameters: Parameters = ()) -> Row | None:
        return next(iter(self.execute(sql, parameters)), None)

    def value(self, sql: str, parameters: Parameters = ()) -> Any:
        return next(iter((self.one(sql, parameters) or {None: None}).values()))

    def abort(self, reason: str) -> NoReturn:
        raise Abort(reason)

    def __check(self, sql: str) -> tuple[str, list[int]]:
        text, kinds, access = compile_statement(sql, self.__procedure.sandbox)
        for table in access.reads - self.__procedure.access.reads:
            raise ConfigError(f"reads `{table}`", "Name it in the pipeline's `reads`.")
        for table in sorted(access.writes - self.__procedure.may_write):
            raise ConfigError(f"writes `{table}`", "Name it in the pipeline's `writes`.")
        if len(self.__checked) >= _STATEMENTS_REMEMBERED:
            self.__checked.clear()
        self.__checked[sql] = text, [place for place, kind in enumerate(kinds) if kind == "floats"]
        return self.__checked[sql]


class RunPython(Step):
    def __init__(
        self,
        sql: UserSql,
        pipeline: str,
        takes: str,
        procedure: PythonProcedure,
        row: list[str],
        crashes: Crashes,
        waveforms: Collection[str] = (),
    ) -> None:
        super().__init__(pipeline, "procedure", [takes])
        self.reads, self.writes = procedure.access.reads, procedure.access.writes
        self._sql, self._procedure, self._columns, self._crashes = sql, procedure, row, crashes
        self._tables, self._waveforms = _Tables(sql, procedure), waveforms
        self._returns = {name: Field(name, kind, (name,)) for name, kind in procedure.returns.items()}

    def run(self, frame: Frame, effects: Effects) -> Frame:
        with self._sql as db, self._time_limit():
            rows = [
                self._run_one(db, Row(zip(self._columns, row, strict=True)), effects)
                for row in self._sql.each(frame, frame.rows(self._columns))
            ]
        outcomes = Frame.of_rows(["ok", "reason", *self._returns], rows)
        effects.counts[self.owner, "refused"] += len(frame) - sum(outcomes.values("ok"))
        return frame.plus(outcomes.columns)

    def _run_one(self, db: sqlite3.Connection, row: Row, effects: Effects) -> tuple[Any, ...]:
        tables, reason = self._tables, None
        self._crashes.entering(self.owner, row, effects)
        db.execute("SAVEPOINT procedure")
        self._sql.extend()
        try:
            tables._is_open, tables._fatal = True, None
            signal.setitimer(signal.ITIMER_REAL, self._sql.seconds, self._sql.seconds / 10)
            try:
                returned = self._procedure.function(_with_arrays(row, self._waveforms), tables)
            finally:
                tables._is_open = False
        except Abort as abort:
            reason = str(abort).encode(errors="replace").decode() or "aborted"
        except BaseException as error:  # users' code can raise anything
            if isinstance(error, KeyboardInterrupt) and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                raise  # Ctrl-C, in a batch
            if not tables._fatal and not (isinstance(error, sqlite3.Error) and is_refusal(error)):
                raise EventError(_describe(error, self._procedure.file)) from None
            reason = str(error)
        finally:
            self._crashes.left()
        if tables._fatal:
            raise tables._fatal
        if reason is not None:
            db.execute("ROLLBACK TO procedure")
        db.execute("RELEASE procedure")
        return (1, None, *self._converted(returned)) if reason is None else (0, reason, *[None] * len(self._returns))

    def _converted(self, returned: Any) -> list[Any]:
        if returned is not None and not isinstance(returned, Mapping):
            raise EventError(f"the procedure returned a {type(returned).__name__}, not a dict or None")
        for name in (returned or {}).keys() - self._returns.keys():
            raise EventError(f"the procedure returned `{name}`, which the pipeline's `returns` does not declare")
        return [field.convert_python((returned or {}).get(name)) for name, field in self._returns.items()]

    @contextmanager
    def _time_limit(self) -> Iterator[None]:
        def interrupt(*_: object) -> None:
            if self._tables._is_open:
                self._tables._fatal = Overtime()
                raise _TimeIsUp

        before = signal.signal(signal.SIGALRM, interrupt)
        timer = signal.getitimer(signal.ITIMER_REAL)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, *timer)
            signal.signal(signal.SIGALRM, before)
