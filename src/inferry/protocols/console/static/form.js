// What every panel has: fields that outlive a reload, Send and Stop, an error, and a curl line.

import { CurlLine } from "./curl.js";
import { button, element, fill } from "./dom.js";
import { FileField } from "./files.js";
import { keep, recall } from "./storage.js";

export class Form {
  #storedAs;
  #edits;
  #fields;
  #inputs = {};
  #running;
  /** Each field with its label, for the panel to lay out. */
  controls = {};
  send = element("button.primary", {}, "Send");
  error = element("p.error", { role: "alert" });
  root = element("form", { noValidate: true });

  /** `request()` gives the path and body that the fields make, and `submit()` sends them. */
  constructor(model, fields, { request, submit }) {
    this.#storedAs = `fields ${model.task} ${model.name}`;
    this.#edits = recall(this.#storedAs) ?? {};
    this.#fields = fields;
    this.curl = new CurlLine(request);
    for (const [name, field] of Object.entries(fields)) {
      const input = field.accept ? new FileField(name, field, model, () => this.curl.show()) : this.#input(name);
      this.#inputs[name] = input;
      this.controls[name] = input.root ?? this.#labelled(name);
    }
    this.root.onchange = ({ target }) => target.type === "file" && this.attach([...target.files]);
    this.root.onsubmit = (event) => {
      event.preventDefault();
      if (this.#running) this.stop();
      else submit();
    };
    this.root.onkeydown = (event) => {
      const isLine = event.target instanceof HTMLInputElement && event.target.type !== "file";
      const isMessage = fields[event.target.name]?.entersToSend && !event.shiftKey;
      const sends = event.ctrlKey || event.metaKey || isLine || isMessage;
      if (event.key !== "Enter" || !sends || event.isComposing) return;
      event.preventDefault();
      if (!this.#running) submit();
    };
  }

  input(name) {
    return this.#inputs[name];
  }

  /** A number that is left blank is left out. */
  values() {
    const read = ([name, input]) => {
      if (input.validity?.badInput) throw new Error(`${this.#fields[name].label} must be a number.`);
      if (input.type === "number") return [name, input.value ? input.valueAsNumber : undefined];
      return [name, input.type === "checkbox" ? input.checked : input.value];
    };
    return Object.fromEntries(Object.entries(this.#inputs).map(read));
  }

  setText(name, value) {
    this.#inputs[name].value = this.#edits[name] = value;
    this.#saveEdits();
  }

  async attach(files) {
    const field = Object.values(this.#inputs).find((input) => input instanceof FileField);
    fill(this.error);
    if (field) await field.add(files).catch((error) => this.fail(error.message));
    else this.fail("This model takes no files.");
  }

  /** Runs `work(signal)`, with Stop in place of Send. What it throws is shown. */
  async run(work) {
    this.#running = new AbortController();
    fill(this.error);
    fill(this.send, "Stop");
    try {
      await work(this.#running.signal);
    } catch (error) {
      if (error.name !== "AbortError") this.fail(error.message);
    }
    this.#running = undefined;
    fill(this.send, "Send");
    this.curl.show();
  }

  stop() {
    this.#running?.abort();
  }

  fail(message) {
    fill(this.error, message);
    this.error.scrollIntoView({ block: "nearest" });
  }

  #input(name) {
    const field = this.#fields[name];
    const { rows, step, isCode, placeholder = "" } = field;
    const made = rows
      ? element(isCode ? "textarea.code" : "textarea", { name, rows, placeholder, spellcheck: false })
      : element("input", step ? { name, type: "number", min: 0, step, placeholder } : { name, type: "checkbox" });
    made[propertyOf(field)] = this.#edits[name] ?? field.value;
    made.oninput = () => {
      this.#edits[name] = made[propertyOf(field)];
      this.#saveEdits();
    };
    return made;
  }

  #labelled(name) {
    const { label, rows, step, example } = this.#fields[name];
    const kind = rows ? "wide" : step ? "narrow" : "check";
    const made = element(`label.${kind}`, {}, element("span", {}, label), this.#inputs[name]);
    if (!example) return made;
    const useExample = button("button.quiet.small", "Use an example", async () => {
      this.#inputs[name].value = await example();
      this.#inputs[name].dispatchEvent(new Event("input", { bubbles: true }));
    });
    return element("div.field", {}, made, useExample);
  }

  #saveEdits() {
    if (!keep(this.#storedAs, this.#edits)) this.fail("The browser can't store this, so a reload would lose it.");
    this.curl.show();
  }
}

const propertyOf = ({ rows, step }) => (rows || step ? "value" : "checked");
