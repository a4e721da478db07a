import { get, post, query } from "../lib/api.js";
import { fill, h, patch } from "../lib/dom.js";
import { bytes, capital, count, time } from "../lib/format.js";
import { href } from "../lib/page.js";
import { rejectsIn, state } from "../lib/state.js";
import { action, toast } from "../parts/actions.js";
import { empty, field, heading, loader, select, withCode } from "../parts/widgets.js";

const PAGE_SIZE = 25;

function tellOutcome({ passed, failed, not_retried: left }) {
  const sentences = [
    passed > 0 && `${count(passed, "event")} went through.`,
    failed > 0 && `${count(failed, "event was", "events were")} rejected again.`,
    ...Object.entries(left).map(([reason, n]) => `${count(n, "event")} could not be retried: ${reason}.`),
  ].filter(Boolean);
  toast(failed || Object.keys(left).length ? "warning" : "ok", sentences.join(" ") || "There was nothing to retry.");
}

export function rejects(page) {
  const [stream, before] = [page.params.get("stream") || null, page.params.get("before")];
  const [place, refresh, all] = [h("div.card"), h("span"), h("span")];
  let counted = null;

  async function retry(which) {
    tellOutcome(await post("rejects/retry", which));
    await load();
    if (document.activeElement === document.body) page.root.focus({ preventScroll: true });
  }

  function row(reject) {
    return h(
      "li.reject",
      h("div.what", h("strong", withCode(capital(reject.reason))), h("small", [time(reject.time), reject.stream, reject.topic, bytes(reject.size)].filter(Boolean).join(" · "))),
      action("Retry", { label: `Retry reject ${reject.seq}`, run: () => retry({ seqs: [reject.seq] }) }),
      h("pre", { tabindex: 0 }, reject.payload || "(no payload)"),
    );
  }

  function show(found) {
    counted = state.status && rejectsIn(state.status);
    const older = found.length === PAGE_SIZE && h("a", { href: href("rejects", { stream, before: found.at(-1).seq }) }, "Older");
    const newest = before && h("a", { href: href("rejects", { stream }) }, "Newest");
    const none = empty(before ? "No older rejects" : "No rejects", "An event that cannot be read or decided waits here, with the reason.");
    fill(place, found.length ? h("ul.rows", found.map(row)) : none, (older || newest) && h("p.foot.tools", newest, older));
    const text = "Each is decided as if it had just arrived, and may change tables and raise alarms. Those that fail again stay here.";
    const confirm = { title: `Retry all rejects${stream ? ` of ${stream}` : ""}?`, text, verb: "Retry all" };
    patch(all, action("Retry all", { confirm, unless: !found.length && "There is nothing to retry.", run: () => retry({ stream }) }));
    redraw.now();
  }

  const load = loader(place, () => get(`rejects${query({ stream, before, limit: PAGE_SIZE })}`), show);
  // The list never moves by itself, since it is there to be read.
  const redraw = page.draw(["status"], () => {
    const now = state.status && rejectsIn(state.status);
    counted ??= now;
    patch(refresh, h("button.even", { type: "button", class: now > counted ? "primary" : null, onclick: load }, now > counted ? "Show new" : "Refresh"));
  });
  load();
  page.onResume(load);
  const names = [["", "All"], ...Object.keys({ ...state.site.streams, ...state.site.pipelines })];
  const onchange = ({ target }) => location.assign(href("rejects", { stream: target.value || null }));
  fill(
    page.root,
    heading("Rejects", "Events that could not be used. Mend the cause, then retry them.", refresh, all),
    h("div.filters", field("Stream or pipeline", select(names, stream ?? "", { id: "stream", onchange }))),
    place,
  );
}
