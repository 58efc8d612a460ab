// The panel in which a model is tried: a form, its answer, and the same request for curl.

import { element, figure, fill } from "./dom.js";
import { TASKS } from "./tasks.js";

const COMMAND_CHARACTERS = 100_000; // Linux takes no argument much longer

export class Trial {
  #model;
  #task;
  #inputs = {};
  #history = [];
  #running;
  #answer = element("div.answer", { ariaLive: "polite" });
  #timing = element("span.note");
  #send = element("button.primary", {}, "Send");
  #curl = element("pre.curl");

  constructor(model) {
    this.#model = model;
    this.#task = TASKS[model.task];
    const fields = Object.entries(this.#task.fields(model)).map((each) => this.#field(...each));
    const isChat = model.task === "chat";
    const clear = isChat && button("New chat", () => this.#clear());
    const actions = element("div.actions", {}, this.#timing, clear, this.#send);
    const form = element("form", { noValidate: true }, fields, actions);
    form.oninput = () => this.#showCurl();
    form.onsubmit = (event) => {
      event.preventDefault();
      if (this.#running) this.stop();
      else this.#run();
    };
    form.onkeydown = (event) => {
      const sends = event.ctrlKey || event.metaKey || (isChat && !event.shiftKey);
      if (event.key !== "Enter" || !sends || event.isComposing || event.target.type === "button") return;
      event.preventDefault();
      if (!this.#running) this.#run();
    };
    const copy = button("Copy", () => this.#copy());
    const command = element("div.command", {}, element("h3", {}, "The same with curl"), copy, this.#curl);
    this.parts = isChat ? [this.#answer, form, command] : [form, this.#answer, command];
    this.#showCurl();
  }

  stop() {
    this.#running?.abort();
  }

  #field(name, { label, value, rows, step, isCode, accept }) {
    if (accept) return this.#fileField(name, label, accept);
    const input = rows
      ? element(isCode ? "textarea.code" : "textarea", { name, value, rows, spellcheck: false })
      : element("input", { name, type: "number", min: 0, step, value });
    this.#inputs[name] = input;
    return element(rows ? "label.wide" : "label", {}, label, input);
  }

  /** The file goes into the request as a data: address. */
  #fileField(name, label, accept) {
    const input = element("input", { name, type: "file", accept });
    const reader = new FileReader();
    this.#inputs[name] = { value: "" };
    input.onchange = () => input.files.length && reader.readAsDataURL(input.files[0]);
    reader.onload = () => {
      this.#inputs[name].value = reader.result;
      this.#showCurl();
    };
    return element("label.wide", {}, label, input);
  }

  #request() {
    const read = (input) => (input.type === "number" ? input.valueAsNumber : input.value);
    const values = Object.entries(this.#inputs).map(([name, input]) => [name, read(input)]);
    const [path, body] = this.#task.request(this.#model, Object.fromEntries(values), this.#history);
    return [new URL(path, location.href).href, body];
  }

  #showCurl() {
    const [url, body] = this.#request();
    const quoted = (word) => `'${word.replaceAll("'", "'\\''")}'`;
    const isLong = body.length > COMMAND_CHARACTERS;
    const data = isLong ? "-d @request.json  # save the request there" : `--data-raw ${quoted(body)}`;
    fill(this.#curl, `curl ${quoted(url)} \\\n  -H 'Content-Type: application/json' \\\n  ${data}`);
  }

  #copy() {
    getSelection().selectAllChildren(this.#curl);
    // A page that is served over plain HTTP has no clipboard object.
    if (navigator.clipboard) navigator.clipboard.writeText(this.#curl.textContent);
    else document.execCommand("copy");
  }

  #clear() {
    this.stop();
    this.#history = [];
    fill(this.#answer);
    this.#showCurl();
  }

  async #run() {
    const [url, body] = this.#request();
    const began = performance.now();
    const place = this.#makePlace();
    this.#running = new AbortController();
    fill(this.#send, "Stop");
    fill(this.#timing);
    try {
      const headers = { "Content-Type": "application/json" };
      const response = await fetch(url, { method: "POST", headers, body, signal: this.#running.signal });
      if (response.headers.get("content-type")?.startsWith("text/event-stream")) {
        await this.#follow(response, place);
      } else {
        const source = await response.text();
        const answer = parse(source);
        if (!response.ok) throw new Error(causeOf(answer) ?? `${response.status}: ${source}`);
        fill(place, this.#task.show(answer, source));
      }
      fill(this.#timing, `${figure(performance.now() - began)} ms`);
    } catch (error) {
      if (error.name !== "AbortError") place.after(element("pre.error", { role: "alert" }, error.message));
    }
    this.#running = undefined;
    fill(this.#send, "Send");
    if (this.#model.task === "chat") this.#remember(place);
  }

  #makePlace() {
    const place = element(this.#model.task === "chat" ? "div.turn" : "div.result");
    if (this.#model.task !== "chat") {
      fill(this.#answer, place);
      return place;
    }
    this.#answer.append(element("div.turn.user", {}, this.#inputs.content.value), place);
    this.#inputs.content.value = "";
    return place;
  }

  /** A message that got no reply is given back, to be sent again. */
  #remember(place) {
    if (!place.isConnected) return;
    const asked = place.previousSibling;
    if (place.textContent) {
      const reply = { role: "assistant", content: place.textContent };
      this.#history.push({ role: "user", content: asked.textContent }, reply);
    } else {
      this.#inputs.content.value ||= asked.textContent;
      asked.remove();
      place.remove();
    }
  }

  async #follow(response, place) {
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    let rest = "";
    for (let read; !(read = await reader.read()).done; ) {
      const events = (rest + read.value).split("\n\n");
      rest = events.pop();
      for (const source of events.map((event) => event.slice("data: ".length))) {
        if (source === "[DONE]") return;
        const event = parse(source);
        if (causeOf(event)) throw new Error(causeOf(event));
        place.append(this.#task.piece(event, source) ?? "");
      }
      this.#answer.scrollTop = this.#answer.scrollHeight;
    }
  }
}

function button(label, onclick) {
  return element("button", { type: "button", onclick }, label);
}

/** A tensor's NaN is no JSON, and neither is a proxy's error page. */
function parse(source) {
  try {
    return JSON.parse(source);
  } catch {
    return undefined;
  }
}

function causeOf(answer) {
  return answer?.error?.message ?? answer?.error;
}
