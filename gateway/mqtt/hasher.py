"""The line for the one thread that checks passwords."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from gateway.crowd import Crowd
from gateway.mqtt.packets import ProtocolError, Reason

MOST_LOGINS_WAITING = 256

_Login = tuple[Callable[[], bool], asyncio.Future[bool]]


class Hasher:
    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="passwords")
        self._waiting: Crowd[_Login] = Crowd()
        self._task: asyncio.Task[None] | None = None

    async def check(self, verify: Callable[[], bool], address: str) -> bool:
        verdict: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self._waiting.add(login := (verify, verdict), address)
        if len(self._waiting) > MOST_LOGINS_WAITING:
            self._waiting.discard(last := next(reversed(self._waiting.longest_line())))
            if not last[1].done():
                last[1].set_exception(ProtocolError(Reason.SERVER_BUSY, "too many logins are waiting"))
        if not self._task or self._task.done():
            self._task = asyncio.create_task(self._serve())
        try:
            return await verdict
        finally:
            self._waiting.discard(login)

    def close(self) -> None:
        if self._task:
            self._task.cancel()
        self._thread.shutdown(wait=False, cancel_futures=True)

    async def _serve(self) -> None:
        while self._waiting:
            verify, verdict = self._waiting.take_next()
            is_right = await asyncio.get_running_loop().run_in_executor(self._thread, verify)
            if not verdict.done():
                verdict.set_result(is_right)
