// A line chart that fits its place and follows the theme. Its words go to a canvas, or through `h`.

import { h } from "../lib/dom.js";
import { number } from "../lib/format.js";
import { colour } from "../lib/theme.js";
import uPlot from "../vendor/uplot/uPlot.esm.js";

const FONT = "system-ui, sans-serif";
const CLOCK_TICKS = [
  [86400, "{D} {MMM}", "\n{YYYY}", null, null, null, null, null, 1],
  [60, "{HH}:{mm}", "\n{D} {MMM} {YYYY}", null, "\n{D} {MMM}", null, null, null, 1],
  [1, "{HH}:{mm}:{ss}", null, null, null, null, null, null, 1],
  [0.001, "{mm}:{ss}.{fff}", null, null, null, null, null, null, 1],
];
const DASHES = [[], [7, 4], [2, 3], [10, 3, 2, 3]];

function shade({ ctx, bbox }, periods, position) {
  for (const { from, until, level } of periods) {
    const left = Math.max(bbox.left, position(from, "x"));
    const right = Math.min(bbox.left + bbox.width, until ? position(until, "x") : Infinity);
    if (right < left) continue;
    ctx.fillStyle = colour(level);
    ctx.globalAlpha = 0.11;
    ctx.fillRect(left, bbox.top, Math.max(2, right - left), bbox.height);
    ctx.globalAlpha = 1;
    ctx.fillRect(left, bbox.top, Math.max(2, right - left), 2 * devicePixelRatio);
  }
}

function rule({ ctx, bbox }, lines, position) {
  const unit = devicePixelRatio;
  Object.assign(ctx, { font: `${11 * unit}px ${FONT}`, textAlign: "left", textBaseline: "top", lineWidth: unit });
  ctx.setLineDash([4 * unit, 4 * unit]);
  for (const { value, level, text } of lines) {
    const y = Math.round(position(value, "y"));
    ctx.strokeStyle = ctx.fillStyle = colour(level);
    ctx.beginPath();
    ctx.moveTo(bbox.left, y);
    ctx.lineTo(bbox.left + bbox.width, y);
    ctx.stroke();
    ctx.fillText(text, bbox.left + 6 * unit, y + 4 * unit);
  }
}

/**
 * `lines` are thresholds, and `periods()` gives the times to shade. `labels` turn the x axis into bars' names.
 * Charts with the same `group` share a cursor, whose place `onCursor` is told.
 */
export function chart(page, { name, height, series = 1, isTime = true, isUtc, labels, lines = [], periods, span, group, onCursor }) {
  const node = h("div.chart", { role: "img", "aria-label": name });
  const axis = { stroke: () => colour("muted"), font: `11px ${FONT}`, ticks: { show: false } };
  const grid = { stroke: () => colour("grid"), width: 1 };
  const limits = lines.map((line) => line.value);
  const marks = (paint) => (plot) => {
    plot.ctx.save();
    paint(plot, (value, scale) => plot.valToPos(value, scale, true));
    plot.ctx.restore();
  };
  const nameAt = (at) => String(labels[at] ?? "").slice(0, 14);
  const across = labels ? { values: (_, ticks) => ticks.map(nameAt), incrs: [1, 2, 5, 10, 20, 50, 100, 200, 500, 1000] } : {};

  function rangeOfValues(_, low, high) {
    const all = [low, high, ...limits, labels && 0].filter((each) => typeof each === "number");
    return all.length ? uPlot.rangeNum(Math.min(...all), Math.max(...all), 0.1, true) : [0, 1];
  }

  function rangeAcross(_, low, high) {
    if (labels) return [-0.6, labels.length - 0.4];
    [low, high] = span?.() ?? [low, high];
    return low === high ? [low - 1, high + 1] : [low, high];
  }

  function drawing(_, at) {
    const stroke = () => colour(`series-${at}`);
    if (labels) return { stroke, fill: stroke, paths: uPlot.paths.bars({ size: [0.6, 60] }), points: { show: false } };
    return { stroke, width: 1.5, dash: DASHES[at], points: { size: 4, fill: stroke } };
  }

  const plot = new uPlot(
    {
      width: 300,
      height,
      padding: [8, 14, 0, 0],
      ...(isUtc && { tzDate: (seconds) => uPlot.tzDate(new Date(seconds * 1000), "Etc/UTC") }),
      legend: { show: false },
      cursor: { y: false, drag: { x: false, y: false }, sync: group && { key: group } },
      scales: { x: { time: isTime, range: rangeAcross }, y: { range: rangeOfValues } },
      axes: [
        { ...axis, grid: { show: false }, space: 84, size: 36, ...(isTime ? { values: CLOCK_TICKS } : across) },
        { ...axis, grid, space: 28, values: (_, ticks) => ticks.map(number), size: (_, texts) => widthOf(texts) },
      ],
      series: [{}, ...Array.from({ length: series }, drawing)],
      hooks: {
        drawAxes: [marks((plot, position) => shade(plot, periods?.() ?? [], position))],
        draw: [marks((plot, position) => rule(plot, lines, position))],
        setCursor: [(plot) => onCursor?.(plot.cursor.idx)],
      },
    },
    Array.from({ length: series + 1 }, () => []),
    node,
  );
  const sizes = new ResizeObserver(() => node.clientWidth && plot.setSize({ width: node.clientWidth, height }));
  sizes.observe(node);
  addEventListener("theme", () => plot.redraw(), { signal: page.signal });
  page.onLeave(() => {
    sizes.disconnect();
    plot.destroy();
  });
  return { node, show: (data) => plot.setData(data) };
}

const widthOf = (texts) => Math.max(44, 14 + 7 * Math.max(0, ...(texts ?? []).map((text) => text.length)));
