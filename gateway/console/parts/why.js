// Why an alarm was raised: its rule, and the values at that moment.

import { get, path, query } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { capital, cell, number, roughly, time, words } from "../lib/format.js";
import { href } from "../lib/page.js";
import { clearedWhen, raisedWhen } from "../lib/rules.js";
import { alarmNamed, pipelineNamed } from "../lib/site.js";
import { badge, card, loader, table } from "./widgets.js";

const INPUTS_SHOWN = 6;
const UNUSUAL_DEVIATIONS = 3;

function departure({ deviations, value, usual }) {
  if (deviations == null) return "";
  if (Math.abs(deviations) < UNUSUAL_DEVIATIONS) return h("span.muted", "As usual");
  return badge("warning", `${roughly(Math.abs(deviations))} deviations ${value < usual ? "below" : "above"}`);
}

function inputTable(inputs) {
  const hasUsual = inputs.some((input) => input.usual != null);
  const titles = ["The model was given", ["Value", "number"], ...(hasUsual ? [["Usual", "number"], "Compared"] : [])];
  const row = (input) => [
    h("td", capital(words(input.name))),
    h("td.number", number(input.value)),
    hasUsual && [h("td.number", number(input.usual)), h("td", departure(input))],
  ];
  return table("The model’s inputs", titles, inputs.slice(0, INPUTS_SHOWN).map((input) => h("tr", row(input))));
}

export function why(alarm, rule) {
  const place = h("div");
  const { columns, pipeline } = alarmNamed(alarm.name);
  const asked = path`alarms/${alarm.name}/why` + query({ seq: alarm._seq, key: alarm.key });
  // A peer's `_seq` is no row of ours.
  const fetchIt = async () => (alarm._peer || rule.silent ? { inputs: [] } : get(asked));
  loader(place, fetchIt, ({ row, inputs }) => {
    const types = pipelineNamed(pipeline).columns;
    const seen = columns.filter((name) => row && name in row).map((name) => `${words(name)} was ${cell(row[name], types[name])}`);
    const known = inputs.filter((input) => input.value != null && (input.usual != null || !columns.includes(input.name)));
    fill(
      place,
      h(
        "div.prose",
        h("p.lead", `Raised at ${time(alarm.raised_at)}`, alarm._peer && ` by ${alarm._peer}`, seen.length > 0 && `, when ${seen.join(" and ")}`, "."),
        h("p", `The rule raises it when ${raisedWhen(rule)}, and clears it when ${clearedWhen(rule)}.`),
        !row && !rule.silent && !alarm._peer && h("p", "The event that raised it is not among the stored rows."),
      ),
      known.length > 0 && inputTable(known),
    );
  })();
  return card(`Why “${alarm.name}” was raised`, h("a", { href: href("rule", { name: alarm.name }) }, "See the rule"), place);
}
