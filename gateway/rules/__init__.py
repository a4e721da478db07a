"""Alarm rules that are made in the console, and laid over those of gateway.toml."""
