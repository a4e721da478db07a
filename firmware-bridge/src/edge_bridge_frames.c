/* COBS and CRC-32, a byte at a time, so that no frame is held twice. */
#include "edge_bridge_private.h"

#define CRC_RESIDUE UINT32_C(0xDEBB20E3)
#define FULL_BLOCK 255u

/* Without a table, which an AVR would keep in RAM. */
uint32_t edge_bridge_crc(uint32_t crc, uint8_t byte) {
    crc ^= byte;
    for (uint8_t bit = 0; bit < 8; bit++) {
        bool carry = crc & 1u;
        crc >>= 1;
        if (carry) crc ^= UINT32_C(0xEDB88320);
    }
    return crc;
}

static void end_block(frame_writer *frame) {
    edge_bridge *bridge = frame->bridge;
    bridge->config.tx[frame->code_at] = (uint8_t)(bridge->tx.end - frame->code_at);
    frame->code_at = bridge->tx.end++;
}

void edge_bridge_frame_open(frame_writer *frame, edge_bridge *bridge, uint8_t kind) {
    frame->bridge = bridge;
    frame->code_at = 1;
    frame->crc = CRC_START;
    bridge->config.tx[0] = 0;
    bridge->tx.at = 0;
    bridge->tx.end = 2;
    edge_bridge_frame_put(frame, kind, 1);
}

void edge_bridge_frame_put(frame_writer *frame, uint32_t value, uint8_t size) {
    edge_bridge *bridge = frame->bridge;
    for (; size; size--, value >>= 8) {
        uint8_t byte = (uint8_t)value;
        frame->crc = edge_bridge_crc(frame->crc, byte);
        if (byte) bridge->config.tx[bridge->tx.end++] = byte;
        if (!byte || bridge->tx.end - frame->code_at == FULL_BLOCK) end_block(frame);
    }
}

void edge_bridge_frame_close(frame_writer *frame) {
    edge_bridge_frame_put(frame, ~frame->crc, CRC_SIZE);
    end_block(frame);
    frame->bridge->config.tx[frame->code_at] = 0;
}

static void keep(edge_bridge *bridge, uint8_t byte) {
    if (bridge->rx.size < bridge->config.rx_size) {
        bridge->config.rx[bridge->rx.size++] = byte;
    } else {
        bridge->rx.too_long = true;
    }
}

static size_t end_frame(edge_bridge *bridge) {
    size_t size = bridge->rx.size;
    bool is_whole = size > CRC_SIZE && !bridge->rx.left && !bridge->rx.too_long;
    bridge->rx.size = 0;
    bridge->rx.left = 0;
    bridge->rx.zero_follows = bridge->rx.too_long = false;
    if (!is_whole) return 0;
    uint32_t crc = CRC_START;
    for (size_t at = 0; at < size; at++) crc = edge_bridge_crc(crc, bridge->config.rx[at]);
    return crc == CRC_RESIDUE ? size - CRC_SIZE : 0;
}

size_t edge_bridge_frame_take(edge_bridge *bridge, uint8_t byte) {
    if (!byte) return end_frame(bridge);
    if (bridge->rx.left) {
        bridge->rx.left--;
        keep(bridge, byte);
    } else {
        if (bridge->rx.zero_follows) keep(bridge, 0);
        bridge->rx.left = (uint8_t)(byte - 1u);
        bridge->rx.zero_follows = byte != FULL_BLOCK;
    }
    return 0;
}
