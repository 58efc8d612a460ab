"""A chat in which the model looks up a ferry timetable. Type a question on each line.

inferry serve ibm-granite/granite-4.0-350m --precision int8
python examples/chat_with_tools.py http://127.0.0.1:8000
"""

import json
import sys

from openai import OpenAI

MODEL = "granite-4.0-350m"
MAX_ROUNDS = 5
DEPARTURES = {"Calais": "09:40", "Dunkirk": "11:15"}

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "next_ferry",
            "description": "Get the time at which the next ferry to a port leaves.",
            "parameters": {
                "type": "object",
                "properties": {"port": {"type": "string"}},
                "required": ["port"],
            },
        },
    }
]


def next_ferry(port: str) -> str:
    if port in DEPARTURES:
        return f"The next ferry to {port} leaves at {DEPARTURES[port]}."
    return f"There is no ferry to {port}."


def reply(client: OpenAI, messages: list) -> str:
    """Lets the model call tools until it answers in text. Adds every turn to `messages`."""
    for _ in range(MAX_ROUNDS):
        answer = client.chat.completions.create(
            model=MODEL, messages=messages, tools=TOOLS, temperature=0, max_tokens=200
        )
        message = answer.choices[0].message
        messages.append(message)
        if not message.tool_calls:
            return message.content
        for call in message.tool_calls:
            result = next_ferry(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    raise RuntimeError(f"The model still calls tools after {MAX_ROUNDS} rounds.")


def main(url: str) -> None:
    client = OpenAI(base_url=f"{url}/v1", api_key="unused")
    messages = []
    for question in sys.stdin:
        messages.append({"role": "user", "content": question.strip()})
        print(reply(client, messages))


if __name__ == "__main__":
    main(*sys.argv[1:])
