"""Read requests, their answers, and the ways in which one fails."""

from pymodbus.pdu import ModbusPDU
from pymodbus.pdu.bit_message import ReadCoilsRequest, ReadDiscreteInputsRequest
from pymodbus.pdu.register_message import ReadHoldingRegistersRequest, ReadInputRegistersRequest

from gateway.config.polling import Table
from gateway.decode.registers import Span

EXCEPTION_BIT = 0x80
_REQUESTS: dict[Table, type[ModbusPDU]] = {
    "coil": ReadCoilsRequest,
    "discrete": ReadDiscreteInputsRequest,
    "holding": ReadHoldingRegistersRequest,
    "input": ReadInputRegistersRequest,
}
_EXCEPTIONS = {
    1: "it does not have this table; holding and input are often mixed up",
    2: "no such address; check the table, whether the manual counts from 0 or from 1, and `max_gap`",
    3: "it does not take this request; try a lower `max_registers`",
    4: "it failed while reading; look at the device's own diagnostics",
    5: "it needs longer; try a longer `poll`",
    6: "it is busy; try a longer `poll`, or a `pause`",
    10: "the Modbus gateway has no route to it; check the unit id and the routes there",
    11: "it does not answer the Modbus gateway; check its id, power, wiring and baud rate",
}
_FROM_A_GATEWAY = (10, 11)


class PollFailed(Exception):
    """Its message says why."""


class Silent(PollFailed):
    """The unit took up time, and said nothing."""


class Lost(PollFailed):
    """The connection or the port failed, which says nothing about the unit."""


def function_of(span: Span) -> int:
    return _REQUESTS[span.table].function_code


def request_for(unit: int, span: Span, transaction: int = 0) -> ModbusPDU:
    return _REQUESTS[span.table](address=span.address, count=span.length, dev_id=unit, transaction_id=transaction)


def data_of(answer: bytes, span: Span) -> bytes:
    """`answer` begins with its function code. Raises PollFailed."""
    function = function_of(span)
    if len(answer) == 2 and answer[0] == function | EXCEPTION_BIT:
        code = answer[1]
        failure = Silent if code in _FROM_A_GATEWAY else PollFailed
        raise failure(f"exception {code} for {span}: {_EXCEPTIONS.get(code, 'see the manual')}")
    if answer[:2] != bytes([function, span.size]) or len(answer) != 2 + span.size:
        raise PollFailed(f"the answer for {span} does not fit the request: it begins {answer[:8].hex(' ')}")
    return answer[2:]
