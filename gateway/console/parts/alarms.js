// Lists of alarms.

import { asObjects, path, post, sql } from "../lib/api.js";
import { h, patch } from "../lib/dom.js";
import { number, time } from "../lib/format.js";
import { alarmHref, alarmNamed, keyOfAlarm, label, machineId } from "../lib/site.js";
import { state } from "../lib/state.js";
import { best, steady } from "../lib/steady.js";
import { action } from "./actions.js";
import { badge, empty, failed, loading } from "./widgets.js";

const SEVERITIES = ["critical", "warning", "info"];
const BUILT_IN = new Map([
  ["_source", "source does not answer"],
  ["_model", "model was taken back"],
  ["_drift", "model’s inputs have drifted"],
  ["_peer", "peer does not replicate"],
  ["_drain", "drain does not deliver"],
  ["_disk", "disk space"],
]);

export const alarmTitle = (alarm) => BUILT_IN.get(alarm.name) ?? alarm.name;
export const alarmSubject = (alarm) => label(keyOfAlarm(alarm));
export const inFull = (alarm) => [alarmTitle(alarm), alarmSubject(alarm)].filter(Boolean).join(" on ");
export const openAlarms = () => [...state.alarms.rows.values()];

export function byUrgency(a, b) {
  const worse = SEVERITIES.indexOf(a.severity) - SEVERITIES.indexOf(b.severity);
  return worse || Boolean(a.acknowledged_at) - Boolean(b.acknowledged_at) || b._rowid - a._rowid;
}

/** The worst open alarm of each machine, by `machineId`. */
export function alarmsByMachine() {
  const worst = new Map();
  for (const alarm of state.alarms.rows.values()) {
    const id = machineId(alarmNamed(alarm.name)?.key, keyOfAlarm(alarm));
    if (!worst.has(id) || byUrgency(alarm, worst.get(id)) < 0) worst.set(id, alarm);
  }
  return worst;
}

export async function pastAlarms(where, parameters, most) {
  const columns = "rowid AS _rowid, _seq, name, key, severity, raised_at, cleared_at, acknowledged_at, _peer";
  const text = `SELECT ${columns} FROM alarms WHERE ${where} ORDER BY rowid DESC LIMIT ${most}`;
  return asObjects(await sql(text, { parameters }));
}

/** The gateway acknowledges all of a key's alarms of one name, so an old one must not hide a new one unasked. */
function questionBefore(alarm) {
  const isUnseenTwin = (each) => each.name === alarm.name && each.key === alarm.key && !each.acknowledged_at;
  if (!alarm.cleared_at || alarm.acknowledged_at || !openAlarms().some(isUnseenTwin)) return null;
  const text = `It has been raised again since. Acknowledging covers every ${inFull(alarm)}, the open one too.`;
  return { title: "Acknowledge the open alarm too?", text, verb: "Acknowledge all" };
}

function acknowledgement(alarm, onDone) {
  const text = alarm.acknowledged_at ? "Acknowledged" : "Acknowledge";
  return action(text, {
    kind: alarm.acknowledged_at ? "acknowledge done" : "acknowledge",
    label: `${text}: ${inFull(alarm)}`,
    unless: alarm.acknowledged_at && `It was acknowledged at ${time(alarm.acknowledged_at)}.`,
    confirm: () => questionBefore(alarm),
    async run() {
      await post(path`alarms/${alarm.name}/ack`, alarm.key == null ? {} : { key: String(alarm.key) });
      onDone?.();
      return `Acknowledged ${inFull(alarm)}.`;
    },
  });
}

export function alarmRow(alarm, isGone, onAcknowledged) {
  const [subject, address] = [alarmSubject(alarm), alarmHref(alarm)];
  const title = [subject && [h("strong", subject), " · "], alarmTitle(alarm)];
  const period = alarm.cleared_at ? `${time(alarm.raised_at)} to ${time(alarm.cleared_at)}` : `Since ${time(alarm.raised_at)}`;
  return h(
    "li.alarm",
    { class: isGone ? "gone" : null },
    badge(alarm.severity),
    h(
      "div.what",
      address ? h("a", { href: address }, title) : h("span", title),
      h("small", isGone ? "Cleared" : period, alarm._peer && `, from ${alarm._peer}`),
    ),
    acknowledgement(alarm, onAcknowledged),
  );
}

/** The most urgent of the open alarms that are `wanted`. */
export function openAlarmList(page, most, wanted = () => true, none = empty.bind(null, "No open alarms")) {
  const [list, rest] = [h("ul.rows", { "aria-label": "Open alarms" }), h("div")];
  const update = steady(list, state.alarms.idOf, alarmRow);
  const redraw = page.draw(["alarms", "status"], () => {
    const { error, isReady, rows } = state.alarms;
    const alarms = openAlarms().filter(wanted);
    update(best(alarms, most, byUrgency), (id) => rows.get(id));
    const unshown = alarms.length - list.children.length;
    if (error) patch(rest, failed(error));
    else if (!list.children.length) patch(rest, isReady ? none() : loading());
    else patch(rest, unshown > 0 && h("p.foot", `And ${number(unshown)} more.`));
  });
  return { node: h("div", list, rest), redraw };
}
