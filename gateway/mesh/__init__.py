"""Replication between gateways: the log, the merge rules and the protocol. It does no network I/O."""
