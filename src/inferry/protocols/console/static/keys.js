// Asking for a key.

import { button, element, fill, note } from "./dom.js";

const WORDS = {
  api: ["This server needs its API key", "API key", "--api-key", "INFERRY_API_KEY"],
  admin: ["Loading and unloading need the admin key", "Admin key", "--admin-key", "INFERRY_ADMIN_KEY"],
};

/** Asks until `attempt(key)` doesn't throw. Gives the key, or nothing if the user cancels. */
export function askForKey(kind, attempt) {
  const [title, label, flag, variable] = WORDS[kind];
  const input = element("input", { type: "password", name: "key", autocomplete: "off", required: true });
  const fault = element("p.error", { role: "alert" });
  const submit = element("button.primary", {}, "Continue");
  const cancel = kind === "admin" && button("button", "Cancel", () => dialog.close());
  const form = element(
    "form",
    {},
    element("h2", {}, title),
    note("It is the value of ", element("code", {}, flag), " or ", element("code", {}, variable), "."),
    element("label.wide", {}, label, input),
    fault,
    element("div.actions", {}, cancel, submit),
  );
  const dialog = element("dialog.card", { ariaLabel: title, closedBy: cancel ? "closerequest" : "none" }, form);
  form.onsubmit = async (event) => {
    event.preventDefault();
    const key = input.value.trim();
    fill(fault);
    try {
      if (!/^[!-~]+$/.test(key)) throw new Error("A key has only ASCII characters, and no spaces.");
      await attempt(key);
      dialog.close(key);
    } catch (error) {
      fill(fault, isAboutKey(error) ? `That isn't the ${kind === "api" ? "API" : kind} key.` : error.message);
      input.select();
    }
  };
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      dialog.remove();
      resolve(dialog.returnValue || undefined);
    };
  });
}

/** A 403 may also be about the page's origin. */
export const isAboutKey = ({ status, message }) => status === 401 || (status === 403 && message.includes("key"));
