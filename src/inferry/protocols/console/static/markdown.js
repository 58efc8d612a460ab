// The Markdown that models write, as DOM nodes. HTML in it stays text, and a picture is never fetched.

import { codeBlock } from "./code.js";
import { element } from "./dom.js";

const DEEPEST = 12; // what is nested further is shown as it was written

const FENCE = /^( *)(`{3,}(?!.*`)|~{3,})\s*(\S*)/;
const HEADING = /^ {0,3}(#{1,6}) +(.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)([-*+]|\d{1,9}[.)]) +(?=\S)/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[ |:-]+$/;

// A span's length is bounded, so that a text of unclosed marks takes linear time.
const SPANS = new RegExp(
  [
    /\\(?<escaped>[\\`*_{}#+.!|<>~-])/,
    /(?<!`)(?<ticks>`+)(?!`)(?<code>[^]{1,1000}?)(?<!`)\k<ticks>(?!`)/,
    /!?\[(?<label>[^[\]]{1,500})\]\((?<target>(?:[^\s()]|\([^\s()]{0,200}\)){1,2000})(?: +"[^"]{0,200}")?\)/,
    /(?<address>\bhttps?:\/\/[^\s<>"`]{0,2000}[^\s<>"`.,;:!?')\]*_])/,
    /\*\*(?=\S)(?<strong>[^]{1,1000}?)(?<=\S)\*\*(?!\*)/,
    /(?<![\w*])(?<mark>[*_])(?=[^\s*_])(?<em>[^]{1,1000}?)(?<=[^\s*_])\k<mark>(?![\w*])/,
    /~~(?=\S)(?<del>[^]{1,1000}?)(?<=\S)~~/,
  ]
    .map((each) => each.source)
    .join("|"),
  "g",
);

export const markdown = (text) => blocks(text.split(/\r?\n/), 0);

function blocks(lines, depth) {
  if (depth > DEEPEST) return [element("p", {}, lines.join("\n"))];
  const made = [];
  for (let at = 0, node; at < lines.length; ) {
    if (lines[at].trim()) {
      [node, at] = (readerAt(lines, at) ?? paragraph)(lines, at, depth);
      made.push(node);
    } else at++;
  }
  return made;
}

/** Each reader gives a node, and the line after it. */
function readerAt(lines, at) {
  const line = lines[at];
  if (FENCE.test(line)) return fenced;
  if (HEADING.test(line)) return heading;
  if (RULE.test(line)) return () => [element("hr"), at + 1];
  if (QUOTE.test(line)) return quotation;
  if (ITEM.test(line)) return list;
  if (line.includes("|") && TABLE_RULE.test(lines[at + 1] ?? "")) return table;
  return undefined;
}

/** The first line from `at` on that doesn't belong. */
function endOf(lines, at, belongs) {
  while (at < lines.length && belongs(lines[at], at)) at++;
  return at;
}

const indentOf = (line) => line.search(/[^ ]|$/);
const dedented = (line, width) => line.slice(Math.min(width, indentOf(line)));

function paragraph(lines, at) {
  const end = endOf(lines, at + 1, (line, i) => line.trim() && !readerAt(lines, i));
  return [element("p", {}, spans(lines.slice(at, end).join("\n"))), end];
}

/** One that isn't closed yet runs to the end, as it does while it streams. */
function fenced(lines, at) {
  const [, indent, fence, language] = FENCE.exec(lines[at]);
  const closing = new RegExp(`^ *${fence[0]}{${fence.length},} *$`);
  const end = endOf(lines, at + 1, (line) => !closing.test(line));
  const code = lines.slice(at + 1, end).map((line) => dedented(line, indent.length));
  return [codeBlock(code.join("\n"), language), end + 1];
}

function heading(lines, at) {
  const [, marks, text] = HEADING.exec(lines[at]);
  return [element(`h${Math.min(marks.length + 2, 6)}`, {}, spans(text)), at + 1]; // the page has h1 and h2
}

function quotation(lines, at, depth) {
  const end = endOf(lines, at, (line) => QUOTE.test(line));
  const inner = lines.slice(at, end).map((line) => line.replace(QUOTE, ""));
  return [element("blockquote", {}, blocks(inner, depth + 1)), end];
}

function list(lines, at, depth) {
  const numberOf = (line) => parseInt(ITEM.exec(line)[2]);
  const isOrdered = numberOf(lines[at]) >= 0;
  const made = element(isOrdered ? "ol" : "ul");
  while (ITEM.test(lines[at] ?? "") && !RULE.test(lines[at]) && numberOf(lines[at]) >= 0 === isOrdered) {
    const [opening, indent] = ITEM.exec(lines[at]);
    const end = endOf(lines, at + 1, (line) => !line.trim() || indentOf(line) >= indent.length + 2);
    const rest = lines.slice(at + 1, end).map((line) => dedented(line, opening.length));
    const number = isOrdered ? { value: numberOf(lines[at]) } : {};
    made.append(element("li", number, blocks([lines[at].slice(opening.length), ...rest], depth + 1)));
    at = end;
  }
  return [made, at];
}

function table(lines, at) {
  const cellsOf = (line) => line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/).map((cell) => cell.trim());
  const rules = cellsOf(lines[at + 1]);
  const sideOf = (rule = "") => (rule.endsWith(":") ? (rule.startsWith(":") ? ".center" : ".right") : "");
  const cells = (tag, line) => cellsOf(line).map((cell, i) => element(tag + sideOf(rules[i]), {}, spans(cell)));
  const row = (tag, line) => element("tr", {}, cells(tag, line));
  const end = endOf(lines, at + 2, (line) => line.includes("|"));
  const rows = [row("th", lines[at]), lines.slice(at + 2, end).map((line) => row("td", line))];
  return [element("div.table", {}, element("table", {}, rows)), end];
}

function spans(text, depth = 0, { isInLink = false } = {}) {
  if (depth > DEEPEST) return [text];
  const made = [];
  let at = 0;
  for (const match of text.matchAll(SPANS)) {
    made.push(text.slice(at, match.index), span(match, depth + 1, isInLink));
    at = match.index + match[0].length;
  }
  return [made, text.slice(at)];
}

function span({ 0: source, groups }, depth, isInLink) {
  const { escaped, code, label, target, address } = groups;
  if (escaped) return escaped;
  if (code) return element("code", {}, code);
  const tag = ["strong", "em", "del"].find((each) => groups[each]);
  if (tag) return element(tag, {}, spans(groups[tag], depth, { isInLink }));
  const href = target ?? address;
  if (isInLink || !/^https?:\/\//i.test(href)) return source;
  const words = label ? spans(label, depth, { isInLink: true }) : address;
  return element("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, words);
}
