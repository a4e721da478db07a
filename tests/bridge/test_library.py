"""The C library on its own."""

import random
import subprocess

import pytest

from gateway.bridge import messages
from gateway.bridge.frames import FrameReader, encode_frame
from tests.bridge.device import COUNT, EVERY, FULL, INVALID, LIBRARY, OK, SOURCES, STRICT, WAVE
from tests.bridge.simulation import MS, World

BOOT = 77
GOOD = ["u0", "i0", "u0", "i0", "u0", "i0", "f0", "b0", "t", "g"]


def open_boot(device):
    device.step(0, messages.offer(BOOT) + messages.ack(BOOT, 0, 0, 1_000))


@pytest.mark.parametrize("compiler", ["avr-gcc -mmcu=atmega328p", "arm-none-eabi-gcc -mcpu=cortex-m3 -mthumb"])
def test_it_compiles_without_a_warning_and_needs_no_heap(compiler, tmp_path):
    subprocess.run([*compiler.split(), *STRICT, "-Os", "-c", *SOURCES], cwd=tmp_path, check=True)
    listing = subprocess.check_output(
        [compiler.split()[0].replace("gcc", "nm"), "-u", *tmp_path.glob("*.o")], text=True
    )
    needed = {line.split()[1] for line in listing.splitlines() if " U " in line}
    foreign = {name for name in needed if not name.startswith(("edge_bridge_", "__"))}
    assert {"strcmp"} <= foreign <= {"memcmp", "memcpy", "memset", "strcmp", "strlen"}


def test_a_cpp_project_builds_it_through_cmake_and_bad_descriptions_are_refused(tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.13)
        project(user CXX)
        add_subdirectory({LIBRARY} bridge)
        add_executable(user user.cpp)
        target_compile_options(user PRIVATE -Wall -Wextra -Wconversion -Werror -pedantic)
        target_link_libraries(user edge_bridge)
    """)
    (tmp_path / "user.cpp").write_text("""
        #include <edge_bridge.h>
        #include <stdio.h>
        static uint8_t ring[EDGE_BRIDGE_RING_SIZE(4, 8)], tx[EDGE_BRIDGE_TX_SIZE(8)], rx[EDGE_BRIDGE_RX_SIZE(4)];
        static void try_field(edge_bridge_field field) {
            edge_bridge_field fields[] = {{"first", EDGE_BRIDGE_U8, 0}, field};
            edge_bridge_kind kind = {"kind", fields, EDGE_BRIDGE_COUNT(fields)};
            edge_bridge_device device = {"device", nullptr, &kind, 1, nullptr, 0};
            edge_bridge_config config = {
                &device, [](void *, const uint8_t *, size_t size) { return size; }, [](void *) { return uint32_t{}; },
                nullptr, ring, sizeof ring, tx, sizeof tx, rx, sizeof rx};
            edge_bridge bridge;
            printf("%d", edge_bridge_init(&bridge, &config));
        }
        int main() {
            try_field({"x_1", EDGE_BRIDGE_SAMPLES(EDGE_BRIDGE_F32), -18});
            try_field({"first", EDGE_BRIDGE_U8, 0});
            try_field({"_time", EDGE_BRIDGE_U8, 0});
            try_field({"a.b", EDGE_BRIDGE_U8, 0});
            try_field({nullptr, EDGE_BRIDGE_U8, 0});
            try_field({"x", 0, 0});
            try_field({"x", EDGE_BRIDGE_SAMPLES(EDGE_BRIDGE_TEXT), 0});
            try_field({"x", EDGE_BRIDGE_U8, 10});
        }
    """)
    subprocess.run(["cmake", "-S", tmp_path, "-B", tmp_path / "build"], check=True)
    subprocess.run(["cmake", "--build", tmp_path / "build"], check=True)
    assert subprocess.check_output([tmp_path / "build" / "user"], text=True) == f"{OK}" + f"{INVALID}" * 7


@pytest.mark.parametrize("fault", [{"name": "a/b"}, {"name": "x" * 33}, {"ring": 21}, {"tx": 63}, {"rx": 31}])
def test_a_bridge_that_was_refused_does_nothing(device, fault):
    assert device.boot(**fault) == INVALID
    assert device.record(COUNT, "u1 i1") == INVALID
    assert device.step(5_000, messages.sync(1, 0)) == b""
    assert device.state == (0, 0, 0)


def test_values_that_do_not_fit_are_refused_and_reported_never_cut(device):
    world = World(device, tx=400, ring=1_024)
    wrong = [(0, "u256"), (0, "i-1"), (1, "i128"), (1, "i-129"), (2, "u65536"), (3, "i32768"), (3, "i-32769")]
    wrong += [(4, "i-1"), (5, "u2147483648"), (0, "f1"), (6, "i1"), (7, "u1"), (8, "t" + "41" * 256), (8, "h1")]
    wrong += [(9, ""), (9, "g u1"), (9, "g" + "1," * 100), (9, "g" + "1," * 3_000)]
    for place, value in wrong:
        assert device.record(EVERY, " ".join([*GOOD[:place], value, *GOOD[place + 1 :]])) == INVALID, value
    assert device.record(3, "") == INVALID
    assert device.record(EVERY, " ".join(GOOD)) == OK
    world.settle()
    assert (len(world.readings()), world.log()) == (1, [("boot", 1), ("invalid", len(wrong) + 1)])


@pytest.mark.parametrize("count", [18, 114, 115, 116, 117, 242, 243, 4_083])
def test_buffers_of_the_advertised_sizes_are_enough(device, count):
    values = 6 + 2 * count
    world = World(device, tx=values + 22 + (values + 19) // 254, ring=values + 7 + 15, first_seq=0x01010101)
    for _ in range(3):
        assert device.record(WAVE, f"u{0x01010101} h" + "257," * (count + 1)) == INVALID
        assert device.record(WAVE, f"u{0x01010101} h" + "257," * count) == OK
        assert device.record(COUNT, "u1 i1") == FULL
        world.settle()
    assert [reading["g"] for reading in world.readings()] == [[0.257] * count] * 3


def test_frames_for_another_boot_and_old_copies_of_commands_do_nothing(device):
    device.boot()
    open_boot(device)
    device.record(COUNT, "u1 i1")
    device.step(0)
    device.step(0, messages.ack(BOOT + 1, 1, 1, 9) + messages.command(BOOT + 1, 1, 0, 99, b"stop", b"other"))
    assert (device.state.pending, device.ran) == (1, [])
    commands = b"".join(messages.command(BOOT, n, n, 99, b"stop", b"%d" % n) for n in range(9))
    device.step(0, commands + commands)
    assert device.ran == [b"%d" % n for n in range(9)]


def test_an_idle_device_has_a_heartbeat_and_notices_that_the_gateway_is_gone(device):
    world = World(device)
    world.advance(200 * MS)
    assert device.state.connected
    sent = b"".join(device.step(world.tick + ms) for ms in range(0, 5_000, 50))
    assert [frame[0] for frame in FrameReader().feed(sent)] in ([messages.STATUS] * 4, [messages.STATUS] * 5)
    assert not device.state.connected


@pytest.mark.parametrize("seed", range(3))
def test_no_input_makes_it_misbehave(device, seed):
    chance, reader, boot, sent, turn = random.Random(seed), FrameReader(), BOOT, 0, 0
    device.boot(ring=chance.randint(60, 300), tx=64 + seed, rx=32 + 8 * seed)
    for tick in range(4_000):
        near = [max(0, sent + chance.randint(-5, 1)) for _ in range(2)]
        frame = chance.choice([
            messages.offer(BOOT),
            messages.ack(boot, min(near), max(near), chance.randrange(9), chance.choice([None, chance.randrange(256)])),
            messages.describe(boot, chance.randrange(300)),
            messages.sync(tick, tick),
            messages.command(boot, tick % 9, turn, tick + 9, b"stop", chance.randbytes(chance.randrange(30))),
        ])  # fmt: skip
        (content,) = FrameReader().feed(frame)
        content[chance.randrange(len(content))] ^= chance.choice([0, 0, 1, 0x80, 0xFF])
        content = content[: chance.choice([99, 99, chance.randint(1, 20)])]
        noise = chance.randbytes(chance.choice([0, 0, 3, 400]))
        device.record(WAVE, "u1 h" + "1," * chance.randrange(25))
        for answer in reader.feed(device.step(tick, noise + encode_frame(bytes(content)), chance.randrange(150))):
            if answer[0] == messages.STATUS:
                status = messages.Status(*messages.STATUS_LAYOUT.unpack_from(answer))
                boot, turn = status.boot, status.turn
            if answer[0] == messages.ENTRY:
                sent = messages.ENTRY_LAYOUT.unpack_from(answer)[1] + 1
    assert reader.damaged == 0
    assert sent > 100
    assert device.ran
