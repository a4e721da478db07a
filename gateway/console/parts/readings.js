// One machine's rows in one stream or pipeline: its history, then what comes, as charts and as a table.

import { asObjects, get, path, query, quoted, sql } from "../lib/api.js";
import { fill, h, patch } from "../lib/dom.js";
import { capital, epochSeconds, isOwn, number, score, time, words } from "../lib/format.js";
import { thresholds } from "../lib/rules.js";
import { logNamed, measures } from "../lib/site.js";
import { chart } from "./chart.js";
import { card, empty, loader, table, valueRow, valueTitles } from "./widgets.js";

const ROWS_FETCHED = 600;
const ROWS_KEPT = 1500;
const ROWS_LISTED = 8;
const MOST_CHARTS = 12;
const MS_BETWEEN_FILLINGS = 1000;
const MOST_EVENTS_SEARCHED = 250000;

/** `machine` has `by`, `key`, `rules`, `periods()`, the `spans` of its readings in time, and perhaps `around`. */
export function readings(page, name, machine, isListed) {
  const { by, key, around, spans } = machine;
  const log = logNamed(name);
  const charted = measures(log, by).slice(0, MOST_CHARTS);
  const listed = Object.keys(log.columns).filter((each) => !isOwn(each) && !by.includes(each) && log.columns[each] !== "floats");
  const columns = isListed ? listed : charted;
  const [note, grid, latest] = [h("div"), h("div.charts", { hidden: true }), h("div")];
  let rows = [];
  let isLoaded = false;
  // No row is missing up to this `_seq`.
  let wholeUntil = 0;
  let copy;

  function figure(column) {
    const lines = thresholds(machine.rules.filter((rule) => rule.pipeline === name), column);
    const isScore = log.scores?.includes(column);
    const isMain = isScore || lines.length > 0 || charted.length === 1;
    const value = h("span.reading");
    let pointedAt = null;
    function tell() {
      const row = rows[pointedAt] ?? rows.at(-1);
      patch(value, row && [h("small", time(row._time)), h("b", (isScore ? score : number)(row[column]))]);
    }
    const { node, show } = chart(page, {
      name: `Chart of ${words(column)}`,
      height: isMain ? 210 : 140,
      lines,
      periods: machine.periods,
      span: () => sharedSpan(spans),
      group: "machine",
      onCursor(at) {
        pointedAt = at;
        tell();
      },
    });
    grid.append(h("figure.card", { class: isMain ? "main" : null }, h("figcaption", h("h3", capital(words(column))), value), node));
    return (times) => {
      show([times, rows.map((row) => (typeof row[column] === "number" ? row[column] : null))]);
      tell();
    };
  }

  const figures = charted.map(figure);
  const redraw = page.paced(() => {
    if (!isLoaded) return;
    const times = rows.map((row) => row._at);
    grid.hidden = !rows.length;
    figures.forEach((show) => show(times));
    patch(note, !rows.length && h("div.card", empty("No recent events", "They appear here as they come.")));
    if (!isListed) return;
    const shown = ["_time", ...listed.filter((each) => rows.some((row) => row[each] !== row._time))];
    const types = shown.map((each) => log.columns[each] ?? "time");
    const body = rows.slice(-ROWS_LISTED).reverse().map((row) => valueRow(shown.map((each) => row[each]), types));
    const titles = valueTitles(shown.map((each) => capital(words(each))), types);
    patch(latest, rows.length > 0 && card("Latest events", null, table("Latest events", titles, body)));
  });

  function add(more) {
    const fresh = new Set(more.map((row) => row._seq));
    const timed = more.map((row) => ({ ...row, _at: epochSeconds(row._time) })).filter((row) => !Number.isNaN(row._at));
    const all = [...rows.filter((row) => !fresh.has(row._seq)), ...timed].sort((a, b) => a._seq - b._seq);
    rows = all.slice(-ROWS_KEPT).sort((a, b) => a._at - b._at);
    if (rows.length) spans.set(name, [rows[0]._at, rows.at(-1)._at]);
    redraw();
  }

  const wanted = { key, by: by.join(","), columns: columns.join(",") || null, around, rows: ROWS_FETCHED };
  const load = loader(note, () => get(path`history/${name}` + query(wanted)), (history) => {
    isLoaded = true;
    const found = asObjects(history);
    wholeUntil = found.at(-1)?._seq ?? 0;
    add(found);
    redraw.now();
    if (copy) fillGaps();
  });

  // A subscription gives only the latest row, and a spike may lie between two of those.
  const fillGaps = page.paced(async () => {
    const [newest] = copy.rows.values();
    if (!newest || newest._seq <= wholeUntil) return;
    const list = ["_seq", "_time", ...columns].map(quoted).join(", ");
    const tests = ["_seq > :after", "_seq <= :until", ...by.map((each, at) => `${quoted(each)} IS :key${at}`)];
    const text = `SELECT ${list} FROM ${quoted(name)} WHERE ${tests.join(" AND ")} ORDER BY _seq DESC LIMIT ${ROWS_KEPT}`;
    const keys = Object.fromEntries(by.map((each, at) => [`key${at}`, newest[each]]));
    const parameters = { after: Math.max(wholeUntil, newest._seq - MOST_EVENTS_SEARCHED), until: newest._seq, ...keys };
    wholeUntil = newest._seq;
    // A gateway that is too busy for this still gives the latest rows.
    await sql(text, { parameters, signal: page.signal }).then((found) => add(asObjects(found).reverse()), () => {});
  }, MS_BETWEEN_FILLINGS);

  load();
  if (!around) {
    page.onResume(load);
    copy = page.follow({ from: name, by, key, columns: ["_seq", "_time", ...columns], every: "200ms" }, (more) => {
      if (copy.error) fill(note, empty("These charts are not live", copy.error));
      if (!more.length) return;
      add(more);
      if (isLoaded) fillGaps();
    });
  }
  const title = h("h2.apart", capital(words(name)), h("small", log.from ? "pipeline" : "stream"));
  return { charts: charted.length > 0 ? h("section", title, note, grid) : isListed && note, latest };
}

function sharedSpan(spans) {
  const times = [...spans.values()].flat();
  return times.length ? [Math.min(...times), Math.max(...times)] : null;
}
