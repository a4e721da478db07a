import { get } from "../lib/api.js";
import { fill, h, patch } from "../lib/dom.js";
import { capital, epochSeconds, words } from "../lib/format.js";
import { href } from "../lib/page.js";
import { alarmNamed, keyOfAlarm, label, logNamed, machineHref, machineId } from "../lib/site.js";
import { state } from "../lib/state.js";
import { steady } from "../lib/steady.js";
import { alarmRow, byUrgency, openAlarms, pastAlarms } from "../parts/alarms.js";
import { readings } from "../parts/readings.js";
import { why } from "../parts/why.js";
import { badge, card, empty, heading, loader, notice } from "../parts/widgets.js";

const ALARMS_SHADED = 100;
const ALARMS_LISTED = 5;
const MS_BETWEEN_LOOKS = 1000;
// A key of several columns is a JSON list, whose numbers an address has turned into text.
const OF_THIS_MACHINE = `name IN (SELECT value FROM json_each(:names)) AND CASE json_array_length(:key)
  WHEN 0 THEN 1
  WHEN 1 THEN CAST(key AS TEXT) = json_extract(:key, '$[0]')
  ELSE json_valid(key) AND (SELECT json_group_array(CAST(value AS TEXT)) FROM json_each(alarms.key)) = json(:key) END`;

/** Its alarms are read again whenever its open ones change. */
function alarmHistory(page, machine, sign) {
  const { by, key, rules, around } = machine;
  const names = rules.map((rule) => rule.name);
  const [list, rest, reason] = [h("ul.rows"), h("div"), h("div")];
  const update = steady(list, (alarm) => alarm._rowid, (alarm, isGone) => alarmRow(alarm, isGone, load));
  const parameters = { names: JSON.stringify(names), key: JSON.stringify(key) };
  let [explained, lastOpen] = [];
  const load = loader(rest, () => pastAlarms(OF_THIS_MACHINE, parameters, ALARMS_SHADED), (alarms) => {
    machine.alarms = alarms;
    const open = alarms.filter((alarm) => !alarm.cleared_at).sort(byUrgency);
    update([...open, ...alarms.filter((alarm) => alarm.cleared_at)].slice(0, ALARMS_LISTED));
    fill(rest, !alarms.length && empty("It has never alarmed"));
    const chosen = alarms.find((alarm) => String(alarm._seq) === around) ?? open[0] ?? alarms[0];
    if (chosen?._rowid === explained) return;
    explained = chosen?._rowid;
    fill(reason, chosen && why(chosen, rules.find((rule) => rule.name === chosen.name)));
  });
  const reload = page.paced(load, MS_BETWEEN_LOOKS);
  const isMine = (alarm) => names.includes(alarm.name) && machineId(by, keyOfAlarm(alarm)) === machineId(by, key);
  page.draw(["alarms"], () => {
    const open = openAlarms().filter(isMine).sort(byUrgency);
    const signs = open.map((alarm) => badge(alarm.severity, `${capital(alarm.severity)}: ${alarm.name}`));
    patch(sign, state.alarms.isReady && (open.length ? signs : badge("ok", "No open alarm")));
    if (lastOpen !== (lastOpen = JSON.stringify(open))) reload();
  });
  page.onResume(reload);
  return h("div.halves.folds", card("Alarms", null, list, rest), reason);
}

export async function machine(page) {
  const [from, key, around] = [page.params.get("from"), page.params.getAll("key"), page.params.get("around")];
  const log = logNamed(from);
  if (!log) return fill(page.root, heading("Not found"), h("div.card", empty("This site has no such stream or pipeline")));
  const by = page.params.has("by") || !key.length ? page.params.getAll("by") : log.key;
  const rules = (await get("rules")).filter((rule) => alarmNamed(rule.name) && String(rule.key) === String(by));
  const periods = () =>
    shown.alarms.map((alarm) => ({
      from: epochSeconds(alarm.raised_at),
      until: epochSeconds(alarm.cleared_at),
      level: alarm.severity,
    }));
  const shown = { by, key, around, rules, periods, alarms: [], spans: new Map() };
  const hasKey = (name) => logNamed(name) && by.every((column) => column in logNamed(name).columns);
  const sources = [from, ...(log.streams ?? [])].filter((name) => hasKey(name) && !logNamed(name).keeps_current_rows);
  const parts = sources.map((name, at) => readings(page, name, shown, at === 0));
  const sign = h("div.tools.ages");
  const about = [h("a", { href: href("machines", { from }) }, "Machines"), ` / ${by.map(words).join(" and ") || "all events"}`];
  const back = h("a", { href: machineHref(from, key, { by }) }, "Go to live");
  fill(
    page.root,
    heading(label(key) || from, about, sign),
    around && notice("info", "These charts show the time around a past alarm. ", back),
    h(
      "div.stack.ages",
      rules.length > 0 && alarmHistory(page, shown, sign),
      parts.map((part) => part.charts),
      parts[0]?.latest,
    ),
  );
}
