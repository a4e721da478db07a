"""Carrying the mesh's bytes between gateways, over NATS."""
