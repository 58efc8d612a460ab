// Calling the server: the key, refusals, and streams of events.

import { keep, recall } from "./storage.js";

export const keys = { api: recall("key"), admin: undefined };

export function setKey(key) {
  keys.api = key;
  keep("key", key);
}

export const addressOf = (path) => new URL(path, location.origin + location.pathname).href;
export const inPath = (name) => name.split("/").map(encodeURIComponent).join("/");

/** With a `body`, it posts. What the server refuses is thrown, with its `status`. */
export async function call(path, { body, signal, key = keys.api } = {}) {
  // By this header the server knows not to make the browser ask for a password.
  const headers = { "X-Requested-With": "inferry-console" };
  if (key) headers.Authorization = `Bearer ${key}`;
  if (body !== undefined) headers["Content-Type"] = "application/json";
  const method = body === undefined ? "GET" : "POST";
  const response = await fetch(addressOf(path), { method, headers, body, signal }).catch(
    explained("The server isn't answering. Check that it is running, and try again."),
  );
  if (response.ok) return response;
  const source = await response.text();
  const cause = causeOf(parse(source)) ?? `${response.status}: ${source}`;
  throw Object.assign(new Error(cause), { status: response.status });
}

export const get = async (path, options) => (await call(path, options)).json();

/** Yields each event, and its text. */
export async function* eventsOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const lost = explained("The connection was lost before the answer ended.");
  let rest = "";
  for (let read; !(read = await reader.read().catch(lost)).done; ) {
    const events = (rest + read.value).split("\n\n");
    rest = events.pop();
    for (const source of events.map((event) => event.slice("data: ".length))) {
      if (source === "[DONE]") return;
      const event = parse(source);
      if (causeOf(event)) throw new Error(causeOf(event));
      yield [event, source];
    }
  }
}

/** A tensor's NaN is no JSON, and neither is a proxy's error page. */
export function parse(source) {
  try {
    return JSON.parse(source);
  } catch {
    return undefined;
  }
}

function causeOf(answer) {
  return answer?.error?.message ?? answer?.error;
}

/** For any failure of the network, a browser says only "Failed to fetch". */
function explained(message) {
  return (error) => {
    throw error instanceof TypeError ? new Error(message) : error;
  };
}
