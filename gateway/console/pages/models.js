import { get, path, post } from "../lib/api.js";
import { fill, h, patch } from "../lib/dom.js";
import { capital, count, duration, number, percent, time, words } from "../lib/format.js";
import { state } from "../lib/state.js";
import { action } from "../parts/actions.js";
import { badge, card, empty, heading, loader, notice, table } from "../parts/widgets.js";

const HISTORY_SHOWN = 8;
const DRIFTS_SHOWN = 8;

function standing({ live, candidate, trial, share, previous }) {
  if (!live && !candidate) return "No version has been live yet.";
  const first = live ? `Version ${live} decides` : "No version decides";
  if (trial === "probation") return `${first}, on probation beside version ${previous}.`;
  if (trial === "canary") return `${first}, but for ${percent(share)} of events, which version ${candidate} does.`;
  return trial ? `${first}. Version ${candidate} scores in its shadow, and decides nothing.` : `${first}.`;
}

function buttons({ name, live, candidate, previous }, reload) {
  const change = (verb, outcome) => async () => {
    const model = await post(path`models/${name}/${verb}`);
    await reload();
    return `${outcome} Version ${model.live} of ${name} decides.`;
  };
  const undoing = candidate ? `Version ${candidate} is dropped, and version ${live} goes on deciding.` : `Version ${previous} decides again, in place of version ${live}.`;
  return [
    action("Roll back", {
      label: `Roll back ${name}`,
      unless: !candidate && !previous && "There is no earlier version to go back to.",
      confirm: { title: `Roll back ${name}?`, text: undoing, verb: "Roll back" },
      run: change("rollback", "Rolled back."),
    }),
    action("Promote", {
      kind: "primary",
      label: `Promote ${name}`,
      unless: !candidate && "No version is in shadow or canary.",
      confirm: { title: `Promote version ${candidate} of ${name}?`, text: "It decides every event from now on.", verb: "Promote" },
      run: change("promote", "Promoted."),
    }),
  ];
}

function comparison(trial) {
  if (!trial.rows) return h("div.prose", h("p", `No events have come in ${duration(trial.seconds)}, so there is nothing to compare yet.`));
  const row = (title, key, show) => h("tr", h("td", title), ["old", "new"].map((side) => h("td.number", show(trial[`${side}_${key}`]))));
  const rows = [row("Mean score", "mean", number), row("Events that alarm", "alarm_rate", percent), row("Time per event, µs", "microseconds", number)];
  return [
    table("Comparison", ["On the same events", [`Old: ${trial.old ?? "none"}`, "number"], [`New: ${trial.new}`, "number"]], rows),
    h(
      "div.prose",
      h(
        "p",
        `Over ${count(trial.rows, "event")} in ${duration(trial.seconds)}, with ${count(trial.errors, "error")}. `,
        trial.mean_difference != null && `The scores differ by ${number(trial.mean_difference)} on average. `,
        trial.disagreement != null && `They disagree about the alarm on ${percent(trial.disagreement)} of events.`,
      ),
      trial.fault && notice("warning", `Live, it would be taken back: ${trial.fault}`),
    ),
  ];
}

function drift({ drift: indexes, drifted }) {
  const worst = Object.entries(indexes ?? {}).sort((a, b) => b[1] - a[1]).slice(0, DRIFTS_SHOWN);
  const row = ([name, index]) =>
    h("tr", h("td", capital(words(name))), h("td.number", index.toFixed(2)), h("td", drifted.includes(name) ? badge("warning", "Drifted") : badge("ok", "Steady")));
  return worst.length > 0 && table("Drift", ["Drift since training", ["Index", "number"], "State"], worst.map(row));
}

function history(happenings) {
  const row = (each) => h("tr", h("td.value", time(each.time)), h("td.value", each.version), h("td", capital(each.what), each.why && h("span.muted", `: ${each.why}`)));
  return happenings.length > 0 && table("History", ["When", "Version", "What happened"], happenings.slice(-HISTORY_SHOWN).reverse().map(row));
}

function modelCard(model, reload) {
  const notes = [["Last refusal", model.last_refusal], ["Retraining", model.retraining], ["Fetching", model.fetching]];
  return card(
    [model.name, model.trial ? badge("info", capital(model.trial)) : model.live && badge("ok", "Live")],
    buttons(model, reload),
    h(
      "div.prose",
      h("p.lead", standing(model)),
      !model.trial && h("p", "To try a new version beside it: ", h("code", `gateway model push ${model.name}.bundle --stage shadow`)),
      model.trouble && notice("warning", capital(model.trouble)),
      notes.map(([title, note]) => note && h("p", `${title}: ${note}`)),
    ),
    model.comparison && comparison(model.comparison),
    drift(model),
    history(model.history),
  );
}

export function models(page) {
  const place = h("div.stack.ages");
  let [fetched, stages] = [];
  // The status has the figures as they change, but not the history.
  const redraw = page.draw(["status"], () => {
    const live = state.status?.models ?? {};
    const stageOf = (model) => JSON.stringify([model?.live, model?.candidate, model?.trial, model?.share]);
    const now = Object.values(live).map(stageOf).join();
    if (fetched && stages !== now) queueMicrotask(() => load());
    stages = now;
    if (!fetched) return;
    const current = fetched.map((model) => (stageOf(model) === stageOf(live[model.name]) ? { ...model, ...live[model.name] } : model));
    const none = h("div.card", empty("This site has no model", "Add ", h("code", "[models.NAME]"), " to gateway.toml to score events."));
    patch(place, current.length ? current.map((model) => modelCard(model, load)) : none);
  });
  const load = loader(place, () => get("models"), (found) => {
    fetched = found;
    redraw.now();
  });
  load();
  page.onResume(load);
  fill(page.root, heading("Models", "Which version decides, and how a new one compares."), place);
}
