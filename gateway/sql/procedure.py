"""SQL that runs once for each row of a pipeline: procedures, and conditions such as `when`."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from sqlglot import exp

from gateway.errors import ConfigError, suggest
from gateway.sql.calls import is_aggregate
from gateway.sql.functions import VARYING_FUNCTIONS
from gateway.sql.indexes import Lookup, find_lookups
from gateway.sql.kinds import Kinds, lookup
from gateway.sql.sandbox import Access, Sandbox
from gateway.sql.syntax import Statement, positional, split_statements, tokenize, with_parameters
from gateway.sql.tables import refuse_unsafe_clauses
from gateway.sql.waveforms import WaveformMisused, settle_waveforms
from gateway.values import Columns, Kind, quoted


@dataclass(frozen=True)
class RowSql:
    """A statement whose `?` marks take these columns of a row."""

    text: str
    inputs: list[str]
    writes: bool = False


@dataclass
class Procedure:
    statements: list[RowSql] = field(default_factory=list)
    returns: Columns = field(default_factory=dict)
    access: Access = field(default_factory=Access)
    lookups: list[Lookup] = field(default_factory=list)


def compile_procedure(text: str, row: Columns, sandbox: Sandbox) -> Procedure:
    refuse_unsafe_clauses(text)
    procedure, pieces = Procedure(), list(split_statements(text))
    if not pieces:
        raise ConfigError("holds no SQL", "Write a statement, or remove the key.")
    for number, piece in enumerate(pieces, 1):
        try:
            statement, kinds = _prepare(piece, row, sandbox)
            access = sandbox.check(statement.text(), may_write=True)
            procedure.statements.append(_bind(statement.text(), row, writes=bool(access.writes)))
            procedure.access.add(access)
            procedure.lookups += find_lookups(statement, kinds)
            if number == len(pieces):
                procedure.returns = _returned(statement, kinds, access)
        except ConfigError as error:
            error.cause = f"statement {number}: {error.cause}" if len(pieces) > 1 else error.cause
            raise
    return procedure


def compile_statement(text: str, sandbox: Sandbox) -> tuple[str, list[Kind], Access]:
    """One statement that Python code is about to run, with its own parameters; and the kinds of its columns."""
    refuse_unsafe_clauses(text)
    gives: list[Kind] = []
    try:
        statement, kinds = _prepare(text, {}, sandbox)
        text, gives = statement.text(), [kind for _, kind in kinds.outputs(statement.tree)]
    except WaveformMisused:
        raise
    except ConfigError:
        pass  # SQLite is the judge of what is valid
    return text, gives, sandbox.check(text, may_write=True, parameters=_count_marks(text))


def _count_marks(text: str) -> int:
    """`?` takes the next number, and `?3` that one."""
    count = 0
    for token in tokenize(text):
        if token.text == "?" and token.start == token.end:
            number = re.match(r"\d+", text[token.end + 1 :])
            count = max(count, int(number[0])) if number else count + 1
    return count


def compile_conditions(texts: Sequence[str], row: Columns, sandbox: Sandbox) -> RowSql:
    """Gives 1, 0 or NULL for each. They name the row's columns plainly."""
    return _bind(_conditions(texts, row, sandbox)[0], row, writes=False)


def compile_filter(text: str, row: Columns, sandbox: Sandbox, refused: Iterable[str] = ()) -> str:
    """A condition for the WHERE of a query on stored rows. It gives the same whenever it is asked."""
    query, access = _conditions([text], row, sandbox)
    _bind(query, row, writes=False)
    if used := access.functions.intersection(refused):
        raise ConfigError(f"{min(used)}() is not allowed here", "Compute it in a pipeline.")
    if varying := access.functions & {*VARYING_FUNCTIONS, "abort"} or re.findall("'now'", text, re.IGNORECASE):
        raise ConfigError(f"it uses {min(varying)}, but must give the same each time", "Use the row's columns alone.")
    return f"({with_parameters(query.removeprefix('SELECT '), quoted)})"


def _conditions(texts: Sequence[str], row: Columns, sandbox: Sandbox) -> tuple[str, Access]:
    statement = Statement("SELECT " + ", ".join(f"NOT NOT ({text}\n)" for text in texts))
    if statement.tree.find(exp.Window, exp.Subquery, exp.Exists):
        raise ConfigError("a condition sees only its row", "Compute the value in the pipeline's `sql`.")
    for column in statement.tree.find_all(exp.Column):
        if column.arg_key == "field":
            raise ConfigError("a condition sees only its row", "Compute the value in the pipeline's `sql`.")
        statement.replace(column, f":{column.name}")
    statement, _ = _prepare(statement.text(), row, sandbox)
    if any(map(is_aggregate, statement.tree.walk())):
        raise ConfigError("a condition sees only its row", "Compute the value in the pipeline's `sql`.")
    return statement.text(), sandbox.check(statement.text())


def _prepare(text: str, row: Columns, sandbox: Sandbox) -> tuple[Statement, Kinds]:
    # sqlglot does not read REPLACE INTO, which SQLite defines as this.
    text = text[tokenize(text)[0].start :]
    statement = Statement("INSERT OR " + text if text[:7].upper() == "REPLACE" else text)
    kinds = Kinds(statement, sandbox.catalog, row)
    settle_waveforms(statement, kinds)
    kinds.rewrite()
    return statement, kinds


def _bind(sql: str, row: Columns, writes: bool) -> RowSql:
    text, names = positional(sql)
    for name in names:
        if not lookup(row, name):
            raise ConfigError(f"the row has no column `{name}`", suggest(name, row))
    return RowSql(text, [lookup(row, name) or name for name in names], writes)


def _returned(statement: Statement, kinds: Kinds, access: Access) -> Columns:
    outputs = kinds.outputs(statement.tree)
    items = statement.tree.expressions if isinstance(statement.tree, exp.Select) else []
    if "abort" in access.functions and items and not any(isinstance(i, exp.Alias | exp.Column) for i in items):
        return {}
    unnamed = any(not isinstance(item, exp.Alias | exp.Column | exp.Star) for item in items)
    if unnamed or len(dict(outputs)) < len(outputs) or not all(name[:1].isalpha() for name, _ in outputs):
        raise ConfigError("the last SELECT adds its columns to the row, so each needs a name of its own", "Use AS.")
    return dict(outputs)
