// All that the page shows is made here, where a string can only become text.

/** `element("p.note", {title: "..."}, "text", child)`. Children that are false are left out. */
export function element(selector, properties = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const made = Object.assign(document.createElement(tag), properties);
  made.classList.add(...classes);
  made.append(...present(children));
  return made;
}

export function fill(parent, ...children) {
  parent.replaceChildren(...present(children));
}

export function drawing(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

export function figure(value) {
  const digits = value >= 100 ? 0 : value >= 1 ? 1 : 2;
  return value.toLocaleString("en", { maximumFractionDigits: digits });
}

function present(children) {
  return children.flat().filter(Boolean);
}
