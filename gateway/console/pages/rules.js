import { get, refusal } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { words } from "../lib/format.js";
import { href } from "../lib/page.js";
import { clearedWhen, raisedWhen } from "../lib/rules.js";
import { badge, empty, heading, loader, notice } from "../parts/widgets.js";

function origin(rule) {
  if (rule.origin === "file") return "From gateway.toml";
  return rule.overrides_file ? "Changed in the console" : "Made in the console";
}

function row(rule) {
  const each = rule.key.length ? `, for each ${rule.key.map(words).join(" and ")}` : "";
  const verb = refusal("operate") ? "View" : "Change";
  return h(
    "li.alarm",
    rule.problem ? badge("idle", "Set aside") : badge(rule.severity),
    h(
      "div.what",
      h("span", h("strong", rule.name), ` · when ${raisedWhen(rule)}`),
      h("small", `Watches ${rule.pipeline}${each}. Clears when ${clearedWhen(rule)}. ${origin(rule)}.`),
      rule.problem && notice("warning", `It is not in effect: ${rule.problem}`),
    ),
    h("a.button", { href: href("rule", { name: rule.name }), "aria-label": `${verb} ${rule.name}` }, verb),
  );
}

export function rules(page) {
  const place = h("div.card");
  const load = loader(place, () => get("rules"), (found) => {
    const none = empty("No rules yet", "A rule raises an alarm when a value crosses a limit, or a machine goes quiet.");
    fill(place, found.length ? h("ul.rows", found.map(row)) : none);
  });
  load();
  page.onResume(load);
  const add = h("a.button.primary", { href: href("rule") }, "New rule");
  fill(page.root, heading("Alarm rules", "What raises an alarm, and what clears it.", add), place);
}
