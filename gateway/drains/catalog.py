"""The destination for an address. Each is imported only if it is used, since their libraries are heavy."""

from gateway.drains.destination import Destination, Setup


def make_destination(setup: Setup) -> Destination:
    if setup.config.writes_files:
        from gateway.drains.destinations.parquet import Lake

        return Lake(setup)
    if setup.config.way == "postgresql":
        from gateway.drains.destinations.postgresql import Postgresql

        return Postgresql(setup)
    if setup.config.way == "mqtt":
        from gateway.drains.destinations.mqtt import Mqtt

        return Mqtt(setup)
    from gateway.drains.destinations.http import Http

    return Http(setup)
