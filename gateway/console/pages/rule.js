import { ask, get, path, post } from "../lib/api.js";
import { fill, h, setText } from "../lib/dom.js";
import { count, time, words } from "../lib/format.js";
import { href } from "../lib/page.js";
import { clearedWhen, raisedWhen } from "../lib/rules.js";
import { fleets, pipelineNamed } from "../lib/site.js";
import { state } from "../lib/state.js";
import { action } from "../parts/actions.js";
import { ruleForm } from "../parts/rule-form.js";
import { card, empty, failed, heading, loading, notice, table } from "../parts/widgets.js";

const PREVIEWS_LISTED = 12;
const COMMANDS = "This alarm sends a command when it is raised or cleared, which may start or stop a machine.";

function previewed(found, rule) {
  if (!found.rows) return empty("Nothing to try it on", "This pipeline has no stored events yet.");
  const noun = rule.key.map(words).join(" and ");
  const spread = found.count > 0 && noun && `, for ${count(found.keys, noun, `${noun}s`)}`;
  const latest = found.alarms.toSorted((a, b) => Date.parse(b.raised_at) - Date.parse(a.raised_at)).slice(0, PREVIEWS_LISTED);
  const row = (alarm) =>
    h("tr", h("td.name", alarm.key ?? "all"), h("td", time(alarm.raised_at)), h("td", alarm.cleared_at ? time(alarm.cleared_at) : "Still open"));
  return [
    h(
      "div.prose",
      h("p.lead", `It would have raised ${found.count ? count(found.count, "alarm") : "no alarm"}`, spread, "."),
      h("p", `Tried on ${found.complete ? "" : "the latest "}${count(found.rows, "event")}, from ${time(found.from)} to ${time(found.until)}.`),
    ),
    latest.length > 0 && table("Alarms that it would have raised", ["For", "Raised", "Cleared"], latest.map(row)),
    found.count > latest.length && h("p.foot", `The latest ${latest.length}.`),
  ];
}

function removal(rule) {
  const [verb, text] = rule.overrides_file
    ? ["Undo changes", "The rule goes back to what gateway.toml says."]
    : ["Remove", "It raises no more alarms, and those that are open are cleared."];
  return action(verb, {
    kind: "danger",
    unless: rule.origin === "file" && "This rule is in gateway.toml, and can only be removed there.",
    confirm: { title: `${verb}: ${rule.name}?`, text, verb },
    async run() {
      await ask("DELETE", path`rules/${rule.name}`);
      location.assign(href("rules"));
      return rule.overrides_file ? `Rule ${rule.name} is as in gateway.toml again.` : `Removed rule ${rule.name}.`;
    },
  });
}

export async function rule(page) {
  const rules = await get("rules");
  const existing = rules.find((each) => each.name === page.params.get("name"));
  const about = [h("a", { href: href("rules") }, "Alarm rules"), ` / ${existing ? "change" : "new"}`];
  const title = heading(existing?.name ?? "New rule", about);
  if (page.params.has("name") && !existing) return fill(page.root, heading("Not found", about[0]), h("div.card", empty("There is no such rule")));
  if (!Object.keys(state.site.pipelines).length) {
    return fill(page.root, title, h("div.card", empty("Nothing to watch yet", "A rule watches a pipeline. Add one to gateway.toml.")));
  }
  const [summary, result, problem] = [h("p.summary"), h("div", { "aria-live": "polite" }), h("div")];
  let edits = 0;

  function changed() {
    edits += 1;
    const isWhole = [...node.elements].every((each) => each === form.name || each.matches("fieldset, :not(:invalid)"));
    setText(summary, isWhole ? `Raised when ${raisedWhen(form.read())}. Cleared when ${clearedWhen(form.read())}.` : "Fill in every value.");
    fill(problem);
    if (!result.querySelector(".untried")) {
      fill(result, h("div.untried", empty("Not tried yet", "Preview shows what it would have raised on the stored events, and changes nothing.")));
    }
  }

  async function preview() {
    const wrong = [...node.querySelectorAll(":is(input, select):invalid")].find((each) => each !== form.name);
    if (wrong) return void wrong.reportValidity();
    const [tried, edit] = [form.read(), edits];
    fill(result, loading());
    const shown = await post("rules/preview", tried).then((found) => previewed(found, tried), failed);
    if (edit !== edits) return;
    fill(result, shown);
    result.scrollIntoView({ block: "nearest" });
  }

  async function apply() {
    if (!node.reportValidity()) return;
    const name = form.name.value.trim().replaceAll(/\s+/g, "_");
    if (!existing && rules.some((each) => each.name === name)) return fill(problem, failed(`There is a rule named ${name} already.`));
    try {
      await ask("PUT", path`rules/${name}`, form.read());
    } catch (error) {
      return fill(problem, failed(error));
    }
    location.assign(href("rules"));
    return `Rule ${name} is in effect.`;
  }

  const form = ruleForm(existing ?? {}, fleets().find(pipelineNamed), changed);
  const confirm = existing?.sends_commands && { title: `Change ${existing.name}?`, text: COMMANDS, verb: "Apply" };
  const buttons = [
    action("Preview", { role: "read", run: preview }),
    action("Apply", { kind: "primary", confirm, run: apply }),
  ];
  const onkeydown = ({ key, target }) => void (key === "Enter" && target.matches("input") && buttons[0].click());
  const node = h(
    "form.card.form",
    { onkeydown, oninput: changed, onchange: ({ target }) => target.matches("select, [type=radio]") && changed(), onsubmit: (event) => event.preventDefault() },
    existing?.problem && notice("warning", `It is not in effect: ${existing.problem}`),
    existing?.sends_commands && notice("warning", COMMANDS),
    form.node,
    summary,
    problem,
    h("div.tools", buttons, existing && removal(existing)),
  );
  changed();
  fill(page.root, title, h("div.halves.uneven", node, card("Preview", null, result)));
}
