"""Modbus TCP and RTU. pymodbus builds and checks the frames; connections and timing are ours."""
