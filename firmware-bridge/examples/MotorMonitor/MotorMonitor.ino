// A motor monitor for an Arduino Uno. Ten times a second it sends a block of vibration samples to the gateway, and it
// obeys the commands `start` and `stop`. The motor is off after every reset.
//
// Wiring: an analogue accelerometer, resting at half the supply, on A0; the motor's relay on pin 8, with a pull-down.
// Serial belongs to the bridge, so print nothing to it.

#include <edge_bridge.h>

const uint8_t SENSOR_PIN = A0, MOTOR_PIN = 8;
const uint16_t SAMPLES = 64, SAMPLE_MICROS = 250, BLOCK_MILLIS = 100;
const size_t VIBRATION_BYTES = 4 + 2 + 2 * SAMPLES, STATE_BYTES = 1;

edge_bridge bridge;
uint8_t ring[EDGE_BRIDGE_RING_SIZE(3, VIBRATION_BYTES)];
uint8_t tx[EDGE_BRIDGE_TX_SIZE(VIBRATION_BYTES)];
uint8_t rx[EDGE_BRIDGE_RX_SIZE(12)];
bool stateIsUnreported = true;

bool setMotor(bool running) {
  digitalWrite(MOTOR_PIN, running);
  stateIsUnreported = true;
  return true;
}

bool onStart(void *, const uint8_t *, size_t) { return setMotor(true); }
bool onStop(void *, const uint8_t *, size_t) { return setMotor(false); }

// What the gateway is told about this device. Readings arrive as motor-1/vibration and motor-1/state.
enum { VIBRATION, STATE };
const edge_bridge_field vibrationFields[] = {
  {"block", EDGE_BRIDGE_U32, 0},
  {"samples", EDGE_BRIDGE_SAMPLES(EDGE_BRIDGE_I16), 0},
};
const edge_bridge_field stateFields[] = {{"running", EDGE_BRIDGE_BOOL, 0}};
const edge_bridge_kind kinds[] = {
  {"vibration", vibrationFields, EDGE_BRIDGE_COUNT(vibrationFields)},
  {"state", stateFields, EDGE_BRIDGE_COUNT(stateFields)},
};
const edge_bridge_command commands[] = {{"start", onStart}, {"stop", onStop}};
const edge_bridge_device device = {
  "motor-1", "1.0", kinds, EDGE_BRIDGE_COUNT(kinds), commands, EDGE_BRIDGE_COUNT(commands),
};

size_t writeWithoutWaiting(void *, const uint8_t *bytes, size_t size) {
  size_t room = Serial.availableForWrite();
  return Serial.write(bytes, size < room ? size : room);
}

uint32_t readClock(void *) { return millis(); }

// A block that finds the ring full is dropped, and the bridge tells the gateway so.
void sendVibration() {
  static uint32_t block;
  int16_t samples[SAMPLES];
  uint32_t beganAt = millis(), due = micros();
  for (uint16_t i = 0; i < SAMPLES; i++, due += SAMPLE_MICROS) {
    while ((int32_t)(micros() - due) < 0) {}
    samples[i] = analogRead(SENSOR_PIN) - 512;
  }
  edge_bridge_begin_at(&bridge, VIBRATION, beganAt);
  edge_bridge_put_uint(&bridge, block++);
  edge_bridge_put_samples(&bridge, samples, SAMPLES);
  edge_bridge_end(&bridge);
}

void sendState() {
  edge_bridge_begin(&bridge, STATE);
  edge_bridge_put_bool(&bridge, digitalRead(MOTOR_PIN));
  stateIsUnreported = edge_bridge_end(&bridge) != EDGE_BRIDGE_OK;
}

void setup() {
  pinMode(MOTOR_PIN, OUTPUT);
  Serial.begin(115200);
  edge_bridge_config config = {
    &device, writeWithoutWaiting, readClock, nullptr, ring, sizeof ring, tx, sizeof tx, rx, sizeof rx,
  };
  edge_bridge_init(&bridge, &config);
}

void loop() {
  static uint32_t lastBlockAt;
  while (Serial.available()) {
    uint8_t byte = Serial.read();
    edge_bridge_receive(&bridge, &byte, 1);
  }
  // The state waits for room, where a block would be dropped.
  if (stateIsUnreported && edge_bridge_has_room(&bridge, STATE_BYTES)) sendState();
  if (millis() - lastBlockAt >= BLOCK_MILLIS) {
    lastBlockAt = millis();
    sendVibration();
  }
  edge_bridge_poll(&bridge);
}
