// What surrounds every page: the menu, who is signed in, and whether the figures are live.

import { ask, keepToken, refusal, session } from "./lib/api.js";
import { fill, h, patch } from "./lib/dom.js";
import { duration, number, time } from "./lib/format.js";
import { disconnect, link } from "./lib/live.js";
import { href, Page } from "./lib/page.js";
import { state } from "./lib/state.js";
import { switchTheme } from "./lib/theme.js";
import { openAlarms } from "./parts/alarms.js";
import { badge, notice, shape, unseen } from "./parts/widgets.js";

const CLOCKS_APART_SECONDS = 120;
const MENU = [
  ["", "Overview", "M1.5 8.5h3l2-5.5 3 10 2-4.5h3"],
  ["machines", "Machines", "M2.5 12.5a6.5 6.5 0 1 1 11 0zM8 9.5l2.5-3.5"],
  ["alarms", "Alarms", "M2.5 11.5h11L12 9V6a4 4 0 0 0-8 0v3zM6.5 14h3"],
  ["rules", "Rules", "M2 4.5h12M2 11.5h12M5.5 2.5v4M10.5 9.5v4"],
  ["pipelines", "Pipelines", "M1.5 6h4v4h-4zM10.5 2h4v4h-4zM10.5 10h4v4h-4zM5.5 8H8M10.5 4H8v8h2.5"],
  ["rejects", "Rejects", "M8 1.5a6.5 6.5 0 1 0 0 13 6.5 6.5 0 0 0 0-13M3.5 3.5l9 9"],
  ["models", "Models", "M8 1.5 14 5v6l-6 3.5L2 11V5zM2 5l6 3.3L14 5M8 8.3v6.2"],
  ["tables", "Tables", "M2 2.5h12v11H2zM2 6.5h12M6.5 6.5v7"],
  ["sql", "SQL", "M2.5 4l4 4-4 4M8.5 12.5h5"],
  ["audit", "Audit", "M3.5 1.5h9v13h-9zM6 5h4M6 8h4M6 11h2"],
];

async function signOut() {
  disconnect();
  session.onEnd = () => {};
  await ask("DELETE", "session").catch(() => {}); // a pasted token has no session to end
  keepToken(null);
  sessionStorage.clear();
  location.reload();
}

function connection() {
  if (link.state !== "lost") return null;
  const since = link.heardAt ? `What you see is from ${time(link.heardAt)}.` : "";
  return notice("warning", h("strong", "Not connected to the gateway."), ` ${since} Trying again…`);
}

function standingNotes() {
  const apart = Math.abs(session.clockAhead);
  const clocks = `The gateway’s clock is ${duration(apart)} ${session.clockAhead > 0 ? "ahead of" : "behind"} this device’s`;
  return apart > CLOCKS_APART_SECONDS && notice("info", `${clocks}, so the times that it records may be wrong.`);
}

/** Gives the page's element, and `enter(section, title)`. */
export function shell(root) {
  const main = h("main", { tabindex: -1 });
  const [menu, name, pulse, warning, notes] = [h("ul"), h("span"), h("span.pulse"), h("div.offline", { role: "alert" }), h("div.notes")];
  let [section, title] = ["", ""];

  function item([id, text, d], alarms) {
    const level = alarms.some((alarm) => alarm.severity === "critical") ? "critical" : "warning";
    const tally = id === "alarms" && alarms.length > 0 && h("span.tally.ages", { class: level }, number(alarms.length), unseen(" open"));
    return h("li", h("a", { href: href(id), "aria-current": id === section && "page" }, shape(d), text, tally));
  }

  const redraw = new Page().draw(["alarms", "status"], () => {
    const [alarms, isLive] = [openAlarms(), link.state === "live"];
    document.body.classList.toggle("stale", !isLive && link.heardAt != null);
    patch(menu, MENU.map((each) => item(each, alarms)));
    patch(name, state.site?.name ?? "");
    patch(pulse, isLive ? badge("ok", "Live") : link.state === "lost" ? badge("warning", "Offline") : badge("idle", "Connecting"));
    patch(warning, connection());
    patch(notes, standingNotes());
    document.title = `${isLive && alarms.length ? `(${alarms.length}) ` : ""}${title} · ${state.site?.name ?? "edge-gateway"}`;
  });
  link.addEventListener("state", redraw);

  const account = h(
    "footer.account",
    h("p", h("strong", session.name), h("small", refusal("operate") ? "Can look, but change nothing" : `Role: ${session.role}`)),
    h("button.plain", { type: "button", onclick: switchTheme }, "Light or dark"),
    h("button.plain", { type: "button", onclick: signOut }, "Sign out"),
  );
  fill(
    root,
    h(
      "div.shell",
      h("button.skip", { type: "button", onclick: () => main.focus() }, "Skip to the content"),
      h("header.brand", h("img", { src: "console/icon.svg", alt: "", width: 30, height: 30 }), h("p", h("strong", "edge-gateway"), h("small", name)), pulse),
      h("nav", { "aria-label": "Pages" }, menu),
      h("div.content", notes, main, warning),
      account,
    ),
  );
  return {
    main,
    enter(...where) {
      [section, title] = where;
      redraw.now();
    },
  };
}
