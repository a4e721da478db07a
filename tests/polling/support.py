"""Simulated Modbus devices: pymodbus's server, and a scripted one for faults."""

import asyncio
import os
import select
import socket
import struct
import threading
import tty
from contextlib import suppress

from pymodbus.framer import FramerRTU, FramerType
from pymodbus.server import ModbusSerialServer, ModbusTcpServer
from pymodbus.simulator import DataType, SimData, SimDevice

from hil.harness import wait_until

# Each register of a scripted device holds 1,000 times its unit plus its address, so a mix-up shows.
FIELDS = """
unit = "int"
a = { type = "int", register = 40011, binary = "uint16" }
b = { type = "int", register = 40021, binary = "uint16" }
"""


def config(where, units=1, source='timeout = "5s"', fields=FIELDS, stream=""):
    place = f'url = "tcp://127.0.0.1:{where}"' if isinstance(where, int) else f'port = "{where}"'
    return f"""
[sources.plc]
kind = "modbus"
{place}
poll = "20ms"
{source}

[streams.meters]
source = "plc"
unit = {units}
{stream}

[streams.meters.fields]
{fields}
"""


def state(gateway, source="plc"):
    return gateway.status()["sources"][source]


def await_problem(gateway, words, source="plc"):
    return wait_until(lambda: words in (problem := state(gateway, source)["problem"] or "") and problem, repr(words))


def await_alarms(gateway, *keys):
    query = "SELECT key FROM alarms WHERE name = '_source' AND cleared_at IS NULL ORDER BY key"
    wait_until(lambda: gateway.sql(query) == [(key,) for key in keys], f"alarms for {keys}")


def await_more(gateway, *units, more=3):
    def stored(unit):
        return gateway.sql(f"SELECT count(*) FROM meters WHERE unit = {unit}")[0][0]

    wanted = {unit: stored(unit) + more for unit in units}
    wait_until(lambda: all(stored(unit) >= wanted[unit] for unit in units), f"readings of {units}")


def wrong_readings(gateway):
    return gateway.sql("SELECT * FROM meters WHERE a IS NOT unit * 1000 + 10 OR b IS NOT unit * 1000 + 20")


def rtu(unit, pdu):
    frame = bytes([unit]) + pdu
    return frame + FramerRTU.compute_CRC(frame).to_bytes(2)


def answer_for(unit, address, length):
    return struct.pack(f">BB{length}H", 3, 2 * length, *(unit * 1000 + address + n for n in range(length)))


class Terminal:
    """A pseudo-terminal, under a name of our choice."""

    def __init__(self, path):
        self.path = path
        self.master, self._slave = os.openpty()
        tty.setraw(self._slave)
        path.symlink_to(os.ttyname(self._slave))

    def close(self):
        self.path.unlink()
        os.close(self.master)
        os.close(self._slave)


class RealServer:
    """pymodbus's own. `where` is a TCP port, or the path at which the gateway finds its serial port."""

    def __init__(self, where, holding, framer=FramerType.SOCKET):
        self._loop, self._terminals = asyncio.new_event_loop(), []
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        asyncio.run_coroutine_threadsafe(self._start(where, holding, framer), self._loop).result(30)

    async def _start(self, where, holding, framer):
        def device(unit):
            coils, discrete = [n in (0, 9) for n in range(16)], [n == 1 for n in range(16)]
            tables = [SimData(0, values=bits, datatype=DataType.BITS) for bits in (coils, discrete)]
            tables += [SimData(0, values=words, datatype=DataType.REGISTERS) for words in (holding, [unit * 7])]
            return SimDevice(unit, tuple([table] for table in tables))

        if isinstance(where, int):
            self._server = ModbusTcpServer([device(1), device(2)], framer=framer, address=("127.0.0.1", where))
        else:
            near, far = self._terminals = [Terminal(where), Terminal(where.with_name("far"))]
            for one, other in ((near.master, far.master), (far.master, near.master)):
                self._loop.add_reader(one, lambda one=one, other=other: os.write(other, os.read(one, 4096)))
            self._server = ModbusSerialServer([device(1), device(2)], port=str(far.path), baudrate=9600)
        await self._server.serve_forever(background=True)

    def close(self):
        asyncio.run_coroutine_threadsafe(self._server.shutdown(), self._loop).result(30)
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        for terminal in self._terminals:
            terminal.close()


class Scripted:
    """It serves one request at a time on each connection. `script(unit, address, frame)` gives what it sends."""

    def __init__(self, where, script=None, is_rtu=False, most=100, excess="close"):
        self.script = script or (lambda unit, address, frame: frame)
        self.requests, self.stopped = [], threading.Event()
        self._is_rtu, self._most, self._excess = is_rtu or not isinstance(where, int), most, excess
        self._served, self._ignored, self._threads = [], [], []
        if isinstance(where, int):
            self._end = socket.create_server(("127.0.0.1", where))
            self._spawn(self._accept)
        else:
            self._end = Terminal(where)
            self._spawn(self._serve, self._end.master)

    def close(self):
        if not self.stopped.is_set():
            self.stopped.set()
            for thread in self._threads:
                thread.join()
            for each in (self._end, *self._ignored):
                each.close()

    def _spawn(self, *call):
        thread = threading.Thread(target=call[0], args=call[1:], daemon=True)
        thread.start()
        self._threads.append(thread)

    def _is_readable(self, descriptor):
        while not self.stopped.is_set():
            if select.select([descriptor], [], [], 0.02)[0]:
                return True
        return False

    def _accept(self):
        while self._is_readable(self._end):
            connection = self._end.accept()[0]
            if len(self._served) >= self._most:
                if self._excess != "evict":
                    self._ignored.append(connection) if self._excess == "ignore" else connection.close()
                    continue
                with suppress(OSError, IndexError):
                    self._served.pop(0).shutdown(socket.SHUT_RDWR)
            self._served.append(connection)
            self._spawn(self._serve_connection, connection)

    def _serve_connection(self, connection):
        with connection:
            with suppress(OSError):
                self._serve(connection.fileno())
            with suppress(ValueError):
                self._served.remove(connection)

    def _serve(self, descriptor):
        while self._is_readable(descriptor) and (request := os.read(descriptor, 8 if self._is_rtu else 12)):
            unit, _, address, length = struct.unpack_from(">BBHH", request, 0 if self._is_rtu else 6)
            self.requests.append((unit, address, length))
            pdu = answer_for(unit, address, length)
            frame = rtu(unit, pdu) if self._is_rtu else request[:4] + struct.pack(">HB", len(pdu) + 1, unit) + pdu
            os.write(descriptor, self.script(unit, address, frame))
