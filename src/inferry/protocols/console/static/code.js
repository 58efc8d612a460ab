// Blocks of code, with a little colour and a button that copies them.

import { copyButton, element } from "./dom.js";

const KEYWORDS = `and as async await break case catch class const continue def del do done elif else enum except export
  false False fi finally fn for from func function if impl import in interface is lambda let match new nil None not null
  or package pub public raise return static struct switch then throw true True try use var void while with yield`;
const HASH_COMMENTS = /^(py|python|sh|bash|shell|zsh|ruby|r|yaml|yml|toml|dockerfile)$/;
const SLASH_COMMENTS = /^(js|jsx|javascript|ts|tsx|typescript|json|c|cpp|c\+\+|csharp|java|kotlin|go|rust|swift|php)$/;

function tokensWith(comment) {
  const string = /"(?:\\.|[^"\\\n]){0,2000}"|(?<!\w)'(?:\\.|[^'\\\n]){0,2000}'/.source;
  const keyword = `\\b(?:${KEYWORDS.split(/\s+/).join("|")})\\b`;
  const kinds = { comment: `(?<!\\S)${comment}.*`, string, keyword, number: /\b\d[\d.]*/.source };
  return new RegExp(Object.entries(kinds).map(([kind, source]) => `(?<${kind}>${source})`).join("|"), "g");
}

const TOKENS = [
  [HASH_COMMENTS, tokensWith("#")],
  [SLASH_COMMENTS, tokensWith("//")],
];

export function codeBlock(code, language, title = language) {
  const head = element("div.head", {}, element("small", {}, title), copyButton(() => code));
  const listing = element("pre", { tabIndex: 0 }, coloured(code, language.toLowerCase()));
  return element("div.listing", {}, head, listing);
}

function coloured(code, language) {
  const tokens = TOKENS.find(([languages]) => languages.test(language))?.[1];
  const made = [];
  let at = 0;
  for (const { 0: token, index, groups } of tokens ? code.matchAll(tokens) : []) {
    const kind = Object.keys(groups).find((each) => groups[each]);
    made.push(code.slice(at, index), element(`span.${kind}`, {}, token));
    at = index + token.length;
  }
  return [made, code.slice(at)];
}

/** Lays JSON out without parsing it, since it may be unfinished, or hold a 64-bit integer. */
export function indented(json) {
  let depth = 0;
  const newLine = (change) => `\n${"  ".repeat(Math.min(20, Math.max(0, (depth += change))))}`;
  return json.replace(/"(?:\\.|[^"\\])*"?|\{\}|\[\]|[{}[\],:]|\s+/g, (token) => {
    if (token === "{" || token === "[") return token + newLine(1);
    if (token === "}" || token === "]") return newLine(-1) + token;
    if (token === ",") return token + newLine(0);
    return token === ":" ? ": " : token.trim();
  });
}
