"""What the gateways use as time goes by, and whether that levels off."""

import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from hil.soak.site import Member

_MIB = 2**20


class Measure(NamedTuple):
    """The last third's level may exceed the middle third's by this share, plus this amount."""

    name: str
    share: float
    amount: float
    # Which of a stretch's samples is its level.
    quantile: float = 0.5


# A peer's backlog raises the heap by a few MiB, which stay.
DAEMON = Measure("daemon's RSS, MiB", 0.05, 0)
SERVER = Measure("nats-server's RSS, MiB", 0.05, 2)
DRAIN = Measure("drain's RSS, MiB", 0.05, 2)
# Those for queries and for checking models come and go. There is room for one of each.
OTHERS = Measure("other children's RSS, MiB", 0, 100)
FILES = Measure("open files", 0, 6)
# The file never shrinks, so it follows the longest outage so far.
DATA = Measure("data_dir less WAL, MiB", 0.25, 2)
# These show a slow leak. They swell for a while after each outage, so the low samples count.
PAGES = Measure("pages in use, MiB", 0.05, 0.1, quantile=0.1)
WAL = Measure("WAL, MiB", 0.1, 1)
_BYTES_IN_USE = """
SELECT (page_count - freelist_count) * page_size FROM pragma_page_count, pragma_freelist_count, pragma_page_size
"""


class Levels:
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        # For each gateway and measure, the times and the values.
        self._samples: defaultdict[tuple[str, Measure], list[tuple[float, float]]] = defaultdict(list)

    def sample(self, at: float, gateway: Member, is_spared: bool) -> None:
        """A kill resets memory and open files, so those say something only where there is none."""
        wal = _size(gateway.data_dir / "gateway.db-wal")
        rest = sum(_size(file) for file in gateway.data_dir.rglob("*") if file.name != "gateway.db-wal")
        values = {DATA: rest / _MIB, PAGES: gateway.stored(_BYTES_IN_USE)[0][0] / _MIB, WAL: wal / _MIB}
        if is_spared:
            values = _memory_and_files(gateway) | values
        for measure, value in values.items():
            self._samples[gateway.name, measure].append((at, value))

    def latest(self, name: str) -> str:
        latest = {measure: samples[-1][1] for (each, measure), samples in self._samples.items() if each == name}
        return (
            f"RSS {latest[DAEMON]:.1f}, server {latest[SERVER]:.1f}, drain {latest[DRAIN]:.1f} MiB;"
            f" {latest[FILES]:.0f} files; data {latest[DATA]:.1f}, in use {latest[PAGES]:.1f}, WAL {latest[WAL]:.1f}"
        )

    def table(self) -> list[str]:
        headings = [*(f"{fifth}/5" for fifth in range(1, 6)), "middle ⅓", "last ⅓", "allowed"]
        lines = [_line("levels", headings)]
        for (name, measure), samples in self._samples.items():
            figures = [
                *(self._level(measure, samples, fifth, 5) for fifth in range(5)),
                *self._thirds(measure, samples),
            ]
            lines.append(_line(f"{name}: {measure.name}", [f"{figure:.1f}" for figure in figures]))
        return lines

    def still_growing(self) -> list[str]:
        thirds = {key: self._thirds(key[1], samples) for key, samples in self._samples.items()}
        return [f"{name}: {measure.name}" for (name, measure), (_, last, most) in thirds.items() if last > most]

    def _thirds(self, measure: Measure, samples: list[tuple[float, float]]) -> tuple[float, float, float]:
        """The middle one, the last, and the most that the last may be."""
        middle, last = self._level(measure, samples, 1, 3), self._level(measure, samples, 2, 3)
        return middle, last, middle * (1 + measure.share) + measure.amount

    def _level(self, measure: Measure, samples: list[tuple[float, float]], part: int, parts: int) -> float:
        # A part has no sample if the rig was held up for all of it. The last one before it then stands in.
        so_far = [(at, value) for at, value in samples if at < self._seconds * (part + 1) / parts]
        values = sorted(value for at, value in so_far if at >= self._seconds * part / parts) or [so_far[-1][1]]
        return values[int(len(values) * measure.quantile)]


def family_of(pid: int) -> list[int]:
    """The process, and then all that descend from it."""
    family = [pid]
    with suppress(FileNotFoundError, ProcessLookupError):
        for thread in Path(f"/proc/{pid}/task").iterdir():
            family += [each for child in _read(thread / "children").split() for each in family_of(int(child))]
    return family


def family_cpu_seconds(pid: int) -> float:
    """It lacks those that outlived their parents, such as a killed daemon's children."""
    stats = (_read(Path(f"/proc/{each}/stat")).rpartition(") ")[2].split() for each in family_of(pid))
    return sum(int(ticks) for fields in stats for ticks in fields[11:15]) / os.sysconf("SC_CLK_TCK")


def _memory_and_files(gateway: Member) -> dict[Measure, float]:
    lasting = {DAEMON: [gateway.pid], SERVER: list(filter(None, [gateway.server_pid])), DRAIN: gateway.drain_pids()}
    pids = [pid for each in lasting.values() for pid in each]
    groups = lasting | {OTHERS: [pid for pid in family_of(gateway.pid) if pid not in pids]}
    memory: dict[Measure, float] = {measure: sum(map(_rss_mib, each)) for measure, each in groups.items()}
    return memory | {FILES: sum(map(_open_files, pids))}


def _line(title: str, cells: Sequence[str]) -> str:
    return title.ljust(34) + "".join(cell.rjust(9) for cell in cells)


def _rss_mib(pid: int) -> float:
    pages = _read(Path(f"/proc/{pid}/statm")).split()
    return int(pages[1]) * os.sysconf("SC_PAGE_SIZE") / _MIB if pages else 0


def _open_files(pid: int) -> int:
    with suppress(FileNotFoundError, ProcessLookupError):
        return len(list(Path(f"/proc/{pid}/fd").iterdir()))
    return 0


def _read(file: Path) -> str:
    with suppress(FileNotFoundError, ProcessLookupError):
        return file.read_text()
    return ""


def _size(file: Path) -> int:
    with suppress(FileNotFoundError):
        return file.stat().st_size
    return 0
