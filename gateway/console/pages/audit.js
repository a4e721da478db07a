import { get, refusal } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { capital, time } from "../lib/format.js";
import { badge, empty, heading, loader } from "../parts/widgets.js";

const MOST_SHOWN = 200;
const LEVELS = { done: "ok", failed: "warning", refused: "critical" };

function row({ time: when, name, role, address, action, target, details, outcome, error }) {
  const who = name ? `${name} (${role})` : address ? "not signed in" : "the gateway";
  const more = Object.entries(details).map(([key, value]) => `${key}: ${JSON.stringify(value)}`);
  return h(
    "li.entry",
    badge(LEVELS[outcome], capital(outcome)),
    h(
      "div.what",
      h("span", h("strong", capital(action)), target && ` · ${target}`),
      h("small", [time(when), who, address].filter(Boolean).join(" · ")),
    ),
    h("small", error ?? more.join(", ")),
  );
}

export function audit(page) {
  const [about, place] = ["Who changed what, newest first.", h("div.card")];
  if (refusal("admin")) {
    fill(place, empty("Only an admin can read this", refusal("admin")));
    return fill(page.root, heading("Audit trail", about), place);
  }
  const load = loader(place, () => get(`audit?limit=${MOST_SHOWN}`), (entries) => {
    const more = entries.length === MOST_SHOWN && h("p.foot", "For more: ", h("code", "gateway audit --limit N"));
    fill(place, entries.length ? h("ul.rows", entries.map(row)) : empty("Nothing has been changed"), more);
  });
  load();
  page.onResume(load);
  fill(page.root, heading("Audit trail", about, h("button", { type: "button", onclick: load }, "Refresh")), place);
}
