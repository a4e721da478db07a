"""A real PostgreSQL in a temporary folder, on a free loopback port."""

import os
import pwd
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path
from typing import Any, Self

import psycopg

from hil.failure import Failure, require
from hil.harness import free_port, wait_until
from hil.programs import find

USER, PASSWORD = "postgres", "elephant-s3cret"


class PostgresqlServer:
    """`settings` are lines of postgresql.conf. It keeps its port and its data when it is started again.

    The folder is its own, because it will not run as root, and another user may be unable to reach the caller's.
    """

    def __init__(self, settings: str = "") -> None:
        self.settings, self.port = settings, 0
        self.process: subprocess.Popen[bytes] | None = None
        self._programs = _programs()
        self._owner = pwd.getpwnam("nobody") if os.getuid() == 0 else None
        self.folder = Path(tempfile.mkdtemp(prefix="postgresql-"))
        self._data, self._log_file = self.folder / "data", self.folder / "postgresql.log"
        self._hand_over(self.folder)

    def __enter__(self) -> Self:
        try:
            return self.start()
        except BaseException:
            self.remove()
            raise

    def __exit__(self, *_: object) -> None:
        self.remove()

    @property
    def log(self) -> str:
        return self._log_file.read_text()

    def add_file(self, name: str, content: bytes) -> Path:
        """One that only the server can read, as it demands of a key."""
        file = self.folder / name
        file.write_bytes(content)
        file.chmod(0o600)
        self._hand_over(file)
        return file

    def start(self) -> Self:
        if not self._data.exists():
            self._create()
        self.port = self.port or free_port()
        own = f"listen_addresses = '127.0.0.1'\nport = {self.port}\nunix_socket_directories = ''\nshared_buffers = 32MB"
        (self._data / "postgresql.auto.conf").write_text(f"{own}\n{self.settings}\n")
        with self._log_file.open("wb") as log:
            process = self.process = subprocess.Popen(self._command("postgres"), cwd=self.folder, stderr=log)

        def is_running() -> bool:
            require(process.poll() is None, f"PostgreSQL exited with status {process.returncode}:\n{self.log}")
            return "ready to accept connections" in self.log

        wait_until(is_running, "PostgreSQL to start")
        return self

    def kill(self) -> None:
        """As a crash: nothing is flushed, and the next start recovers. SIGKILL would leave its children behind."""
        if self.process:
            self.process.send_signal(signal.SIGQUIT)
            self.process.wait()

    def remove(self) -> None:
        self.kill()
        shutil.rmtree(self.folder)

    def connect(self, **options: Any) -> psycopg.Connection[tuple[Any, ...]]:
        """As the superuser, to the database `postgres`."""
        login = {"host": "127.0.0.1", "port": self.port, "user": USER, "password": PASSWORD, "dbname": "postgres"}
        keys: dict[str, Any] = {**login, **options}
        return psycopg.connect(autocommit=True, **keys)

    def _create(self) -> None:
        login = [f"--username={USER}", f"--pwfile={self.add_file('password', PASSWORD.encode())}"]
        command = self._command("initdb", *login, "--auth=scram-sha-256", "--encoding=UTF8", "--locale=C", "--no-sync")
        done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True, check=False)
        require(done.returncode == 0, f"initdb failed: {done.stderr.strip()}")

    def _command(self, program: str, *arguments: str) -> list[str]:
        owner = self._owner
        become = [f"--reuid={owner.pw_uid}", f"--regid={owner.pw_gid}", "--clear-groups"] if owner else []
        tether = [find("setpriv"), *become, "--pdeathsig=QUIT"]
        return [*tether, str(self._programs / program), "-D", str(self._data), *arguments]

    def _hand_over(self, path: Path) -> None:
        if self._owner:
            os.chown(path, self._owner.pw_uid, self._owner.pw_gid)


def _programs() -> Path:
    """Debian keeps them off the PATH, in a folder for each version."""
    found = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), key=lambda path: float(path.parts[-3]))
    if initdb := (found[-1] if found else shutil.which("initdb")):
        return Path(initdb).resolve().parent
    raise Failure("there is no `initdb`; on Debian, install postgresql")
