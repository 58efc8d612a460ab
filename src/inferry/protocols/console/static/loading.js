// The button that loads or unloads a model.

import { button, element, fill } from "./dom.js";
import { askForKey, isAboutKey } from "./keys.js";
import { call, inPath, keys } from "./server.js";

const LABELS = { load: ["Load", "Loading…"], unload: ["Unload", "Unloading once idle…"] };
const NEWS_MS = 2000; // by when the page has heard of a load that has ended

export class LoadButton {
  #model;
  #isAsked = false; // until the model's state shows the outcome
  button = button("button.small", "", () => this.#press());
  error = element("p.error", { role: "alert" });

  show(model) {
    if (model.state !== this.#model?.state) this.#isAsked = false;
    this.#model = model;
    const action = this.#action();
    this.button.hidden = !action;
    this.button.ariaDisabled = this.#isBusy(); // `disabled` would drop the focus
    fill(this.button, LABELS[action]?.[Number(this.#isBusy())]);
  }

  #isBusy() {
    return this.#isAsked || this.#model.state === "loading";
  }

  #action() {
    const { loader, can_unload, state, facts } = this.#model;
    if (!loader || state === "unknown" || facts.replicas > 1) return undefined; // it would reach one replica
    return state === "ready" ? can_unload && "unload" : "load";
  }

  #setAsked(isAsked) {
    this.#isAsked = isAsked;
    this.show(this.#model);
  }

  async #press() {
    if (this.#isBusy()) return;
    const [action, name] = [this.#action(), inPath(this.#model.name)];
    const isOnDemand = this.#model.loader === "demand";
    fill(this.error);
    this.#setAsked(true);
    try {
      const isDone = await asAdmin(isOnDemand ? `console/${action}/${name}` : `v2/repository/models/${name}/${action}`);
      if (!isDone) this.#setAsked(false);
      else if (action === "load") setTimeout(() => this.#action() === "load" && this.#setAsked(false), NEWS_MS);
    } catch (error) {
      this.#setAsked(false);
      // The cause of a failed load comes with the model's state.
      if (!error.message.includes("failed to load")) fill(this.error, error.message);
    }
  }
}

/** Whether it was done: the user may decline to give the admin key. */
async function asAdmin(path) {
  let failure;
  const attempt = (key) =>
    call(path, { body: "{}", key }).catch((error) => {
      if (isAboutKey(error)) throw error;
      failure = error;
    });
  try {
    await attempt(keys.admin);
  } catch {
    keys.admin = await askForKey("admin", attempt);
    if (!keys.admin) return false;
  }
  if (failure) throw failure;
  return true;
}
