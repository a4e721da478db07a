"""Parcels and destinations as a drain would make them."""

import struct

from gateway.config.drains import Drain
from gateway.drains.catalog import make_destination
from gateway.drains.destination import Outage, Parcel, Setup, Span

T0 = 1_767_225_600_000_000
GATEWAY, ORIGIN = "site-7", "0123456789abcdef"
OWN_COLUMNS = {"_row_id": "text", "_gateway": "text", "_seq": "int", "_time": "time"}


def samples(*values):
    return struct.pack(f"<{len(values)}f", *values)


def parcel(columns, rows, after=0, source="readings", page_size=100, origin=ORIGIN):
    """`rows` hold the values of `columns`. The gateway's own columns are put before them."""
    whole = [(f"{origin}-{source}-{seq}", GATEWAY, seq, T0 + seq, *row) for seq, row in enumerate(rows, after + 1)]

    def pages():
        return (list(zip(*whole[at : at + page_size], strict=True)) for at in range(0, len(whole), page_size))

    return Parcel(Span(source, origin, after, after + max(1, len(whole))), OWN_COLUMNS | columns, pages)


def notes(*texts, **options):
    return parcel({"note": "text"}, [(text,) for text in texts], **options)


def rows_of(*parcels):
    return [
        dict(zip(each.columns, row, strict=True))
        for each in parcels
        for page in each.pages()
        for row in zip(*page, strict=True)
    ]


def make_setup(folder, keys, spend=lambda size: None, **options):
    config = Drain.model_validate({"from": "readings", **keys})
    return Setup("up", config, folder, options.pop("gateway", GATEWAY), spend, **options)


class Courier:
    """Uses a destination as a drain does. `spent` has the size of each call of `spend`."""

    def __init__(self, folder, keys, **options):
        self.spent, self.outages = [], []
        self.destination = make_destination(make_setup(folder, keys, self.spent.append, **options))

    def send(self, parcel):
        """One try. Gives the refusals."""
        try:
            self.destination.connect()
            until, is_there = self.destination.settle(parcel.span)
            assert until == parcel.span.until
            return [] if is_there else self.destination.send(parcel)
        except Outage as outage:
            self.outages.append(outage)
            self.destination.close()
            raise

    def deliver(self, parcel, tries=5):
        for _ in range(tries - 1):
            try:
                return self.send(parcel)
            except Outage:
                continue
        return self.send(parcel)

    def close(self):
        self.destination.close()
