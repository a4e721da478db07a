/* A simulated device for the tests: the real library, driven by lines on standard input. Each gets one line back.
 * Buffers are allocated at their exact sizes, so that the address sanitiser sees any step outside them. */
#define _POSIX_C_SOURCE 200809L
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "edge_bridge.h"

static edge_bridge bridge;
static edge_bridge_config config;
static uint32_t tick;
static size_t budget;

static void print_hex(const uint8_t *bytes, size_t size) {
    for (size_t at = 0; at < size; at++) {
        putchar("0123456789abcdef"[bytes[at] >> 4]);
        putchar("0123456789abcdef"[bytes[at] & 15]);
    }
}

static size_t write_some(void *context, const uint8_t *bytes, size_t size) {
    (void)context;
    if (size > budget) size = budget;
    budget -= size;
    print_hex(bytes, size);
    return size;
}

static uint32_t millis(void *context) {
    (void)context;
    return tick;
}

static bool stop(void *context, const uint8_t *payload, size_t size) {
    (void)context;
    if (payload[size]) abort();
    putchar('=');
    print_hex(payload, size);
    putchar(' ');
    return strcmp((const char *)payload, "refuse") != 0;
}

static const edge_bridge_field count_fields[] = {{"n", EDGE_BRIDGE_U32, 0}, {"celsius", EDGE_BRIDGE_I16, -2}};
static const edge_bridge_field wave_fields[] = {
    {"n", EDGE_BRIDGE_U32, 0},
    {"g", EDGE_BRIDGE_SAMPLES(EDGE_BRIDGE_I16), -3},
};
static const edge_bridge_field every_fields[] = {
    {"u8", EDGE_BRIDGE_U8, 0},     {"i8", EDGE_BRIDGE_I8, 0},
    {"u16", EDGE_BRIDGE_U16, 3},   {"i16", EDGE_BRIDGE_I16, 0},
    {"u32", EDGE_BRIDGE_U32, 0},   {"i32", EDGE_BRIDGE_I32, 0},
    {"f32", EDGE_BRIDGE_F32, 0},   {"flag", EDGE_BRIDGE_BOOL, 0},
    {"text", EDGE_BRIDGE_TEXT, 0}, {"block", EDGE_BRIDGE_SAMPLES(EDGE_BRIDGE_F32), 0},
};
static const edge_bridge_kind kinds[] = {
    {"count", count_fields, EDGE_BRIDGE_COUNT(count_fields)},
    {"wave", wave_fields, EDGE_BRIDGE_COUNT(wave_fields)},
    {"every", every_fields, EDGE_BRIDGE_COUNT(every_fields)},
};
static const edge_bridge_command commands[] = {{"stop", stop}};
static char name[64];
static const edge_bridge_device device = {name, "1.2", kinds, EDGE_BRIDGE_COUNT(kinds), commands, 1};

static char *word(void) {
    static char none[1];
    char *next = strtok(NULL, " \n");
    return next ? next : none;
}

static long long number(void) {
    return strtoll(word(), NULL, 10);
}

static size_t from_hex(char *text) {
    size_t size = strlen(text) / 2;
    for (size_t at = 0; at < size; at++) {
        char pair[3] = {text[2 * at], text[2 * at + 1], 0};
        ((uint8_t *)text)[at] = (uint8_t)strtoul(pair, NULL, 16);
    }
    text[size] = 0;
    return size;
}

static uint8_t *resized(uint8_t *buffer, size_t *size) {
    free(buffer);
    *size = (size_t)number();
    return malloc(*size);
}

/* boot NAME RING TX RX FIRST_SEQ */
static void boot(void) {
    snprintf(name, sizeof name, "%s", word());
    config.device = &device;
    config.write = write_some;
    config.millis = millis;
    config.ring = resized(config.ring, &config.ring_size);
    config.tx = resized(config.tx, &config.tx_size);
    config.rx = resized(config.rx, &config.rx_size);
    printf("%d", (int)edge_bridge_init(&bridge, &config));
    bridge.ring.oldest = bridge.ring.sending = bridge.ring.unsent = bridge.ring.next = (uint32_t)number();
}

/* record KIND, then for each value a letter and the value: i-5 u5 f1.5 b1 tHEX h1,2 (int16 samples) g1.5,2 (float) */
static void record(void) {
    static int16_t halves[8192];
    static float floats[8192];
    edge_bridge_begin(&bridge, (uint8_t)number());
    for (char *value = word(); *value; value = word()) {
        char type = *value++;
        uint16_t count = 0;
        if (type == 'i') edge_bridge_put_int(&bridge, (int32_t)strtoll(value, NULL, 10));
        if (type == 'u') edge_bridge_put_uint(&bridge, (uint32_t)strtoll(value, NULL, 10));
        if (type == 'f') edge_bridge_put_float(&bridge, strtof(value, NULL));
        if (type == 'b') edge_bridge_put_bool(&bridge, *value == '1');
        if (type == 't') from_hex(value), edge_bridge_put_text(&bridge, value);
        if (type != 'h' && type != 'g') continue;
        for (; *value; value += *value == ',', count++) {
            if (type == 'h') halves[count] = (int16_t)strtol(value, &value, 10);
            if (type == 'g') floats[count] = strtof(value, &value);
        }
        edge_bridge_put_samples(&bridge, type == 'h' ? (void *)halves : (void *)floats, count);
    }
    printf("%d", (int)edge_bridge_end(&bridge));
}

/* step TICK BUDGET HEX: receives, then sends up to BUDGET bytes. Gives "=PAYLOAD" for each command, then ">HEX".
 * With a negative budget it does not even poll. */
static void step(void) {
    tick = (uint32_t)number();
    long long allowed = number();
    budget = (size_t)allowed;
    char *bytes = word();
    size_t size = from_hex(bytes);
    edge_bridge_receive(&bridge, (const uint8_t *)bytes, size);
    putchar('>');
    if (allowed >= 0) edge_bridge_poll(&bridge);
}

static void state(void) {
    uint32_t seconds = 0;
    uint16_t ms = 0;
    edge_bridge_wall_time(&bridge, &seconds, &ms);
    printf("%lu %d %lu%03u", (unsigned long)edge_bridge_pending(&bridge), (int)edge_bridge_connected(&bridge),
           (unsigned long)seconds, (unsigned)ms);
}

int main(void) {
    char *line = NULL;
    size_t capacity = 0;
    while (getline(&line, &capacity, stdin) > 0) {
        const char *verb = strtok(line, " \n");
        if (!strcmp(verb, "boot")) boot();
        if (!strcmp(verb, "record")) record();
        if (!strcmp(verb, "step")) step();
        if (!strcmp(verb, "state")) state();
        if (!strcmp(verb, "tick")) tick = (uint32_t)number();
        putchar('\n');
        fflush(stdout);
    }
    free(line);
    return 0;
}
