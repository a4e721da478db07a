"""When to ask again."""


class Retry:
    """Due at once, then after pauses that double, so that a slow line is not flooded."""

    def __init__(self, first_pause: int, longest_pause: int) -> None:
        self._first_pause, self._longest_pause = first_pause, longest_pause
        self.restart()

    def restart(self) -> None:
        self._at, self._pause = 0, self._first_pause

    def rest(self, now: int) -> None:
        self._at, self._pause = now + self._longest_pause, self._longest_pause

    def take(self, now: int) -> bool:
        """Whether it is time. If so, the next pause begins."""
        if now < self._at:
            return False
        self._at, self._pause = now + self._pause, min(2 * self._pause, self._longest_pause)
        return True
