"""How a replicated table's columns merge."""

from dataclasses import dataclass

from gateway.config.peers import Rule


@dataclass(frozen=True)
class Merging:
    # The primary key's columns, in its order.
    keys: list[str]
    # For every other column that is stored rather than generated, spelled as the table spells it.
    rules: dict[str, Rule]
    # Whether the key is an INTEGER PRIMARY KEY, which SQLite makes up when it is left out.
    is_rowid: bool = False
