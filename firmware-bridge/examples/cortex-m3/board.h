/* What the example needs of its board, a Stellaris LM3S6965. To port the example, rewrite board.c. */
#ifndef BOARD_H
#define BOARD_H

#include <stdbool.h>
#include <stdint.h>

typedef enum { GATEWAY_UART, SENSOR_UART } board_uart;

void board_init(void);
uint32_t board_millis(void);
void board_sleep(void); /* until a byte arrives, or for a millisecond at most */
void board_restart(void);

bool board_can_write(board_uart uart);
void board_write(board_uart uart, uint8_t byte); /* waits until it can */
int board_read(board_uart uart); /* -1 if nothing has arrived */

void board_set_motor(bool running); /* pin PF0 */
bool board_motor_is_running(void);

#endif
