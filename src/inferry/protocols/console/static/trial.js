// The panel of a model that answers one request at a time.

import { element, fill } from "./dom.js";
import { duration } from "./figures.js";
import { Form } from "./form.js";
import { Generation } from "./generation.js";
import { call, eventsOf, parse } from "./server.js";
import { footer } from "./turns.js";

export class Trial {
  #model;
  #task;
  #result = element("div.result", { ariaLive: "polite" });
  #timing = element("span.note");

  constructor(model, task) {
    [this.#model, this.#task] = [model, task];
    const request = () => task.request(model, this.form.values());
    const submit = () => this.form.run((signal) => this.#send(signal));
    this.form = new Form(model, task.fields(model), { request, submit });
    const { root, controls, send, error, curl } = this.form;
    root.append(...Object.values(controls), element("div.actions", {}, this.#timing, send));
    this.root = element("div.trial", {}, root, error, this.#result, curl.root);
    curl.show();
    task.prepare?.(model, this.form);
  }

  async #send(signal) {
    const values = this.form.values();
    const [path, body] = this.#task.request(this.#model, values);
    const began = performance.now();
    fill(this.#result);
    fill(this.#timing);
    const response = await call(path, { body, signal });
    if (this.#model.task === "complete") {
      await this.#generate(response, began);
    } else if (response.headers.get("content-type")?.startsWith("text/event-stream")) {
      const output = this.#result.appendChild(element("div.output"));
      for await (const each of eventsOf(response)) output.append(this.#task.piece(...each) ?? "");
      if (!output.textContent) output.append(element("span.note", {}, "The answer is empty."));
    } else {
      const source = await response.text();
      fill(this.#result, this.#task.show(parse(source), source, values));
    }
    fill(this.#timing, duration(performance.now() - began));
  }

  async #generate(response, began) {
    const generation = new Generation(began);
    const { reply } = generation;
    const draw = () => fill(this.#result, element("div.output", {}, reply.content), footer(reply));
    await generation.follow(response, draw);
  }
}
