import os

import pytest

from hil.mosquitto import Mosquitto
from tests.certificates import make_certificates
from tests.delivery.support import Owner, Web


@pytest.fixture(autouse=True)
def _no_credentials_of_the_machine(monkeypatch):
    for name in list(os.environ):
        if name.startswith("AWS_") or name in ("GATEWAY_TOKEN", "MQTT_PASSWORD"):
            monkeypatch.delenv(name)


@pytest.fixture
def owner(tmp_path):
    return Owner(tmp_path / "owner.key")


@pytest.fixture
def certificates(tmp_path):
    make_certificates(tmp_path / "tls")
    return tmp_path / "tls"


@pytest.fixture
def web():
    made = []
    yield lambda certificates=None: made.append(Web(certificates)) or made[-1]
    for each in made:
        each.close()


@pytest.fixture
def mosquitto(tmp_path):
    made = []
    yield lambda settings="": made.append(Mosquitto(tmp_path / f"broker{len(made)}", settings).start()) or made[-1]
    for each in made:
        each.kill()
