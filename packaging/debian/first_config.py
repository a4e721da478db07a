"""Prints the configuration for a first installation, with ports that no other program has."""

import itertools
import socket
import sys
from pathlib import Path

_PORTS = {"MQTT": 1883, "HTTP": 8080}


def _is_taken(port: int) -> bool:
    try:
        socket.create_server(("0.0.0.0", port)).close()
    except OSError:
        return True
    return False


def main() -> None:
    text = Path(sys.argv[1]).read_text(encoding="utf-8")
    for protocol, usual in _PORTS.items():
        port = next(each for each in itertools.count(usual) if not _is_taken(each))
        if port != usual:
            text = text.replace(f"port = {usual}\n", f"port = {port}  # another program had {usual}\n")
            print(f"edge-gateway: another program has port {usual}, so {protocol} is on port {port}.", file=sys.stderr)
            print(f"  To change that, set {protocol.lower()}.port in /etc/edge-gateway/gateway.toml.", file=sys.stderr)
    sys.stdout.buffer.write(text.encode())


if __name__ == "__main__":
    main()
