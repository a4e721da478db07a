"""Settings for what the gateway polls: Modbus units and HTTP endpoints."""

from typing import Literal

from gateway.config.serial import Wiring
from gateway.config.types import Section


class ModbusSource(Wiring):
    kind: Literal["modbus"]


class HttpSource(Section):
    kind: Literal["http"]


class ModbusStreamKeys(Section):
    """What a stream may say if its source is Modbus."""


class ModbusFieldKeys(Section):
    """What a field may say if its stream's source is Modbus."""
