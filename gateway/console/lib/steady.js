// A live list that holds still under the user's hand.

import { morph } from "./dom.js";

const MS_OF_AIMING = 3000;
let movedAt = -Infinity;
for (const event of ["pointermove", "pointerdown"]) {
  addEventListener(event, () => (movedAt = performance.now()), { passive: true });
}
const hasMouse = matchMedia("(hover: hover)");
const isAiming = () => performance.now() - movedAt < MS_OF_AIMING;

function isInUse(list) {
  if (list.querySelector(":focus-visible") || (isAiming() && list.matches(":hover"))) return true;
  return hasMouse.matches && Boolean(list.querySelector("button:hover"));
}

/** Whether a row more or fewer would move the control that the user is about to press. */
function isAboveTarget(list) {
  const target = isAiming() && document.querySelector("main :is(a, button):hover");
  return target && target.getBoundingClientRect().top >= list.getBoundingClientRect().bottom;
}

/**
 * Gives `update(items, find)`. While the list is in use its rows keep their places: new ones go last, and
 * `render(item, isGone)` is told of those that should have left. `find(id)` may know one that is not among `items`.
 */
export function steady(list, idOf, render) {
  let shown = new Map();
  return (items, find) => {
    const fresh = new Map(items.map((item) => [idOf(item), item]));
    let ids = [...fresh.keys()];
    if (isInUse(list)) ids = [...new Set([...shown.keys(), ...ids])].slice(0, Math.max(shown.size, ids.length + 3));
    else if (shown.size && shown.size !== ids.length && isAboveTarget(list)) ids = [...shown.keys()];
    const next = new Map();
    for (const id of ids) {
      const [before, item] = [shown.get(id), fresh.get(id) ?? find?.(id)];
      const node = render(item ?? before.item, !item);
      if (before) morph(before.node, node);
      next.set(id, { item: item ?? before.item, node: before?.node ?? node });
    }
    for (const [id, { node }] of shown) if (!next.has(id)) node.remove();
    [...next.values()].forEach(({ node }, at) => list.children[at] === node || list.insertBefore(node, list.children[at]));
    shown = next;
  };
}

/** The first few in this order, without sorting them all. */
export function best(items, most, compare) {
  let kept = [];
  let worst;
  for (const item of items) {
    if (worst !== undefined && compare(item, worst) >= 0) continue;
    if (kept.push(item) < 2 * most) continue;
    kept = kept.sort(compare).slice(0, most);
    worst = kept.at(-1);
  }
  return kept.sort(compare).slice(0, most);
}

export const inOrder = (a, b) => (a < b ? -1 : a > b ? 1 : 0);
