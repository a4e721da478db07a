import { fill, h, patch } from "../lib/dom.js";
import { href } from "../lib/page.js";
import { state } from "../lib/state.js";
import { steady } from "../lib/steady.js";
import { acknowledgeAll, alarmRow, inFull, openAlarmList, pastAlarms } from "../parts/alarms.js";
import { card, empty, field, heading, loader } from "../parts/widgets.js";

const MOST_SHOWN = 50;
const MS_BETWEEN_LOOKS = 3000;
const CLEARED = "cleared_at NOT NULL AND instr(lower(name || ' on ' || coalesce(key, '')), lower(:text))";

export function alarms(page) {
  const search = h("input", { type: "search" });
  const text = () => search.value.trim();
  const isWanted = (alarm) => !text() || inFull(alarm).toLowerCase().includes(text().toLowerCase());
  const open = openAlarmList(page, MOST_SHOWN, isWanted, () => empty(text() ? "No open alarm matches" : "No open alarms"));

  const [list, rest] = [h("ul.rows", { "aria-label": "Cleared alarms" }), h("div")];
  const update = steady(list, (alarm) => alarm._rowid, (alarm, isGone) => alarmRow(alarm, isGone, load));
  let cleared = [];
  const load = loader(rest, () => pastAlarms(CLEARED, { text: text() }, MOST_SHOWN), (found) => {
    update((cleared = found));
    const more = found.length === MOST_SHOWN && h("p.foot", `The latest ${MOST_SHOWN}. The table “alarms” has them all.`);
    fill(rest, found.length ? more : empty(text() ? "No cleared alarm matches" : "None has cleared yet"));
  });
  const reload = page.paced(load, MS_BETWEEN_LOOKS);
  const searchAgain = page.paced(load, 400);
  const all = h("span");
  const offerAll = page.draw(["alarms"], () => patch(all, acknowledgeAll(text() ? isWanted : null, load)));
  search.oninput = () => {
    open.redraw.now();
    offerAll.now();
    searchAgain();
  };
  state.addEventListener("alarms", reload, { signal: page.signal });
  page.draw(["status"], () => update(cleared));
  reload();
  fill(
    page.root,
    heading("Alarms", "Acknowledging says that someone has seen it. It clears when its cause does.", h("a.button", { href: href("rules") }, "Alarm rules")),
    h("div.filters", field("Find by name", search)),
    h("div.halves.ages", card("Open", all, open.node), card("Cleared", null, list, rest)),
  );
}
