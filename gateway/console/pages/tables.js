import { fill, h, patch } from "../lib/dom.js";
import { count, duration, isOwn } from "../lib/format.js";
import { href } from "../lib/page.js";
import { state } from "../lib/state.js";
import { best, inOrder, steady } from "../lib/steady.js";
import { empty, failed, field, heading, loading, select, table, valueRow, valueTitles } from "../parts/widgets.js";

const MOST_SHOWN = 100;
const MS_BETWEEN_DRAWINGS = 500;

function liveTable(page, name, search) {
  const described = state.site.tables[name] ?? state.site.pipelines[name];
  const columns = Object.keys(described.columns).filter((each) => !isOwn(each));
  const types = columns.map((each) => described.columns[each]);
  const [body, rest] = [h("tbody"), h("div")];
  const grid = table(name, valueTitles(columns, types), body);
  const update = steady(body, (row) => copy.idOf(row), (row) => valueRow(columns.map((each) => row[each]), types));
  const byKey = (a, b) => copy.key.reduce((order, each) => order || inOrder(a[each], b[each]), 0);
  const redraw = page.paced(() => {
    const text = search.value.trim().toLowerCase();
    const rows = [...copy.rows.values()].filter((row) => !text || columns.some((each) => String(row[each]).toLowerCase().includes(text)));
    update(best(rows, MOST_SHOWN, byKey), (id) => copy.rows.get(id));
    grid.hidden = !rows.length;
    const notes = [
      `${rows.length > MOST_SHOWN ? `The first ${MOST_SHOWN} of ` : ""}${count(rows.length, "row")}${copy.isReady ? "" : " so far"}.`,
      copy.secondsApart > 1 && ` Updated every ${duration(copy.secondsApart)}, to spare the gateway.`,
    ];
    if (copy.error) patch(rest, failed(copy.error));
    else if (rows.length) patch(rest, h("p.foot", notes));
    else patch(rest, copy.isReady ? empty(text ? "No row holds that text" : "It has no rows yet") : loading());
  }, MS_BETWEEN_DRAWINGS);
  const copy = page.follow({ from: name }, redraw);
  search.oninput = redraw;
  redraw();
  return h("div.card.ages", grid, rest);
}

export function tables(page) {
  const { tables: declared, pipelines } = state.site;
  const names = [...Object.keys(declared), ...Object.keys(pipelines).filter((name) => pipelines[name].keeps_current_rows)];
  const title = heading("Tables", "Current rows, as they change.");
  if (!names.length) {
    return fill(page.root, title, h("div.card", empty("This site has no tables", "Add ", h("code", "[tables.NAME]"), " to gateway.toml.")));
  }
  const name = names.find((each) => each === page.params.get("name")) ?? names[0];
  const search = h("input", { type: "search" });
  const onchange = ({ target }) => location.assign(href("tables", { name: target.value }));
  const filters = h("div.filters", field("Table", select(names, name, { id: "table", onchange })), field("Find", search));
  fill(page.root, title, filters, liveTable(page, name, search));
}
