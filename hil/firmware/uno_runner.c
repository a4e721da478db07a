/* Runs an Arduino Uno's firmware in simavr, at real time: uno_runner FIRMWARE.elf PIN, with a pin such as PB0.
 *
 * Takes lines:  play RATE FILE   loop a signal into A0: 16-bit samples, in ADC counts about mid-scale
 *               reset
 * Gives lines:  port PATH        the pseudo-terminal that carries the UART
 *               pin LEVEL        whenever the pin is driven
 *               stack BYTES      whenever the stack has been deeper than before
 *               done             after each line that it took
 * It ends when its input does. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <termios.h>
#include <time.h>
#include <unistd.h>

#include <simavr/avr_adc.h>
#include <simavr/avr_ioport.h>
#include <simavr/avr_uart.h>
#include <simavr/sim_avr.h>
#include <simavr/sim_elf.h>

enum { HERTZ = 16000000, MILLIVOLTS = 5000, RAM_START = 0x100, SLICE_CYCLES = HERTZ / 1000, MAX_SAMPLES = 1 << 20 };
enum { PAINT = 0xA5, PAINT_RUN = 16 };
static const double MAX_LAG_SECONDS = 0.5;

static avr_t *avr;
static int terminal, uart_is_full;
static int16_t samples[MAX_SAMPLES];
static size_t sample_count;
static unsigned sample_rate;

static void fail(const char *what, const char *detail) {
    fprintf(stderr, "%s %s\n", what, detail);
    exit(1);
}

static double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

static avr_irq_t *uart(int line) { return avr_io_getirq(avr, AVR_IOCTL_UART_GETIRQ('0'), line); }
static avr_irq_t *adc(int line) { return avr_io_getirq(avr, AVR_IOCTL_ADC_GETIRQ, line); }

static void on_uart_byte(avr_irq_t *irq, uint32_t value, void *unused) {
    uint8_t byte = value;
    if (write(terminal, &byte, 1) < 0) return; /* as on a wire, what nobody reads is lost */
}

static void on_uart_flow(avr_irq_t *irq, uint32_t value, void *is_xoff) { uart_is_full = is_xoff && value; }

static void on_pin(avr_irq_t *irq, uint32_t value, void *unused) { printf("pin %u\n", value & 1); }

static void on_conversion(avr_irq_t *irq, uint32_t value, void *unused) {
    int counts = 512 + (sample_count ? samples[avr->cycle * sample_rate / HERTZ % sample_count] : 0);
    counts = counts < 0 ? 0 : counts > 1023 ? 1023 : counts;
    avr_raise_irq(adc(ADC_IRQ_ADC0), (counts * MILLIVOLTS + 1022) / 1023);
}

static void never_sleep(avr_t *sleeper, avr_cycle_count_t cycles) {} /* main keeps the time */

static void open_terminal(void) {
    struct termios raw;
    terminal = posix_openpt(O_RDWR | O_NOCTTY | O_NONBLOCK);
    if (terminal < 0 || grantpt(terminal) || unlockpt(terminal)) fail("cannot make", "a pseudo-terminal");
    int far_end = open(ptsname(terminal), O_RDWR | O_NOCTTY); /* stays open, so that users may come and go */
    tcgetattr(far_end, &raw);
    cfmakeraw(&raw);
    tcsetattr(far_end, TCSANOW, &raw);
    printf("port %s\n", ptsname(terminal));
}

static void prepare_uart(void) {
    uint32_t no_console_and_no_naps = 0;
    avr_ioctl(avr, AVR_IOCTL_UART_SET_FLAGS('0'), &no_console_and_no_naps);
    uart_is_full = 0;
}

/* RAM is painted before the start; the stack has reached the end of the first stretch that is still painted. */
static void report_stack(unsigned variables_end) {
    static unsigned deepest;
    unsigned at = variables_end, run = 0;
    for (; at <= avr->ramend && (run < PAINT_RUN || avr->data[at] == PAINT); at++)
        run = avr->data[at] == PAINT ? run + 1 : 0;
    unsigned depth = avr->ramend + 1 - (run < PAINT_RUN ? variables_end : at);
    if (depth > deepest) printf("stack %u\n", deepest = depth);
}

static void obey(avr_irq_t *pin) {
    char line[4200], path[4096];
    if (!fgets(line, sizeof line, stdin)) exit(0);
    if (sscanf(line, "play %u %4095[^\n]", &sample_rate, path) == 2) {
        FILE *file = fopen(path, "rb");
        if (!file) fail("cannot read", path);
        sample_count = fread(samples, sizeof *samples, MAX_SAMPLES, file);
        fclose(file);
    } else if (strcmp(line, "reset\n") == 0) {
        avr_reset(avr);
        prepare_uart();
        avr_raise_irq(pin, 0); /* a reset lets go of every pin */
    } else {
        fail("unknown command:", line);
    }
    puts("done");
}

int main(int count, char **arguments) {
    static elf_firmware_t firmware;
    if (count != 3 || strlen(arguments[2]) != 3) fail("usage: uno_runner", "FIRMWARE.elf PIN");
    setvbuf(stdin, NULL, _IONBF, 0); /* or poll would miss what is in the buffer */
    setvbuf(stdout, NULL, _IOLBF, 0);
    if (elf_read_firmware(arguments[1], &firmware) || !firmware.flashsize) fail("cannot load", arguments[1]);
    avr = avr_make_mcu_by_name("atmega328p");
    avr_init(avr);
    avr_load_firmware(avr, &firmware);
    avr->frequency = HERTZ;
    avr->vcc = avr->avcc = avr->aref = MILLIVOLTS;
    avr->sleep = never_sleep;
    memset(avr->data + RAM_START, PAINT, avr->ramend + 1 - RAM_START);

    avr_irq_t *pin = avr_io_getirq(avr, AVR_IOCTL_IOPORT_GETIRQ(arguments[2][1]), arguments[2][2] - '0');
    if (!pin) fail("an Uno has no pin", arguments[2]);
    avr_irq_register_notify(pin, on_pin, NULL);
    avr_irq_register_notify(adc(ADC_IRQ_OUT_TRIGGER), on_conversion, NULL);
    avr_irq_register_notify(uart(UART_IRQ_OUTPUT), on_uart_byte, NULL);
    avr_irq_register_notify(uart(UART_IRQ_OUT_XON), on_uart_flow, NULL);
    avr_irq_register_notify(uart(UART_IRQ_OUT_XOFF), on_uart_flow, avr);
    prepare_uart();
    open_terminal();

    avr_irq_t *input = uart(UART_IRQ_INPUT);
    double due = seconds_now();
    for (unsigned slice = 1;; slice++) {
        uint8_t byte;
        while (!uart_is_full && read(terminal, &byte, 1) == 1) avr_raise_irq(input, byte);
        avr_cycle_count_t began = avr->cycle;
        while (avr->cycle - began < SLICE_CYCLES) {
            int state = avr_run(avr);
            if (state == cpu_Done || state == cpu_Crashed) fail("the firmware", "has crashed or halted");
        }
        if (slice % 50 == 0) report_stack(RAM_START + firmware.datasize + firmware.bsssize);

        double now = seconds_now();
        due += (double)(avr->cycle - began) / HERTZ;
        if (due < now - MAX_LAG_SECONDS) due = now - MAX_LAG_SECONDS; /* on a busy host, the board's clock runs slow */
        double early = due > now ? due - now : 0;
        struct timespec wait = {(time_t)early, (long)((early - (time_t)early) * 1e9)};
        if (ppoll(&(struct pollfd){STDIN_FILENO, POLLIN, 0}, 1, &wait, NULL) > 0) obey(pin);
    }
}
