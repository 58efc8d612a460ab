// The cards beside the panel: a model's facts, and the server's memory.

import { element, fill, note } from "./dom.js";
import { size } from "./figures.js";

const row = (term, text) => [element("dt", {}, term), element("dd", {}, text)];

export function showDetails(card, model) {
  card.hidden = !model;
  if (!model) return;
  const facts = { state: model.state, versions: model.versions.join(", ") || "none", ...model.facts };
  delete facts.action; // the list of models tells it
  if (facts.revision) facts.revision = facts.revision.slice(0, 12);
  const rows = Object.entries(facts).map(([name, value]) => {
    const label = name.replace("weight_bytes", "weights").replace("_bytes", "").replaceAll("_", " ");
    return row(label, name.endsWith("_bytes") ? size(value) : value.toLocaleString("en"));
  });
  const tables = [tensors("Inputs", model.inputs), tensors("Outputs", model.outputs)];
  fill(card, element("h2", {}, "Details"), element("dl", {}, rows), tables);
}

function tensors(title, specs) {
  const rows = specs?.map(({ name, datatype, shape, optional }) =>
    row(optional ? `${name} (optional)` : name, `${datatype} [${shape.join(", ")}]`),
  );
  return rows && [element("h2", {}, title), element("dl.code", {}, rows)];
}

export function showMemory(card, { budget, uses }) {
  const used = Object.entries(uses).filter(([, bytes]) => bytes >= 2 ** 20);
  const total = Object.values(uses).reduce((sum, bytes) => sum + bytes);
  fill(
    card,
    element("h2", {}, "Memory"),
    note(element("strong", {}, size(total)), ` of ${size(budget)}`),
    element("progress", { value: total, max: budget, ariaLabel: "The share of the budget in use" }),
    element("dl", {}, used.map(([use, bytes]) => row(use, size(bytes)))),
  );
}
