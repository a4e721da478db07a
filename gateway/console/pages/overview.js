import { fill, h, patch, setText } from "../lib/dom.js";
import { capital } from "../lib/format.js";
import { health } from "../lib/health.js";
import { link } from "../lib/live.js";
import { href } from "../lib/page.js";
import { fleets, usualRanking } from "../lib/site.js";
import { state } from "../lib/state.js";
import { openAlarmList } from "../parts/alarms.js";
import { nounOf, orderInWords, ranking } from "../parts/ranking.js";
import { verdict, vitals } from "../parts/verdict.js";
import { card, empty, facts, icon, loading } from "../parts/widgets.js";

const ALARMS_SHOWN = 6;
const MACHINES_SHOWN = 8;

function banner(page) {
  const [sign, sentence, detail, figures] = [h("div.sign"), h("h1", { "aria-live": "polite" }), h("p"), h("div.ages")];
  const node = h("section", sign, h("div.words", sentence, detail), figures);
  const redraw = page.draw(["status", "alarms"], () => {
    const now = verdict();
    node.className = `verdict ${now.level}`;
    patch(sign, icon(now.level));
    setText(sentence, now.sentence);
    setText(detail, now.detail);
    patch(figures, state.status && facts(vitals(state.status)));
  });
  link.addEventListener("state", redraw, { signal: page.signal });
  return node;
}

function machines(page) {
  const [from] = fleets();
  if (!from) {
    const hint = ["A topic such as ", h("code", "plant/{machine}/reading"), " tells them apart."];
    return card("Machines", null, empty("No machines to rank", hint));
  }
  const order = usualRanking(from);
  const title = [`Each ${nounOf(from)}`, h("small", orderInWords(order))];
  const { node } = ranking(page, { from, ...order, most: MACHINES_SHOWN, extra: 0 });
  return card(title, h("a", { href: href("machines") }, "See all"), node);
}

function tile({ level, name, state: condition, detail, href: address }) {
  return h(
    "li.tile",
    { class: level },
    address ? h("a", { href: address }, name) : h("span", name),
    h("strong", icon(level), capital(condition)),
    h("small", detail),
  );
}

export function overview(page) {
  const parts = h("div");
  const alarms = openAlarmList(page, ALARMS_SHOWN).node;
  page.draw(["status"], () => patch(parts, state.status ? h("ul.tiles", health(state.status).map(tile)) : loading()));
  fill(
    page.root,
    banner(page),
    h("div.halves.ages", card("Open alarms", h("a", { href: href("alarms") }, "See all"), alarms), machines(page)),
    h("section.ages", h("h2.apart", "The gateway"), parts),
  );
}
