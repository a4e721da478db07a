"""Waveforms in users' SQL: which `kurtosis` is meant, and the mistakes that kinds and literals already show."""

from sqlglot import exp

from gateway.errors import ConfigError
from gateway.sql.calls import DECORATIONS, constant
from gateway.sql.kinds import Kinds
from gateway.sql.syntax import Statement
from gateway.waveforms.functions import FUNCTIONS, KURTOSIS, check_numbers

_CHOOSERS = {"coalesce", "ifnull", "nullif", "iif", "lag", "lead"}
_TAKE_ANY_VALUE = {"first", "last", "first_value", "last_value", "nth_value", "latest", "count"}
_TAKE_BYTES = {"floats", "length", "typeof", "hex", "quote", "substr", "substring"}
_EQUALITIES = (exp.EQ, exp.NEQ, exp.Is, exp.NullSafeEQ, exp.NullSafeNEQ)
_NEED_A_SCALAR = (exp.Binary, exp.Unary, exp.Between, exp.Cast, exp.Where, exp.Having, exp.Qualify, exp.Group)
_MAY_BE_WAVEFORMS = (exp.Column, exp.Placeholder, exp.Anonymous, exp.Case, exp.Subquery)
_MEASURE_IT = "Take a number from it first, with rms(), peak(), mean() or sample_at(), say."


class WaveformMisused(ConfigError):
    """SQLite would run the statement, and give nonsense."""


def settle_waveforms(statement: Statement, kinds: Kinds) -> None:
    """It must come before anything asks which calls are aggregates."""
    for call in list(statement.tree.find_all(exp.Anonymous)):
        if call.name.lower() == "kurtosis" and [kinds.of(each) for each in call.expressions] == ["floats"]:
            statement.rename(call, KURTOSIS)
        if call.name.lower() in FUNCTIONS:
            _check_call(call, statement, kinds)
    for node in statement.tree.find_all(*_MAY_BE_WAVEFORMS):
        if kinds.of(node) == "floats":
            _check_use(node, statement, kinds)


def _written(node: exp.Expr, statement: Statement) -> str:
    text = statement.written(node) if "span" in node.meta else node.sql()
    return " ".join(text.split()).removeprefix(":")[:100]


def _check_call(call: exp.Anonymous, statement: Statement, kinds: Kinds) -> None:
    function, name = FUNCTIONS[call.name.lower()], call.name.lower().removeprefix("_")
    parameters = next((form for form in function.forms if len(form) + 1 == len(call.expressions)), None)
    if parameters is None:
        forms = " or ".join(f"{name}({', '.join(['waveform', *form])})" for form in function.forms)
        raise WaveformMisused(f"{name}() is given {len(call.expressions)} argument(s)", f"Write {forms}.")
    waveform, *numbers = call.expressions
    if (kind := kinds.of(waveform)) not in ("floats", "any"):
        fix = "For the mean of rows, write avg()." if name == "mean" else 'Declare the field as "floats".'
        raise WaveformMisused(f"{name}() takes a waveform, but `{_written(waveform, statement)}` is {kind}", fix)
    if isinstance(call.parent, (exp.Window, *DECORATIONS)) and call.arg_key == "this":
        fix = f"Put it inside an aggregate, as in avg({name}(…)) OVER (…)."
        raise WaveformMisused(f"{name}() measures one row's waveform, so takes no OVER or FILTER", fix)
    for parameter, number in zip(parameters, numbers, strict=True):
        if (kind := kinds.of(number)) in ("text", "floats"):
            raise WaveformMisused(
                f"{name}() takes a number for `{parameter}`, but `{_written(number, statement)}` is {kind}"
            )
    try:
        check_numbers(dict(zip(parameters, map(_signed_constant, numbers), strict=True)))
    except ValueError as error:
        raise WaveformMisused(f"{name}(): {error}") from None


def _signed_constant(node: exp.Expr) -> float | None:
    if isinstance(node := node.unnest(), exp.Neg):
        return None if (value := constant(node.this)) is None else -value
    return constant(node)


def _check_use(waveform: exp.Expr, statement: Statement, kinds: Kinds) -> None:
    """SQLite would read the bytes as the number 0, or as text, and say nothing."""
    node = waveform
    while isinstance(node.parent, (exp.Paren, exp.Window, *DECORATIONS)) and node.arg_key == "this":
        node = node.parent
    if use := _misuse(node, kinds):
        raise WaveformMisused(f"`{_written(node, statement)}` is a waveform, so cannot {use}", _MEASURE_IT)


def _misuse(node: exp.Expr, kinds: Kinds) -> str | None:
    parent = node.parent
    if isinstance(parent, exp.Distinct) and isinstance(parent.parent, exp.Anonymous):
        return f"be given to {parent.parent.name.lower()}(DISTINCT …)"
    if alternatives := _alternatives(node):
        others = {kinds.of(each) for each in alternatives} - {"floats", "any"}
        return f"be mixed with {min(others)} values" if others else None
    if isinstance(parent, exp.Anonymous):
        name = parent.name.lower()
        is_taken = name in FUNCTIONS or name in _TAKE_ANY_VALUE or name in _TAKE_BYTES
        return None if is_taken else f"be given to {name}()"
    if isinstance(parent, exp.Window | exp.Group) or (
        isinstance(parent, exp.Ordered) and parent.find_ancestor(exp.Window)
    ):
        return "be a key, or order a window"
    if isinstance(parent, _NEED_A_SCALAR) or (isinstance(parent, exp.If) and node.arg_key == "this"):
        return "stand for a number, text or a condition"
    return None


def _alternatives(node: exp.Expr) -> list[exp.Expr]:
    """The values that this one is chosen among or compared with, which must then be waveforms too."""
    parent = node.parent
    if isinstance(parent, _EQUALITIES):
        return [parent.this, parent.expression]
    if isinstance(parent, exp.Anonymous) and (name := parent.name.lower()) in _CHOOSERS:
        arguments = parent.expressions
        values = arguments[1:] if name == "iif" else arguments[::2] if name in ("lag", "lead") else arguments
        return values if any(each is node for each in values) else []
    case = parent.parent if parent and node.arg_key == "true" else parent if node.arg_key == "default" else None
    if isinstance(case, exp.Case):
        return [
            each for each in (*(branch.args["true"] for branch in case.args["ifs"]), case.args.get("default")) if each
        ]
    return []
