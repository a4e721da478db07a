// The small things that every page is made of.

import { fill, h } from "../lib/dom.js";
import { capital, cell, isNumeric } from "../lib/format.js";

// Each level has a shape of its own, so colour is never the only sign.
const SHAPES = {
  ok: "M8 1.5a6.5 6.5 0 1 0 0 13 6.5 6.5 0 0 0 0-13M5.2 8.2l2 2 3.6-4.2",
  info: "M8 1.5a6.5 6.5 0 1 0 0 13 6.5 6.5 0 0 0 0-13M8 7.5v3.5M8 5v.1",
  warning: "M8 2 14.7 13.7H1.3zM8 6.5v3M8 11.6v.1",
  critical: "M5.3 1.5h5.4l3.8 3.8v5.4l-3.8 3.8H5.3l-3.8-3.8V5.3zM8 4.8v3.8M8 11.1v.1",
  idle: "M8 1.5a6.5 6.5 0 1 0 0 13 6.5 6.5 0 0 0 0-13M5.5 8h5",
};

export const shape = (d) => h("svg.icon", { viewBox: "0 0 16 16", "aria-hidden": "true" }, h("path", { d }));
export const icon = (level) => shape(SHAPES[level] ?? SHAPES.info);
export const badge = (level, text = capital(level)) => h("span.badge", { class: level }, icon(level), h("span", text));
export const notice = (level, ...content) => h("div.notice", { class: level }, icon(level), h("div", content));
export const empty = (title, ...hint) => h("div.empty", h("strong", title), hint.length > 0 && h("p", hint));
export const loading = () => h("p.empty.loading", "Loading…");
export const unseen = (text) => h("span.unseen", text);
export const field = (text, control) => h("label.field", h("span", text), control);
export const facts = (pairs) => h("dl.facts", pairs.filter(Boolean).map(([k, v]) => h("div", h("dt", k), h("dd", v))));

/** The gateway's messages put names in backticks. */
export const withCode = (text) => text.split(/`([^`\n]+)`/).map((part, at) => (at % 2 ? h("code", part) : part));

export function failed(error, again) {
  const retry = again && h("button", { type: "button", onclick: again }, "Try again");
  return h("div.failed", { role: "alert" }, notice("critical", withCode(capital(error.message ?? error))), retry);
}

export function heading(title, about, ...tools) {
  return h("header.heading", h("div", h("h1", title), about && h("p", about)), h("div.tools", tools));
}

export function card(title, tools, ...content) {
  return h("section.card", h("header", h("h2", title), tools && h("div.tools", tools)), content);
}

/** `options` are values, or pairs of a value and its text. */
export function select(options, chosen, attributes = {}) {
  const pairs = options.map((each) => (Array.isArray(each) ? each : [each, each]));
  return h("select", attributes, pairs.map(([value, text]) => h("option", { value, selected: value === chosen }, text)));
}

/** A title may be a pair of its text and its class. It scrolls by itself where it is too wide. */
export function table(name, titles, body) {
  const pairs = titles.map((each) => [each].flat());
  const head = h("thead", h("tr", pairs.map(([text, kind]) => h("th", { scope: "col", class: kind }, text))));
  const rows = body instanceof Node ? body : h("tbody", body);
  return h("div.scrolls", { tabindex: 0, role: "group", "aria-label": name }, h("table", head, rows));
}

const alignment = (type) => (isNumeric(type) ? "number" : "value");
export const valueTitles = (columns, types) => columns.map((name, at) => [name, alignment(types[at])]);

export function valueRow(values, types, show = cell) {
  return h("tr", values.map((value, at) => h("td", { class: alignment(types[at]) }, show(value, types[at]))));
}

/** Gives a function that fetches and shows, or shows why it could not. Only the latest call counts. */
export function loader(place, fetchIt, show) {
  let calls = 0;
  fill(place, loading());
  return async function load() {
    const call = ++calls;
    try {
      const found = await fetchIt();
      if (call === calls) show(found);
    } catch (error) {
      if (call === calls) fill(place, failed(error, load));
    }
  };
}
