/* A motor monitor for a bare Cortex-M3. Ten times a second it sends a block of vibration samples to the gateway, and it
 * obeys the commands `start` and `stop`. The motor is off after every reset.
 *
 * From this folder:
 *   arm-none-eabi-gcc -mcpu=cortex-m3 -mthumb -Os -nostartfiles --specs=nano.specs -T lm3s6965.ld -I ../../src \
 *     main.c board.c $(find ../../src -name '*.c') -o monitor.elf
 */
#include "board.h"
#include "edge_bridge.h"

enum { SAMPLES = 64, BLOCK_MILLIS = 100, SENSOR_TIMEOUT_MILLIS = 1000 };
enum { VIBRATION_BYTES = 4 + 2 + 2 * SAMPLES, STATE_BYTES = 1 };

static edge_bridge bridge;
static uint8_t ring[EDGE_BRIDGE_RING_SIZE(100, VIBRATION_BYTES)]; /* ten seconds without a gateway */
static uint8_t tx[EDGE_BRIDGE_TX_SIZE(VIBRATION_BYTES)];
static uint8_t rx[EDGE_BRIDGE_RX_SIZE(12)];
static bool state_is_unreported = true;

static bool set_motor(bool running) {
    board_set_motor(running);
    state_is_unreported = true;
    return true;
}

static bool on_start(void *context, const uint8_t *payload, size_t size) {
    (void)context, (void)payload, (void)size;
    return set_motor(true);
}

static bool on_stop(void *context, const uint8_t *payload, size_t size) {
    (void)context, (void)payload, (void)size;
    return set_motor(false);
}

/* What the gateway is told about this device. Readings arrive as motor-1/vibration and motor-1/state. */
enum { VIBRATION, STATE };
static const edge_bridge_field vibration_fields[] = {
    {"block", EDGE_BRIDGE_U32, 0},
    {"samples", EDGE_BRIDGE_SAMPLES(EDGE_BRIDGE_I16), 0},
};
static const edge_bridge_field state_fields[] = {{"running", EDGE_BRIDGE_BOOL, 0}};
static const edge_bridge_kind kinds[] = {
    [VIBRATION] = {"vibration", vibration_fields, EDGE_BRIDGE_COUNT(vibration_fields)},
    [STATE] = {"state", state_fields, EDGE_BRIDGE_COUNT(state_fields)},
};
static const edge_bridge_command commands[] = {{"start", on_start}, {"stop", on_stop}};
static const edge_bridge_device device = {
    "motor-1", "1.0", kinds, EDGE_BRIDGE_COUNT(kinds), commands, EDGE_BRIDGE_COUNT(commands),
};

static size_t write_without_waiting(void *context, const uint8_t *bytes, size_t size) {
    size_t taken = 0;
    (void)context;
    while (taken < size && board_can_write(GATEWAY_UART)) board_write(GATEWAY_UART, bytes[taken++]);
    return taken;
}

static uint32_t read_clock(void *context) {
    (void)context;
    return board_millis();
}

/* The accelerometer answers a byte N with its next N samples, taken at 4 kHz, of 16 bits with the low byte first. */
static bool read_sensor(int16_t samples[SAMPLES]) {
    uint32_t began_at = board_millis();
    while (board_read(SENSOR_UART) >= 0) {} /* the rest of an answer that came too late */
    board_write(SENSOR_UART, SAMPLES);
    for (size_t filled = 0; filled < SAMPLES * sizeof *samples;) {
        int byte = board_read(SENSOR_UART);
        if (byte >= 0) ((uint8_t *)samples)[filled++] = (uint8_t)byte;
        else if (board_millis() - began_at > SENSOR_TIMEOUT_MILLIS) return false;
        else board_sleep();
    }
    return true;
}

/* A block that finds the ring full is dropped, and the bridge tells the gateway so. */
static void send_vibration(void) {
    static uint32_t block;
    int16_t samples[SAMPLES];
    if (!read_sensor(samples)) return;
    edge_bridge_begin(&bridge, VIBRATION);
    edge_bridge_put_uint(&bridge, block++);
    edge_bridge_put_samples(&bridge, samples, SAMPLES);
    edge_bridge_end(&bridge);
}

static void send_state(void) {
    edge_bridge_begin(&bridge, STATE);
    edge_bridge_put_bool(&bridge, board_motor_is_running());
    state_is_unreported = edge_bridge_end(&bridge) != EDGE_BRIDGE_OK;
}

int main(void) {
    const edge_bridge_config config = {
        .device = &device, .write = write_without_waiting, .millis = read_clock,
        .ring = ring, .ring_size = sizeof ring, .tx = tx, .tx_size = sizeof tx, .rx = rx, .rx_size = sizeof rx,
    };
    board_init();
    edge_bridge_init(&bridge, &config);
    for (uint32_t last_block_at = 0;; board_sleep()) {
        for (int byte; (byte = board_read(GATEWAY_UART)) >= 0;) edge_bridge_receive(&bridge, &(uint8_t){byte}, 1);
        /* The state waits for room, where a block would be dropped. */
        if (state_is_unreported && edge_bridge_has_room(&bridge, STATE_BYTES)) send_state();
        if (board_millis() - last_block_at >= BLOCK_MILLIS) {
            last_block_at = board_millis();
            send_vibration();
        }
        edge_bridge_poll(&bridge);
    }
}
