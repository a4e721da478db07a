#include "board.h"

#define REGISTER(address) (*(volatile uint32_t *)(address))

#define RAW_INTERRUPTS REGISTER(0x400FE050)
#define CLOCK_CONFIG REGISTER(0x400FE060)
#define UART_CLOCKS REGISTER(0x400FE104)
#define GPIO_CLOCKS REGISTER(0x400FE108)
#define SYSTICK_CONTROL REGISTER(0xE000E010)
#define SYSTICK_RELOAD REGISTER(0xE000E014)
#define INTERRUPT_ENABLE REGISTER(0xE000E100)
#define RESET_CONTROL REGISTER(0xE000ED0C)
#define UART(uart, offset) REGISTER(0x4000C000 + 0x1000 * (uart) + (offset))

enum { HERTZ = 50000000, BAUD = 115200 };
enum { PORT_A = 0x40004000, PORT_D = 0x40007000, PORT_F = 0x40025000 };
enum { PIN_0 = 0x004, DIRECTION = 0x400, ALTERNATE = 0x420, DIGITAL = 0x51C };
enum { DATA = 0x00, FLAGS = 0x18, DIVISOR = 0x24, FRACTION = 0x28, LINE = 0x2C, CONTROL = 0x30, MASK = 0x38 };
enum { NOTHING_RECEIVED = 1 << 4, TRANSMITTER_FULL = 1 << 5 };
enum { INBOX_BYTES = 1024 };

static volatile uint32_t millis;
static volatile struct {
    uint8_t bytes[INBOX_BYTES];
    uint32_t written, read;
} inboxes[2];

static void start_clock(void) {
    enum { BYPASS = 1 << 11, LOCKED = 1 << 6, CRYSTAL_8_MHZ = 0xE << 6, QUARTER_OF_PLL = 3 << 23 | 1 << 22 };
    CLOCK_CONFIG = BYPASS | CRYSTAL_8_MHZ | QUARTER_OF_PLL;
    while (!(RAW_INTERRUPTS & LOCKED)) {}
    CLOCK_CONFIG &= ~(uint32_t)BYPASS;
    SYSTICK_RELOAD = HERTZ / 1000 - 1;
    SYSTICK_CONTROL = 7; /* on, interrupting, from the processor's clock */
}

static void start_uart(board_uart uart, uint32_t port, uint32_t pins) {
    REGISTER(port + ALTERNATE) |= pins;
    REGISTER(port + DIGITAL) |= pins;
    UART(uart, DIVISOR) = HERTZ / 16 / BAUD;
    UART(uart, FRACTION) = 4 * HERTZ / BAUD % 64;
    UART(uart, LINE) = 0x70;     /* 8N1, with FIFOs */
    UART(uart, MASK) = 0x50;     /* interrupt when bytes have arrived */
    UART(uart, CONTROL) = 0x301; /* on, in both directions */
    INTERRUPT_ENABLE = 1u << (5 + uart);
}

void board_init(void) {
    UART_CLOCKS |= 0x03;
    GPIO_CLOCKS |= 0x29; /* ports A, D and F */
    start_clock();
    start_uart(GATEWAY_UART, PORT_A, 0x03);
    start_uart(SENSOR_UART, PORT_D, 0x0C);
    REGISTER(PORT_F + DIRECTION) |= 1;
    REGISTER(PORT_F + DIGITAL) |= 1;
}

uint32_t board_millis(void) { return millis; }

void board_sleep(void) { __asm__ volatile("wfi"); }

void board_restart(void) {
    RESET_CONTROL = 0x05FA0004;
    for (;;) {}
}

bool board_can_write(board_uart uart) { return !(UART(uart, FLAGS) & TRANSMITTER_FULL); }

void board_write(board_uart uart, uint8_t byte) {
    while (!board_can_write(uart)) {}
    UART(uart, DATA) = byte;
}

int board_read(board_uart uart) {
    if (inboxes[uart].read == inboxes[uart].written) return -1;
    uint8_t byte = inboxes[uart].bytes[inboxes[uart].read % INBOX_BYTES];
    inboxes[uart].read++;
    return byte;
}

void board_set_motor(bool running) { REGISTER(PORT_F + PIN_0) = running; }

bool board_motor_is_running(void) { return REGISTER(PORT_F + PIN_0); }

/* A byte that finds the inbox full is dropped, which the bridge takes for noise. */
static void receive(board_uart uart) {
    while (!(UART(uart, FLAGS) & NOTHING_RECEIVED)) {
        uint8_t byte = (uint8_t)UART(uart, DATA);
        if (inboxes[uart].written - inboxes[uart].read < INBOX_BYTES)
            inboxes[uart].bytes[inboxes[uart].written++ % INBOX_BYTES] = byte;
    }
}

static void on_gateway_uart(void) { receive(GATEWAY_UART); }
static void on_sensor_uart(void) { receive(SENSOR_UART); }
static void on_tick(void) { millis++; }

extern uint32_t data_in_flash[], data_start[], data_end[], bss_start[], bss_end[], stack_top[];
int main(void);

void on_reset(void) {
    for (uint32_t *from = data_in_flash, *to = data_start; to < data_end;) *to++ = *from++;
    for (uint32_t *to = bss_start; to < bss_end;) *to++ = 0;
    main();
}

/* A fault restarts the board, which stops the motor. */
__attribute__((section(".vectors"), used)) static const struct {
    uint32_t *stack;
    void (*handlers[22])(void);
} vectors = {
    stack_top,
    {on_reset, board_restart, board_restart, [14] = on_tick, [20] = on_gateway_uart, [21] = on_sensor_uart},
};
