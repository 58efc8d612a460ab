// The box of a chat's turns. It follows a growing answer, unless the reader has scrolled up.

import { element } from "./dom.js";
import { viewOf } from "./turns.js";

const SLACK_PIXELS = 4;

export class Transcript {
  #views = new WeakMap();
  #turns = element("div.turns");
  #follows = true;
  #top = 0;
  root = element("div.transcript", { role: "log", ariaLabel: "The chat", tabIndex: 0 }, this.#turns);

  constructor() {
    const box = this.root;
    box.onscroll = () => {
      const isAtEnd = box.scrollHeight - box.clientHeight - box.scrollTop < SLACK_PIXELS;
      if (isAtEnd || box.scrollTop < this.#top) this.#follows = isAtEnd;
      this.#top = box.scrollTop;
    };
    const observer = new ResizeObserver(() => this.#follows && this.toEnd());
    observer.observe(box);
    observer.observe(this.#turns);
  }

  /** Turns come and go only at the end, and only the last one changes. */
  show(turns) {
    const shown = this.#turns.children;
    while (shown.length > turns.length) this.#turns.lastChild.remove();
    this.#views.get(turns.at(-1))?.draw?.();
    for (const turn of turns.slice(shown.length)) {
      this.#views.set(turn, viewOf(turn));
      this.#turns.append(this.#views.get(turn).root);
    }
    // A screen reader then reads an answer once, when it is whole.
    this.root.ariaBusy = turns.at(-1)?.role === "assistant" && !turns.at(-1).ending;
  }

  toEnd() {
    this.#follows = true;
    this.root.scrollTop = this.root.scrollHeight;
    this.#top = this.root.scrollTop;
  }
}
