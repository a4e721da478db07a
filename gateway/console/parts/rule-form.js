// The form for one rule.

import { fill, h } from "../lib/dom.js";
import { capital, isOwn, words } from "../lib/format.js";
import { measures, pipelineNamed } from "../lib/site.js";
import { state } from "../lib/state.js";
import { choice, conditions, span } from "./rule-fields.js";
import { field, select } from "./widgets.js";

const OPPOSITES = { ">": "<", ">=": "<", "<": ">", "<=": ">", "=": "!=", "!=": "=", missing: "present" };
const step = (title, ...content) => h("fieldset.step", h("legend", title), content);

function keyChoice(pipeline, columns, chosen) {
  const single = Object.keys(columns).filter((name) => ["text", "int"].includes(columns[name])).map((name) => [name]);
  const usual = pipeline.key.every((name) => name in columns) ? pipeline.key : [];
  const keys = new Map([chosen ?? usual, usual, ...single, []].map((key) => [JSON.stringify(key), key]));
  const text = (key) => (key.length ? `each ${key.map(words).join(" and ")}` : "all events together");
  return select([...keys].map(([id, key]) => [id, text(key)]));
}

/** All that depends on the pipeline. */
function details(name, rule, onChange) {
  const pipeline = pipelineNamed(name);
  const used = [...(rule.conditions ?? []), ...(rule.clear?.conditions ?? [])].map((each) => each.column);
  const columns = Object.fromEntries(Object.entries(pipeline.rule_columns).filter(([each]) => !isOwn(each) || used.includes(each)));
  const key = keyChoice(pipeline, columns, rule.key);
  const start = rule.conditions?.length ? rule : { conditions: [{ column: measures(pipeline)[0] }] };
  const raising = conditions("Conditions that raise it", columns, start, onChange);
  const opposite = { conditions: [{ column: start.conditions[0].column, op: OPPOSITES[start.conditions[0].op] ?? "<" }] };
  const clearing = conditions("Conditions that clear it", columns, rule.clear?.conditions ? rule.clear : opposite, onChange);
  const clearChoices = [["same", "that is no longer so"], ["other", "other conditions are met", clearing.node]];
  const clear = choice("clear", clearChoices, rule.clear?.conditions ? "other" : "same");
  const [hold, sqlHold] = [0, 1].map(() => span("For at least", rule.hold, 0));
  const silent = span("For", rule.silent ?? "5m", 0.001);
  const isSql = Boolean(rule.when) && !rule.conditions?.length;
  const when = h("input.code", { required: true, value: rule.when, spellcheck: "false" });
  const clearSql = h("input.code", { value: typeof rule.clear === "string" ? rule.clear : null, spellcheck: "false" });
  const kinds = [
    ["values", "a value meets a condition", raising.node, hold.node, step("Clear it when", clear.node)],
    ["silence", "nothing is heard", silent.node],
    ["sql", "an SQL condition holds", field("Condition", when), sqlHold.node, field("Clear it when (optional)", clearSql)],
  ];
  const kind = choice("kind", kinds, rule.silent ? "silence" : isSql ? "sql" : "values");
  const readers = {
    values: () => ({ ...raising.read(), hold: hold.read(), clear: clear.read() === "other" ? clearing.read() : undefined }),
    silence: () => ({ silent: silent.read() }),
    sql: () => ({ when: when.value, hold: sqlHold.read(), clear: clearSql.value.trim() || undefined }),
  };
  return {
    key: field("One alarm for", key),
    node: step("Raise the alarm when", kind.node),
    read: () => ({ pipeline: name, key: JSON.parse(key.value), ...readers[kind.read()]() }),
  };
}

export function ruleForm(rule, usualPipeline, onChange) {
  const name = h("input", { required: true, value: rule.name, readonly: Boolean(rule.name), placeholder: "too_hot", autocapitalize: "off" });
  const severity = select(["info", "warning", "critical"].map((each) => [each, capital(each)]), rule.severity ?? "warning");
  // The gateway does not move a rule that is in effect to another pipeline.
  const disabled = Boolean(rule.name) && !rule.problem;
  const pipeline = select(Object.keys(state.site.pipelines), rule.pipeline ?? usualPipeline, { onchange: fit, disabled });
  const [keyPlace, place] = [h("div.contents"), h("div")];
  let chosen;
  function fit() {
    chosen = details(pipeline.value, pipeline.value === rule.pipeline ? rule : {}, onChange);
    fill(keyPlace, chosen.key);
    fill(place, chosen.node);
  }
  fit();
  const basics = h("div.pairs", field("Name", name), field("Severity", severity), field("Watch", pipeline), keyPlace);
  return { node: [basics, place], name, read: () => ({ ...chosen.read(), severity: severity.value }) };
}
