"""Merging sequences of which only a few overlap, so that a file is open only while it is due."""

import heapq
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

Item = TypeVar("Item")


def merged(sequences: Iterable[tuple[int, Iterator[Item]]], key: Callable[[Item], int]) -> Iterator[Item]:
    """Each comes with the key of its first item, and keeps its own order."""
    waiting: list[tuple[int, int, Item | None, Iterator[Item]]] = [
        (first, number, None, items) for number, (first, items) in enumerate(sequences)
    ]
    heapq.heapify(waiting)
    while len(waiting) > 1:
        _, number, item, rest = waiting[0]
        if item is not None:
            yield item
        if (following := next(rest, None)) is not None:
            heapq.heapreplace(waiting, (key(following), number, following, rest))
        else:
            heapq.heappop(waiting)
    for _, _, item, rest in waiting:
        if item is not None:
            yield item
        yield from rest
