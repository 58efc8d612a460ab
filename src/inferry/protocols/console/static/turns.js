// How a chat's turns look.

import { codeBlock, indented } from "./code.js";
import { copyButton, element, fill, note } from "./dom.js";
import { counted, duration, figure } from "./figures.js";
import { picture } from "./files.js";
import { markdown } from "./markdown.js";

const ENDINGS = { length: "Cut off at the limit on tokens", stopped: "Stopped" };

/** Returns the turn's element, and a function that brings it up to date. */
export function viewOf(turn) {
  if (turn.role === "assistant") return replyView(turn);
  const lost = ({ name }) => note(`${name} was too large to keep through the reload.`);
  const pictures = turn.pictures.map((each) => (each.address ? picture(each) : lost(each)));
  const title = turn.call && element("small", {}, `Result of ${turn.call.name}`);
  return { root: element(`div.turn.${turn.role}`, {}, title, pictures, turn.content) };
}

function replyView(reply) {
  const summary = element("summary");
  const thoughts = element("div.prose");
  const reasoning = element("details.reasoning", {}, summary, thoughts);
  const [answer, calls, end] = [element("div.prose.answer"), element("div.calls"), element("div")];
  let wasThinking = false;
  const draw = () => {
    const isThinking = !(reply.ending || reply.content || reply.calls.length);
    if (isThinking !== wasThinking) reasoning.open = wasThinking = isThinking;
    reasoning.hidden = !reply.reasoning;
    fill(summary, isThinking ? "Reasoning…" : "Reasoning");
    fill(thoughts, markdown(reply.reasoning));
    const json = reply.isJson && reply.content && codeBlock(indented(reply.content), "json");
    fill(answer, json || markdown(reply.content));
    fill(calls, reply.calls.map((call) => codeBlock(indented(call.arguments), "json", `Calls ${call.name}`)));
    fill(end, footer(reply));
  };
  draw();
  return { root: element("div.turn.assistant", {}, reasoning, answer, calls, end), draw };
}

/** How a reply ended, and how fast it came. */
export function footer(reply) {
  if (!reply.ending) return element("div.waiting", { ariaHidden: true });
  const { tokens, perSecond, firstMs, accepted, drafted } = reply.speed ?? {};
  const facts = reply.speed && [
    counted(tokens, "token"),
    perSecond && `${figure(perSecond)} tokens/s`,
    `first after ${duration(firstMs)}`,
    drafted && `${accepted} of ${counted(drafted, "draft")} accepted`,
  ];
  const mark = ENDINGS[reply.ending] && element("p.warning", {}, ENDINGS[reply.ending]);
  const words = element("div", {}, mark, facts && element("p", {}, facts.filter(Boolean).join(" · ")));
  return element("div.footer", {}, words, reply.content && copyButton(() => reply.content));
}
