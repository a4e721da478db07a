// Lists of alarms.

import { asObjects, path, post, sql } from "../lib/api.js";
import { h, patch } from "../lib/dom.js";
import { count, number, time } from "../lib/format.js";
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

const acknowledge = ({ name, key }) => post(path`alarms/${name}/ack`, key == null ? {} : { key: String(key) });

/** The gateway acknowledges by name and key, or by name alone, so one alarm must not hide another unasked. */
function questionBefore(alarm) {
  const isCovered = ({ name, key }) => name === alarm.name && (alarm.key == null || key === alarm.key);
  const others = openAlarms().filter((each) => isCovered(each) && !each.acknowledged_at && each._rowid !== alarm._rowid);
  const title = `Acknowledge ${count(others.length, "open alarm")} too?`;
  return others.length > 0 && { title, text: `This covers every “${inFull(alarm)}”, open or cleared.`, verb: "Acknowledge all" };
}

/** For a flood. `isWanted` is null when the user has not narrowed the list, and then one request does for each name. */
export function acknowledgeAll(isWanted, onDone) {
  const waiting = openAlarms().filter((alarm) => !alarm.acknowledged_at && (isWanted?.(alarm) ?? true));
  const text = isWanted ? "These are the open alarms that match what you typed." : "Cleared alarms of the same names are acknowledged too.";
  return action("Acknowledge all", {
    unless: !waiting.length && "No open alarm is waiting for that.",
    confirm: { title: `Acknowledge ${count(waiting.length, "alarm")}?`, text, verb: "Acknowledge all" },
    async run() {
      const names = [...new Set(waiting.map((alarm) => alarm.name))];
      for (const each of isWanted ? waiting : names.map((name) => ({ name }))) await acknowledge(each);
      onDone();
      return `Acknowledged ${count(waiting.length, "alarm")}.`;
    },
  });
}

function acknowledgement(alarm, onDone) {
  const text = alarm.acknowledged_at ? "Acknowledged" : "Acknowledge";
  return action(text, {
    kind: alarm.acknowledged_at ? "acknowledge done" : "acknowledge",
    label: `${text}: ${inFull(alarm)}`,
    unless: alarm.acknowledged_at && `It was acknowledged at ${time(alarm.acknowledged_at)}.`,
    confirm: () => questionBefore(alarm),
    async run() {
      await acknowledge(alarm);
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
