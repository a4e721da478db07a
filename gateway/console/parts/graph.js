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

/** `box(node)` gives what is in a node, and `isFlowing(node)` whether rows leave it. */
export function graph(page, nodes, { box, isFlowing, onChoose }) {
  const arrows = h("svg.arrows", { "aria-hidden": "true" });
  const columns = [];
  for (const node of nodes) {
    node.element = h("button.node", { type: "button", class: node.kind, "aria-pressed": "false", onclick: () => choose(node) });
    (columns[node.depth] ??= []).push(node);
  }
  // Each goes level with what feeds it, so that fewer arrows cross.
  for (const column of columns.filter(Boolean)) {
    const level = (node) => node.fed.reduce((sum, each) => sum + (each.level ?? 0), 0) / (node.fed.length || 1);
    column.sort((a, b) => level(a) - level(b)).forEach((node, at) => (node.level = (at + 0.5) / column.length));
  }
  const area = h("div.graph", arrows, columns.map((column) => h("div.column", column.map((node) => node.element))));

  let chosen;
  function choose(wanted) {
    chosen = wanted;
    for (const node of nodes) node.element.setAttribute("aria-pressed", node === chosen);
    onChoose(chosen);
    drawArrows();
  }

  function arrow(from, to) {
    const [origin, a, b] = [area, from.element, to.element].map((each) => each.getBoundingClientRect());
    const isDown = getComputedStyle(area).flexDirection === "column";
    // One that goes back, from a table to a pipeline that also writes it, runs beside the one that goes forth.
    const way = to.depth > from.depth ? 1 : -1;
    const aside = way > 0 ? 0 : 14;
    const edge = (box, side, gap) => {
      const [x, y] = [box.left + box.width / 2, box.top + box.height / 2];
      return isDown ? [x + aside, y + side * (box.height / 2 + gap)] : [x + side * (box.width / 2 + gap), y + aside];
    };
    const [[x1, y1], [x2, y2]] = [edge(a, way, 0), edge(b, -way, 2)];
    const at = (x, y) => `${Math.round(x - origin.left)} ${Math.round(y - origin.top)}`;
    const [x, y] = [(x1 + x2) / 2, (y1 + y2) / 2];
    const bend = isDown ? `${at(x1, y)} ${at(x2, y)}` : `${at(x, y1)} ${at(x, y2)}`;
    const head = isDown ? [-4, -6, 4, 6, 4, -6] : [-6, -4, 6, 4, -6, 4];
    const d = `M${at(x1, y1)}C${bend} ${at(x2, y2)}m${head.map((step) => step * way).join(" ")}`;
    const kinds = [state.status && isFlowing(from) && "flowing", [from, to].includes(chosen) && "chosen"];
    return h("path", { d, class: kinds.filter(Boolean).join(" ") });
  }

  const drawArrows = () => patch(arrows, nodes.map((node) => node.fed.map((from) => arrow(from, node))));
  const sizes = new ResizeObserver(drawArrows);
  sizes.observe(area);
  page.onLeave(() => sizes.disconnect());
  page.draw(["status"], () => {
    for (const node of nodes) patch(node.element, box(node));
    drawArrows();
  });
  return { node: area, choose };
}
