"""From the configuration to what each drain's process is told."""

import socket

from gateway.config.settings import Settings
from gateway.drains.catalog import make_destination
from gateway.drains.destination import Setup
from gateway.drains.messages import Order

# Rows that are on their way cannot be dropped, so all parcels together are at most this part of the budget.
_SHARE_OF_BUDGET = 8


def drain_orders(settings: Settings) -> dict[str, Order]:
    disk, feeds = settings.disk, sum(len(drain.sources) for drain in settings.drains.values())
    return {
        name: Order(
            name,
            drain,
            settings.file.absolute().parent,
            settings.database,
            drain.gateway or socket.gethostname(),
            min(drain.parcel_size, disk.budget // (_SHARE_OF_BUDGET * feeds)) if disk.budget else drain.parcel_size,
            settings.limits.set_aside_size,
            reserves=drain.writes_files or disk.when_full == "drop_oldest",
        )
        for name, drain in settings.drains.items()
    }


def check_drains(settings: Settings) -> None:
    """It loads the destinations' libraries, which the daemon itself does without."""
    for order in drain_orders(settings).values():
        make_destination(Setup(order.name, order.config, order.folder, order.gateway, lambda _: None)).close()
