// Signs in, connects, and shows the page that the address names.

import { get, keepToken, session } from "./lib/api.js";
import { fill } from "./lib/dom.js";
import { connect, disconnect, link } from "./lib/live.js";
import { Page } from "./lib/page.js";
import { followAlarms, loadSite, state } from "./lib/state.js";
import { alarms } from "./pages/alarms.js";
import { audit } from "./pages/audit.js";
import { machine } from "./pages/machine.js";
import { machines } from "./pages/machines.js";
import { models } from "./pages/models.js";
import { overview } from "./pages/overview.js";
import { pipelines } from "./pages/pipelines.js";
import { rejects } from "./pages/rejects.js";
import { rule } from "./pages/rule.js";
import { rules } from "./pages/rules.js";
import { signIn, signInByLink } from "./pages/sign-in.js";
import { sql } from "./pages/sql.js";
import { tables } from "./pages/tables.js";
import { failed, loading } from "./parts/widgets.js";
import { shell } from "./shell.js";

const MS_BETWEEN_TRIES = 2000;
// A page with a form is never rebuilt under its user.
const PAGES = new Map([
  ["", { show: overview, title: "Overview" }],
  ["machines", { show: machines, title: "Machines" }],
  ["machine", { show: machine, title: "Machine", section: "machines" }],
  ["alarms", { show: alarms, title: "Alarms" }],
  ["rules", { show: rules, title: "Rules" }],
  ["rule", { show: rule, title: "Rule", section: "rules", hasForm: true }],
  ["pipelines", { show: pipelines, title: "Pipelines" }],
  ["rejects", { show: rejects, title: "Rejects" }],
  ["models", { show: models, title: "Models" }],
  ["tables", { show: tables, title: "Tables" }],
  ["sql", { show: sql, title: "SQL", hasForm: true }],
  ["audit", { show: audit, title: "Audit" }],
]);
const root = document.getElementById("app");
let frame, page, shown;

async function route({ isNavigation } = {}) {
  const [, wanted = "", search] = location.hash.match(/^#\/([^?]*)\??(.*)/) ?? [];
  const name = PAGES.has(wanted) ? wanted : "";
  const [{ show, title, section = name }, isSamePage] = [PAGES.get(name), shown === PAGES.get(name)];
  const focused = isSamePage && document.activeElement.id;
  page?.leave();
  const visit = (page = new Page(document.createElement("div"), new URLSearchParams(search)));
  Object.assign(visit.root, { className: "page", tabIndex: -1 });
  shown = PAGES.get(name);
  frame.enter(section, title);
  fill(visit.root, loading());
  fill(frame.main, visit.root);
  try {
    await loadSite();
    if (!visit.signal.aborted) await show(visit);
  } catch (error) {
    fill(visit.root, failed(error, route));
    visit.onResume(route);
  }
  if (visit.signal.aborted || !(isNavigation || focused)) return;
  ((focused && document.getElementById(focused)) || frame.main).focus({ preventScroll: true });
  if (isNavigation) scrollTo(0, 0);
}

/** A restart or a reload may have changed the site. */
function watchForChanges() {
  let [names, wasLive] = [null, false];
  async function look() {
    if (!shown.hasForm && (await loadSite().catch(() => false))) route();
  }
  link.addEventListener("state", () => {
    if (link.state === "live" && wasLive) look();
    wasLive ||= link.state === "live";
  });
  state.addEventListener("status", () => {
    const now = ["streams", "pipelines", "drains", "models"].map((part) => Object.keys(state.status[part])).join(";");
    if (names !== null && names !== now) look();
    names = now;
  });
}

async function start(reason) {
  if (!session.token) return signIn(root, reason);
  session.onEnd = () => {
    keepToken(null);
    disconnect();
    page?.leave();
    document.body.classList.remove("stale");
    signIn(root, reason ?? "Your sign-in has ended.");
  };
  try {
    const { name, role } = await get("session");
    Object.assign(session, { name, role });
  } catch (error) {
    if (!session.token) return;
    fill(root, failed(`${error.message} Trying again…`));
    return setTimeout(start, MS_BETWEEN_TRIES);
  }
  reason = null;
  followAlarms();
  frame = shell(root);
  watchForChanges();
  connect();
  route();
}

addEventListener("hashchange", () => {
  if (location.hash.startsWith("#signin=")) location.reload();
  else if (frame && session.token) route({ isNavigation: true });
});
start(await signInByLink());
