"""The gateway's side of firmware-bridge/PROTOCOL.md. It touches no port and is handed its clock."""
