import { path, post } from "../lib/api.js";
import { fill, h, patch } from "../lib/dom.js";
import { capital, count, milliseconds, number, percent, roughly } from "../lib/format.js";
import { href } from "../lib/page.js";
import { rate, state, total } from "../lib/state.js";
import { action } from "../parts/actions.js";
import { graph, nodesOf } from "../parts/graph.js";
import { badge, card, empty, facts, heading, table } from "../parts/widgets.js";

const statusOf = ({ kind, name }, status = state.status) => status?.[`${kind}s`]?.[name];

function flow(node) {
  if (node.kind === "drain") return rate((status) => total(statusOf(node, status)?.from, "delivered"));
  return rate((status) => statusOf(node, status)?.rows);
}

function isFlowing(node) {
  if (node.kind === "source") return statusOf(node)?.connected;
  return node.kind === "table" ? node.fed.some((writer) => flow(writer) > 0) : flow(node) > 0;
}

function figures(node) {
  const [status, speed] = [statusOf(node), `${roughly(flow(node))}/s`];
  if (node.kind === "table") return count(Object.keys(state.site.tables[node.name].columns).length, "column");
  if (!status) return "…";
  if (node.kind === "source") return status.connected ? badge("ok", "Connected") : badge("warning", "Not connected");
  if (status.paused) return badge("warning", "Paused");
  if (status.problem) return badge("warning", "Failing");
  if (node.kind === "drain") return `${speed} · ${number(total(status.from, "waiting"))} waiting`;
  return status.p99_ms == null ? speed : `${speed} · p99 ${milliseconds(status.p99_ms)}`;
}

const box = (node) => [h("small", capital(node.kind)), h("strong", node.name), h("span.figures", figures(node))];

function pausing(name, { paused, held }) {
  const [verb, route] = paused ? ["Resume", path`streams/${name}/resume`] : ["Pause", path`streams/${name}/pause`];
  const text = "Its events are stored and acknowledged, but nothing is decided and no alarm is raised until you resume it.";
  return action(verb, {
    kind: "even",
    label: `${verb} ${name}`,
    confirm: !paused && { title: `Pause ${name}?`, text, verb },
    async run() {
      await post(route);
      return paused ? `Resumed ${name}, with ${count(held, "held event")} to decide.` : `Paused ${name}.`;
    },
  });
}

function streamRow([name, stream]) {
  const running = stream.held ? badge("info", `${number(stream.held)} to catch up`) : badge("ok", "Running");
  return h(
    "tr",
    h("th.name", { scope: "row" }, name),
    h("td", stream.paused ? badge("warning", `Paused, ${number(stream.held)} held`) : running),
    h("td.number.wide", roughly(flow({ kind: "stream", name }))),
    h("td.number.wide", number(stream.rows)),
    h("td.number.wide", stream.rejects ? h("a", { href: href("rejects", { stream: name }) }, number(stream.rejects)) : "0"),
    h("td.number", pausing(name, stream)),
  );
}

function aboutPipeline(node, status) {
  const { sql, stages, model } = state.site.pipelines[node.name];
  const busy = (stage) => rate((each) => statusOf(node, each)?.stages?.[stage]?.seconds);
  return [
    facts([
      ["Rows", number(status.rows)],
      ["Batch time, median", milliseconds(status.p50_ms)],
      ["Batch time, p99", milliseconds(status.p99_ms)],
      ...["alarms", "refused", "unscored", "late", "rejects"].map((name) => status[name] > 0 && [capital(name), number(status[name])]),
      model && ["Model", h("a", { href: href("models") }, model)],
    ]),
    h("h3", "Its stages, and their share of one core"),
    h("ol.stages", stages.map((stage) => h("li", stage, " ", h("b", percent(busy(stage)))))),
    h("pre", { tabindex: 0 }, sql.trim()),
  ];
}

function about(node) {
  const [status, described] = [statusOf(node) ?? {}, state.site[`${node.kind}s`][node.name]];
  if (node.kind === "pipeline") return aboutPipeline(node, status);
  const counts = Object.entries(status).filter(([name, value]) => typeof value === "number" && (value || name === "rows"));
  const columns = Object.entries(described.columns ?? {}).filter(([name]) => !name.startsWith("_"));
  return [
    facts([
      described.topic && ["Topic", h("code", described.topic)],
      status.url && ["Address", h("code", status.url)],
      status.problem && ["Problem", status.problem],
      ...counts.map(([name, value]) => [capital(name.replaceAll("_", " ")), number(value)]),
      ...(status.from ? ["delivered", "waiting", "set_aside", "dropped"] : []).map((name) => [capital(name.replace("_", " ")), number(total(status.from, name))]),
      node.kind === "table" && ["Rows", h("a", { href: href("tables", { name: node.name }) }, "Watch them live")],
    ]),
    columns.length > 0 && h("ul.stages", columns.map(([name, type]) => h("li", name, " ", h("span.muted", type)))),
  ];
}

export function pipelines(page) {
  const nodes = nodesOf(state.site);
  const title = heading("Pipelines", "How events flow through this site. Choose a box to see more. Counts are since the start.");
  if (!nodes.length) return fill(page.root, title, h("div.card", empty("Nothing flows yet", "Add a stream to gateway.toml.")));
  const [streams, name, detail] = [h("tbody"), h("span"), h("div.prose")];
  let chosen = nodes.find((node) => node.kind === "pipeline") ?? nodes[0];
  const redraw = page.draw(["status"], () => {
    patch(streams, Object.entries(state.status?.streams ?? {}).map(streamRow));
    patch(name, `${capital(chosen.kind)} ${chosen.name}`);
    patch(detail, about(chosen));
  });
  const onChoose = (node) => {
    chosen = node;
    redraw.now();
  };
  const picture = graph(page, nodes, { box, isFlowing, onChoose });
  picture.choose(chosen);
  const titles = ["Stream", "State", ["Per second", "number wide"], ["Events", "number wide"], ["Rejects", "number wide"], ["Action", "number"]];
  fill(
    page.root,
    title,
    h("div.stack.ages", h("div.card.scrolls", picture.node), card(name, null, detail), card("Streams", null, table("Streams", titles, streams))),
  );
}
