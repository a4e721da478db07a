"""Cutting a serial port's bytes into lines. The first byte chooses the terminator and the limit."""

from gateway.sources.serial.splitter import Line, LineSplitter
from hil.fuzz.inputs import pieces

_TERMINATORS = (None, b"\n", b"\r\n", b"\x03", b"END")
_LIMITS = (4, 64)


def _read(chunks: list[bytes], terminator: bytes | None, longest: int) -> list[Line]:
    splitter = LineSplitter(terminator, longest)
    return [line for chunk in chunks for line in splitter.feed(chunk)] + splitter.interrupt("the input ended")


def run(data: bytes) -> None:
    choice, data = sum(data[:1]), data[1:]
    terminator, longest = _TERMINATORS[choice % 5], _LIMITS[choice // 5 % 2]
    lines = _read([data], terminator, longest)
    assert lines == _read(pieces(data), terminator, longest)
    assert all(len(line.text) < longest + len(terminator or b"\n") for line in lines)

    # Just the lines that have both their ends, and are within the limit.
    between = data.split(terminator) if terminator else data.replace(b"\r", b"\n").split(b"\n")
    whole = [text for text in between[1:-1] if len(text) <= longest]
    whole = [text.removesuffix(b"\r") for text in whole] if terminator == b"\n" else whole
    assert [line.text for line in lines if not line.fault] == list(filter(None, whole))


def seeds() -> list[bytes]:
    return [
        bytes([choice]) + (_TERMINATORS[choice % 5] or b"\r\n").join([b".7", b"123.4", b"", b"x" * 70, b"5", b"6"])
        for choice in range(10)
    ]
