"""Waiting longer after each failure."""

import random
from dataclasses import dataclass

FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS = 0.25, 30.0


@dataclass
class Backoff:
    problem: str | None = None
    until: float = 0.0
    _seconds: float = 0.0

    def fail(self, problem: str, now: float) -> None:
        self._seconds = min(2 * self._seconds or FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS)
        # Or a whole fleet would return at once.
        self.problem, self.until = problem, now + self._seconds * random.uniform(0.5, 1)

    def succeed(self) -> None:
        self.problem, self.until, self._seconds = None, 0.0, 0.0
