// The same request, as a line for a shell.

import { button, copyButton, element, fill, note } from "./dom.js";
import { addressOf, keys } from "./server.js";

const INLINE_CHARACTERS = 10_000; // a longer body goes in a file
const FILE = "request.json";

const quoted = (word) => `'${word.replaceAll("'", "'\\''")}'`;

export class CurlLine {
  #request;
  #line = element("pre.curl", { tabIndex: 0 });
  #hint = note();
  #save = button("button.small", `Save ${FILE}`, () => this.#download());
  #copy = copyButton(() => this.#line.textContent);
  #title = element("h3", {}, "The same with curl");
  root = element("div.command", {}, this.#title, this.#save, this.#copy, this.#line, this.#hint);

  /** `request()` gives the path and the body, or throws what is missing. */
  constructor(request) {
    this.#request = request;
  }

  show() {
    let path, body;
    try {
      [path, body] = this.#request();
    } catch (error) {
      fill(this.#hint, error.message);
    }
    this.#line.hidden = this.#copy.hidden = !path;
    this.#save.hidden = !path || body.length <= INLINE_CHARACTERS;
    if (!path) return;
    const parts = [
      `curl ${quoted(addressOf(path))}`,
      keys.api && '-H "Authorization: Bearer $INFERRY_API_KEY"',
      "-H 'Content-Type: application/json'",
      this.#save.hidden ? `--data-raw ${quoted(body)}` : `--data-binary @${FILE}`,
    ];
    fill(this.#line, parts.filter(Boolean).join(" \\\n  "));
    fill(this.#hint, keys.api && "It reads the key from INFERRY_API_KEY, so set that first.");
  }

  #download() {
    const href = URL.createObjectURL(new Blob([this.#request()[1]], { type: "application/json" }));
    element("a", { href, download: FILE }).click();
    URL.revokeObjectURL(href);
  }
}
