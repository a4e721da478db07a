"""docs/recipes.md, typed into a shell."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from hil.harness import Gateway

PAGE = (Path(__file__).parents[2] / "docs" / "recipes.md").read_text()
RECIPES = dict(re.findall(r"^## ([^\n]*).*?```console\n(.*?)```", PAGE, re.DOTALL | re.MULTILINE))


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    config = "\n".join(re.findall(r"```toml\n(.*?)```", PAGE, re.DOTALL))
    with Gateway(tmp_path_factory.mktemp("recipes"), config) as running:
        yield running


@pytest.mark.parametrize("name", RECIPES)
def test_recipe(gateway, name):
    lines = RECIPES[name].splitlines()
    script = [
        f'mosquitto_pub() {{ command mosquitto_pub -h 127.0.0.1 -p {gateway.mqtt_port} "$@"; }}',
        f'gateway() {{ "{sys.executable}" -m gateway "$@"; }}',
        *(line[2:] for line in lines if line.startswith("$ ")),
    ]
    done = subprocess.run(["bash", "-ec", "\n".join(script)], cwd=gateway.folder, capture_output=True, text=True)
    shown = [json.loads(line) for line in lines if not line.startswith("$ ")]
    assert shown
    assert ([json.loads(line) for line in done.stdout.splitlines()], done.stderr) == (shown, "")
    assert gateway.sql("SELECT reason FROM rejects") == []
