// Buttons that change something: who may press them, asking first, and saying what came of it.

import { refusal } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { capital } from "../lib/format.js";
import { notice } from "./widgets.js";

const SHOWN_MS = { ok: 4000, info: 6000, warning: 10000, critical: 12000 };

export function toast(level, text) {
  const node = notice(level, capital(text));
  document.getElementById("toasts").replaceChildren(node);
  setTimeout(() => node.remove(), SHOWN_MS[level]);
}

function isConfirmed({ title, text, verb }) {
  const answer = (value) => ({ type: "button", onclick: () => dialog.close(value) });
  const dialog = h(
    "dialog",
    { "aria-labelledby": "question" },
    h("h2", { id: "question" }, title),
    h("p", text),
    h("div.tools", h("button", { ...answer(""), autofocus: true }, "Cancel"), h("button.primary", answer("yes"), verb)),
  );
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      dialog.remove();
      resolve(dialog.returnValue === "yes");
    };
  });
}

/**
 * `run` may give a sentence to show. `unless` is a reason why it cannot be pressed. Such a button can still be
 * reached, and tells its reason when pressed, since a keyboard or a finger cannot hover.
 * `confirm` is a question to ask first, or a function that may give one.
 */
export function action(text, { role = "operate", unless, confirm, run, kind, label }) {
  const reason = refusal(role) ?? (unless || null);
  async function onclick({ currentTarget: button }) {
    if (reason) return toast("info", reason);
    const question = typeof confirm === "function" ? confirm() : confirm;
    if (button.hasAttribute("aria-busy") || (question && !(await isConfirmed(question)))) return;
    button.setAttribute("aria-busy", "true");
    try {
      const outcome = await run();
      if (outcome) toast("ok", outcome);
    } catch (error) {
      toast("critical", error.message);
    } finally {
      button.removeAttribute("aria-busy");
    }
  }
  const described = { "aria-label": label, "aria-disabled": reason && "true", title: reason };
  return h("button", { type: "button", class: kind, onclick, ...described }, text);
}
