// A request that a model of tensors can run.

import { counted } from "./figures.js";
import { get, inPath } from "./server.js";

const WRITTEN_ELEMENTS = 64; // a larger tensor is given as "fill"
const FILLED_ELEMENTS = 1 << 24;
const IMAGE_SIDE = 224; // convolutions need more than one pixel, and many need a multiple of 32
const FILL = /("shape":\s*(\[[\d\s,]*\]),\s*)"fill":\s*("(?:\\.|[^"\\])*"|[\w.+-]+)/g;

const countOf = (shape) => shape.reduce((product, size) => product * size, 1);

export function sample({ inputs, streams }, sequenceId) {
  const needed = inputs.filter((input) => !input.optional);
  const tensors = (needed.length ? needed : inputs).map(({ name, datatype, shape: sizes }) => {
    const isImage = sizes.length === 4 && sizes.includes(3);
    const shape = sizes.map((size, axis) => (size >= 0 ? size : isImage && axis ? IMAGE_SIDE : 1));
    const value = { BOOL: true, BYTES: "text" }[datatype] ?? 1;
    const isWritten = streams || countOf(shape) <= WRITTEN_ELEMENTS;
    return { name, datatype, shape, ...(isWritten ? { data: Array(countOf(shape)).fill(value) } : { fill: value }) };
  });
  const parameters = sequenceId && { sequence_id: sequenceId, sequence_start: true, sequence_end: true };
  if (streams) return JSON.stringify({ ...Object.fromEntries(tensors.map((x) => [x.name, x.data])), parameters });
  const rest = parameters ? `, "parameters": ${JSON.stringify(parameters)}` : "";
  return `{"inputs": [\n${tensors.map((each) => `  ${JSON.stringify(each)}`).join(",\n")}\n]${rest}}`;
}

/** Writes out each `"fill"` that follows a shape. The rest isn't parsed, which would round a 64-bit integer. */
export function filled(body) {
  return body.replace(FILL, (_, head, shape, value) => {
    const count = countOf(shape.match(/\d+/g) ?? []);
    if (count > FILLED_ELEMENTS) throw new Error(`"fill" makes at most ${counted(FILLED_ELEMENTS, "element")}.`);
    return `${head}"data":[${`,${value}`.repeat(count).slice(1)}]`;
  });
}

/** An id, if the model or a step of it takes sequences. It is random, so as not to be another client's. */
export async function sequenceIdFor(name) {
  const { sequence_batching: batching, ensemble_scheduling: ensemble } = await get(`v2/models/${inPath(name)}/config`);
  if (!batching) return (await Promise.all(ensemble?.step.map((x) => sequenceIdFor(x.model_name)) ?? [])).find(Boolean);
  const id = 1 + Math.floor(Math.random() * (2 ** 31 - 1));
  const controls = batching.control_input?.flatMap((input) => input.control) ?? [];
  return controls.some((each) => each.data_type === "TYPE_STRING") ? String(id) : id;
}
