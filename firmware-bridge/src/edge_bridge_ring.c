/* Readings, from the first put until the gateway has stored them.
 *
 * A reading is drafted in the ring's free space, and joins the ring only when it is whole. A report of loss is an entry
 * like any other, so it reaches the gateway exactly once, at the place where the readings are missing. */
#include <string.h>

#include "edge_bridge_private.h"

typedef char float_must_have_32_bits[sizeof(float) == 4 ? 1 : -1];

static uint8_t *ring_at(const edge_bridge *bridge, size_t from_tail) {
    size_t until_end = bridge->config.ring_size - bridge->ring.tail;
    return bridge->config.ring + (from_tail < until_end ? bridge->ring.tail + from_tail : from_tail - until_end);
}

static size_t free_bytes(const edge_bridge *bridge) {
    return bridge->config.ring_size - bridge->ring.used;
}

static size_t entry_size(const edge_bridge *bridge, size_t from_tail) {
    return ENTRY_HEAD + (*ring_at(bridge, from_tail) | (size_t)*ring_at(bridge, from_tail + 1) << 8);
}

static void store(edge_bridge *bridge, size_t from_head, uint32_t value, uint8_t size) {
    for (; size; size--, value >>= 8) *ring_at(bridge, bridge->ring.used + from_head++) = (uint8_t)value;
}

static void append(edge_bridge *bridge, uint8_t kind, uint32_t tick, size_t values) {
    store(bridge, 0, (uint32_t)values, ENTRY_SIZE_BYTES);
    store(bridge, ENTRY_SIZE_BYTES, kind, 1);
    store(bridge, ENTRY_SIZE_BYTES + 1, tick, 4);
    bridge->ring.used += ENTRY_HEAD + values;
    bridge->ring.next++;
}

static size_t loss_size(const edge_bridge *bridge) {
    return bridge->loss.overflowed || bridge->loss.invalid ? ENTRY_HEAD + LOSS_VALUES : 0;
}

static void append_loss(edge_bridge *bridge) {
    if (!loss_size(bridge)) return;
    store(bridge, ENTRY_HEAD, bridge->loss.overflowed, 4);
    store(bridge, ENTRY_HEAD + 4, bridge->loss.invalid, 4);
    append(bridge, LOSS_KIND, bridge->loss.tick, LOSS_VALUES);
    bridge->loss.overflowed = bridge->loss.invalid = 0;
}

/* A report usually goes in with the next reading. Adding one whenever it fits would fill a busy ring with reports. */
void edge_bridge_ring_report_loss(edge_bridge *bridge) {
    if (!bridge->ring.used && !bridge->draft.open) append_loss(bridge);
}

static bool can_ever_hold(const edge_bridge *bridge, size_t values) {
    return values <= EDGE_BRIDGE_MAX_VALUES && EDGE_BRIDGE_TX_SIZE(values) <= bridge->config.tx_size &&
           EDGE_BRIDGE_RING_SIZE(1u, values) <= bridge->config.ring_size;
}

bool edge_bridge_has_room(const edge_bridge *bridge, size_t values) {
    return can_ever_hold(bridge, values) && loss_size(bridge) + ENTRY_HEAD + values <= free_bytes(bridge);
}

uint32_t edge_bridge_pending(const edge_bridge *bridge) {
    return bridge->ring.next - bridge->ring.oldest + (loss_size(bridge) ? 1u : 0u);
}

void edge_bridge_begin(edge_bridge *bridge, uint8_t kind) {
    if (bridge->config.device) edge_bridge_begin_at(bridge, kind, tick_now(bridge));
}

void edge_bridge_begin_at(edge_bridge *bridge, uint8_t kind, uint32_t tick) {
    const edge_bridge_device *device = bridge->config.device;
    if (!device) return;
    if (bridge->draft.open) {
        bridge->draft.result = EDGE_BRIDGE_INVALID;
        edge_bridge_end(bridge);
    }
    bridge->draft.open = true;
    bridge->draft.kind = kind < device->kind_count ? &device->kinds[kind] : NULL;
    bridge->draft.result = bridge->draft.kind ? EDGE_BRIDGE_OK : EDGE_BRIDGE_INVALID;
    bridge->draft.tick = tick;
    bridge->draft.field = 0;
    bridge->draft.start = loss_size(bridge) + ENTRY_HEAD;
    bridge->draft.size = 0;
}

/* The type of the field that is being put, or 0 if there is none. */
static uint8_t next_type(edge_bridge *bridge) {
    if (!bridge->draft.open || !bridge->draft.kind || bridge->draft.field == bridge->draft.kind->field_count) return 0;
    return bridge->draft.kind->fields[bridge->draft.field++].type;
}

static bool require(edge_bridge *bridge, bool condition) {
    if (!condition) bridge->draft.result = EDGE_BRIDGE_INVALID;
    return condition;
}

static void put(edge_bridge *bridge, uint32_t value, uint8_t size) {
    size_t at = bridge->draft.start + bridge->draft.size;
    if (!require(bridge, bridge->draft.size + size <= EDGE_BRIDGE_MAX_VALUES)) return;
    bridge->draft.size += size;
    if (bridge->draft.result != EDGE_BRIDGE_OK) return;
    if (at + size <= free_bytes(bridge)) {
        store(bridge, at, value, size);
    } else {
        bridge->draft.result = EDGE_BRIDGE_FULL;
    }
}

static void put_integer(edge_bridge *bridge, uint32_t bits, bool is_negative) {
    uint8_t type = next_type(bridge);
    if (!require(bridge, type >= EDGE_BRIDGE_U8 && type <= EDGE_BRIDGE_I32)) return;
    uint8_t width = edge_bridge_width(type);
    bool is_signed = type == EDGE_BRIDGE_I8 || type == EDGE_BRIDGE_I16 || type == EDGE_BRIDGE_I32;
    uint32_t most = UINT32_C(0xFFFFFFFF) >> (32 - 8 * width + is_signed);
    if (require(bridge, is_negative ? is_signed && ~bits <= most : bits <= most)) put(bridge, bits, width);
}

void edge_bridge_put_int(edge_bridge *bridge, int32_t value) {
    put_integer(bridge, (uint32_t)value, value < 0);
}

void edge_bridge_put_uint(edge_bridge *bridge, uint32_t value) {
    put_integer(bridge, value, false);
}

static uint32_t native(const void *value, uint8_t width) {
    uint16_t half;
    uint32_t whole;
    if (width == 1) return *(const uint8_t *)value;
    if (width == 2) {
        memcpy(&half, value, 2);
        return half;
    }
    memcpy(&whole, value, 4);
    return whole;
}

void edge_bridge_put_float(edge_bridge *bridge, float value) {
    if (require(bridge, next_type(bridge) == EDGE_BRIDGE_F32)) put(bridge, native(&value, 4), 4);
}

void edge_bridge_put_bool(edge_bridge *bridge, bool value) {
    if (require(bridge, next_type(bridge) == EDGE_BRIDGE_BOOL)) put(bridge, value, 1);
}

void edge_bridge_put_text(edge_bridge *bridge, const char *text) {
    if (!require(bridge, next_type(bridge) == EDGE_BRIDGE_TEXT && text && strlen(text) <= 255)) return;
    put(bridge, (uint32_t)strlen(text), 1);
    while (*text) put(bridge, (uint8_t)*text++, 1);
}

void edge_bridge_put_samples(edge_bridge *bridge, const void *samples, uint16_t count) {
    uint8_t type = next_type(bridge), width = edge_bridge_width(type);
    if (!require(bridge, (type & 0x80u) && (samples || !count) && count <= EDGE_BRIDGE_MAX_VALUES)) return;
    put(bridge, count, 2);
    const uint8_t *at = (const uint8_t *)samples;
    for (; count; count--, at += width) put(bridge, native(at, width), width);
}

edge_bridge_result edge_bridge_end(edge_bridge *bridge) {
    const edge_bridge_kind *kind = bridge->draft.kind;
    if (!bridge->draft.open) return EDGE_BRIDGE_INVALID;
    bridge->draft.open = false;
    require(bridge, kind && bridge->draft.field == kind->field_count && can_ever_hold(bridge, bridge->draft.size));
    if (bridge->draft.result == EDGE_BRIDGE_OK && !edge_bridge_has_room(bridge, bridge->draft.size)) {
        bridge->draft.result = EDGE_BRIDGE_FULL;
    }
    if (bridge->draft.result == EDGE_BRIDGE_OK) {
        append_loss(bridge);
        append(bridge, (uint8_t)(kind - bridge->config.device->kinds), bridge->draft.tick, bridge->draft.size);
    } else {
        uint32_t *count = bridge->draft.result == EDGE_BRIDGE_FULL ? &bridge->loss.overflowed : &bridge->loss.invalid;
        if (!loss_size(bridge)) bridge->loss.tick = bridge->draft.tick;
        if (*count != UINT32_C(0xFFFFFFFF)) ++*count;
    }
    return (edge_bridge_result)bridge->draft.result;
}

static void step_over(edge_bridge *bridge) {
    bridge->ring.sent += entry_size(bridge, bridge->ring.sent);
    if (bridge->ring.sending++ == bridge->ring.unsent) bridge->ring.unsent++;
}

void edge_bridge_ring_put_entry(frame_writer *frame) {
    edge_bridge *bridge = frame->bridge;
    size_t at = bridge->ring.sent + ENTRY_SIZE_BYTES;
    step_over(bridge);
    for (; at < bridge->ring.sent; at++) edge_bridge_frame_put(frame, *ring_at(bridge, at), 1);
}

/* The caller has checked that neither number is after `unsent`. */
void edge_bridge_ring_acknowledge(edge_bridge *bridge, uint32_t stored, uint32_t received, bool rewind) {
    if (rewind) {
        bridge->ring.round++;
        bridge->ring.sending = bridge->ring.oldest;
        bridge->ring.sent = 0;
    }
    while (bridge->ring.sending != bridge->ring.unsent && is_after(received, bridge->ring.sending)) step_over(bridge);
    while (bridge->ring.oldest != bridge->ring.sending && is_after(stored, bridge->ring.oldest)) {
        size_t size = entry_size(bridge, 0);
        bridge->ring.tail = (size_t)(ring_at(bridge, size) - bridge->config.ring);
        bridge->ring.used -= size;
        bridge->ring.sent -= size;
        bridge->ring.oldest++;
    }
}
