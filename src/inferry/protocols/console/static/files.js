// A field of pictures or a recording. Each goes into the request as a data: address.

import { button, element } from "./dom.js";
import { size } from "./figures.js";

const BASE64_GROWTH = 4 / 3;

export class FileField {
  #field;
  #limit;
  #onChange;
  #files = [];
  #picker;
  previews = element("div.previews");

  constructor(name, field, model, onChange) {
    [this.#field, this.#limit, this.#onChange] = [field, model.body_bytes / BASE64_GROWTH, onChange];
    const { accept, most, label } = field;
    this.#picker = element("input", { name, type: "file", accept, multiple: most > 1, hidden: true });
    const choose = button("button", label, () => this.#picker.click());
    this.chooser = element("span", {}, choose, this.#picker);
    const hint = element("span.note", {}, "or drop or paste it here");
    this.root = element("div.dropzone", {}, this.previews, this.chooser, hint);
  }

  /** Each as `{name, address}`. */
  get value() {
    return this.#files;
  }

  set value(files) {
    this.#files = files;
    this.previews.replaceChildren(...files.map((file) => this.#removable(file)));
    this.#onChange();
  }

  /** A field for one file takes a new one in its place. */
  async add(files) {
    const { accept, most, noun } = this.#field;
    const held = () => (most > 1 ? this.#files : []);
    this.#picker.value = ""; // so that the same file can be chosen again
    if (held().length + files.length > most) throw new Error(`It takes at most ${most} at a time.`);
    for (const file of files) {
      // A file of no known type is left for the server to judge.
      if (file.type && !accept.includes(file.type.split("/")[0])) throw new Error(`${file.name} isn't ${noun}.`);
      if (file.size > this.#limit) {
        throw new Error(`${file.name} has ${size(file.size)}, and this page can send ${size(this.#limit)}.`);
      }
    }
    const read = await Promise.all(files.map(async (file) => ({ name: file.name, address: await addressOf(file) })));
    if (read.length) this.value = [...held(), ...read];
  }

  #removable(file) {
    const remove = button("button.quiet.small", "×", () => {
      this.value = this.#files.filter((each) => each !== file);
      this.chooser.firstChild.focus();
    });
    remove.ariaLabel = `Remove ${file.name}`;
    const isSound = this.#field.accept.startsWith("audio");
    const look = isSound ? element("audio", { src: file.address, controls: true }) : picture(file);
    return element("div.preview", {}, look, element("small", {}, file.name), remove);
  }
}

export const picture = ({ name, address }) => element("img", { src: address, alt: name });

function addressOf(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} can't be read. Is it a folder?`));
    reader.readAsDataURL(file);
  });
}
