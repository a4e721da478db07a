/* The example's board.h for a process, with the descriptors in UART0 and UART1 as its UARTs. */
#define _GNU_SOURCE
#include <poll.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "board.h"

typedef struct {
    uint8_t bytes[256];
    size_t size, at;
} queue;

static int descriptors[2];
static queue sent[2], received[2];

static void exchange(int milliseconds) {
    struct pollfd ready[2];
    for (int uart = 0; uart < 2; uart++) {
        if (sent[uart].size && write(descriptors[uart], sent[uart].bytes, sent[uart].size) < 0) exit(1);
        sent[uart].size = 0;
        ready[uart] = (struct pollfd){descriptors[uart], POLLIN, 0};
    }
    poll(ready, 2, milliseconds);
    for (int uart = 0; uart < 2; uart++) {
        if (!ready[uart].revents || received[uart].at < received[uart].size) continue;
        ssize_t size = read(descriptors[uart], received[uart].bytes, sizeof received[uart].bytes);
        if (size <= 0) exit(1); /* the rig has gone */
        received[uart].size = (size_t)size, received[uart].at = 0;
    }
}

void board_init(void) { descriptors[0] = atoi(getenv("UART0")), descriptors[1] = atoi(getenv("UART1")); }

uint32_t board_millis(void) {
    static uint32_t at_boot;
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    uint32_t millis = (uint32_t)(now.tv_sec * 1000 + now.tv_nsec / 1000000);
    if (!at_boot) at_boot = millis;
    return millis - at_boot;
}

void board_sleep(void) { exchange(1); }

void board_restart(void) {
    exchange(0);
    execl("/proc/self/exe", "counter", (char *)NULL);
    exit(1);
}

void board_write(board_uart uart, uint8_t byte) {
    if (sent[uart].size == sizeof sent[uart].bytes) exchange(0);
    sent[uart].bytes[sent[uart].size++] = byte;
}

int board_read(board_uart uart) {
    return received[uart].at < received[uart].size ? received[uart].bytes[received[uart].at++] : -1;
}
