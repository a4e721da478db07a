import pytest

from tests.drains.parcels import Courier
from tests.drains.upstreams import UPSTREAMS, Servers


@pytest.fixture(scope="session")
def servers(tmp_path_factory):
    with Servers(tmp_path_factory.mktemp("servers")) as shared:
        yield shared


@pytest.fixture
def make_upstream(servers, tmp_path):
    """Makes an empty upstream from its name in UPSTREAMS."""
    made = []

    def make(name):
        made.append(UPSTREAMS[name](servers, tmp_path))
        return made[-1]

    yield make
    for each in made:
        each.close()


@pytest.fixture(params=UPSTREAMS)
def upstream(request, make_upstream):
    """Each in turn. To choose: `@pytest.mark.parametrize("upstream", NAMES, indirect=True)`."""
    return make_upstream(request.param)


@pytest.fixture
def courier(tmp_path):
    """Makes a destination from a drain's keys."""
    made = []

    def make(keys, **options):
        made.append(Courier(tmp_path, keys, **options))
        return made[-1]

    yield make
    for each in made:
        each.close()
