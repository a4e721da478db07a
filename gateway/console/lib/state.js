// What every page knows: the site's description, its status and its open alarms.

import { get } from "./api.js";
import { Copy, link } from "./live.js";

const STATUSES_KEPT = 60;
const STATUSES_PER_RATE = 5;

/** It tells of "status" and "alarms". */
export const state = Object.assign(new EventTarget(), { site: null, status: null, alarms: null });
let statuses = [];

link.addEventListener("status", ({ detail: status }) => {
  const last = statuses.at(-1);
  const gap = status.monotonic_seconds - last?.monotonic_seconds;
  if (last?.pid !== status.pid || !(gap > 0 && gap < 10)) statuses = [];
  statuses = [...statuses.slice(1 - STATUSES_KEPT), status];
  state.status = status;
  state.dispatchEvent(new Event("status"));
});

export function followAlarms() {
  const wanted = { from: "alarms", where: "cleared_at IS NULL", every: "250ms" };
  state.alarms = new Copy(wanted, () => state.dispatchEvent(new Event("alarms")));
}

/** Gives whether it has changed. */
export async function loadSite() {
  const before = JSON.stringify(state.site);
  state.site = await get("site");
  return JSON.stringify(state.site) !== before;
}

/** How fast a count in the status grows, a second; or null until that is known. */
export function rate(countIn, over = STATUSES_PER_RATE) {
  const [first, last] = [statuses.slice(-over)[0], statuses.at(-1)];
  if (first === last) return null;
  const grown = (countIn(last) ?? 0) - (countIn(first) ?? 0);
  return Math.max(0, grown) / (last.monotonic_seconds - first.monotonic_seconds);
}

export const grewLately = (countIn) => rate(countIn, STATUSES_KEPT) > 0;
export const total = (things, name) => Object.values(things ?? {}).reduce((sum, each) => sum + (each[name] ?? 0), 0);
export const eventsIn = (status) => total(status.streams, "rows");
export const rejectsIn = (status) => total(status.streams, "rejects") + total(status.pipelines, "rejects");
