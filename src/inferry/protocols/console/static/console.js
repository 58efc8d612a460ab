// The page: asks for the server's state each second, and hands it to the parts that show it.

import { showDetails, showMemory } from "./details.js";
import { element, fill } from "./dom.js";
import { askForKey } from "./keys.js";
import { healthOf, linkTo, ModelList } from "./models.js";
import { Plots } from "./plots.js";
import { call, get, inPath, keys, setKey } from "./server.js";
import { forgetAll } from "./storage.js";
import { Workspace } from "./workspace.js";

const POLL_MS = 1000;
const PATIENCE_MS = 5000;

const byId = (id) => document.getElementById(id);
const plots = new Plots(byId("plots"));
const list = new ModelList(byId("models"));
const workspace = new Workspace(byId("try"));
let models = [];
let lookedUp;

const nameInAddress = () => new URLSearchParams(location.hash.slice(1)).get("model");

function render() {
  const first = models.find((each) => each.task) ?? models.find((each) => !each.error) ?? models[0];
  if (!nameInAddress() && first) history.replaceState(null, "", linkTo(first.name));
  const name = nameInAddress();
  const model = models.find((each) => each.name === name);
  if (name && !model) lookUp(name);
  document.title = model ? `${name} · Inferry` : "Inferry";
  list.show(models, model);
  workspace.show(name, model);
  showDetails(byId("details"), model);
}

/** The server knows which model a short name means. */
async function lookUp(name) {
  const question = JSON.stringify([name, models.map((each) => each.name)]);
  if (lookedUp === question) return;
  lookedUp = question;
  const found = await get(`v1/models/${inPath(name)}`).catch(() => undefined);
  if (!found?.id || name !== nameInAddress()) return;
  lookedUp = undefined;
  location.replace(linkTo(found.id));
}

function showHealth(state, text, href) {
  fill(byId("health"), element(`a.state.${state}`, href ? { href } : {}, text));
}

function showPage(isShown) {
  document.querySelector("main").hidden = byId("links").hidden = !isShown;
  byId("forget").hidden = !keys.api;
}

function showState(state) {
  models = state.models;
  document.body.classList.remove("offline");
  showPage(true);
  showHealth(...healthOf(models));
  showMemory(byId("memory"), state.memory);
  plots.add(state);
  render();
}

function showSilence() {
  models = models.map((model) => ({ ...model, state: "unknown" }));
  document.body.classList.add("offline");
  showHealth("failed", "Not answering");
  plots.skip();
  render();
}

async function poll() {
  const ask = (key) => get("console/state", { key, signal: AbortSignal.timeout(PATIENCE_MS) });
  const state = await ask().catch((error) => error);
  if (state.status === 401) {
    showPage(false);
    showHealth("unknown", "Locked");
    setKey(await askForKey("api", ask));
    return poll();
  }
  setTimeout(poll, POLL_MS);
  if (state instanceof Error) showSilence();
  else showState(state);
}

/** A link can't carry the key, so the page fetches what it points to. */
async function openWithKey(event) {
  if (!keys.api) return;
  event.preventDefault();
  const tab = open();
  const text = await call(event.target.getAttribute("href")).then((reply) => reply.text(), String);
  tab.location = URL.createObjectURL(new Blob([text], { type: "text/plain;charset=utf-8" }));
}

for (const link of byId("links").querySelectorAll("a")) link.onclick = openWithKey;
byId("forget").onclick = () => {
  addEventListener("pagehide", forgetAll); // after the chats have saved themselves
  history.replaceState(null, "", location.pathname);
  location.reload();
};
addEventListener("hashchange", render);
poll();
