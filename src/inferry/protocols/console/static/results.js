// How answers look: scores, vectors and raw text.

import { element, note } from "./dom.js";
import { counted } from "./figures.js";

const SHOWN_CHARACTERS = 20_000;

/** The server marks each input that it cut to fit the model. */
export function cutNotice(entries, noun = "text") {
  const numbers = entries.filter((each) => each.truncated).map((each) => each.index + 1);
  if (!numbers.length) return undefined;
  const which = entries.length > 1 ? `${noun} ${numbers.toSorted((a, b) => a - b).join(", ")}` : `the ${noun}`;
  return element("p.warning", {}, `Too long for this model, so only a part was read: ${which}.`);
}

export function bars(scores) {
  return scores.map(([label, score]) =>
    element(
      "div.score",
      {},
      element("span", {}, label),
      element("span.code", {}, score.toFixed(3)),
      element("progress", { value: Math.max(score, 0), max: 1, ariaLabel: label }),
    ),
  );
}

export function verbatim(source) {
  const more = source.length - SHOWN_CHARACTERS;
  const rest = more > 0 && note(`And ${counted(more, "more character")}.`);
  return [element("pre", { tabIndex: 0 }, source.slice(0, SHOWN_CHARACTERS)), rest];
}

/** The vectors of the things `names`, and how alike each two are. */
export function embeddings(entries, names) {
  const vectors = entries.map((each) => each.embedding);
  const listed = vectors.map((vector) => element("pre", { tabIndex: 0 }, vector.map((x) => x.toFixed(4)).join(", ")));
  const summary = element("summary", {}, `${counted(vectors.length, "vector")} of ${vectors[0].length} dimensions`);
  const alone = vectors.length === 1;
  const numbers = element("details", { open: alone }, summary, listed);
  return [cutNotice(entries), !alone && similarities(vectors, names), numbers];
}

function similarities(vectors, names) {
  const dot = (a, b) => a.reduce((sum, x, i) => sum + x * b[i], 0);
  const cell = (a, b) => {
    const cosine = dot(a, b) / Math.sqrt(dot(a, a) * dot(b, b));
    const made = element(a === b ? "td.same" : "td", {}, cosine.toFixed(2));
    made.style.setProperty("--likeness", Math.max(0, cosine));
    return made;
  };
  const title = (i) => element("th", { scope: "row", title: names[i] }, element("small", {}, `${i + 1}`), names[i]);
  const head = vectors.map((_, i) => element("th", { scope: "col" }, `${i + 1}`));
  const rows = vectors.map((a, i) => element("tr", {}, title(i), vectors.map((b) => cell(a, b))));
  const table = element("table.matrix", {}, element("tr", {}, element("th", {}, "Cosine similarity"), head), rows);
  return element("div.table", { tabIndex: 0 }, table);
}
