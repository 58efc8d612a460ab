// The list of models, and how many of them are well.

import { element, fill } from "./dom.js";
import { size } from "./figures.js";
import { TASKS } from "./tasks.js";

export const linkTo = (name) => `#${new URLSearchParams({ model: name })}`;

const isTroubled = (model) => Boolean(model.error) || ["failed", "stopped"].includes(model.state);

export class ModelList {
  #parent;
  #links = new Map();
  #chosen;

  constructor(parent) {
    this.#parent = parent;
  }

  /** Those in trouble come first. A model keeps its link, so that the focus can stay there. */
  show(models, chosen) {
    const sorted = models.toSorted((a, b) => isTroubled(b) - isTroubled(a));
    const links = sorted.map((model) => this.#link(model, model === chosen));
    const shown = this.#parent.children;
    if (links.length !== shown.length || links.some((link, i) => link !== shown[i])) {
      const focused = links.find((link) => link === document.activeElement);
      this.#parent.replaceChildren(...links);
      focused?.focus();
    }
    if (chosen?.name !== this.#chosen) this.#reveal(this.#links.get(chosen?.name));
    this.#chosen = chosen?.name;
  }

  /** By hand, since scrollIntoView would also move where the Tab key starts from. */
  #reveal(link) {
    if (!link) return;
    const [inner, outer] = [link, this.#parent].map((each) => each.getBoundingClientRect());
    const beyond = (start, end) => Math.min(0, inner[start] - outer[start]) + Math.max(0, inner[end] - outer[end]);
    this.#parent.scrollBy(beyond("left", "right"), beyond("top", "bottom"));
  }

  #link({ name, state, task, facts, error }, isChosen) {
    if (!this.#links.has(name)) this.#links.set(name, element("a", { href: linkTo(name) }));
    const link = this.#links.get(name);
    const memory = facts.memory_bytes >= 2 ** 20 && size(facts.memory_bytes);
    const about = error && state !== "failed" ? ["A load failed"] : [TASKS[task]?.title ?? facts.action, memory];
    const owner = name.slice(0, name.lastIndexOf("/") + 1);
    link.ariaCurrent = isChosen ? "true" : null;
    fill(
      link,
      element("strong", {}, element("span.owner", {}, owner), name.slice(owner.length)),
      element("small", {}, about.filter(Boolean).join(" · ")),
      element(`span.state.${state}`, {}, state),
    );
    return link;
  }
}

/** The badge's state and text, and a link to a model that isn't well. */
export function healthOf(models) {
  // A folder that nobody has loaded isn't served. A model that loads on demand is.
  const active = models.filter((each) => each.state !== "unloaded");
  const dormant = models.filter((each) => each.state === "unloaded" && each.loader === "demand");
  const unready = active.filter((each) => each.state !== "ready");
  const troubled = [...active, ...dormant].find(isTroubled);
  const first = troubled ?? unready[0];
  const state = troubled ? "failed" : first ? "loading" : "ready";
  const counts = [
    active.length && `${active.length - unready.length} of ${active.length} ready`,
    dormant.length && `${dormant.length} on demand`,
  ];
  return [state, counts.filter(Boolean).join(", ") || "No model is loaded", first && linkTo(first.name)];
}
