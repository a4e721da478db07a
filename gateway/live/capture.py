"""Which rows of a table have changed, by whomever. Triggers note their keys, and a rollback takes those back."""

import sqlite3

from gateway.live.shapes import Key, Shape, in_sql
from gateway.values import quoted


class Capture:
    """Make and close it between transactions. A new engine removes it without a word."""

    def __init__(self, db: sqlite3.Connection, shape: Shape) -> None:
        self._db, self._keys = db, quoted(f"_live {shape.name}")
        old, new = (", ".join(in_sql(key, row) for key in shape.keys) for row in ("OLD.", "NEW."))

        def differ(columns: list[str]) -> str:
            before, after = (", ".join(f"{in_sql(c, row)} COLLATE BINARY" for c in columns) for row in ("OLD.", "NEW."))
            return f"({before}) IS NOT ({after})"

        note = f"INSERT INTO {self._keys} SELECT"
        moved = f"{note} {old} WHERE {differ(list(shape.keys))}"
        actions = {
            "INSERT": f"BEGIN {note} {new}; END",
            "DELETE": f"BEGIN {note} {old}; END",
            "UPDATE": f"WHEN {differ(list(shape.columns))} BEGIN {moved}; {note} {new}; END",
        }
        self._triggers = [quoted(f"_live {shape.name} {moment}") for moment in actions]
        db.execute(f"CREATE TEMP TABLE {self._keys} ({', '.join(f'k{n}' for n in range(len(shape.keys)))})")
        for trigger, (moment, action) in zip(self._triggers, actions.items(), strict=True):
            db.execute(f"CREATE TEMP TRIGGER {trigger} AFTER {moment} ON main.{quoted(shape.name)} {action}")

    def take(self, most: int) -> list[Key] | None:
        """In a transaction. None if they are too many, or cannot be read."""
        keys: list[Key] | None
        try:
            keys = self._db.execute(f"SELECT DISTINCT * FROM {self._keys} LIMIT ?", (most + 1,)).fetchall()
        except sqlite3.OperationalError as error:
            if not str(error).startswith("Could not decode"):
                raise
            keys = None
        if keys != []:
            self._db.execute(f"DELETE FROM {self._keys}")
        return keys if keys is None or len(keys) <= most else None

    def close(self) -> None:
        for trigger in self._triggers:
            self._db.execute(f"DROP TRIGGER temp.{trigger}")
        self._db.execute(f"DROP TABLE temp.{self._keys}")
