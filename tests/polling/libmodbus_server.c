/* A simulated unit 1, served by libmodbus: `tcp PORT`, or `rtu DESCRIPTOR` for the master of a pseudo-terminal. */
#include <errno.h>
#include <modbus/modbus.h>
#include <stdlib.h>
#include <string.h>

int main(int argc, char **argv) {
    if (argc != 3) return 2;
    int is_tcp = !strcmp(argv[1], "tcp"), number = atoi(argv[2]);
    modbus_t *context = is_tcp ? modbus_new_tcp("127.0.0.1", number) : modbus_new_rtu("unused", 9600, 'N', 8, 1);
    modbus_mapping_t *tables = modbus_mapping_new(2000, 0, 200, 0);
    tables->tab_registers[0] = 0x8000;
    tables->tab_registers[1] = 0x4367;
    tables->tab_registers[130] = 130;
    tables->tab_bits[1999] = 1;
    modbus_set_slave(context, 1);
    int listener = is_tcp ? modbus_tcp_listen(context, 1) : -1;
    if (!is_tcp) modbus_set_socket(context, number);
    do {
        uint8_t request[MODBUS_MAX_ADU_LENGTH];
        int size;
        if (is_tcp && modbus_tcp_accept(context, &listener) < 0) return 1;
        while ((size = modbus_receive(context, request)) >= 0) modbus_reply(context, request, size, tables);
        if (is_tcp) modbus_close(context);
    } while (is_tcp || errno != EIO);
    return 0;
}
