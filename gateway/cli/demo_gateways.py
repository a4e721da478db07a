"""The daemons that a demo starts. They end with it, however it ends."""

import ctypes
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Self

from gateway.cli.client import call
from gateway.config.load import load_settings
from gateway.daemon.contact import find_daemon
from gateway.errors import GatewayError
from gateway.examples.catalog import copy_example
from gateway.peers.server_config import CONFIG_FILE

_PR_SET_PDEATHSIG = 1
_SECONDS_TO_STOP = 15
_SECONDS_BETWEEN_LOOKS = 0.05
_LOG_SHOWN = 2_000


def stop_as_on_ctrl_c() -> None:
    for stop_signal in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop_signal, signal.default_int_handler)


@contextmanager
def demo_folder() -> Iterator[Path]:
    """Ctrl-C leaves it quietly."""
    stop_as_on_ctrl_c()
    # An override that is meant for a real site must not point simulated devices at its data.
    for variable in [name for name in os.environ if name.startswith("GATEWAY_")]:
        if not variable.endswith("__PORT") and variable != "GATEWAY_PEERS__SERVER":
            del os.environ[variable]
    with suppress(KeyboardInterrupt), tempfile.TemporaryDirectory(prefix="gateway-demo-") as folder:
        yield Path(folder)


class DemoGateway:
    def __init__(self, example: str, folder: Path, name: str = "", is_first: bool = True) -> None:
        """One with a name is one of several, and logs to a file. Only the first takes the usual ports."""
        copy_example(example, folder)
        self.name, self.settings = name, load_settings(folder / "gateway.toml")
        self._is_first, self._log = is_first, folder / "gateway.log"

    def __enter__(self) -> Self:
        wanted = {"GATEWAY_MQTT__PORT": self.settings.mqtt.port, "GATEWAY_HTTP__PORT": self.settings.http.port}
        ports = {key: str(port if self._is_first and _is_free(port) else 0) for key, port in wanted.items()}
        with ExitStack() as stack:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "gateway", "run", "-c", str(self.settings.file)],
                env=os.environ | ports,
                stderr=stack.enter_context(self._log.open("wb")) if self.name else None,
                # In a process group of its own, so that Ctrl-C stops the devices first.
                process_group=0,
                preexec_fn=partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, signal.SIGKILL),
            )
        return self

    def __exit__(self, *_: object) -> None:
        self._process.terminate()
        try:
            self._process.wait(_SECONDS_TO_STOP)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    def wait_for_start(self) -> None:
        while not find_daemon(self.settings):
            if self._process.poll() is not None:
                log = f"\n{self._log.read_text(errors='replace')[-_LOG_SHOWN:]}" if self.name else ""
                raise GatewayError(f"the demo's gateway did not start{log}")
            time.sleep(_SECONDS_BETWEEN_LOOKS)

    def ask(self, path: str, body: Any = None) -> Any:
        (answer,) = call(self.settings, path, body)
        return answer

    def rows(self, query: str) -> list[list[Any]]:
        return list(call(self.settings, "/v1/sql", {"sql": query}))[1:-1]

    @contextmanager
    def cut_off(self) -> Iterator[None]:
        """Its NATS server, which is all that its peers talk to, stands still. The gateway itself goes on."""
        is_over = threading.Event()

        def stop_its_replacements() -> None:
            while not is_over.wait(_SECONDS_BETWEEN_LOOKS):
                self._signal_server(signal.SIGSTOP)

        watcher = threading.Thread(target=stop_its_replacements, daemon=True)
        watcher.start()
        try:
            self._signal_server(signal.SIGSTOP)
            yield
        finally:
            is_over.set()
            watcher.join()
            self._signal_server(signal.SIGCONT)

    def _signal_server(self, number: signal.Signals) -> None:
        """The daemon's other children, such as the one that runs queries, must go on."""
        for file in Path("/proc").glob("[0-9]*/stat"):
            with suppress(OSError):
                is_child = int(file.read_bytes().rpartition(b")")[2].split()[1]) == self._process.pid
                if is_child and CONFIG_FILE.encode() in file.with_name("cmdline").read_bytes().split(b"\0"):
                    os.kill(int(file.parent.name), number)


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def _is_free(port: int) -> bool:
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError:
        return False
    return True
