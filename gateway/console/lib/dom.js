// All of the page is built here. A string is only ever text, whoever sent it.

const SVG = "http://www.w3.org/2000/svg";
const SVG_TAGS = new Set(["svg", "path"]);

/** h("a.button", { href, onclick }, "text", [more]). The attributes may be left out. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = SVG_TAGS.has(tag) ? document.createElementNS(SVG, tag) : document.createElement(tag);
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (value == null || value === false) continue;
    if (name.startsWith("on")) node[name] = value;
    else if (name === "class") classes.push(value);
    else node.setAttribute(name, value === true ? "" : value);
  }
  if (classes.length) node.setAttribute("class", classes.join(" "));
  node.append(...nodes(children));
  return node;
}

function nodes(children) {
  return children
    .flat(Infinity)
    .filter((child) => child != null && child !== false && child !== "")
    .map((child) => (child instanceof Node ? child : document.createTextNode(String(child))));
}

export function fill(parent, ...children) {
  parent.replaceChildren(...nodes(children));
}

/** As `fill`, but it changes only what differs, so focus, a selection and a half-made click survive. */
export function patch(parent, ...children) {
  const wanted = nodes(children);
  const present = [...parent.childNodes];
  wanted.forEach((node, at) => (present[at] ? morph(present[at], node) : parent.append(node)));
  present.slice(wanted.length).forEach((node) => node.remove());
}

export function morph(node, wanted) {
  if (node.nodeName !== wanted.nodeName) return node.replaceWith(wanted);
  if (node.nodeType === Node.TEXT_NODE) return setText(node, wanted.data);
  for (const name of node.getAttributeNames()) {
    if (!wanted.hasAttribute(name) && name !== "aria-busy") node.removeAttribute(name);
  }
  for (const { name, value } of wanted.attributes) {
    if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
  node.onclick = wanted.onclick;
  patch(node, [...wanted.childNodes]);
}

export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}
