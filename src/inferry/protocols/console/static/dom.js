// All that the page shows is made here, where a string can only become text.

/** `element("p.note", {title: "..."}, "text", child)`. Children that are false are left out. */
export function element(selector, properties = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const made = Object.assign(document.createElement(tag), properties);
  if (classes.length) made.classList.add(...classes);
  for (const child of present(children)) made.append(child);
  return made;
}

export function drawing(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

/** Children that look as they did stay in place, and so keep a user's focus and selection. */
export function fill(parent, ...children) {
  const nodes = present(children).map((each) => (each instanceof Node ? each : new Text(each)));
  nodes.forEach((node, i) => {
    const old = parent.childNodes[i];
    if (!old) parent.append(node);
    else if (!old.isEqualNode(node)) old.replaceWith(node);
  });
  while (parent.childNodes.length > nodes.length) parent.lastChild.remove();
}

export const button = (selector, label, onclick) => element(selector, { type: "button", onclick }, label);
export const note = (...children) => element("p.note", {}, children);

/** `read` gives the text when the button is pressed. */
export function copyButton(read) {
  const made = button("button.quiet.small", "Copy", async () => {
    // A page that is served over plain HTTP has no clipboard object.
    if (navigator.clipboard) await navigator.clipboard.writeText(read());
    else copyByCommand(read());
    fill(made, "Copied");
    setTimeout(() => fill(made, "Copy"), 1500);
  });
  return made;
}

function copyByCommand(text) {
  const supply = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", supply, { once: true });
  document.execCommand("copy");
}

function present(children) {
  return children.flat(Infinity).filter(Boolean);
}
