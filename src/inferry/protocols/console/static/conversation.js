// A chat's turns and options, as OpenAI's route takes them.

export const EXAMPLES = {
  schema: {
    type: "object",
    properties: { title: { type: "string", maxLength: 60 }, mood: { enum: ["happy", "calm", "sad"] } },
    required: ["title", "mood"],
    additionalProperties: false,
  },
  tools: [
    {
      type: "function",
      function: {
        name: "get_weather",
        description: "The weather in a city, now",
        parameters: { type: "object", properties: { city: { type: "string" } }, required: ["city"] },
      },
    },
  ],
};

export function chatRequest(model, turns, { system, schema, tools, must_call, max_tokens, temperature }) {
  const messages = turns.map(messageOf);
  if (system.trim()) messages.unshift({ role: "system", content: system });
  const body = { model: model.name, messages, max_tokens, temperature };
  if (schema.trim()) {
    body.response_format = { type: "json_schema", json_schema: { name: "answer", schema: read(schema, "schema") } };
  }
  if (tools.trim()) body.tools = [read(tools, "list of tools")].flat();
  // After a call's result the model must be free to answer.
  if (must_call && turns.at(-1).role === "user") body.tool_choice = "required";
  return ["v1/chat/completions", JSON.stringify({ ...body, stream: true, stream_options: { include_usage: true } })];
}

/** The calls of the last reply that have no result yet. */
export function openCalls(turns) {
  const last = turns.findLastIndex((turn) => turn.role === "assistant");
  return last < 0 ? [] : wholeCalls(turns[last]).slice(turns.length - 1 - last);
}

const wholeCalls = ({ calls, ending }) => (["tool_calls", "stop"].includes(ending) ? calls : []);

function messageOf(turn) {
  const { role, content } = turn;
  if (role === "tool") return { role, content, tool_call_id: turn.call.id };
  if (role === "assistant") {
    const calls = wholeCalls(turn).map(({ id, ...call }) => ({ id, type: "function", function: call }));
    return { role, content, reasoning_content: turn.reasoning || undefined, tool_calls: calls[0] && calls };
  }
  const kept = turn.pictures.filter((each) => each.address);
  const parts = kept.map(({ address }) => ({ type: "image_url", image_url: { url: address } }));
  if (!parts.length) return { role, content };
  return { role, content: content ? [...parts, { type: "text", text: content }] : parts };
}

function read(source, name) {
  try {
    return JSON.parse(source);
  } catch (error) {
    throw new Error(`The ${name}, under Options, isn't JSON. ${error.message}`);
  }
}
