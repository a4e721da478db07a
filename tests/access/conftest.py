import pytest

from hil.harness import Gateway
from tests.access.support import SITE


@pytest.fixture(scope="session")
def plant(tmp_path_factory):
    with Gateway(tmp_path_factory.mktemp("plant"), SITE) as gateway:
        yield gateway
        assert "Traceback" not in gateway.log, gateway.log
