"""What tests do to a running gateway's drains."""

from tests.operations.support import operate


def drain(upstream, sources=("readings",), name="up", **more):
    return f"[drains.{name}]\n" + upstream.toml(**{"from": list(sources), "every": "10ms"} | more)


def flush(gateway):
    operate(gateway, "drains/flush", timeout_seconds=30)


def reload(gateway, config):
    gateway.file.write_text(config)
    operate(gateway, "reload")
