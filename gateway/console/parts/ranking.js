// Machines in order: by score, or by whatever the user chooses.

import { h, patch } from "../lib/dom.js";
import { briefTime, capital, count, duration, number, score, time, words } from "../lib/format.js";
import { label, logNamed, machineHref, machineId, measures } from "../lib/site.js";
import { state } from "../lib/state.js";
import { best, inOrder, steady } from "../lib/steady.js";
import { alarmsByMachine, alarmTitle } from "./alarms.js";
import { badge, empty, failed, loading, table } from "./widgets.js";

const MS_BETWEEN_RANKINGS = 500;

export const nounOf = (from) => logNamed(from).key.map(words).join(" and ");

export function orderInWords({ column, isRising }) {
  if (column === "_time") return isRising ? "longest quiet first" : "latest first";
  return `${isRising ? "lowest" : "highest"} ${words(column)} first`;
}

/** It shows `extra` more columns where there is room. `search()` gives text that a name must hold. */
export function ranking(page, { from, column, isRising, most, extra, search = () => "" }) {
  const log = logNamed(from);
  const isByTime = column === "_time";
  const values = [...new Set([...(isByTime ? [] : [column]), ...measures(log)])].slice(0, Math.max(extra + 1, 1));
  const keyOf = (row) => log.key.map((name) => row[name]);
  const [body, rest] = [h("tbody"), h("div")];
  let alarms = new Map();
  let largest = 1;

  function compare(a, b) {
    const missing = (a[column] == null) - (b[column] == null);
    return missing || inOrder(a[column], b[column]) * (isRising ? 1 : -1) || inOrder(a[log.key[0]], b[log.key[0]]);
  }

  function valueCell(row, name, at, alarm) {
    const text = (log.scores?.includes(name) ? score : number)(row[name]);
    if (name !== column) return h("td.number", { class: at ? "wide" : null }, text);
    const bar = h("progress.wide", { class: alarm?.severity, value: row[name] / largest || 0, "aria-hidden": "true" });
    return h("td.number", h("div.gauge", bar, h("b", text)));
  }

  function render(row, isGone) {
    const alarm = alarms.get(machineId(log.key, keyOf(row)));
    return h(
      "tr",
      { class: isGone ? "gone" : null },
      h("th.name", { scope: "row" }, h("a", { href: machineHref(from, keyOf(row)) }, label(keyOf(row)))),
      h("td", alarm ? badge(alarm.severity, alarmTitle(alarm)) : h("span.muted", "None")),
      values.map((name, at) => valueCell(row, name, at, alarm)),
      h("td.number.muted", { class: values.length ? "wide" : null }, (extra ? time : briefTime)(row._time)),
    );
  }

  function footnote(found) {
    if (copy.error) return failed(copy.error);
    if (!found && !copy.isReady) return loading();
    if (!found && search()) return empty("No name holds that text");
    if (!found) return empty("Nothing has reported yet", `Each ${nounOf(from)} appears here with its first event.`);
    const notes = [
      found > most && `The first ${most} of ${number(found)}.`,
      !copy.isReady && "Looking for more…",
      !copy.isComplete && `Only the ${count(copy.rows.size, "key")} heard most lately are ranked.`,
      copy.secondsApart > 1 && `Updated every ${duration(copy.secondsApart)}, to spare the gateway.`,
    ].filter(Boolean);
    return notes.length > 0 && h("p.foot", notes.join(" "));
  }

  const titles = [
    [capital(nounOf(from)), "name"],
    "Alarm",
    ...values.map((name, at) => [capital(words(name)), at ? "number wide" : "number"]),
    ["Last event", values.length ? "number wide" : "number"],
  ];
  const grid = table("Ranking", titles, body);
  const update = steady(body, (row) => copy.idOf(row), render);
  const redraw = page.paced(() => {
    const text = search().trim().toLowerCase();
    const rows = [...copy.rows.values()].filter((row) => !text || label(keyOf(row)).toLowerCase().includes(text));
    alarms = alarmsByMachine();
    largest = isByTime ? 1 : rows.reduce((most, row) => Math.max(most, row[column]), 1);
    update(best(rows, most, compare), (id) => copy.rows.get(id));
    grid.hidden = !body.children.length;
    patch(rest, footnote(rows.length));
  }, MS_BETWEEN_RANKINGS);
  const copy = page.follow({ from, columns: ["_time", ...values] }, redraw);
  for (const event of ["alarms", "status"]) state.addEventListener(event, redraw, { signal: page.signal });
  redraw();
  return { node: h("div.ranking", grid, rest), redraw };
}
