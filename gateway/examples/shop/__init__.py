"""Inventory with roll-ups, carts that are told when an item runs out, and a low-stock alarm."""
