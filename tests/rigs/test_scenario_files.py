import re
from pathlib import Path

import pytest

from gateway.errors import ConfigError
from hil.firmware import schema
from hil.firmware.suite import load_suite

PAGE = (Path(__file__).parents[2] / "docs" / "firmware-rig.md").read_text()
LOW = '[[step]]\nexpect.pin = "low"\n'


def mistake_in(folder, file, text):
    (folder / "mine.toml").write_text(LOW)
    (folder / file).write_text(text)
    with pytest.raises(ConfigError) as raised:
        load_suite(folder, seed=1)
    assert raised.value.file == str(folder / file)
    return str(raised.value)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("[[step]\n", "not valid TOML"),
        ("", "step: is missing"),
        ("[[steps]]\n", "steps: unknown key\n  Did you mean `step`?"),
        (LOW + LOW + 'dedline = "1s"', "step 2.dedline: unknown key\n  Did you mean `deadline`?"),
        (
            '[[step]]\nexpect = { sql = "SELECT 1", equal = 1 }',
            "step 1.expect.equal: unknown key\n  Did you mean `equals`",
        ),
        ('[[step]]\nexpect.sql = "SELECT 1"', "step 1.expect: takes either `sql` and `equals`, or `pin`"),
        ('[[step]]\nexpect = { sql = "SELECT 1", equals = [1] }', "step 1.expect.equals: should be a number"),
        ('[[step]]\nexpect = "low"', "step 1.expect: should be a table"),
        (LOW + "deadline = 5", "step 1.deadline: a duration needs a unit"),
        (LOW + 'fault = "fire"', "step 1.fault: should be 'noise', 'cut'"),
        (LOW + 'stimulus = "helthy"', "step 1.stimulus: there is no signal `helthy`\n  Did you mean `healthy`?"),
        (LOW + 'mend = "cut"', "step 1.mend: `cut` is not in force"),
        (LOW + "share = 0.1", 'step 1: `share` needs fault = "noise"'),
        (f'repeat = 2\n{LOW}fault = "unplug"', "step 1.fault: `unplug` is in force already"),
        (LOW + 'post = { stream = "order", event = {} }', "step 1.post.stream: the site has no stream `order`"),
        (LOW + 'fault = "gateway-kill"\npost = { stream = "orders", event = {} }', "step 1: needs the gateway"),
        ('[[step]]\nhold = "1s"', "step 1: `hold` needs an `expect`"),
        ('[[step]]\nwait = "1s"', "step: no step has an `expect`"),
        (f'targets = ["mega"]\n{LOW}', "targets 1: should be 'cortex-m3', 'uno' or 'port'"),
    ],
)
def test_a_mistake_in_a_scenario_names_its_file_and_key(tmp_path, text, said):
    assert said in mistake_in(tmp_path, "mine.toml", text)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('site = "gone.toml"', "site: there is no file"),
        ('source = "moter"', "source: should name a serial source of the site\n  Did you mean `motor`?"),
        ('uno.firmware = "mine.toml"', "is not an ELF file"),
        ('uno.pin = "13"', "uno.pin: should be a pin from PB0 to PD7"),
        ('cortex-m3.pins = "PF0"', "cortex-m3.pins: unknown key\n  Did you mean `pin`?"),
        ('signals.slam = { file = "mine.toml", rate = 10 }', "signals.slam.file: should hold a 16-bit integer a line"),
        (
            'signals.slam = { file = "mine.toml", rates = 10 }',
            "signals.slam.rates: unknown key\n  Did you mean `rate`?",
        ),
        ('[[setup]]\nmend = "noise"', "setup 1.mend: `noise` is not in force"),
    ],
)
def test_a_mistake_in_the_rig_file_names_its_key(tmp_path, text, said):
    assert said in mistake_in(tmp_path, "rig.toml", text)


def test_a_folder_without_scenarios_is_a_mistake(tmp_path):
    with pytest.raises(ConfigError, match="there is no scenario here"):
        load_suite(tmp_path, seed=1)


def test_the_scenarios_in_the_docs_are_valid(tmp_path):
    blocks = [block for block in re.findall(r"```toml\n(.*?)```", PAGE, re.DOTALL) if "[[step]]" in block]
    for number, block in enumerate(blocks):
        (tmp_path / f"{number}.toml").write_text(block)
    assert len(load_suite(tmp_path, seed=1).scenarios) == len(blocks) > 0


@pytest.mark.parametrize("section", [schema.Scenario, schema.Step, schema.Expectation, schema.Rig, schema.Recording])
def test_the_docs_have_every_key(section):
    for name, field in section.model_fields.items():
        assert re.search(rf"`[\w.\[]*\b{field.alias or name}\b[\w.\]]*`", PAGE), name
