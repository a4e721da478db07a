import { fill, h } from "../lib/dom.js";
import { capital, words } from "../lib/format.js";
import { href } from "../lib/page.js";
import { fleets, logNamed, measures, usualRanking } from "../lib/site.js";
import { nounOf, orderInWords, ranking } from "../parts/ranking.js";
import { empty, field, heading, select } from "../parts/widgets.js";

export function machines(page) {
  const names = fleets();
  const title = heading("Machines", "The latest event of each machine, card or whatever else this site tells apart.");
  if (!names.length) {
    const hint = ["A topic such as ", h("code", "plant/{machine}/reading"), " tells them apart."];
    return fill(page.root, title, h("div.card", empty("No machines to rank", hint)));
  }
  const from = names.find((name) => name === page.params.get("from")) ?? names[0];
  const orders = [...measures(logNamed(from)), "_time"].flatMap((column) =>
    [false, true].map((isRising) => ({ column, isRising })),
  );
  const idOf = ({ column, isRising }) => (isRising ? "" : "-") + column;
  const order = orders.find((each) => idOf(each) === page.params.get("order")) ?? usualRanking(from);
  const search = h("input", { type: "search", oninput: () => redraw() });
  const { node, redraw } = ranking(page, { from, ...order, most: 50, extra: 3, search: () => search.value });
  const go = (values) => location.assign(href("machines", values));
  const sources = names.map((name) => [name, `${capital(words(name))}, by ${nounOf(name)}`]);
  const sortings = orders.map((each) => [idOf(each), capital(orderInWords(each))]);
  fill(
    page.root,
    title,
    h(
      "div.filters",
      field("Show", select(sources, from, { id: "from", onchange: ({ target }) => go({ from: target.value }) })),
      field("Order", select(sortings, idOf(order), { id: "order", onchange: ({ target }) => go({ from, order: target.value }) })),
      field("Find by name", search),
    ),
    h("div.card.ages", node),
  );
}
