"""A drain's bandwidth cap. Its two lanes share it, and the urgent one never waits for the other."""

import threading
import time
from collections.abc import Callable


class Pace:
    def __init__(
        self,
        bytes_per_second: int | None,
        monotonic: Callable[[], float] = time.monotonic,
        sleep: Callable[[float], None] = time.sleep,
    ) -> None:
        self._rate, self._monotonic, self._sleep = bytes_per_second, monotonic, sleep
        self._lock = threading.Lock()
        # By whether the lane is the urgent one: when it may send again.
        self._free_at = {True: 0.0, False: 0.0}
        self.bytes_sent = 0

    def spend(self, is_urgent: bool, size: int) -> None:
        while True:
            with self._lock:
                now = self._monotonic()
                if (wait := self._free_at[is_urgent] - now) <= 0:
                    self.bytes_sent += size
                    for lane in {is_urgent, False} if self._rate else ():
                        self._free_at[lane] = max(now, self._free_at[lane]) + size / (self._rate or 1)
                    return
            self._sleep(wait)
