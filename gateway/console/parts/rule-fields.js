// The controls of the rule form. Each has a `node`, and a `read()` that gives its part of the rule.

import { fill, h } from "../lib/dom.js";
import { isNumeric, words } from "../lib/format.js";
import { COMPARISONS, comparisonsFor, isWait, takesValue } from "../lib/rules.js";
import { select } from "./widgets.js";

const UNITS = { ms: ["milliseconds", 1], s: ["seconds", 1e3], m: ["minutes", 6e4], h: ["hours", 36e5], d: ["days", 864e5] };

function valueControl(type, value) {
  const named = { "aria-label": "Value", required: true };
  if (type === "bool") return select([["true", "yes"], ["false", "no"]], String(Boolean(value ?? true)), named);
  if (isNumeric(type)) return h("input", { ...named, type: "number", step: "any", value });
  return h("input", { ...named, value, placeholder: type === "time" ? "2025-01-31 08:00" : null });
}

function condition(columns, start, onRemove) {
  const names = Object.keys(columns).map((name) => [name, words(name)]);
  const column = select(names, start.column, { "aria-label": "Column", onchange: () => fit({ op: op.value }) });
  const rest = h("span.contents");
  let op, value, type;
  function fit(wanted) {
    const kept = isNumeric(type) && isNumeric(columns[column.value]) ? value.value : wanted.value;
    type = columns[column.value];
    const onchange = () => (value.hidden = value.disabled = !takesValue(op.value));
    op = select(comparisonsFor(type).map((each) => [each, COMPARISONS[each]]), wanted.op, { "aria-label": "Comparison", onchange });
    value = valueControl(type, kept);
    fill(rest, op, value);
    onchange();
  }
  function typed(text) {
    if (type === "bool") return text === "true";
    const isNumber = isNumeric(type) || (type === "any" && op.value !== "contains" && !Number.isNaN(Number(text)));
    return isNumber ? Number(text) : text;
  }
  fit(start);
  const remove = h("button.plain", { type: "button", onclick: onRemove, "aria-label": "Remove this condition" }, "Remove");
  return {
    node: h("div.condition", column, rest, remove),
    read: () => ({ column: column.value, op: op.value, ...(takesValue(op.value) && { value: typed(value.value) }) }),
  };
}

export function conditions(name, columns, start, onChange) {
  const rows = new Set();
  const list = h("div.conditions");
  const choices = [["all", "all of these are true"], ["any", "any of these is true"]];
  const match = select(choices, start.match, { "aria-label": "How the conditions combine" });
  function changed() {
    match.hidden = rows.size < 2;
    onChange();
  }
  function add(wanted) {
    const row = condition(columns, wanted, () => {
      rows.delete(row);
      row.node.remove();
      more.focus();
      changed();
    });
    rows.add(row);
    list.append(row.node);
    return row.node;
  }
  function addAnother() {
    add({ column: start.conditions[0].column }).firstChild.focus();
    changed();
  }
  const more = h("button.plain", { type: "button", onclick: addAnother }, "+ Add a condition");
  start.conditions.forEach(add);
  match.hidden = rows.size < 2;
  return {
    node: h("fieldset.bare", { "aria-label": name }, match, list, more),
    read: () => ({ conditions: [...rows].map((row) => row.read()), match: match.value }),
  };
}

/** A length of time, such as "1h30m", in the largest unit that fits. */
export function span(name, start, least) {
  const parts = [...(isWait(start) ? start : "").matchAll(/([\d.]+)\s*(ms|s|m|h|d)/g)];
  const total = parts.reduce((sum, [, amount, unit]) => sum + amount * UNITS[unit][1], 0);
  const fitting = total ? (Object.keys(UNITS).findLast((unit) => total % UNITS[unit][1] === 0) ?? "ms") : "s";
  const amount = h("input", { type: "number", min: least, step: "any", required: true, value: total / UNITS[fitting][1], "aria-label": name });
  const unit = select(Object.entries(UNITS).map(([id, [text]]) => [id, text]), fitting, { "aria-label": `${name}: unit` });
  return { node: h("div.condition", h("span", name), amount, unit), read: () => `${Number(amount.value)}${unit.value}` };
}

/** Radio buttons, each with the controls that it brings. Those of the others are left out of the form. */
export function choice(name, options, chosen) {
  const radios = options.map(([value]) => h("input", { type: "radio", name, value, checked: value === chosen, onchange: fit }));
  const panes = options.map(([, , ...content]) => h("fieldset.bare", content));
  function fit() {
    panes.forEach((pane, at) => (pane.hidden = pane.disabled = !radios[at].checked || !pane.children.length));
  }
  fit();
  return {
    node: [h("div.radios", options.map(([, text], at) => h("label", radios[at], text))), panes],
    read: () => radios.find((radio) => radio.checked).value,
  };
}
