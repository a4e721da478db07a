// The one WebSocket. It is open only while the page is visible, and comes back by itself.

import { get, parse, session } from "./api.js";

const LONGEST_SILENCE_MS = 6000;
const PAUSES_MS = [250, 500, 1000, 2000, 4000];
// A subscription is slowed down to about this, so that a large site does not pay for being watched.
const ROWS_PER_SECOND = 1000;

/** "connecting", "live" or "lost". It tells of each "state" and "status". */
export const link = Object.assign(new EventTarget(), { state: "connecting", heardAt: null });
const copies = new Map();
let socket = null;
let timer = null;
let failures = 0;
let lastId = 0;

function become(state) {
  if (link.state === state) return;
  link.state = state;
  link.dispatchEvent(new Event("state"));
}

function tell(message) {
  if (socket?.readyState === WebSocket.OPEN) socket.send(JSON.stringify(message));
}

function expectToHear() {
  clearTimeout(timer);
  timer = setTimeout(lose, LONGEST_SILENCE_MS);
}

export function connect() {
  disconnect();
  if (document.hidden || !session.token) return;
  const address = new URL("v1/live", location.href);
  address.protocol = address.protocol.replace("http", "ws");
  const encoded = btoa(session.token).replaceAll("+", "-").replaceAll("/", "_").replaceAll("=", "");
  socket = new WebSocket(address, ["edge-gateway", `bearer.${encoded}`]);
  socket.onclose = lose;
  socket.onopen = () => {
    tell({ subscribe: "status", from: "_status" });
    // Subscribing gives a copy a new place in the map, which a loop over the map itself would come to again.
    for (const copy of [...copies.values()]) copy.subscribe();
  };
  socket.onmessage = ({ data }) => {
    const message = parse(data);
    expectToHear();
    if (message.type !== "status") return copies.get(message.id)?.take(message);
    failures = 0;
    link.heardAt = Date.now();
    link.dispatchEvent(new CustomEvent("status", { detail: message.status }));
    become("live");
  };
  expectToHear();
}

export function disconnect() {
  clearTimeout(timer);
  if (!socket) return;
  socket.onclose = socket.onmessage = socket.onopen = null;
  socket.close();
  socket = null;
}

function lose() {
  disconnect();
  become("lost");
  timer = setTimeout(retry, PAUSES_MS[Math.min(failures++, PAUSES_MS.length - 1)]);
}

/** A WebSocket does not say why it was refused, and a request does: the token may have been revoked. */
function retry() {
  get("session", { signal: AbortSignal.timeout(LONGEST_SILENCE_MS) }).then(
    () => socket || connect(),
    () => socket || document.hidden || !session.token || lose(),
  );
}

document.addEventListener("visibilitychange", () => {
  become("connecting");
  connect();
});

/** Rows that follow the gateway's. `onChange` is given the rows that have just come. */
export class Copy {
  rows = new Map();
  columns = {};
  key = [];
  isReady = false;
  isComplete = true;
  error = null;
  secondsApart = 1;
  #id;
  #cursor;
  #wanted;
  #onChange;

  constructor(wanted, onChange) {
    this.#wanted = wanted;
    this.#onChange = onChange;
    this.subscribe();
  }

  subscribe() {
    copies.delete(this.#id);
    this.#id = String(++lastId);
    copies.set(this.#id, this);
    tell({ subscribe: this.#id, every: `${this.secondsApart}s`, ...this.#wanted, after: this.#cursor });
  }

  close() {
    copies.delete(this.#id);
    tell({ unsubscribe: this.#id });
  }

  idOf = (row) => JSON.stringify(this.key.map((name) => row[name]));

  take(message) {
    this.error = message.error ?? null;
    if (message.type === "snapshot") {
      this.rows.clear();
      Object.assign(this, { key: message.key, columns: message.columns, isReady: false });
      this.#cursor = undefined;
    }
    if (message.type === "ready") Object.assign(this, { isReady: true, isComplete: message.complete });
    for (const row of message.deleted ?? []) this.rows.delete(this.idOf(row));
    for (const row of message.rows ?? []) this.rows.set(this.idOf(row), row);
    // Only a whole copy can be resumed.
    if (this.isReady && message.cursor) {
      this.#cursor = message.cursor;
      this.#slowDown();
    }
    this.#onChange(message.rows ?? []);
  }

  #slowDown() {
    const fitting = Math.min(60, Math.floor(this.rows.size / ROWS_PER_SECOND));
    if (this.#wanted.every || fitting < 2 * this.secondsApart) return;
    this.secondsApart = fitting;
    tell({ unsubscribe: this.#id });
    this.subscribe();
  }
}
