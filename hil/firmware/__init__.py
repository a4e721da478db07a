"""Scenarios, played against a real gateway and real firmware: in an emulator, or on a serial port."""
