// For each kind of model: the fields of its form, the request that they make, and its answer's look.

import { note } from "./dom.js";
import { bars, cutNotice, embeddings, verbatim } from "./results.js";
import { inPath } from "./server.js";
import { filled, sample, sequenceIdFor } from "./tensors.js";

const SENTENCE = "The ferry left on time, and the crossing was lovely.";
const SENTENCES = "The ferry left on time.\nThe boat was punctual.\nBake it for an hour.";
const SHOWN_LABELS = 10; // of the thousand that an image classifier may have
const MOST_COMPARED = 16;

const text = (label, value, rows = 3) => ({ label, value, rows });
const lines = (value) => value.split("\n").map((line) => line.trim()).filter(Boolean);
const named = (path, model, fields) => [path, JSON.stringify({ model: model.name, ...fields })];
const labelBars = ({ data }, most) => [
  cutNotice(data),
  bars(data[0].labels.slice(0, most).map(({ label, score }) => [label, score])),
];

export const pictureField = (most) => ({ label: "Choose a picture", noun: "a picture", accept: "image/*", most });

export const samplingFields = ({ facts }, tokens) => ({
  max_tokens: { label: "Max tokens", value: Math.min(tokens, facts.context_tokens >> 1), step: 1 },
  temperature: { label: "Temperature", value: 0, step: 0.1, placeholder: "default" },
});

function addresses(files, noun = "a picture") {
  if (!files.length) throw new Error(`Choose ${noun} first.`);
  return files.map((file) => file.address);
}

function compared(texts) {
  if (texts.length > MOST_COMPARED) throw new Error(`This page compares at most ${MOST_COMPARED} texts at a time.`);
  return texts;
}

const tensorExample = async (model) => sample(model, await sequenceIdFor(model.name).catch(() => undefined));

export const TASKS = {
  chat: { title: "Chat" }, // chat.js has the rest
  complete: {
    title: "Completion",
    fields: (model) => ({ prompt: text("Prompt", "A ferry is"), ...samplingFields(model, 128) }),
    request: (model, fields) =>
      named("v1/completions", model, { ...fields, stream: true, stream_options: { include_usage: true } }),
  },
  classify: {
    title: "Classifier",
    fields: () => ({ input: text("Text", SENTENCE) }),
    request: (model, fields) => named("v1/classify", model, fields),
    show: (answer) => labelBars(answer),
  },
  "zero-shot": {
    title: "Zero-shot",
    fields: () => ({
      input: text("Text", SENTENCE, 2),
      labels: text("Labels, one on each line", "travel\ncooking\nsport"),
    }),
    request: (model, { input, labels }) => named("v1/zero-shot", model, { input, labels: lines(labels) }),
    show: (answer) => labelBars(answer),
  },
  tag: {
    title: "Tagger",
    fields: () => ({ input: text("Text", "The ferry leaves Dover for Calais.") }),
    request: (model, fields) => named("v1/tag", model, fields),
    show: ({ data: [{ spans }] }) =>
      spans.length ? bars(spans.map((span) => [`${span.text} (${span.label})`, span.score])) : note("No spans."),
  },
  rerank: {
    title: "Reranker",
    fields: () => ({
      query: text("Query", "What is a ferry?", 1),
      documents: text("Documents, one on each line", "A wren is a bird.\nA ferry is a boat."),
    }),
    request: (model, { query, documents }) =>
      named("v1/rerank", model, { query, documents: lines(documents), return_documents: true }),
    show: ({ results }) => [
      cutNotice(results, "document"),
      bars(results.map((each) => [each.document.text, each.relevance_score])),
    ],
  },
  embed: {
    title: "Embeddings",
    fields: () => ({ input: text("Texts to compare, one on each line", SENTENCES, 4) }),
    request: (model, { input }) => named("v1/embeddings", model, { input: compared(lines(input)) }),
    show: ({ data }, _, { input }) => embeddings(data, lines(input)),
  },
  "classify-image": {
    title: "Image classifier",
    fields: () => ({ input: pictureField(1) }),
    request: (model, { input }) => named("v1/classify", model, { input: addresses(input)[0] }),
    show: (answer) => labelBars(answer, SHOWN_LABELS),
  },
  "zero-shot-image": {
    title: "Zero-shot images",
    fields: () => ({ input: pictureField(1), labels: text("Labels, one on each line", "a ferry\na bird\na cake") }),
    request: (model, { input, labels }) =>
      named("v1/zero-shot", model, { input: addresses(input)[0], labels: lines(labels) }),
    show: (answer) => labelBars(answer),
  },
  "embed-image": {
    title: "Image embeddings",
    fields: () => ({ input: { ...pictureField(MOST_COMPARED), label: "Choose pictures to compare" } }),
    request: (model, { input }) => named("v1/embeddings", model, { input: addresses(input) }),
    show: ({ data }, _, { input }) => embeddings(data, input.map((file) => file.name)),
  },
  transcribe: {
    title: "Speech to text",
    fields: () => ({ file: { label: "Choose a recording", noun: "a recording", accept: "audio/*,video/*", most: 1 } }),
    request: (model, { file }) =>
      named("v1/audio/transcriptions", model, { file: addresses(file, "a recording")[0], stream: true }),
    piece: (event) => event.delta,
  },
  function: {
    title: "Function",
    fields: () => ({ item: { ...text("Item, as JSON", '"an item"'), isCode: true } }),
    request: (model, { item }) => [`predict/${inPath(model.name)}`, item],
    show: (_, source) => verbatim(source),
  },
  tensors: {
    title: "Tensors",
    fields(model) {
      const value = sample(model);
      const label = value.includes('"fill"') ? 'Request. The page turns "fill" into data of that shape' : "Request";
      return { body: { ...text(label, value, 6), isCode: true, example: () => tensorExample(model) } };
    },
    /** Only its config says whether it takes sequences. What the user has edited stays. */
    async prepare(model, form) {
      const [input, example] = [form.input("body"), await tensorExample(model)];
      if (input.value === sample(model)) input.value = example;
      form.curl.show();
    },
    request: (model, { body }) => [
      `v2/models/${inPath(model.name)}/${model.streams ? "generate_stream" : "infer"}`,
      filled(body),
    ],
    // As the server wrote it, since parsing would round a 64-bit integer.
    show: (_, source) => verbatim(source.replaceAll('{"name":', '\n  {"name":')),
    piece: (_, source) => `${source}\n`,
  },
};
