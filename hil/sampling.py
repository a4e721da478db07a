"""Following a size whose peak nothing records."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def sampled(measure: Callable[[], int | None], pause: float) -> Iterator[list[int]]:
    """The list grows until the block ends. None is no sample."""
    sizes, ending = list[int](), threading.Event()

    def take() -> None:
        if (size := measure()) is not None:
            sizes.append(size)

    def go_on() -> None:
        while not ending.wait(pause):
            take()

    take()
    (thread := threading.Thread(target=go_on)).start()
    try:
        yield sizes
    finally:
        ending.set()
        thread.join()
