"""Whose turn it is, so that units which do not answer cost the others little or nothing. It does no I/O."""

from collections.abc import Sequence
from dataclasses import dataclass

from gateway.decode.registers import RegisterMap
from gateway.sources.polling import FAILURES_BEFORE_ALARM, Rhythm

LONGEST_REST_SECONDS = 30.0
# On a single link with no idle time, the dead may hold up the living once in this time.
SECONDS_BETWEEN_INTRUSIONS = 10.0


@dataclass(eq=False)
class Unit:
    id: int
    is_busy: bool = False
    # Polls in a row that it left unanswered.
    silences: int = 0
    rests_until: float = 0.0
    # It fell silent on a connection that the device may have accepted without ever serving it.
    has_excuse: bool = False

    @property
    def is_dead(self) -> bool:
        return self.silences >= FAILURES_BEFORE_ALARM


@dataclass(eq=False)
class Job:
    """One stream's poll of one unit."""

    unit: Unit
    map: RegisterMap
    rhythm: Rhythm
    failures: int = 0
    problem: str | None = "not polled yet"

    @property
    def due(self) -> float:
        return max(self.rhythm.due, self.unit.rests_until)


class Turns:
    def __init__(self, timeout_seconds: float) -> None:
        self._timeout = timeout_seconds
        self._silence_at = 0.0

    def ready(self, jobs: Sequence[Job], links: int, now: float) -> list[Job]:
        """Those that may start now, best first."""
        due = sorted((job for job in jobs if job.due <= now and not job.unit.is_busy), key=lambda job: job.due)
        if links > 1:
            # One link is always left to those that answer.
            has_room = len({job.unit for job in jobs if job.unit.is_busy and job.unit.silences}) < links - 1
            return [job for job in due if not job.unit.silences] + [j for j in due if j.unit.silences and has_room]
        living, dead = [job for job in due if not job.unit.is_dead], [job for job in due if job.unit.is_dead]
        undisturbed = now - max(self._silence_at, dead[0].due) if dead else 0
        if undisturbed >= 2 * SECONDS_BETWEEN_INTRUSIONS:
            return dead + living  # a bus that is never idle
        has_time = all(job.due >= now + self._timeout for job in jobs if not job.unit.is_dead)
        return living + dead if has_time or undisturbed >= SECONDS_BETWEEN_INTRUSIONS else living

    def note_silence(self, job: Job, now: float) -> None:
        unit, self._silence_at = job.unit, now
        unit.silences += 1
        if unit.is_dead:
            doublings = min(unit.silences - FAILURES_BEFORE_ALARM, 16)
            unit.rests_until = now + min(job.rhythm.seconds * 2**doublings, LONGEST_REST_SECONDS)
