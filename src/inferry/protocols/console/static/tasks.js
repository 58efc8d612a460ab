// For each kind of model: the fields of its form, the request that they make, and its answer's look.

import { element } from "./dom.js";

const SENTENCE = "The ferry left on time, and the crossing was lovely.";
const FILLED_ELEMENTS = 1 << 20; // the most that a sample tensor is given
const SHOWN_CHARACTERS = 20_000;

const text = (label, value, rows = 3) => ({ label, value, rows });
const number = (label, value, step) => ({ label, value, step });
const image = { input: { label: "Image: choose a file, or drop one here", accept: "image/*" } };
const SHOWN_LABELS = 10; // of the thousand that an image classifier may have
const sampling = { max_tokens: number("Max tokens", 128, 1), temperature: number("Temperature", 0, 0.1) };
const lines = (value) => value.split("\n").map((line) => line.trim()).filter(Boolean);
const named = (path, model, fields) => [path, JSON.stringify({ model: model.name, ...fields })];
export const inPath = (model) => model.name.split("/").map(encodeURIComponent).join("/");
const labelBars = ({ data }) => bars(data[0].labels.map(({ label, score }) => [label, score]));

export const TASKS = {
  chat: {
    title: "Chat",
    takes: "messages",
    gives: "a reply",
    fields: () => ({ content: text("Message", "What is a ferry?", 2), ...sampling }),
    request: (model, { content, ...options }, history) => {
      const messages = [...history, { role: "user", content }];
      return named("v1/chat/completions", model, { messages, ...options, stream: true });
    },
    piece: (event) => event.choices[0]?.delta.content,
  },
  complete: {
    title: "Completion",
    takes: "a prompt",
    gives: "text",
    fields: () => ({ prompt: text("Prompt", "A ferry is"), ...sampling }),
    request: (model, fields) => named("v1/completions", model, { ...fields, stream: true }),
    piece: (event) => event.choices[0]?.text,
  },
  classify: {
    title: "Classifier",
    takes: "text",
    gives: "labels with scores",
    fields: () => ({ input: text("Text", SENTENCE) }),
    request: (model, fields) => named("v1/classify", model, fields),
    show: labelBars,
  },
  "zero-shot": {
    title: "Zero-shot",
    takes: "text and labels",
    gives: "labels with scores",
    fields: () => ({
      input: text("Text", SENTENCE, 2),
      labels: text("Labels, one on each line", "travel\ncooking\nsport"),
    }),
    request: (model, { input, labels }) => named("v1/zero-shot", model, { input, labels: lines(labels) }),
    show: labelBars,
  },
  tag: {
    title: "Tagger",
    takes: "text",
    gives: "spans with labels",
    fields: () => ({ input: text("Text", "The ferry leaves Dover for Calais.") }),
    request: (model, fields) => named("v1/tag", model, fields),
    show: ({ data: [{ spans }] }) =>
      spans.length
        ? bars(spans.map((span) => [`${span.text} (${span.label})`, span.score]))
        : [element("p.note", {}, "No spans.")],
  },
  rerank: {
    title: "Reranker",
    takes: "a query and documents",
    gives: "a ranking",
    fields: () => ({
      query: text("Query", "What is a ferry?", 1),
      documents: text("Documents, one on each line", "A wren is a bird.\nA ferry is a boat."),
    }),
    request: (model, { query, documents }) =>
      named("v1/rerank", model, { query, documents: lines(documents), return_documents: true }),
    show: ({ results }) => bars(results.map((each) => [each.document.text, each.relevance_score])),
  },
  embed: {
    title: "Embeddings",
    takes: "text",
    gives: "a vector",
    fields: () => ({ input: text("Text", SENTENCE) }),
    request: (model, fields) => named("v1/embeddings", model, fields),
    show: vector,
  },
  "classify-image": {
    title: "Image classifier",
    takes: "an image",
    gives: "labels with scores",
    fields: () => image,
    request: (model, fields) => named("v1/classify", model, fields),
    show: (answer) => labelBars(answer).slice(0, SHOWN_LABELS),
  },
  "zero-shot-image": {
    title: "Zero-shot images",
    takes: "an image and labels",
    gives: "labels with scores",
    fields: () => ({ ...image, labels: text("Labels, one on each line", "a ferry\na bird\na cake") }),
    request: (model, { input, labels }) => named("v1/zero-shot", model, { input, labels: lines(labels) }),
    show: labelBars,
  },
  "embed-image": {
    title: "Image embeddings",
    takes: "an image",
    gives: "a vector",
    fields: () => image,
    request: (model, fields) => named("v1/embeddings", model, fields),
    show: vector,
  },
  transcribe: {
    title: "Speech to text",
    takes: "a recording",
    gives: "text",
    fields: () => ({ file: { label: "Recording: choose a file, or drop one here", accept: "audio/*,video/*" } }),
    request: (model, fields) => named("v1/audio/transcriptions", model, { ...fields, stream: true }),
    piece: (event) => event.delta,
  },
  function: {
    title: "Function",
    takes: "an item of JSON",
    gives: "an item of JSON",
    fields: () => ({ item: { ...text("Item, as JSON", '"an item"'), isCode: true } }),
    request: (model, { item }) => [`predict/${inPath(model)}`, item],
    show: (_, source) => verbatim(source),
  },
  tensors: {
    title: "Tensors",
    fields: (model) => ({ body: { ...text("Request", sample(model), 8), isCode: true } }),
    request: (model, { body }) => [
      `v2/models/${inPath(model)}/${model.streams ? "generate_stream" : "infer"}`,
      body,
    ],
    // As the server wrote it, since parsing would round a 64-bit integer.
    show: (_, source) => verbatim(source.replaceAll('{"name":', '\n  {"name":')),
    piece: (_, source) => `${source}\n`,
  },
};

function vector({ data: [{ embedding }] }) {
  return [
    element("p.note", {}, `${embedding.length} dimensions`),
    element("pre", {}, embedding.map((value) => value.toFixed(4)).join(", ")),
  ];
}

function verbatim(source) {
  const more = source.length - SHOWN_CHARACTERS;
  const note = more > 0 && element("p.note", {}, `And ${more.toLocaleString("en")} more characters.`);
  return [element("pre", {}, source.slice(0, SHOWN_CHARACTERS)), note];
}

function bars(scores) {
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

/** A request that fits the model's inputs, with 1 for each size that is free. */
function sample({ inputs, streams }) {
  const needed = inputs.filter((input) => !input.optional);
  const filled = (needed.length ? needed : inputs).map(({ name, datatype, shape: sizes }) => {
    const shape = sizes.map(Math.abs);
    const count = shape.reduce((product, size) => product * size, 1);
    const value = { BOOL: true, BYTES: "text" }[datatype] ?? 1;
    return { name, datatype, shape, data: Array(count > FILLED_ELEMENTS ? 0 : count).fill(value) };
  });
  if (streams) return JSON.stringify(Object.fromEntries(filled.map((each) => [each.name, each.data])));
  return `{"inputs": [\n${filled.map((each) => `  ${JSON.stringify(each)}`).join(",\n")}\n]}`;
}
