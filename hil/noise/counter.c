/* Firmware for the noise rig, on the example's board.h. Each reading follows from its run and its number.
 *
 * The second UART is a witness, which the gateway never sees. After `boot` it takes the run's number as a byte, and
 * later 'r' to reset at once, or 'f' to finish when all is acknowledged. It gives the lines:
 *   taken COUNT           from time to time: the readings that the bridge has taken in this run
 *   refused FIRST COUNT   readings that found the ring full
 *   end OFFERED PENDING   just before the reset, or when finished */
#include "board.h"
#include "edge_bridge.h"

enum { MOST_SAMPLES = 3, MOST_VALUES = 1 + 4 + 4 + 2 + 2 * MOST_SAMPLES, PATIENCE_MILLIS = 10, REPORT_EVERY = 100 };

static const edge_bridge_field fields[] = {
    {"run", EDGE_BRIDGE_U8, 0},
    {"number", EDGE_BRIDGE_U32, 0},
    {"hash", EDGE_BRIDGE_U32, 0},
    {"samples", EDGE_BRIDGE_SAMPLES(EDGE_BRIDGE_I16), 0},
};
static const edge_bridge_kind kinds[] = {{"count", fields, EDGE_BRIDGE_COUNT(fields)}};
static const edge_bridge_device device = {"counter", "1.0", kinds, 1, NULL, 0};

static edge_bridge bridge;
static uint8_t ring[EDGE_BRIDGE_RING_SIZE(200, MOST_VALUES)], tx[EDGE_BRIDGE_TX_SIZE(MOST_VALUES)];
static uint8_t rx[EDGE_BRIDGE_RX_SIZE(0)];
static uint32_t run, offered, taken, refused_in_a_row;
static bool is_finishing;

static void say(const char *text) {
    while (*text) board_write(SENSOR_UART, (uint8_t)*text++);
}

static void say_number(uint32_t number) {
    if (number >= 10) say_number(number / 10);
    board_write(SENSOR_UART, (uint8_t)('0' + number % 10));
}

static void testify(const char *word, const uint32_t *numbers, size_t count) {
    say(word);
    for (size_t i = 0; i < count; i++) say(" "), say_number(numbers[i]);
    say("\n");
}

static void testify_refusals(void) {
    if (refused_in_a_row) testify("refused", (uint32_t[]){offered - refused_in_a_row, refused_in_a_row}, 2);
    refused_in_a_row = 0;
}

static void testify_end(void) {
    testify_refusals();
    testify("end", (uint32_t[]){offered, edge_bridge_pending(&bridge)}, 2);
}

static void take_orders(void) {
    int order = board_read(SENSOR_UART);
    if (order == 'f') is_finishing = true;
    if (order == 'r') testify_end(), board_restart();
}

/* Orders are taken between bytes too, so that a reset can cut a frame short. */
static size_t write_bytes(void *context, const uint8_t *bytes, size_t size) {
    (void)context;
    for (size_t at = 0; at < size; at++) board_write(GATEWAY_UART, bytes[at]), take_orders();
    return size;
}

static uint32_t read_clock(void *context) {
    (void)context;
    return board_millis();
}

static void offer(void) {
    uint32_t hash = (offered + (run << 24)) * UINT32_C(2654435761);
    int16_t samples[MOST_SAMPLES] = {(int16_t)(hash >> 17), 0, (int16_t)-(int32_t)(hash >> 24)};
    edge_bridge_begin(&bridge, 0);
    edge_bridge_put_uint(&bridge, run);
    edge_bridge_put_uint(&bridge, offered);
    edge_bridge_put_uint(&bridge, hash);
    edge_bridge_put_samples(&bridge, samples, (uint16_t)(1 + offered % MOST_SAMPLES));
    if (edge_bridge_end(&bridge) == EDGE_BRIDGE_OK) {
        testify_refusals();
        if (++taken % REPORT_EVERY == 0) testify("taken", &taken, 1);
    } else {
        refused_in_a_row++;
    }
    offered++;
}

int main(void) {
    const edge_bridge_config config = {
        &device, write_bytes, read_clock, NULL, ring, sizeof ring, tx, sizeof tx, rx, sizeof rx,
    };
    int byte;
    board_init();
    say("boot\n");
    while ((byte = board_read(SENSOR_UART)) < 0) board_sleep();
    run = (uint32_t)byte;
    edge_bridge_init(&bridge, &config);
    for (uint32_t offered_at = 0; !is_finishing || edge_bridge_pending(&bridge); board_sleep()) {
        while ((byte = board_read(GATEWAY_UART)) >= 0) edge_bridge_receive(&bridge, &(uint8_t){(uint8_t)byte}, 1);
        /* It waits for room, but not for long: so the ring overflows whenever the link stalls. */
        while (!is_finishing &&
               (edge_bridge_has_room(&bridge, MOST_VALUES) || board_millis() - offered_at >= PATIENCE_MILLIS)) {
            offer();
            offered_at = board_millis();
        }
        edge_bridge_poll(&bridge);
        take_orders();
    }
    testify_end();
    for (;; board_sleep()) while (board_read(GATEWAY_UART) >= 0) {}
}
