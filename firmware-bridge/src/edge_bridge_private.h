/* What the library's own files share. */
#ifndef EDGE_BRIDGE_PRIVATE_H
#define EDGE_BRIDGE_PRIVATE_H

#include "edge_bridge.h"

#define MAX_FRAME 8192u
#define MAX_DESCRIPTION 8192u
#define MAX_KINDS 240u
#define CRC_SIZE 4u
#define CRC_START UINT32_C(0xFFFFFFFF)

/* In the ring, an entry is the size of its values (2 bytes), then its kind (1), tick (4) and values as sent. */
#define ENTRY_SIZE_BYTES 2u
#define ENTRY_HEAD 7u
#define LOSS_KIND 255u
#define LOSS_VALUES 8u

/* A frame that is being encoded into the tx buffer. */
typedef struct {
    edge_bridge *bridge;
    size_t code_at;
    uint32_t crc;
} frame_writer;

uint32_t edge_bridge_crc(uint32_t crc, uint8_t byte);
void edge_bridge_frame_open(frame_writer *frame, edge_bridge *bridge, uint8_t kind);
void edge_bridge_frame_put(frame_writer *frame, uint32_t value, uint8_t size);
void edge_bridge_frame_close(frame_writer *frame);
/* When `byte` ends a sound frame, returns its size without the CRC; it lies in the rx buffer. Otherwise 0. */
size_t edge_bridge_frame_take(edge_bridge *bridge, uint8_t byte);

/* The bytes of one value or sample. 0 for text and for what is no type. */
uint8_t edge_bridge_width(uint8_t type);
/* Checks the device, and notes its description's size and CRC. */
bool edge_bridge_description_init(edge_bridge *bridge);
void edge_bridge_description_put(frame_writer *frame, uint16_t from, uint16_t count);

void edge_bridge_ring_put_entry(frame_writer *frame);
void edge_bridge_ring_acknowledge(edge_bridge *bridge, uint32_t stored, uint32_t received, bool rewind);
void edge_bridge_ring_report_loss(edge_bridge *bridge);

/* For sequence numbers and ticks, which wrap. */
static inline bool is_after(uint32_t one, uint32_t other) {
    return one != other && (uint32_t)(one - other) < UINT32_C(0x80000000);
}

static inline uint32_t tick_now(const edge_bridge *bridge) {
    return bridge->config.millis(bridge->config.context);
}

#endif
