import pytest

from tests.mesh.world import World


@pytest.fixture
def mesh():
    """Makes a settled site from the text of its configuration. Gives its world, and then its gateways."""

    def make(config, size=2):
        world = World(config)
        return world, *world.site(size)

    return make


def scripted(tables, **procedures):
    """A configuration in which each stream runs one procedure, on the fields `k` (text) and `v`."""
    parts = [tables]
    for name, procedure in procedures.items():
        parts.append(f'[streams.{name}]\nfields = {{ k = "text", v = "int" }}')
        parts.append(f'[pipelines.{name}_done]\nsql = "SELECT k, v FROM {name}"\nprocedure = """{procedure}"""')
    return "\n".join(parts)


def do(node, stream, k="x", v=None):
    """Gives the reason for refusing, or None."""
    return node.decide(stream, k=k, v=v)[f"{stream}_done"][0]["reason"]


def everywhere(world, query):
    """The rows, which must be the same at every gateway."""
    first, *others = (node.rows(query) for node in world.nodes)
    assert all(rows == first for rows in others), [first, *others]
    return first
