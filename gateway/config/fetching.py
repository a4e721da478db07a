"""Settings for where a gateway looks for new versions of a model."""

from gateway.config.types import Section


class FetchKeys(Section):
    """They stand under [models.NAME.updates]."""
