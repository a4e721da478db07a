import { quoted, send, sql as query } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { count, isOwn, milliseconds, number } from "../lib/format.js";
import { Page } from "../lib/page.js";
import { state } from "../lib/state.js";
import { action } from "../parts/actions.js";
import { resultChart } from "../parts/result-chart.js";
import { card, empty, failed, heading, loading, table, valueRow, valueTitles } from "../parts/widgets.js";

const STORED = "edge-gateway.sql";
const ROWS_READ = 5000;
const ROWS_LISTED = 200;
const LONGEST_CELL = 300;

/** Exactly as stored, unlike elsewhere. */
function exactly(value) {
  if (value == null) return h("span.muted", "NULL");
  const text = typeof value === "object" ? JSON.stringify(value) : String(value);
  return text.length > LONGEST_CELL ? `${text.slice(0, LONGEST_CELL)}…` : text;
}

function catalog() {
  const { streams, pipelines, tables } = state.site;
  const listed = (things, isLog) => Object.entries(things).map(([name, thing]) => ({ name, columns: thing.columns, isLog: isLog && !thing.keeps_current_rows }));
  const builtIn = ["alarms", "rejects"].map((name) => ({ name, columns: {}, isLog: true }));
  return Object.entries({ Streams: listed(streams, true), Pipelines: listed(pipelines, true), Tables: listed(tables), "Built in": builtIn });
}

/** The gateway's own columns would push the user's out of sight. */
function firstLook({ name, columns, isLog }) {
  const own = Object.keys(columns).filter((each) => !isOwn(each));
  const time = isLog && !own.some((each) => columns[each] === "time") ? ["_time"] : [];
  const list = own.length ? [...time, ...own.map(quoted)].join(", ") : "*";
  return `SELECT ${list}\nFROM ${quoted(name)}\n${isLog ? "ORDER BY _seq DESC " : ""}LIMIT ${ROWS_LISTED}`;
}

async function download(text) {
  const response = await send("POST", "sql", { sql: text }, { accept: "text/csv" });
  const file = await response.blob().catch(() => {
    throw new Error("The answer broke off, so nothing was saved. The query may be over a limit: run it to see.");
  });
  const address = URL.createObjectURL(file);
  h("a", { href: address, download: "query.csv" }).click();
  setTimeout(() => URL.revokeObjectURL(address), 60000);
}

function shown(run, result, took) {
  const { columns, types, rows, isCut } = result;
  const size = [isCut ? `The first ${count(rows.length, "row")}` : count(rows.length, "row"), h("small", `in ${milliseconds(took)}`)];
  const body = rows.slice(0, ROWS_LISTED).map((row) => valueRow(row, types, exactly));
  return card(
    size,
    null,
    resultChart(run, result),
    rows.length ? h("div.result", table("Result", valueTitles(columns, types), body)) : empty("No rows match"),
    rows.length > ROWS_LISTED && h("p.foot", `The first ${number(ROWS_LISTED)} are listed. The CSV file has them all.`),
  );
}

export function sql(page) {
  const groups = catalog().filter(([, things]) => things.length);
  const editor = h("textarea.code", { rows: 5, spellcheck: "false", autocapitalize: "off", "aria-label": "Query" });
  editor.value = sessionStorage.getItem(STORED) ?? firstLook(groups[0][1][0]);
  editor.oninput = () => sessionStorage.setItem(STORED, editor.value);
  editor.onkeydown = (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) start();
  };
  const place = h("div", h("div.card", empty("No query has run yet", "Write one, or choose a table to look at.")));
  let current;
  page.onLeave(() => current?.leave());

  async function start() {
    current?.leave();
    const [run, began] = [(current = new Page()), performance.now()];
    fill(place, h("div.card", loading()));
    try {
      const result = await query(editor.value, { most: ROWS_READ, signal: run.signal });
      fill(place, shown(run, result, performance.now() - began));
    } catch (error) {
      if (!run.signal.aborted) fill(place, h("div.card", failed(error)));
    }
  }

  function entry(thing) {
    const onclick = () => {
      editor.value = firstLook(thing);
      editor.oninput();
      start();
    };
    const columns = Object.keys(thing.columns).filter((name) => !isOwn(name));
    return h("li", h("button.plain", { type: "button", onclick }, thing.name), h("small", columns.join(", ")));
  }

  const tools = h(
    "div.tools",
    h("button.primary", { type: "button", onclick: start }, "Run"),
    action("Download CSV", { role: "read", run: () => download(editor.value) }),
    h("small.wide", "Ctrl+Enter runs it"),
  );
  const list = h("div.catalog", groups.map(([title, things]) => [h("h3", title), h("ul", things.map(entry))]));
  fill(
    page.root,
    heading("SQL", "Read-only queries on the rows that this gateway holds. Times are in UTC."),
    h("div.beside", h("div.stack", h("div.card.form", editor, tools), place), card("Tables", null, list)),
  );
}
