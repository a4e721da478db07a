import { ask, get, keepToken } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { failed, field, notice } from "../parts/widgets.js";

/** Takes the code out of the address, and gives why it did not work, if so. */
export async function signInByLink() {
  const code = new URLSearchParams(location.hash.slice(1)).get("signin");
  if (!code) return null;
  history.replaceState(null, "", "#/");
  try {
    keepToken((await ask("POST", "session", { code }, { token: null })).token);
    return null;
  } catch (error) {
    return error.status === 401 ? "That link has been used, or is too old." : error.message;
  }
}

export function signIn(root, reason) {
  const token = h("input", { type: "password", required: true, autocomplete: "current-password" });
  const problem = h("div", reason && notice("warning", reason));
  async function onsubmit(event) {
    event.preventDefault();
    const text = token.value.trim();
    try {
      if (/[^ -~]/.test(text)) throw new Error("A token has only plain letters, digits and punctuation.");
      await get("session", { token: text });
      keepToken(text);
      location.reload();
    } catch (error) {
      fill(problem, failed(error.status === 401 ? "The gateway does not know that token." : error));
    }
  }
  document.title = "Sign in · edge-gateway";
  fill(
    root,
    h(
      "main.sign-in",
      h(
        "form.card.form",
        { onsubmit },
        h("img", { src: "console/icon.svg", alt: "", width: 40, height: 40 }),
        h("h1", "Sign in to edge-gateway"),
        problem,
        h("p", "On the gateway, run ", h("code", "gateway console"), " and open the link that it prints. Or paste a token."),
        field("Token", token),
        h("button.primary", "Sign in"),
      ),
    ),
  );
}
