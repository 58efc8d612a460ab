// The panel of a chat: its turns, the box for the next one, and its options.

import { chatRequest, EXAMPLES, openCalls } from "./conversation.js";
import { button, element, fill } from "./dom.js";
import { Form } from "./form.js";
import { Generation } from "./generation.js";
import { call } from "./server.js";
import { keep, recall } from "./storage.js";
import { pictureField, samplingFields } from "./tasks.js";
import { Transcript } from "./transcript.js";

function fieldsOf(model) {
  const code = { value: "", rows: 3, isCode: true };
  const json = (label, example) => ({ ...code, label, example: () => JSON.stringify(example) });
  return {
    content: { label: "Message", value: "What is a ferry?", rows: 2, entersToSend: true },
    ...(model.facts.images === "yes" && { pictures: { ...pictureField(8), label: "Picture" } }),
    system: { label: "System prompt", value: "", rows: 2 },
    schema: json("JSON Schema for the answer to fill", EXAMPLES.schema),
    tools: json("Tools, as OpenAI writes them", EXAMPLES.tools),
    ...samplingFields(model, 1024),
    must_call: { label: "Must call a tool", value: false },
  };
}

export class Chat {
  #model;
  #turns;
  #cleared = []; // the turns that Undo brings back
  #clear = button("button.quiet", "New chat", () => this.#clearOrUndo());
  #transcript = new Transcript();
  #drawers = new Map(); // by the button that opens each

  constructor(model) {
    this.#model = model;
    this.#turns = recall(`chat ${model.name}`) ?? [];
    this.form = new Form(model, fieldsOf(model), {
      request: () => this.#requestForCurl(),
      submit: () => this.#submit(),
    });
    this.root = element("div.chat", {}, this.#transcript.root, this.#composer());
    this.#settle();
    addEventListener("pagehide", () => this.#transcript.root.ariaBusy === "true" && this.#save());
  }

  #composer() {
    const { root, controls, send, error, curl } = this.form;
    const { content, pictures, ...options } = controls;
    const { previews, chooser } = this.form.input("pictures") ?? {};
    const toggles = [
      this.#drawer("Options", element("div.options", {}, Object.values(options))),
      this.#drawer("curl", curl.root),
    ];
    // Options that change an answer are never wholly out of sight.
    const markOptions = () => {
      const count = ["system", "schema", "tools"].filter((name) => this.form.input(name).value.trim()).length;
      fill(toggles[0], count ? `Options (${count})` : "Options");
    };
    root.oninput = markOptions;
    markOptions();
    const actions = element("div.actions", {}, toggles, chooser, element("span.gap"), this.#clear, send);
    root.append(...this.#drawers.values(), error, element("div.composer", {}, previews, content, actions));
    return root;
  }

  /** One is open at a time. */
  #drawer(label, content) {
    const toggle = button("button.quiet", label, () => {
      for (const [each, drawer] of this.#drawers) {
        drawer.hidden = each !== toggle || !drawer.hidden;
        each.ariaExpanded = !drawer.hidden;
      }
      if (toggle.ariaExpanded === "true") content.querySelector("textarea, button:not([hidden])")?.focus();
    });
    toggle.ariaExpanded = false;
    this.#drawers.set(toggle, element("div.drawer", { hidden: true }, content));
    return toggle;
  }

  /** What the box holds: a message, or the result of a call that waits for one. */
  #draft() {
    const { value: content } = this.form.input("content");
    const pictures = this.form.input("pictures")?.value ?? [];
    const [call] = openCalls(this.#turns);
    if (call) return content.trim() && { role: "tool", content, call, pictures: [] };
    return (content.trim() || pictures.length) && { role: "user", content, pictures };
  }

  /** With nothing in the box, it is the request that got the last reply. */
  #requestForCurl() {
    const last = this.#turns.findLastIndex((turn) => turn.role === "assistant");
    const turns = this.#draft() ? [...this.#turns, this.#draft()] : this.#turns.slice(0, last);
    if (!turns.length) throw new Error("Write a message first.");
    return chatRequest(this.#model, turns, this.form.values());
  }

  #submit() {
    const draft = this.#draft();
    if (!draft) return;
    this.#turns.push(draft);
    this.#cleared = [];
    this.#setDraft({ content: "", pictures: [] }, draft.role);
    this.#transcript.toEnd();
    if (openCalls(this.#turns).length) return this.#show();
    this.form.run((signal) => this.#ask(signal).finally(() => this.#settle()));
  }

  async #ask(signal) {
    const values = this.form.values();
    const [path, body] = chatRequest(this.#model, this.#turns, values);
    const generation = new Generation();
    generation.reply.isJson = Boolean(values.schema.trim());
    this.#turns.push(generation.reply);
    this.#show();
    await generation.follow(await call(path, { body, signal }), () => this.#transcript.show(this.#turns));
  }

  /** After a request or a reload. A turn that got no reply goes back in the box, to be sent again. */
  #settle() {
    const turns = this.#turns;
    const last = turns.at(-1);
    if (last?.role === "assistant") {
      last.ending ??= "stopped";
      if (!(last.content || last.reasoning || last.calls.length || last.speed)) turns.pop();
    }
    if (turns.length && turns.at(-1).role !== "assistant" && !openCalls(turns).length) {
      const { content, pictures, role } = turns.pop();
      const { value: typedSince } = this.form.input("content");
      const kept = pictures.filter((each) => each.address);
      this.#setDraft({ content: [content, typedSince].filter(Boolean).join("\n"), pictures: kept }, role);
    }
    this.#show();
  }

  #setDraft({ content, pictures }, role) {
    this.form.setText("content", content);
    if (role === "user" && this.form.input("pictures")) this.form.input("pictures").value = pictures;
  }

  #clearOrUndo() {
    this.form.stop();
    [this.#turns, this.#cleared] = [this.#cleared, this.#turns];
    fill(this.form.error);
    this.#settle();
    this.form.input("content").focus();
  }

  #show() {
    const [call] = openCalls(this.#turns);
    const label = call ? `Result of ${call.name}` : "Message";
    fill(this.form.controls.content.firstChild, label);
    this.form.input("content").placeholder = call ? `${label}: type what the tool would give` : label;
    fill(this.#clear, this.#cleared.length ? "Undo" : "New chat");
    this.#transcript.show(this.#turns);
    this.form.curl.show();
    this.#save();
  }

  #save() {
    const save = (replacer) => keep(`chat ${this.#model.name}`, this.#turns, replacer);
    const withoutPictures = (name, value) => (name === "address" ? undefined : value);
    if (save() || save(withoutPictures) || !this.#turns.length) return;
    this.form.fail("The browser can't store this chat, so a reload would lose its last turns.");
  }
}
