// Alarm rules in plain words.

import { isNumeric, words } from "./format.js";

export const COMPARISONS = {
  ">": "is above",
  ">=": "is at least",
  "<": "is below",
  "<=": "is at most",
  "=": "is",
  "!=": "is not",
  contains: "contains",
  missing: "is missing",
  present: "has a value",
};

export const takesValue = (op) => op !== "missing" && op !== "present";
export const isWait = (span) => /[1-9]/.test(span ?? "");

export function comparisonsFor(type) {
  if (isNumeric(type) || type === "time") return [">", ">=", "<", "<=", "=", "!=", "missing", "present"];
  if (type === "bool") return ["=", "missing", "present"];
  if (type === "text") return ["=", "!=", "contains", "missing", "present"];
  return type === "floats" ? ["missing", "present"] : Object.keys(COMPARISONS);
}

function shown(value) {
  if (typeof value === "boolean") return value ? "yes" : "no";
  return typeof value === "string" ? `“${value}”` : value;
}

function inWords({ conditions, match }) {
  return conditions
    .map(({ column, op, value }) => `${words(column)} ${COMPARISONS[op]}${takesValue(op) ? ` ${shown(value)}` : ""}`)
    .join(match === "any" ? " or " : " and ");
}

/** What follows "when". */
export function raisedWhen(rule) {
  if (rule.silent) return `nothing is heard for ${rule.silent}`;
  return (rule.conditions?.length ? inWords(rule) : rule.when) + (isWait(rule.hold) ? ` for ${rule.hold}` : "");
}

export function clearedWhen(rule) {
  if (rule.silent) return "it is heard again";
  return rule.clear?.conditions ? inWords(rule.clear) : (rule.clear ?? "that is no longer so");
}

/** The lines to draw on a column's chart. */
export function thresholds(rules, column) {
  const linesOf = (part, describe) =>
    (part?.conditions ?? []).filter((each) => each.column === column && typeof each.value === "number").map(describe);
  return rules.flatMap((rule) => [
    ...linesOf(rule, ({ op, value }) => ({ value, level: rule.severity, text: `${rule.name} ${op} ${value}` })),
    ...linesOf(rule.clear, ({ op, value }) => ({ value, level: "muted", text: `clears ${op} ${value}` })),
  ]);
}
