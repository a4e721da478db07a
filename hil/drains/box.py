"""A gateway together with its drains' processes."""

import json
import os
import select
import signal
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from hil.failure import require
from hil.harness import Gateway

_SECONDS_TO_END = 15


class Box(Gateway):
    def drain_pids(self) -> list[int]:
        if not self.process or self.process.poll() is not None:
            return []
        pids = []
        for child in Path(f"/proc/{self.process.pid}/task/{self.process.pid}/children").read_text().split():
            with suppress(OSError):
                if b"gateway.drains.worker" in Path(f"/proc/{child}/cmdline").read_bytes():
                    pids.append(int(child))
        return pids

    @contextmanager
    def drains_ending(self) -> Iterator[list[int]]:
        """Gives handles on their processes, which unlike numbers never come to mean others. It waits for their end."""
        with ExitStack() as stack:
            handles = []
            for pid in self.drain_pids():
                with suppress(ProcessLookupError):
                    handles.append(os.pidfd_open(pid))
                    stack.callback(os.close, handles[-1])
            yield handles
            have_ended = all(select.select([handle], [], [], _SECONDS_TO_END)[0] for handle in handles)
            require(have_ended, "a drain's process does not end")

    def kill(self) -> None:
        """Only the daemon is killed. Its drains must end by themselves."""
        with self.drains_ending():
            super().kill()

    def kill_drains(self) -> int:
        with self.drains_ending() as handles:
            for handle in handles:
                with suppress(ProcessLookupError):
                    signal.pidfd_send_signal(handle, signal.SIGKILL)
        return len(handles)

    def command_line(self, *arguments: str | Path) -> None:
        done = self.cli(*arguments)
        require(done.returncode == 0, f"`gateway {arguments[0]}` failed: {done.stderr.strip()}")

    def flush(self, seconds: float = 60) -> None:
        """As `gateway drain flush`, without the time that a command takes to start."""
        deadline = time.monotonic() + seconds
        # In pieces, since a request gives up after a minute.
        while (reply := self.request("/v1/drains/flush", {"timeout_seconds": min(seconds, 30)}))[0] != 200:
            is_in_time = b"not delivered everything yet" in reply[1] and time.monotonic() < deadline
            require(is_in_time, f"the flush failed: {reply[1].decode()}")

    def hurry(self) -> None:
        """Drains stop backing off."""
        self.request("/v1/drains/flush", {"timeout_seconds": 0})

    def counts(self, name: str) -> dict[str, int]:
        """For each drain, the total over its sources of `waiting`, `delivered`, `set_aside` or `dropped`."""
        drains = self.status()["drains"]
        return {drain: sum(each[name] for each in its["from"].values()) for drain, its in drains.items()}


def drain_section(name: str, keys: Mapping[str, Any]) -> str:
    return f"\n[drains.{name}]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items())
