"""An S3 server in a folder of its own, on a free loopback port.

It is MinIO if `minio` is on the PATH. Otherwise it is moto, which checks no signature and keeps its objects in memory.
"""

import os
import shutil
import socket
import subprocess
import sys
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import boto3  # type: ignore[import-untyped]
from botocore.config import Config  # type: ignore[import-untyped]

from hil.harness import free_port, wait_until
from hil.programs import tethered

KEY_ID, SECRET, REGION = "gateway", "a-secret-for-tests", "us-east-1"


class S3Server:
    def __init__(self, folder: Path) -> None:
        self.folder, self.port = folder, free_port()
        self.name = "MinIO" if shutil.which("minio") else "moto"
        self.endpoint = f"http://127.0.0.1:{self.port}"
        self.process: subprocess.Popen[bytes] | None = None
        self._log_file = folder / "s3.log"
        folder.mkdir(parents=True, exist_ok=True)

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.kill()

    @cached_property
    def client(self) -> Any:
        config = Config(proxies={}, retries={"mode": "standard", "max_attempts": 10})
        login = {"aws_access_key_id": KEY_ID, "aws_secret_access_key": SECRET, "region_name": REGION}
        return boto3.client("s3", endpoint_url=self.endpoint, config=config, **login)

    def start(self) -> Self:
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(self.port)]
        if self.name == "MinIO":
            command = ["minio", "server", "--quiet", "--certs-dir=certs", f"--address=127.0.0.1:{self.port}", "objects"]
        minio = {"ROOT_USER": KEY_ID, "ROOT_PASSWORD": SECRET, "BROWSER": "off", "UPDATE": "off"}
        env = os.environ | {f"MINIO_{name}": value for name, value in minio.items()}
        with self._log_file.open("wb") as log:
            process = subprocess.Popen(tethered(command), cwd=self.folder, env=env, stdout=log, stderr=log)
        self.process = process

        def is_listening() -> bool:
            if process.poll() is not None:
                raise RuntimeError(f"{self.name} exited with {process.returncode}:\n{self._log_file.read_text()}")
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", self.port)) == 0

        wait_until(is_listening, f"{self.name} to start", seconds=90)
        self.client.list_buckets()
        return self

    def kill(self) -> None:
        if self.process:
            self.process.kill()
            self.process.wait()

    def make_bucket(self, bucket: str) -> None:
        self.client.create_bucket(Bucket=bucket)

    def drain_keys(self, bucket: str, prefix: str = "lake", port: int | None = None) -> dict[str, str]:
        """A drain's settings. `port` is that of a proxy in front of the server."""
        where = {"url": f"s3://{bucket}/{prefix}", "endpoint": f"http://127.0.0.1:{port or self.port}"}
        return where | {"region": REGION, "access_key_id": KEY_ID, "secret_access_key": SECRET}

    def keys(self, bucket: str) -> list[str]:
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=bucket)
        return [each["Key"] for page in pages for each in page.get("Contents", [])]

    def download(self, bucket: str, folder: Path) -> None:
        for key in self.keys(bucket):
            (folder / key).parent.mkdir(parents=True, exist_ok=True)
            (folder / key).write_bytes(self.client.get_object(Bucket=bucket, Key=key)["Body"].read())
