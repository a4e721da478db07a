"""A pipeline's SELECT once compiled: what is copied, what SQLite computes, and what windows answer."""

from dataclasses import dataclass, field

from gateway.sql.group import Groups
from gateway.sql.indexes import Lookup
from gateway.sql.over import Call, Grouping
from gateway.sql.sandbox import Access
from gateway.values import Columns


def changed_table(source: str) -> str | None:
    """The `t` of a source that is called `changes(t)`."""
    return source[len("changes(") : -1] if source.startswith("changes(") and source.endswith(")") else None


@dataclass
class Query:
    """Working columns have the source's names, `=expression` if computed, and begin with `_` if results."""

    # The streams and pipelines whose rows drive it, and the table that has each one's rows. None for a timer.
    sources: dict[str, str] = field(default_factory=dict)
    is_plain: bool = False
    has_many_rows: bool = False
    # If it is plain, the source's columns, all of which are working columns.
    source_columns: list[str] = field(default_factory=list)
    columns: Columns = field(default_factory=dict)
    # The working column that each output is.
    outputs: dict[str, str] = field(default_factory=dict)
    # Gives `_seq` and the `computed` columns for the rows between `:_from` and `:_to`.
    before: str = ""
    computed: list[str] = field(default_factory=list)
    # FROM and WHERE: with a window's own terms, what decides its contents.
    rows_read: str = ""
    windows: dict[Grouping, dict[Call, str]] = field(default_factory=dict)
    groups: Groups | None = None
    # Gives the `derived` columns of one row from `after_inputs`, or no row if HAVING or QUALIFY drops it.
    after: str = ""
    after_inputs: list[str] = field(default_factory=list)
    derived: list[str] = field(default_factory=list)
    # Whether the windows' inputs can be computed again from the sources' rows alone.
    repeatable: bool = True
    access: Access = field(default_factory=Access)
    lookups: list[Lookup] = field(default_factory=list)

    @property
    def frames(self) -> list[str]:
        """Those that bring its sources' rows. Each reader of changes has one of its own."""
        return [table if changed_table(name) else name for name, table in self.sources.items()]

    @property
    def keeps_current_rows(self) -> bool:
        return self.groups is not None and self.groups.timing is None
