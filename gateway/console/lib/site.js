// What the site's description says about machines, scores and alarms.

import { isNumeric, isOwn } from "./format.js";
import { href } from "./page.js";
import { state } from "./state.js";

const own = (things, name) => (Object.hasOwn(things, name) ? things[name] : undefined);
export const pipelineNamed = (name) => own(state.site.pipelines, name);
export const logNamed = (name) => pipelineNamed(name) ?? own(state.site.streams, name);

/** The columns that are worth a chart: scores first, and then what alarms watch. */
export function measures(log, key = log.key) {
  const isId = (name) => key.includes(name) || /(^|_)id$/.test(name);
  const names = Object.keys(log.columns).filter((name) => isNumeric(log.columns[name]) && !isOwn(name) && !isId(name));
  const first = [...(log.scores ?? []), ...(log.alarms ?? []).flatMap((alarm) => alarm.columns)];
  return [...new Set([...first.filter((name) => names.includes(name)), ...names])];
}

/** The pipelines and streams that tell machines apart, the most telling first. */
export function fleets() {
  const worth = ([, log]) => 4 * Boolean(log.scores?.length) + 2 * Boolean(log.alarms?.length) + Boolean(log.from);
  return Object.entries({ ...state.site.pipelines, ...state.site.streams })
    .filter(([, log]) => log.key.length && !log.keeps_current_rows)
    .sort((a, b) => worth(b) - worth(a))
    .map(([name]) => name);
}

/** The score; else what an alarm watches; else the time, so that the latest come first. */
export function usualRanking(name) {
  const log = logNamed(name);
  const numeric = measures(log);
  const watched = (log.alarms ?? []).flatMap((alarm) => alarm.columns.map((column) => ({ alarm, column })));
  const scored = log.scores?.find((column) => numeric.includes(column));
  const column = scored ?? watched.find((each) => numeric.includes(each.column))?.column;
  if (!column) return { column: "_time", isRising: false };
  const isRising = watched.some(({ alarm }) => alarm.when?.replaceAll('"', "").startsWith(`${column} <`));
  return { column, isRising };
}

export function alarmNamed(name) {
  for (const [pipeline, { alarms }] of Object.entries(state.site?.pipelines ?? {})) {
    const alarm = alarms.find((each) => each.name === name);
    if (alarm) return { ...alarm, pipeline };
  }
}

/** `alarms` holds a key of several columns as a JSON list. */
export function keyOfAlarm({ name, key }) {
  const columns = alarmNamed(name)?.key ?? [];
  if (columns.length < 2) return key == null ? [] : [key];
  try {
    return [JSON.parse(key)].flat();
  } catch {
    return [key]; // the rule has changed since
  }
}

export const label = (key) => key.map((part) => (part === "" ? "(empty)" : (part ?? "(none)"))).join(" / ");
export const machineId = (columns, key) => JSON.stringify([columns, key.map(String)]);

export function machineHref(from, key, more = {}) {
  return href("machine", { from, key: key.map((part) => part ?? ""), ...more });
}

export function alarmHref(alarm) {
  const rule = alarmNamed(alarm.name);
  if (!rule) return ["_model", "_drift"].includes(alarm.name) ? href("models") : null;
  const past = alarm.cleared_at ? { around: alarm._seq } : {};
  return machineHref(rule.pipeline, keyOfAlarm(alarm), { by: rule.key, ...past });
}
