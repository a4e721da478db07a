"""A pipeline's `procedure`: for each row in turn, all of its statements or none."""

import sqlite3
from typing import Any

from gateway.core.frame import Frame
from gateway.core.log import Effects
from gateway.core.steps.step import Step
from gateway.core.usersql import UserSql
from gateway.sql.procedure import Procedure


def is_refusal(error: sqlite3.Error) -> bool:
    """A failed constraint is a decision. Any other error is a fault, and rejects the event."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_CONSTRAINT


class RunProcedure(Step):
    def __init__(self, sql: UserSql, pipeline: str, takes: str, procedure: Procedure) -> None:
        super().__init__(pipeline, "procedure", [takes])
        self.reads, self.writes = procedure.access.reads, procedure.access.writes
        self._sql, self._statements = sql, procedure.statements
        self._names = ["ok", "reason", *procedure.returns]
        self._nothing = (None,) * len(procedure.returns)
        self._is_one_write = len(self._statements) == 1 and self._statements[0].writes and not procedure.returns

    def run(self, frame: Frame, effects: Effects) -> Frame:
        with self._sql as db:
            if self._is_one_write and self._all_succeed(db, frame):
                return frame.plus({"ok": [1] * len(frame), "reason": [None] * len(frame)})
            parameters = zip(*(frame.rows(statement.inputs) for statement in self._statements), strict=True)
            rows = [self._run_one(db, each) for each in self._sql.each(frame, parameters)]
        outcomes = Frame.of_rows(self._names, rows)
        effects.counts[self.owner, "refused"] += len(frame) - sum(outcomes.values("ok"))
        return frame.plus(outcomes.columns)

    def _all_succeed(self, db: sqlite3.Connection, frame: Frame) -> bool:
        """Try the whole batch under one savepoint, not one a row."""
        statement = self._statements[0]
        db.execute("SAVEPOINT procedure")
        try:
            db.executemany(statement.text, self._sql.each(frame, frame.rows(statement.inputs)))
        except sqlite3.Error as error:
            self._undo(db, error, began=True)
            return False
        db.execute("RELEASE procedure")
        return True

    def _run_one(self, db: sqlite3.Connection, parameters: tuple[tuple[Any, ...], ...]) -> tuple[Any, ...]:
        began = False
        try:
            for statement, values in zip(self._statements, parameters, strict=True):
                if statement.writes and not began:
                    db.execute("SAVEPOINT procedure")
                    began = True
                rows = db.execute(statement.text, values).fetchall()
        except sqlite3.Error as error:
            return (0, self._undo(db, error, began), *self._nothing)
        if began:
            db.execute("RELEASE procedure")
        return (1, None, *(rows[0] if rows and self._nothing else self._nothing))

    def _undo(self, db: sqlite3.Connection, error: sqlite3.Error, began: bool) -> str:
        if not (is_refusal(error) or self._sql.has_aborted):
            raise error
        if began:
            db.execute("ROLLBACK TO procedure")
            db.execute("RELEASE procedure")
        return self._sql.reason(error)
