// The site as boxes and arrows, from left to right.

import { h, patch } from "../lib/dom.js";
import { state } from "../lib/state.js";

/** Each node has a `kind`, a `name`, the nodes that it is `fed` by, and a `depth`. */
export function nodesOf(site) {
  const nodes = new Map();
  const add = (kind, name, from) => nodes.set(`${kind === "drain" || kind === "source" ? `${kind} ` : ""}${name}`, { kind, name, from });
  const pipelines = Object.entries(site.pipelines);
  for (const name of Object.keys(site.sources)) add("source", name, []);
  for (const [name, { source }] of Object.entries(site.streams)) add("stream", name, [`source ${source}`]);
  for (const [name, { from }] of pipelines) add("pipeline", name, from);
  for (const name of Object.keys(site.tables)) {
    add("table", name, pipelines.filter(([, { writes }]) => writes.includes(name)).map(([writer]) => writer));
  }
  for (const [name, { from }] of Object.entries(site.drains)) add("drain", name, from);
  for (const node of nodes.values()) node.fed = node.from.map((id) => nodes.get(id.replace(/^_changes_|^changes\(|\)$/g, ""))).filter(Boolean);

  function depthOf(node) {
    if (node.depth === undefined) {
      node.depth = -1; // a table may feed the pipeline that writes it
      node.depth = Math.max(-1, ...node.fed.map(depthOf)) + 1;
    }
    return node.depth;
  }
  nodes.forEach(depthOf);
  return [...nodes.values()];
}

/** Each arrow's stops: its two ends, and a lane in each column between them, so that it passes behind no box. */
function routesOf(nodes) {
  return nodes.flatMap((to) =>
    to.fed.map((from) => {
      const [stops, way] = [[from], to.depth > from.depth ? 1 : -1];
      for (let depth = from.depth + way; (to.depth - depth) * way > 0; depth += way) {
        stops.push({ depth, fed: [stops.at(-1)], element: h("div.lane") });
      }
      return { from, to, way, stops: [...stops, to] };
    }),
  );
}

/** Each goes level with what feeds it, so that fewer arrows cross. */
function columnsOf(stops) {
  const columns = [];
  for (const stop of stops) (columns[stop.depth] ??= []).push(stop);
  const level = (stop) => stop.fed.reduce((sum, each) => sum + (each.level ?? 0), 0) / (stop.fed.length || 1);
  for (const column of columns.filter(Boolean)) {
    column.sort((a, b) => level(a) - level(b)).forEach((stop, at) => (stop.level = (at + 0.5) / column.length));
  }
  return columns.filter(Boolean);
}

/** The SVG path of an arrow. One that goes back, from a table to its own writer, runs beside the one that goes forth. */
function trace({ stops, way }, area) {
  const [origin, isDown] = [area.getBoundingClientRect(), getComputedStyle(area).flexDirection === "column"];
  const point = (along, across) => (isDown ? `${across} ${along}` : `${along} ${across}`);
  const [first, ...rest] = stops.map(({ element }) => {
    const box = element.getBoundingClientRect();
    const [x, y] = [box.left + box.width / 2 - origin.left, box.top + box.height / 2 - origin.top];
    const [along, across, reach] = (isDown ? [y, x, box.height / 2] : [x, y, box.width / 2]).map(Math.round);
    return { entry: along - way * (reach + 2), exit: along + way * reach, across: across + (way > 0 ? 0 : 10) };
  });
  const bends = rest.map((stop, at) => {
    const before = rest[at - 1] ?? first;
    const middle = (before.exit + stop.entry) / 2;
    const curve = `C${point(middle, before.across)} ${point(middle, stop.across)} ${point(stop.entry, stop.across)}`;
    return at < rest.length - 1 ? `${curve}L${point(stop.exit, stop.across)}` : curve;
  });
  return `M${point(first.exit, first.across)}${bends.join("")}m${point(-6 * way, -4)} ${point(6 * way, 4)} ${point(-6 * way, 4)}`;
}

/** `box(node)` gives what is in a node, and `isFlowing(node)` whether rows leave it. */
export function graph(page, nodes, { box, isFlowing, onChoose }) {
  for (const node of nodes) {
    node.element = h("button.node", { type: "button", class: node.kind, "aria-pressed": "false", onclick: () => choose(node) });
  }
  const routes = routesOf(nodes);
  const columns = columnsOf(new Set([...nodes, ...routes.flatMap((route) => route.stops)]));
  const arrows = h("svg.arrows", { "aria-hidden": "true" });
  const area = h("div.graph", arrows, columns.map((column) => h("div.column", column.map((stop) => stop.element))));
  let chosen;

  function choose(wanted) {
    chosen = wanted;
    for (const node of nodes) node.element.setAttribute("aria-pressed", node === chosen);
    onChoose(chosen);
    drawArrows();
  }

  function arrow(route) {
    const kinds = [state.status && isFlowing(route.from) && "flowing", route.stops.includes(chosen) && "chosen"];
    return h("path", { d: trace(route, area), class: kinds.filter(Boolean).join(" ") });
  }

  const drawArrows = () => patch(arrows, routes.map(arrow));
  const sizes = new ResizeObserver(drawArrows);
  sizes.observe(area);
  page.onLeave(() => sizes.disconnect());
  page.draw(["status"], () => {
    for (const node of nodes) patch(node.element, box(node));
    drawArrows();
  });
  return { node: area, choose };
}
