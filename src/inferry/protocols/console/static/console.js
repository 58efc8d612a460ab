// The page: asks for the server's state each second, and redraws what has changed.

import { element, figure, fill } from "./dom.js";
import { Plots } from "./plots.js";
import { inPath, TASKS } from "./tasks.js";
import { Trial } from "./trial.js";

const POLL_MS = 1000;
const PATIENCE_MS = 5000;

const byId = (id) => document.getElementById(id);
const plots = new Plots(byId("plots"));
const drawn = {};
let models = [];
let trial;

/** Redrawing what is the same would lose a user's focus, selection and typing. */
function whenChanged(part, value, draw) {
  const key = JSON.stringify(value);
  if (drawn[part] !== key) draw(byId(part));
  drawn[part] = key;
}

function render() {
  const wanted = new URLSearchParams(location.hash.slice(1)).get("model");
  const model = models.find((each) => each.name === wanted) ?? models[0];
  whenChanged("models", [models, model?.name], (list) => {
    const links = models.map((each) => link(each, each === model));
    fill(list, element("h2", {}, "Models"), links, !model && element("p.note", {}, "None is loaded."));
  });
  whenChanged("details", [model], (card) => {
    card.hidden = !model;
    fill(card, model && details(model));
  });
  whenChanged("try", [model?.name, model?.task, model?.inputs, model?.error, model?.state === "unloaded"], (card) => {
    trial?.stop();
    trial = model?.task ? new Trial(model) : undefined;
    const error = model?.error && element("pre.error", {}, `The last load failed. ${model.error}`);
    const hint = model ? "It is still loading." : "Load one, and try it here.";
    const note = !error && element("p.note", {}, hint);
    const body = trial?.parts ?? (model?.state === "unloaded" ? loader(model) : note);
    fill(card, element("h2", {}, model?.name ?? "No model"), error, body);
  });
}

/** Asking for a model's config loads it. */
function loader(model) {
  const button = element("button", {}, "Load it");
  button.onclick = async () => {
    button.disabled = true;
    await fetch(`v2/models/${inPath(model)}/config`).finally(() => (button.disabled = false));
  };
  return [element("p.note", {}, "It loads when a request asks for it."), button];
}

function showMemory({ budget, uses }) {
  const size = (bytes) => `${figure(bytes / 2 ** 20)} MiB`;
  const total = Object.values(uses).reduce((sum, bytes) => sum + bytes);
  const rows = Object.entries(uses).flatMap(([use, bytes]) => [element("dt", {}, use), element("dd", {}, size(bytes))]);
  whenChanged("memory", [budget, uses], (card) =>
    fill(
      card,
      element("h2", {}, "Memory"),
      element("progress", { value: total, max: budget, ariaLabel: "The share of the budget that is charged" }),
      element("p.note", {}, `${size(total)} of ${size(budget)}`),
      element("dl", {}, rows),
    ),
  );
}

function link(model, isChosen) {
  const href = `#${new URLSearchParams({ model: model.name })}`;
  return element(
    "a",
    { href, ariaCurrent: isChosen ? "true" : null },
    element("strong", {}, model.name),
    element(`span.state.${model.state}`, {}, model.state),
    element("small", {}, TASKS[model.task]?.title ?? ""),
  );
}

function details(model) {
  const facts = { state: model.state, versions: model.versions.join(", ") || "none", ...model.facts };
  const { takes, gives } = TASKS[model.task] ?? {};
  if (takes) Object.assign(facts, { input: takes, output: gives });
  const rows = Object.entries(facts).flatMap(([name, value]) => {
    const isSize = name.endsWith("_bytes");
    const label = name.replace("weight_bytes", "weights").replace("_bytes", "").replaceAll("_", " ");
    const text = isSize ? `${figure(value / 2 ** 20)} MiB` : value.toLocaleString("en");
    return [element("dt", {}, label), element("dd", {}, text)];
  });
  const tables = [tensors("Inputs", model.inputs), tensors("Outputs", model.outputs)];
  return [element("h2", {}, "Details"), element("dl", {}, rows), ...tables.flat()];
}

function tensors(title, specs) {
  const rows = specs?.flatMap(({ name, datatype, shape, optional }) => [
    element("dt.code", {}, optional ? `${name} (optional)` : name),
    element("dd.code", {}, `${datatype} [${shape.join(", ")}]`),
  ]);
  return rows ? [element("h2", {}, title), element("dl", {}, rows)] : [];
}

function showHealth(state, text) {
  byId("health").className = `state ${state}`;
  whenChanged("health", text, (badge) => fill(badge, text));
}

async function poll() {
  let state;
  try {
    const response = await fetch("console/state", { signal: AbortSignal.timeout(PATIENCE_MS) });
    if (response.ok) state = await response.json();
  } catch {
    // The badge says so, and the next poll tries again.
  }
  setTimeout(poll, POLL_MS);
  if (!state) return showHealth("failed", "Not answering");
  models = state.models;
  const ready = models.filter((each) => ["ready", "unloaded"].includes(each.state)).length;
  showHealth(ready === models.length ? "ready" : "loading", `${ready} of ${models.length} ready`);
  plots.add(state);
  showMemory(state.memory);
  render();
}

addEventListener("hashchange", render);
poll();
