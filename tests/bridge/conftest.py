import subprocess
from pathlib import Path

import pytest

from tests.bridge.device import LIBRARY, SOURCES, STRICT, Device


@pytest.fixture(scope="session")
def program(tmp_path_factory):
    path = tmp_path_factory.mktemp("bridge") / "device"
    sanitisers = ["-g", "-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    sources = [Path(__file__).with_name("device.c"), *SOURCES]
    subprocess.run(["gcc", *STRICT, *sanitisers, "-I", LIBRARY / "src", *sources, "-o", path], check=True)
    return path


@pytest.fixture
def device(program):
    made = Device(program)
    yield made
    made.close()
