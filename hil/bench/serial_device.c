/* A simulated device for the serial benchmark: serial_device LOAD FD BYTES_A_SECOND SECONDS BUFFER_BYTES
 *
 * It sends readings numbered -1 until its input closes. Then it offers numbered ones at the given rate, and prints how
 * many it offered, how many found its buffer full, and the bytes that it wrote. */
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "edge_bridge.h"

enum { SAMPLES = 512, SMALL_VALUES = 4 + 2 + 4, BLOCK_VALUES = 4 + 2 + 2 * SAMPLES, FRAMING_BYTES = 22 };
enum { TICK_MS = 2, GREETING_MS = 100, SECONDS_TO_DRAIN = 30 };

static const edge_bridge_field small[] = {
    {"n", EDGE_BRIDGE_I32, 0}, {"degrees", EDGE_BRIDGE_I16, -2}, {"amperes", EDGE_BRIDGE_F32, 0}};
static const edge_bridge_field block[] = {
    {"n", EDGE_BRIDGE_I32, 0}, {"samples", EDGE_BRIDGE_SAMPLES(EDGE_BRIDGE_I16), 0}};
static const edge_bridge_kind kinds[] = {{"small", small, 3}, {"waveform", block, 2}};
static const edge_bridge_device device = {"bench", "1.0", kinds, 2, NULL, 0};

static edge_bridge bridge;
static const char *load;
static int port;
static uint8_t *buffer;
static size_t buffer_size, buffered_text;
static long overflowed, written;

static double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

static uint32_t read_clock(void *context) {
    (void)context;
    return (uint32_t)(uint64_t)(seconds_now() * 1000);
}

/* Bytes leave once a tick, as a USB adapter's do. */
static uint8_t outgoing[4096];
static size_t outgoing_size;

static size_t queue_bytes(void *context, const uint8_t *bytes, size_t size) {
    (void)context;
    if (size > sizeof outgoing - outgoing_size) size = sizeof outgoing - outgoing_size;
    memcpy(outgoing + outgoing_size, bytes, size);
    outgoing_size += size;
    return size;
}

static void write_some(uint8_t *bytes, size_t *size) {
    ssize_t count = *size ? write(port, bytes, *size) : 0;
    if (count <= 0) return;
    memmove(bytes, bytes + count, *size -= count);
    written += count;
}

static bool is_text(void) { return !strcmp(load, "json") || !strcmp(load, "csv"); }

/* Gives the bytes that the reading takes on the wire. */
static size_t offer(int32_t n) {
    static int16_t samples[SAMPLES];
    int hundredths = 2000 + rand() % 1000;
    if (is_text()) {
        char line[100];
        const char *form = *load == 'j' ? "{\"n\":%d,\"degrees\":%.2f,\"amperes\":%.3f}\r\n" : "%d,%.2f,%.3f\r\n";
        size_t size = sprintf(line, form, n, hundredths / 100.0, hundredths / 317.0);
        if (buffered_text + size > buffer_size) return overflowed++, size;
        memcpy(buffer + buffered_text, line, size);
        buffered_text += size;
        return size;
    }
    bool is_block = !strcmp(load, "waveform");
    edge_bridge_begin(&bridge, is_block);
    edge_bridge_put_int(&bridge, n);
    if (is_block) {
        for (int i = 0; i < SAMPLES; i++) samples[i] = rand() % 2048 - 1024;
        edge_bridge_put_samples(&bridge, samples, SAMPLES);
    } else {
        edge_bridge_put_int(&bridge, hundredths);
        edge_bridge_put_float(&bridge, hundredths / 317.0f);
    }
    overflowed += edge_bridge_end(&bridge) != EDGE_BRIDGE_OK;
    return FRAMING_BYTES + (is_block ? BLOCK_VALUES : SMALL_VALUES);
}

static void tick(void) {
    uint8_t incoming[4096];
    if (is_text()) {
        write_some(buffer, &buffered_text);
    } else {
        ssize_t count = read(port, incoming, sizeof incoming);
        if (count > 0) edge_bridge_receive(&bridge, incoming, count);
        edge_bridge_poll(&bridge);
        write_some(outgoing, &outgoing_size);
    }
    poll(NULL, 0, TICK_MS);
}

int main(int count, char **arguments) {
    static uint8_t tx[EDGE_BRIDGE_TX_SIZE(BLOCK_VALUES)], rx[EDGE_BRIDGE_RX_SIZE(0)];
    if (count != 6) return 2;
    load = arguments[1], port = atoi(arguments[2]), buffer_size = atol(arguments[5]), buffer = malloc(buffer_size);
    double rate = atof(arguments[3]), seconds = atof(arguments[4]), offered_bytes = 0;
    edge_bridge_config config = {
        &device, queue_bytes, read_clock, NULL, buffer, buffer_size, tx, sizeof tx, rx, sizeof rx};
    if (edge_bridge_init(&bridge, &config) != EDGE_BRIDGE_OK) return 1;

    for (int ticks = 0; !poll(&(struct pollfd){STDIN_FILENO, POLLIN, 0}, 1, 0); ticks++, tick())
        if (ticks % (GREETING_MS / TICK_MS) == 0 && !edge_bridge_pending(&bridge)) offer(-1);
    overflowed = written = 0;
    int32_t offered = 0;
    double began = seconds_now();
    for (; offered_bytes < rate * seconds; tick()) {
        double elapsed = seconds_now() - began;
        while (offered_bytes < rate * (elapsed < seconds ? elapsed : seconds)) offered_bytes += offer(offered++);
    }
    while ((buffered_text || edge_bridge_pending(&bridge)) && seconds_now() < began + seconds + SECONDS_TO_DRAIN)
        tick();
    printf("%d %ld %ld\n", offered, overflowed, written);
    return 0;
}
