"""A real gateway process in a folder of its own, as tests and rigs need it. All ports are on loopback."""

import json
import os
import signal
import socket
import sqlite3
import subprocess
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, Self, TypeVar

Result = TypeVar("Result")

COMMAND = [sys.executable, "-m", "gateway"]


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def wait_until(condition: Callable[[], Result], what: str = "", seconds: float = 30, pause: float = 0.02) -> Result:
    """The condition's first true result."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} s for {what or condition}")
        time.sleep(pause)
    return result


class Gateway:
    """Its ports are chosen at the first start, and stay the same when it is started again."""

    def __init__(self, folder: Path, config: str | None = None, env: Mapping[str, str] | None = None) -> None:
        self.folder, self.file, self.log_file = folder, folder / "gateway.toml", folder / "gateway.log"
        self.env = dict(env or {})
        self.command = COMMAND
        self.process: subprocess.Popen[bytes] | None = None
        self.mqtt_port = self.http_port = 0
        folder.mkdir(parents=True, exist_ok=True)
        if config is not None:
            self.file.write_text(config)

    @classmethod
    def from_example(cls, folder: Path, example: str, env: Mapping[str, str] | None = None) -> Self:
        subprocess.run([*COMMAND, "init", folder, "--example", example], stdout=subprocess.DEVNULL, check=True)
        return cls(folder, env=env)

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.kill()

    @property
    def data_dir(self) -> Path:
        return Path(self.env.get("GATEWAY_DATA_DIR", self.folder / "data"))

    @property
    def log(self) -> str:
        return self.log_file.read_text()

    def start(self, seconds: float = 60) -> Self:
        with self.log_file.open("ab") as log:
            process = self.process = subprocess.Popen(
                [*self.command, "run", "-c", self.file], env=self._environment(), stderr=log
            )

        def announced() -> Any:
            if process.poll() is not None:
                raise RuntimeError(f"the gateway exited with status {process.returncode}:\n{self.log}")
            try:
                contact = json.loads((self.data_dir / "gateway.json").read_text())
            except (FileNotFoundError, ValueError):  # a power cut may have left it empty
                return None
            return contact["pid"] == process.pid and contact

        contact = wait_until(announced, "the gateway to start", seconds)
        self.mqtt_port, self.http_port = contact["mqtt_port"] or 0, contact["http_port"]
        return self

    def stop(self) -> int:
        """Gives the exit status."""
        assert self.process
        self.process.send_signal(signal.SIGTERM)
        return self.process.wait(30)

    def kill(self) -> None:
        if self.process:
            self.process.kill()
            self.process.wait()

    def cli(self, *arguments: str | Path) -> subprocess.CompletedProcess[str]:
        command = [*self.command, *arguments, "-c", self.file]
        return subprocess.run(
            command, env=self._environment(), capture_output=True, text=True, timeout=120, check=False
        )

    def request(self, path: str, body: Any = None, token: str | None = None) -> tuple[int, bytes]:
        """POST if there is a body, which is sent as JSON unless it is bytes."""
        token = (self.data_dir / "token").read_text() if token is None else token
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        request = urllib.request.Request(
            f"http://127.0.0.1:{self.http_port}{path}", data, {"Authorization": f"Bearer {token}"}
        )
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as response:
                return response.status, response.read()
        except urllib.error.HTTPError as error:
            with error:
                return error.code, error.read()

    def post(self, stream: str, body: Any) -> tuple[int, Any]:
        status, answer = self.request(f"/v1/streams/{stream}", body)
        return status, json.loads(answer)

    def status(self) -> Any:
        return json.loads(self.request("/v1/status")[1])

    def sql(self, query: str) -> list[tuple[Any, ...]]:
        status, body = self.request("/v1/sql", {"sql": query})
        lines = [json.loads(line) for line in body.splitlines()]
        if status != 200 or "rows" not in lines[-1]:
            raise RuntimeError(lines[-1])
        return [tuple(row) for row in lines[1:-1]]

    def stored(self, query: str) -> list[tuple[Any, ...]]:
        """From the file, for the gateway's own tables, which users' SQL cannot read."""
        with closing(sqlite3.connect(f"{(self.data_dir / 'gateway.db').absolute().as_uri()}?mode=ro", uri=True)) as db:
            return db.execute(query).fetchall()

    def _environment(self) -> dict[str, str]:
        ports = {"GATEWAY_MQTT__PORT": str(self.mqtt_port), "GATEWAY_HTTP__PORT": str(self.http_port)}
        return os.environ | ports | self.env
