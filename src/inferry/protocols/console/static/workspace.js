// The middle of the page: the chosen model's panel. Each model keeps its own while others are shown.

import { Chat } from "./chat.js";
import { element, fill, note } from "./dom.js";
import { LoadButton } from "./loading.js";
import { keep, recall } from "./storage.js";
import { TASKS } from "./tasks.js";
import { Trial } from "./trial.js";

const NOTES = {
  loading: "It is loading.",
  demand: "It isn't loaded. It loads when a request asks for it.",
  unloaded: "It isn't loaded.",
  unknown: "The server isn't answering. The page keeps trying, and keeps what you have written.",
};

export class Workspace {
  #parent;
  #views = new Map();
  #shown;

  constructor(parent) {
    this.#parent = parent;
    const form = () => (document.querySelector("dialog") ? undefined : this.#shown?.panel?.form);
    const attach = (event, files) => {
      if (!files.length) return;
      event.preventDefault(); // or the browser would leave the page for the file
      form()?.attach([...files]);
    };
    addEventListener("keydown", (event) => event.key === "Escape" && form()?.stop());
    addEventListener("paste", (event) => {
      // Copying from a spreadsheet gives a picture beside the text.
      if (!event.clipboardData.types.includes("text/plain")) attach(event, event.clipboardData.files);
    });
    addEventListener("dragover", (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      parent.classList.add("dropping");
    });
    addEventListener("dragleave", () => parent.classList.remove("dropping"));
    addEventListener("drop", (event) => {
      parent.classList.remove("dropping");
      attach(event, event.dataTransfer.files);
    });
  }

  show(name, model) {
    if (model && !this.#views.has(name)) this.#views.set(name, new ModelView(name));
    this.#shown = model && this.#views.get(name);
    if (!model) {
      const advice = name ? `This server has no model named “${name}”.` : "This server has no models yet.";
      return fill(this.#parent, element("div.view", {}, element("h2", {}, "No model"), note(advice)));
    }
    this.#shown.show(model);
    if (this.#parent.firstChild !== this.#shown.root) this.#parent.replaceChildren(this.#shown.root);
  }
}

class ModelView {
  #loader = new LoadButton();
  #notices = element("div.notices");
  #body = element("div.body");
  #signature;
  panel;

  constructor(name) {
    const title = element("div.title", {}, element("h2", {}, name), this.#loader.button);
    this.root = element("div.view", {}, title, this.#loader.error, this.#notices, this.#body);
  }

  show(model) {
    this.#loader.show(model);
    const words = NOTES[model.state === "unloaded" && model.loader === "demand" ? "demand" : model.state];
    const error = model.error && element("pre.error", { tabIndex: 0 }, `The last load failed. ${model.error}`);
    fill(this.#notices, error, words && note(words));
    // A model that isn't loaded tells no task, and keeps the panel that it last had.
    const known = model.task ? model : recall(`model ${model.name}`);
    const signature = known && JSON.stringify([known.task, known.inputs, known.facts.images]);
    if (!known || signature === this.#signature) return;
    keep(`model ${model.name}`, known);
    this.#signature = signature;
    this.panel?.form.stop();
    this.panel = known.task === "chat" ? new Chat(known) : new Trial(known, TASKS[known.task]);
    this.#body.replaceChildren(this.panel.root);
  }
}
