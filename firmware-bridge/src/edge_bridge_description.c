/* The device's description. It is never held in memory: each piece is cut from a fresh walk over the user's tables. */
#include <string.h>

#include "edge_bridge_private.h"

enum { RECORD_DEVICE = 1, RECORD_FIRMWARE, RECORD_KIND, RECORD_FIELD, RECORD_COMMAND };

typedef struct {
    frame_writer *frame; /* NULL to measure */
    uint16_t from, until;
    uint32_t size, crc;
} walk;

uint8_t edge_bridge_width(uint8_t type) {
    uint8_t single = type & 0x7Fu;
    if (single == EDGE_BRIDGE_U8 || single == EDGE_BRIDGE_I8 || type == EDGE_BRIDGE_BOOL) return 1;
    if (single == EDGE_BRIDGE_U16 || single == EDGE_BRIDGE_I16) return 2;
    return single >= EDGE_BRIDGE_U32 && single <= EDGE_BRIDGE_F32 ? 4 : 0;
}

static void emit(walk *state, uint8_t byte) {
    if (!state->frame) {
        state->crc = edge_bridge_crc(state->crc, byte);
    } else if (state->size >= state->from && state->size < state->until) {
        edge_bridge_frame_put(state->frame, byte, 1);
    }
    state->size++;
}

static void emit_record(walk *state, uint8_t tag, const char *name, uint8_t after_name) {
    uint8_t length = (uint8_t)strlen(name);
    emit(state, tag);
    emit(state, (uint8_t)(1u + length + after_name));
    emit(state, length);
    while (*name) emit(state, (uint8_t)*name++);
}

static void emit_device(walk *state, const edge_bridge_device *device) {
    emit_record(state, RECORD_DEVICE, device->name, 0);
    if (device->firmware) emit_record(state, RECORD_FIRMWARE, device->firmware, 0);
    for (uint8_t k = 0; k < device->kind_count; k++) {
        const edge_bridge_kind *kind = &device->kinds[k];
        emit_record(state, RECORD_KIND, kind->name, 0);
        for (uint8_t f = 0; f < kind->field_count; f++) {
            emit_record(state, RECORD_FIELD, kind->fields[f].name, 2);
            emit(state, kind->fields[f].type);
            emit(state, (uint8_t)kind->fields[f].scale);
        }
    }
    for (uint8_t c = 0; c < device->command_count; c++) emit_record(state, RECORD_COMMAND, device->commands[c].name, 0);
}

static bool is_name(const char *name, bool of_field) {
    if (!name || !*name || strlen(name) > EDGE_BRIDGE_MAX_NAME) return false;
    for (const char *at = name; *at; at++) {
        if ((*at >= 'a' && *at <= 'z') || (*at >= 'A' && *at <= 'Z')) continue;
        bool is_word = (*at >= '0' && *at <= '9') || *at == '_';
        if (of_field ? !is_word || at == name : !is_word && *at != '-' && *at != '.') return false;
    }
    return true;
}

static bool is_version(const char *text) {
    for (uint8_t at = 0; text && text[at]; at++) {
        if (at == EDGE_BRIDGE_MAX_NAME || text[at] < ' ' || text[at] > '~') return false;
    }
    return true;
}

static bool is_kind(const edge_bridge_kind *kind) {
    if (!is_name(kind->name, false) || (kind->field_count && !kind->fields)) return false;
    for (uint8_t f = 0; f < kind->field_count; f++) {
        const edge_bridge_field *field = &kind->fields[f];
        if (!is_name(field->name, true) || field->scale < -18 || field->scale > 9) return false;
        if (field->type != EDGE_BRIDGE_TEXT && !edge_bridge_width(field->type)) return false;
        for (uint8_t earlier = 0; earlier < f; earlier++) {
            if (!strcmp(field->name, kind->fields[earlier].name)) return false;
        }
    }
    return true;
}

static bool is_device(const edge_bridge_device *device) {
    if (!is_name(device->name, false) || !is_version(device->firmware) || device->kind_count > MAX_KINDS) return false;
    if ((device->kind_count && !device->kinds) || (device->command_count && !device->commands)) return false;
    for (uint8_t k = 0; k < device->kind_count; k++) {
        if (!is_kind(&device->kinds[k])) return false;
        for (uint8_t earlier = 0; earlier < k; earlier++) {
            if (!strcmp(device->kinds[k].name, device->kinds[earlier].name)) return false;
        }
    }
    for (uint8_t c = 0; c < device->command_count; c++) {
        if (!is_name(device->commands[c].name, false) || !device->commands[c].run) return false;
        for (uint8_t earlier = 0; earlier < c; earlier++) {
            if (!strcmp(device->commands[c].name, device->commands[earlier].name)) return false;
        }
    }
    return true;
}

bool edge_bridge_description_init(edge_bridge *bridge) {
    walk state = {NULL, 0, 0, 0, CRC_START};
    if (!is_device(bridge->config.device)) return false;
    emit_device(&state, bridge->config.device);
    bridge->description.size = (uint16_t)state.size;
    bridge->description.crc = ~state.crc;
    return state.size <= MAX_DESCRIPTION;
}

void edge_bridge_description_put(frame_writer *frame, uint16_t from, uint16_t count) {
    walk state = {frame, from, (uint16_t)(from + count), 0, 0};
    emit_device(&state, frame->bridge->config.device);
}
