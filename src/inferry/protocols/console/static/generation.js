// Gathering a streamed chat or completion into one reply, with its speed.

import { eventsOf } from "./server.js";

const LEAST_TIMED_MS = 20; // tokens that came closer together than this came in one packet

export class Generation {
  #began;
  #first;
  /** `ending` is the finish_reason, or "stopped". It is missing while the reply is on its way. */
  reply = { role: "assistant", content: "", reasoning: "", calls: [] };

  constructor(began = performance.now()) {
    this.#began = began;
  }

  /** Calls `draw` at most once a frame, and at the end, whatever ends it. */
  async follow(response, draw) {
    let frame;
    try {
      for await (const [event] of eventsOf(response)) {
        if (event.choices[0]) this.#add(event.choices[0]);
        if (event.usage) this.#measure(event.usage);
        frame ??= requestAnimationFrame(() => {
          frame = undefined;
          draw();
        });
      }
    } finally {
      cancelAnimationFrame(frame);
      this.reply.ending ??= "stopped";
      draw();
    }
  }

  #add({ text, delta = {}, finish_reason }) {
    const { reply } = this;
    if (!delta.role) this.#first ??= performance.now(); // the role comes before any token
    reply.content += text ?? delta.content ?? "";
    reply.reasoning += delta.reasoning_content ?? "";
    for (const { index, id, function: piece } of delta.tool_calls ?? []) {
      reply.calls[index] ??= { id, name: piece.name, arguments: "" };
      reply.calls[index].arguments += piece.arguments ?? "";
    }
    if (finish_reason) reply.ending = finish_reason;
  }

  #measure({ completion_tokens: tokens, completion_tokens_details: details }) {
    const ms = performance.now() - this.#first;
    this.reply.speed = {
      tokens,
      perSecond: tokens > 1 && ms >= LEAST_TIMED_MS ? (1000 * (tokens - 1)) / ms : 0,
      firstMs: this.#first - this.#began,
      accepted: details.accepted_prediction_tokens,
      drafted: details.accepted_prediction_tokens + details.rejected_prediction_tokens,
    };
  }
}
