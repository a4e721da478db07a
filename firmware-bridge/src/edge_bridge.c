/* The conversation with the gateway: what each frame does, and which one goes out next. */
#include <string.h>

#include "edge_bridge_private.h"

enum { STATUS = 0x01, ENTRY, DESCRIPTION, TIME, RESULT };
enum { OFFER = 0x81, ACK, DESCRIBE, SYNC, COMMAND };
enum { OFFER_SIZE = 5, ACK_SIZE = 17, DESCRIBE_SIZE = 7, SYNC_SIZE = 11, COMMAND_SIZE = 16 };
enum { DONE = 1, FAILED, UNKNOWN, EXPIRED };
enum { DUE_RESULT = 1, DUE_TIME = 2, DUE_STATUS = 4, DUE_DESCRIPTION = 8 };

#define ACK_RESEND 1u
#define FIRST_PROBE_MS 50u
#define GREETING_MS 250u
#define HEARTBEAT_MS 1000u
#define CONNECTED_MS 3000u
#define DESCRIPTION_PIECE 48u /* fits the smallest tx buffer */

static uint16_t u16_at(const uint8_t *bytes) {
    return (uint16_t)(bytes[0] | (unsigned)bytes[1] << 8);
}

static uint32_t u32_at(const uint8_t *bytes) {
    return u16_at(bytes) | (uint32_t)u16_at(bytes + 2) << 16;
}

edge_bridge_result edge_bridge_init(edge_bridge *bridge, const edge_bridge_config *config) {
    memset(bridge, 0, sizeof *bridge);
    bridge->config = *config;
    bool has_parts = config->device && config->write && config->millis && config->ring && config->tx && config->rx;
    if (!has_parts || config->ring_size < EDGE_BRIDGE_RING_SIZE(1u, 0u) || config->tx_size < EDGE_BRIDGE_TX_SIZE(0) ||
        config->rx_size < EDGE_BRIDGE_RX_SIZE(0) || !edge_bridge_description_init(bridge)) {
        memset(bridge, 0, sizeof *bridge);
        return EDGE_BRIDGE_INVALID;
    }
    if (config->rx_size > MAX_FRAME) bridge->config.rx_size = MAX_FRAME;
    bridge->probe_ms = FIRST_PROBE_MS;
    bridge->due = DUE_STATUS;
    return EDGE_BRIDGE_OK;
}

static void on_ack(edge_bridge *bridge, const uint8_t *frame) {
    uint32_t stored = u32_at(frame + 5), received = u32_at(frame + 9), oldest = bridge->ring.oldest;
    bool rewind = (frame[16] & ACK_RESEND) && frame[15] == bridge->ring.round;
    if (is_after(received, bridge->ring.unsent) || is_after(stored, received)) {
        /* The gateway has entries that we never sent: this id was meant for an earlier boot. */
        bridge->boot = 0;
        bridge->confirmed = false;
        bridge->due = DUE_STATUS;
        return;
    }
    edge_bridge_ring_acknowledge(bridge, stored, received, rewind);
    bridge->ring.limit = received + u16_at(frame + 13);
    bridge->confirmed = true;
    bridge->heard_at = tick_now(bridge);
    if (rewind || bridge->ring.oldest != oldest) {
        bridge->probe_ms = FIRST_PROBE_MS;
        bridge->quiet_since = bridge->heard_at;
    }
}

static void on_sync(edge_bridge *bridge, const uint8_t *frame) {
    bridge->sync.token = u32_at(frame + 1);
    bridge->sync.seconds = u32_at(frame + 5);
    bridge->sync.ms = u16_at(frame + 9);
    bridge->sync.tick = tick_now(bridge);
    bridge->sync.known = true;
    bridge->due |= DUE_TIME | DUE_STATUS;
}

static uint8_t run_command(edge_bridge *bridge, uint8_t *frame, size_t size) {
    const edge_bridge_device *device = bridge->config.device;
    size_t length = frame[15], payload_at = COMMAND_SIZE + length;
    if (!is_after(u32_at(frame + 11), tick_now(bridge))) return EXPIRED;
    frame[size] = 0; /* over the CRC */
    for (uint8_t c = 0; c < device->command_count; c++) {
        const edge_bridge_command *command = &device->commands[c];
        if (strlen(command->name) == length && !memcmp(command->name, frame + COMMAND_SIZE, length)) {
            return command->run(bridge->config.context, frame + payload_at, size - payload_at) ? DONE : FAILED;
        }
    }
    return UNKNOWN;
}

static void on_command(edge_bridge *bridge, uint8_t *frame, size_t size) {
    uint32_t token = u32_at(frame + 5);
    uint8_t slot = 0;
    if (!bridge->confirmed || frame[15] > size - COMMAND_SIZE) return;
    while (slot < EDGE_BRIDGE_REMEMBERED_COMMANDS &&
           !(bridge->commands.outcomes[slot] && bridge->commands.tokens[slot] == token)) {
        slot++;
    }
    if (slot == EDGE_BRIDGE_REMEMBERED_COMMANDS) {
        if (u16_at(frame + 9) != bridge->commands.turn) {
            bridge->due |= DUE_STATUS; /* an old copy, or a gateway that needs to hear whose turn it is */
            return;
        }
        uint8_t outcome = run_command(bridge, frame, size);
        slot = (uint8_t)(bridge->commands.turn++ % EDGE_BRIDGE_REMEMBERED_COMMANDS);
        bridge->commands.tokens[slot] = token;
        bridge->commands.outcomes[slot] = outcome;
    }
    bridge->commands.answer = slot;
    bridge->due |= DUE_RESULT;
}

static void on_frame(edge_bridge *bridge, uint8_t *frame, size_t size) {
    if (size < OFFER_SIZE) return;
    uint8_t kind = frame[0];
    uint32_t boot = u32_at(frame + 1);
    if (kind == SYNC && size >= SYNC_SIZE) {
        on_sync(bridge, frame);
    } else if (kind == OFFER && !bridge->boot) {
        bridge->boot = boot;
        bridge->due |= DUE_STATUS;
    } else if (!boot || boot != bridge->boot) {
        return;
    } else if (kind == ACK && size >= ACK_SIZE) {
        on_ack(bridge, frame);
    } else if (kind == DESCRIBE && size >= DESCRIBE_SIZE && u16_at(frame + 5) < bridge->description.size) {
        bridge->description.wanted = u16_at(frame + 5);
        bridge->due |= DUE_DESCRIPTION;
    } else if (kind == COMMAND && size >= COMMAND_SIZE) {
        on_command(bridge, frame, size);
    }
}

void edge_bridge_receive(edge_bridge *bridge, const uint8_t *bytes, size_t size) {
    if (!bridge->config.device) return;
    for (size_t at = 0; at < size; at++) on_frame(bridge, bridge->config.rx, edge_bridge_frame_take(bridge, bytes[at]));
}

static bool take_due(edge_bridge *bridge, uint8_t bit) {
    bool is_due = bridge->due & bit;
    bridge->due &= (uint8_t)~bit;
    return is_due;
}

static void open_frame(frame_writer *frame, edge_bridge *bridge, uint8_t kind) {
    edge_bridge_frame_open(frame, bridge, kind);
    if (kind == STATUS) edge_bridge_frame_put(frame, EDGE_BRIDGE_PROTOCOL, 1);
    edge_bridge_frame_put(frame, bridge->boot, 4);
}

static void put_status(frame_writer *frame, const edge_bridge *bridge) {
    edge_bridge_frame_put(frame, bridge->ring.oldest, 4);
    edge_bridge_frame_put(frame, bridge->ring.sending, 4);
    edge_bridge_frame_put(frame, bridge->ring.round, 1);
    edge_bridge_frame_put(frame, bridge->commands.turn, 2);
    edge_bridge_frame_put(frame, (uint32_t)bridge->config.rx_size, 2);
    edge_bridge_frame_put(frame, bridge->description.size, 2);
    edge_bridge_frame_put(frame, bridge->description.crc, 4);
}

/* A timer never resends entries. It only asks, and the gateway says what is missing: so a slow gateway costs little. */
static void check_timers(edge_bridge *bridge, uint32_t now, bool can_send) {
    if (now - bridge->status_at >= (bridge->confirmed ? HEARTBEAT_MS : GREETING_MS)) bridge->due |= DUE_STATUS;
    if (bridge->ring.used && !can_send && bridge->probe_ms < HEARTBEAT_MS &&
        now - bridge->quiet_since >= bridge->probe_ms) {
        bridge->due |= DUE_STATUS;
        bridge->probe_ms = (uint16_t)(bridge->probe_ms * 2u);
    }
}

/* Encodes the most urgent frame, if there is one. */
static bool next_frame(edge_bridge *bridge) {
    frame_writer frame;
    uint32_t now = tick_now(bridge);
    bool can_send = bridge->confirmed && bridge->ring.sending != bridge->ring.next &&
                    is_after(bridge->ring.limit, bridge->ring.sending);
    check_timers(bridge, now, can_send);
    if (take_due(bridge, DUE_RESULT)) {
        open_frame(&frame, bridge, RESULT);
        edge_bridge_frame_put(&frame, bridge->commands.tokens[bridge->commands.answer], 4);
        edge_bridge_frame_put(&frame, bridge->commands.turn, 2);
        edge_bridge_frame_put(&frame, bridge->commands.outcomes[bridge->commands.answer], 1);
    } else if (take_due(bridge, DUE_TIME)) {
        open_frame(&frame, bridge, TIME);
        edge_bridge_frame_put(&frame, bridge->sync.token, 4);
        edge_bridge_frame_put(&frame, bridge->sync.tick + (now - bridge->sync.tick) / 2u, 4);
    } else if (take_due(bridge, DUE_STATUS)) {
        open_frame(&frame, bridge, STATUS);
        put_status(&frame, bridge);
        bridge->status_at = bridge->quiet_since = now;
    } else if (take_due(bridge, DUE_DESCRIPTION)) {
        open_frame(&frame, bridge, DESCRIPTION);
        edge_bridge_frame_put(&frame, bridge->description.wanted, 2);
        edge_bridge_description_put(&frame, bridge->description.wanted, DESCRIPTION_PIECE);
    } else if (can_send) {
        open_frame(&frame, bridge, ENTRY);
        edge_bridge_frame_put(&frame, bridge->ring.sending, 4);
        edge_bridge_frame_put(&frame, bridge->ring.round, 1);
        edge_bridge_ring_put_entry(&frame);
        bridge->quiet_since = now;
    } else {
        return false;
    }
    edge_bridge_frame_close(&frame);
    return true;
}

void edge_bridge_poll(edge_bridge *bridge) {
    if (!bridge->config.device) return;
    edge_bridge_ring_report_loss(bridge);
    while (bridge->tx.at < bridge->tx.end || next_frame(bridge)) {
        size_t left = bridge->tx.end - bridge->tx.at;
        size_t taken = bridge->config.write(bridge->config.context, bridge->config.tx + bridge->tx.at, left);
        if (taken > left) return; /* an error, such as -1 */
        bridge->tx.at += taken;
        if (taken < left) return;
    }
}

bool edge_bridge_connected(const edge_bridge *bridge) {
    return bridge->confirmed && tick_now(bridge) - bridge->heard_at < CONNECTED_MS;
}

bool edge_bridge_wall_time(const edge_bridge *bridge, uint32_t *seconds, uint16_t *ms) {
    if (!bridge->sync.known) return false;
    uint32_t since = tick_now(bridge) - bridge->sync.tick + bridge->sync.ms;
    *seconds = bridge->sync.seconds + since / 1000u;
    if (ms) *ms = (uint16_t)(since % 1000u);
    return true;
}
