/* Readings from a microcontroller to edge-gateway, and commands back, over any byte stream. See PROTOCOL.md.
 *
 * C99, with no heap and no platform calls. Nothing blocks.
 *
 * Interrupts: call every function of one bridge from the same loop or task, never from an interrupt. Let the interrupt
 * put bytes, samples and their tick in a buffer of its own; edge_bridge_begin_at() keeps that tick.
 */
#ifndef EDGE_BRIDGE_H
#define EDGE_BRIDGE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define EDGE_BRIDGE_PROTOCOL 1
#define EDGE_BRIDGE_MAX_NAME 32
#define EDGE_BRIDGE_MAX_VALUES 8173 /* bytes of values in one reading */
#define EDGE_BRIDGE_COUNT(array) ((uint8_t)(sizeof(array) / sizeof((array)[0])))

/* Sizes of buffers. `values` is the bytes of a reading's values: 1, 2 or 4 for a number, 1 for a bool, 1 + its length
 * for text, and 2 + the samples' bytes for a block. `command` is the length of a command's name plus its payload. */
#define EDGE_BRIDGE_RING_SIZE(readings, values) ((readings) * ((values) + 7u) + 15u)
#define EDGE_BRIDGE_TX_SIZE(values) ((values) < 42 ? 64u : (values) + 22u + ((values) + 19u) / 254u)
#define EDGE_BRIDGE_RX_SIZE(command) ((command) < 12 ? 32u : (command) + 20u)

typedef enum {
    EDGE_BRIDGE_OK,
    EDGE_BRIDGE_FULL,   /* no room in the ring */
    EDGE_BRIDGE_INVALID /* does not fit the description, or the buffers */
} edge_bridge_result;

/* Types of fields. */
enum {
    EDGE_BRIDGE_U8 = 1,
    EDGE_BRIDGE_I8,
    EDGE_BRIDGE_U16,
    EDGE_BRIDGE_I16,
    EDGE_BRIDGE_U32,
    EDGE_BRIDGE_I32,
    EDGE_BRIDGE_F32,
    EDGE_BRIDGE_BOOL,
    EDGE_BRIDGE_TEXT /* UTF-8, up to 255 bytes */
};
/* A block of samples of a number type, such as EDGE_BRIDGE_SAMPLES(EDGE_BRIDGE_I16). */
#define EDGE_BRIDGE_SAMPLES(type) (0x80 | (type))

/* Names have 1 to 32 letters, digits, '_', '-' or '.'. A field's begins with a letter, and has no '-' or '.'. */
typedef struct {
    const char *name;
    uint8_t type;
    int8_t scale; /* a power of ten, from -18 to 9: with -2, the value 2150 arrives as 21.5 */
} edge_bridge_field;

/* A kind of reading. It arrives under the topic DEVICE/KIND. */
typedef struct {
    const char *name;
    const edge_bridge_field *fields;
    uint8_t field_count;
} edge_bridge_kind;

/* `run` is called from edge_bridge_receive(), and returns false to refuse. It may record readings. A zero byte follows
 * the payload, so that it can be read as a string. */
typedef struct {
    const char *name;
    bool (*run)(void *context, const uint8_t *payload, size_t size);
} edge_bridge_command;

typedef struct {
    const char *name;
    const char *firmware; /* a version: up to 32 printable ASCII characters */
    const edge_bridge_kind *kinds;
    uint8_t kind_count; /* up to 240 */
    const edge_bridge_command *commands;
    uint8_t command_count;
} edge_bridge_device;

typedef struct {
    const edge_bridge_device *device;
    /* Takes as many bytes as it can without waiting, perhaps none, and returns how many. */
    size_t (*write)(void *context, const uint8_t *bytes, size_t size);
    /* The tick: milliseconds since any moment, wrapping at 2^32. */
    uint32_t (*millis)(void *context);
    void *context; /* for the two above and for commands */
    uint8_t *ring; /* readings that the gateway has not stored yet */
    size_t ring_size;
    uint8_t *tx; /* one outgoing frame */
    size_t tx_size;
    uint8_t *rx; /* one incoming frame */
    size_t rx_size;
} edge_bridge_config;

#define EDGE_BRIDGE_REMEMBERED_COMMANDS 4

/* Allocate one for each link. Its members are private. */
typedef struct {
    edge_bridge_config config;
    uint32_t boot;
    bool confirmed;
    uint8_t due; /* frames to send, as bits */
    uint32_t quiet_since, status_at;
    uint16_t probe_ms;
    struct {
        size_t tail, used, sent; /* `sent` is the bytes between the tail and entry number `sending` */
        uint32_t oldest, sending, unsent, next, limit;
        uint8_t round;
    } ring;
    struct {
        const edge_bridge_kind *kind;
        size_t start, size; /* from the ring's head */
        uint32_t tick;
        uint8_t field, result;
        bool open;
    } draft;
    struct {
        uint32_t overflowed, invalid, tick;
    } loss;
    struct {
        size_t at, end;
    } tx;
    struct {
        size_t size;
        uint8_t left;
        bool zero_follows, too_long;
    } rx;
    struct {
        uint32_t crc;
        uint16_t size, wanted;
    } description;
    struct {
        uint32_t token, tick, seconds;
        uint16_t ms;
        bool known;
    } sync;
    struct {
        uint32_t tokens[EDGE_BRIDGE_REMEMBERED_COMMANDS];
        uint8_t outcomes[EDGE_BRIDGE_REMEMBERED_COMMANDS];
        uint16_t turn;
        uint8_t answer;
    } commands;
    uint32_t heard_at;
} edge_bridge;

/* Call once for each boot. The config is copied; what it points to must last. EDGE_BRIDGE_INVALID means a bad or
 * repeated name, a bad type or scale, or a buffer that is too small; the bridge then does nothing. */
edge_bridge_result edge_bridge_init(edge_bridge *bridge, const edge_bridge_config *config);

/* Hand over the bytes that have arrived, in pieces of any size. Commands run in here. */
void edge_bridge_receive(edge_bridge *bridge, const uint8_t *bytes, size_t size);

/* Sends what is due, until `write` takes no more. Call it on every turn of the main loop. */
void edge_bridge_poll(edge_bridge *bridge);

/* A reading is: begin, one put for each field in order, end. `kind` is an index into the device's kinds. */
void edge_bridge_begin(edge_bridge *bridge, uint8_t kind);
void edge_bridge_begin_at(edge_bridge *bridge, uint8_t kind, uint32_t tick);
void edge_bridge_put_int(edge_bridge *bridge, int32_t value);   /* any integer field that can hold the value */
void edge_bridge_put_uint(edge_bridge *bridge, uint32_t value); /* likewise */
void edge_bridge_put_float(edge_bridge *bridge, float value);
void edge_bridge_put_bool(edge_bridge *bridge, bool value);
void edge_bridge_put_text(edge_bridge *bridge, const char *text);
/* `samples` is an array of the field's own type: int16_t for EDGE_BRIDGE_SAMPLES(EDGE_BRIDGE_I16). It is copied. */
void edge_bridge_put_samples(edge_bridge *bridge, const void *samples, uint16_t count);
/* Unless this returns EDGE_BRIDGE_OK, the reading is dropped, counted, and reported to the gateway as lost. */
edge_bridge_result edge_bridge_end(edge_bridge *bridge);

/* Whether a reading with that many bytes of values would fit now: for firmware that would rather wait than drop. */
bool edge_bridge_has_room(const edge_bridge *bridge, size_t values);

/* How many readings and reports of loss the gateway has yet to store. At 0, a reset loses nothing. */
uint32_t edge_bridge_pending(const edge_bridge *bridge);

/* Whether a gateway has answered in the last three seconds. */
bool edge_bridge_connected(const edge_bridge *bridge);

/* The gateway's time since 1970 UTC, late by the link's delay. False until it has been heard. `ms` may be NULL. */
bool edge_bridge_wall_time(const edge_bridge *bridge, uint32_t *seconds, uint16_t *ms);

#ifdef __cplusplus
}
#endif

#endif
