// A chart of a query's result: lines over a time or a number, or bars over names.

import { fill, h, patch } from "../lib/dom.js";
import { cell, epochSeconds, isNumeric, isOwn, number } from "../lib/format.js";
import { Page } from "../lib/page.js";
import { chart } from "./chart.js";
import { field, select } from "./widgets.js";

const MOST_LINES = 4;

/** Gives the x values, and a name and y values for each line. */
function linesOf(rows, across, up, split, toNumber) {
  const placed = rows.filter((row) => row[across] != null && !Number.isNaN(toNumber(row[across])));
  const sorted = placed.toSorted((a, b) => toNumber(a[across]) - toNumber(b[across]));
  const names = split < 0 ? [null] : [...new Set(sorted.map((row) => row[split]))].sort();
  const valuesOf = (name) => sorted.map((row) => (split < 0 || row[split] === name ? row[up] : undefined));
  return { sorted, names, data: [sorted.map((row) => toNumber(row[across])), ...names.map(valuesOf)] };
}

/** Or null, if the result has nothing to draw. */
export function resultChart(page, { columns, types, rows }) {
  const places = columns.map((_, at) => at);
  const holdsNumbers = (at) => rows.some((row) => row[at] != null) && rows.every((row) => row[at] == null || typeof row[at] === "number");
  const numeric = places.filter((at) => (isNumeric(types[at]) || types[at] === "any") && holdsNumbers(at));
  if (rows.length < 2 || columns.length < 2 || !numeric.length) return null;
  const usualAcross = places.find((at) => types[at] === "time") ?? 0;
  const others = numeric.filter((at) => at !== usualAcross);
  const usualUp = others.find((at) => !isOwn(columns[at]) && !/(^|_)id$/.test(columns[at])) ?? others[0] ?? numeric[0];
  const splits = places.filter((at) => types[at] === "text" && new Set(rows.map((row) => row[at])).size <= MOST_LINES);
  const options = (some) => some.map((at) => [String(at), columns[at]]);
  const across = select(options(places), String(usualAcross), { onchange: draw });
  const up = select(options(numeric), String(usualUp), { onchange: draw });
  const split = select([["-1", "nothing"], ...options(splits)], String(splits[0]), { onchange: draw });
  const splitField = field("A line for each", split);
  const [place, pointed] = [h("div"), h("span.reading")];
  let drawing;
  page.onLeave(() => drawing.leave());

  function draw() {
    drawing?.leave();
    drawing = new Page();
    const [x, y] = [Number(across.value), Number(up.value)];
    const isTime = types[x] === "time";
    const labels = isTime || numeric.includes(x) ? undefined : rows.map((row) => row[x]);
    const bars = { sorted: rows, names: [null], data: [rows.map((_, at) => at), rows.map((row) => row[y])] };
    const { sorted, names, data } = labels ? bars : linesOf(rows, x, y, Number(split.value), isTime ? epochSeconds : Number);
    const onCursor = (at) => patch(pointed, sorted[at] && [h("small", isTime ? sorted[at][x] : cell(sorted[at][x], types[x])), h("b", number(sorted[at][y]))]);
    const { node, show } = chart(drawing, { name: `Chart of ${columns[y]}`, height: 240, series: names.length, isTime, isUtc: true, labels, onCursor });
    splitField.hidden = Boolean(labels) || !splits.length;
    fill(place, node, names.length > 1 && h("ul.legend", names.map((name) => h("li", cell(name)))));
    show(data);
  }

  draw();
  return h("div.result-chart", h("div.filters", field("Chart", up), field("Against", across), splitField, pointed), place);
}
