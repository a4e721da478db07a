"""A form's values stay values, and a rule's SQL stays harmless."""

import random
import tomllib

import pytest

from gateway.config.load import load_settings
from gateway.core.site import Site
from gateway.errors import ConfigError
from gateway.rules.book import RuleBook
from gateway.rules.compiling import compile_rule
from gateway.rules.conditions import as_clause, as_sql
from gateway.rules.listing import list_rules
from gateway.rules.rule import Clause, Condition, Rule
from gateway.times import parse_time
from gateway.values import INT_MIN

SITE = """
[streams.events]
fields = { note = "text", n = "int", level = "float", ok = "bool", ts = "time", order = "int", wave = "floats" }

[pipelines.all_events]
sql = "SELECT *, note ->> 'a' AS found FROM events"
"""
NOON = parse_time("2024-05-08T12:00:00Z")


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    (file := tmp_path_factory.mktemp("site") / "gateway.toml").write_text(SITE)
    return Site(load_settings(file))


def rule_of(when):
    return Rule("all_events", when=when) if isinstance(when, str) else Rule("all_events", conditions=[when])


def holds(compiled, when, **row):
    sql = compile_rule(compiled, "rule", rule_of(when)).conditions
    ((is_raised, _),) = compiled.sandbox.db.execute(sql.text, [row.get(name) for name in sql.inputs])
    return is_raised


def test_any_text_stays_a_value_in_sql_and_in_toml(compiled):
    dice, book = random.Random(0), RuleBook.load(compiled)
    pieces = [*"'\"`\\\0\n\r\x7f;%_?[]{}#é😀 ", ":note", "--", "/*", "*/", "') OR 1 OR ('", "INTERVAL '1' DAY", "now"]
    for _ in range(100):
        text = "".join(dice.choices(pieces, k=dice.randrange(6)))
        equal, inside = Condition("note", "=", text), Condition("note", "contains", text)
        assert (holds(compiled, equal, note=text), holds(compiled, equal, note=text + "x")) == (1, 0), repr(text)
        assert (holds(compiled, inside, note=f"x{text}x"), holds(compiled, inside, note="x")) == (1, not text)
        (listed,) = list_rules(book.plus("rule", rule_of(equal)))
        assert (listed.conditions, tomllib.loads(f"a = {listed.toml}")["a"]["when"]) == ([equal], listed.when)


@pytest.mark.parametrize(
    ("condition", "meets", "fails"),
    [
        (Condition("n", ">=", "-3"), -3, -4),
        (Condition("n", "=", 2**62 + 1), 2**62 + 1, 2**62),
        (Condition("level", "<", 1e-7), 0.0, 1e-6),
        (Condition("order", "!=", 1), 2, 1),
        (Condition("ok", "=", False), 0, 1),
        (Condition("ok", "=", "true"), 1, 0),
        (Condition("ts", ">", "2024-05-08T14:00+02:00"), NOON + 1, NOON),
        (Condition("note", "=", 7), "7", "8"),
        (Condition("note", "contains", "a%"), "ba%", "ab"),
        (Condition("found", ">", "5"), 10, 4),
        (Condition("found", "=", "x"), "x", 0),
        (Condition("note", "missing"), None, ""),
        (Condition("level", "present"), 0.0, None),
    ],
)
def test_each_type_of_column_is_compared_and_read_back(compiled, condition, meets, fails):
    assert [holds(compiled, condition, **{condition.column: value}) for value in (meets, fails)] == [1, 0]
    row = compiled.pipelines["all_events"].row
    for match in ("all", "any"):
        sql = as_sql(Clause([condition] * 3, match), row)
        assert as_sql(as_clause(sql, row), row) == sql


@pytest.mark.parametrize(
    ("sql", "shown_as"),
    [
        ("((N > 1) and (NOT ok)) -- why", "n > 1 AND ok = FALSE"),
        ("level <> -0.5 OR note NOT NULL OR ok", "level != -0.5 OR note IS NOT NULL OR ok = TRUE"),
        *((sql, None) for sql in ["n > 1 AND (ok OR n < 0)", "n > level", "NOT n > 1", "note > 5", "n = '5'"]),
        *((sql, None) for sql in ["abs(n) > 1", "n = x'10'", "ts > 5", "n IS 1", "ok = 2", "level < 1e999", "n"]),
    ],
)
def test_only_simple_sql_is_shown_as_conditions(compiled, sql, shown_as):
    clause = as_clause(sql, row := compiled.pipelines["all_events"].row)
    assert (clause and as_sql(clause, row)) == shown_as


@pytest.mark.parametrize(
    "sql",
    [
        "abs(n) IS NULL AND abs(abs(level - 1)) = 3",
        "time(local(ts, 'Europe/Berlin')) BETWEEN '13:00' AND '15:00' AND ts > '2024-05-08'",
        "CASE WHEN note LIKE 'e-%' THEN `order` IN (1, 2) ELSE 0 END AND _time - ts > INTERVAL '1' HOUR",
        "+".join(["level"] * 98) + " < 0",
        "CAST(substr(note, 3) AS INTEGER) & 4 AND level < .5e1",
    ],
)
def test_ordinary_sql_is_allowed(compiled, sql):
    assert holds(compiled, sql, n=INT_MIN, level=-2, ts=NOON, _time=2 * NOON, note="E-12", order=2) == 1


@pytest.mark.parametrize(
    ("sql", "cause"),
    [
        ("length(randomblob(100000000)) > 0", "cannot use randomblob"),
        ("`zeroblob`(9)", "cannot use zeroblob"),
        ("abort('no')", "cannot use abort"),
        ("note ->> 'a'", "cannot use `->>`"),
        ("note || note = ''", r"cannot use `\|\|`"),
        ("(WITH RECURSIVE c(x) AS (SELECT 1 UNION SELECT x + 1 FROM c) SELECT count(*) FROM c)", "cannot use `WITH`"),
        ("n IN events", "no column `events`"),
        ("1), (2", "must pair up"),
        ("1) WHERE (0", "must pair up"),
        ("1 /* /* */ ), (2 -- */", "comments"),
        ("note LIKE note", "quoted pattern"),
        ("note LIKE 'a' ESCAPE 'ab'", "cannot use `ESCAPE`"),
        ("instr(note, note)", "quoted text"),
        ("local(n, 'UTC') > ''", "of type time"),
        ("date('now') > ''", "of type time"),
        ("abs()", "lacks an argument"),
        ("(" * 9 + "1" + ")" * 9, "8 deep"),
        (" + ".join(["n"] * 101), "words and signs"),
        ("NOT " * 199 + "n", "syntax error|overflow|deep"),
        ("- " * 199 + "n", "syntax error|overflow|deep"),
        ("n > ?", r"cannot use `\?`"),
        ("n >", "syntax error"),
        (" ", "syntax error"),
    ],
)
def test_sql_that_could_stall_or_reject_events_is_refused(compiled, sql, cause):
    with pytest.raises(ConfigError, match=cause):
        compile_rule(compiled, "rule", rule_of(sql))
