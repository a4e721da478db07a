// One visit to a page. All that it follows ends when the user leaves.

import { query } from "./api.js";
import { Copy, link } from "./live.js";
import { state } from "./state.js";

const LEAST_MS_BETWEEN_DRAWINGS = 200;

export const href = (page, values = {}) => `#/${page}${query(values)}`;

export class Page {
  #leaving = new AbortController();
  signal = this.#leaving.signal;

  constructor(root, params) {
    this.root = root;
    this.params = params;
  }

  leave = () => this.#leaving.abort();
  onLeave = (work) => (this.signal.aborted ? work() : this.signal.addEventListener("abort", work));

  /** It runs at once, but for calls that come soon after, which make one more run. Its `now` never waits. */
  paced(work, apartMs = LEAST_MS_BETWEEN_DRAWINGS) {
    let isResting = false;
    let isDue = false;
    const run = () => {
      isDue = isResting;
      if (isResting || this.signal.aborted) return;
      isResting = true;
      setTimeout(() => {
        isResting = false;
        if (isDue) run();
      }, apartMs);
      work();
    };
    return Object.assign(run, { now: () => this.signal.aborted || work() });
  }

  /** Now, and at each of these events of `state`. Gives a way to ask for more. */
  draw(events, work) {
    const run = this.paced(work);
    for (const event of events) state.addEventListener(event, run, { signal: this.signal });
    run();
    return run;
  }

  /** A paced `onChange` does not keep the user waiting for the first whole copy. */
  follow(wanted, onChange) {
    let wasReady = false;
    const copy = new Copy(wanted, (rows) => {
      ((copy.isReady && !wasReady && onChange.now) || onChange)(rows);
      wasReady = copy.isReady;
    });
    this.onLeave(() => copy.close());
    return copy;
  }

  /** After a time in which changes were missed. */
  onResume(work) {
    link.addEventListener("state", () => link.state === "live" && work(), { signal: this.signal });
  }
}
