"""How many of 50 calls are well-formed, with the grammar and without.

A call is well-formed if it is whole JSON in the model's format, names a tool, and fits its schema.
Those that would be, but for having their arguments in a string, are counted apart.
The questions and the tool that each needs were written by a model.
"""

import argparse
import json
import re
from collections import Counter
from contextlib import suppress

import jsonschema

import inferry
from inferry.tasks.chat.openai_shapes import Chat
from inferry.tasks.loading import capability_of

MODELS = ["ibm-granite/granite-4.0-350m", "HuggingFaceTB/SmolLM2-135M-Instruct"]
TEXT, INTEGER = {"type": "string"}, {"type": "integer"}
SCHEMAS = {
    "get_weather": {"city": TEXT, "unit": {"type": "string", "enum": ["celsius", "fahrenheit"]}},
    "multiply": {"a": INTEGER, "b": INTEGER},
    "book_ferry": {"port": TEXT, "date": TEXT | {"format": "date"}, "passengers": INTEGER},
    "send_email": {"to": {"type": "array", "items": TEXT}, "subject": TEXT},
    "set_lamp": {"room": TEXT, "on": {"type": "boolean"}},
}
PARAMETERS = {
    name: {"type": "object", "properties": own, "required": [*own], "additionalProperties": False}
    for name, own in SCHEMAS.items()
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": name, "description": name.replace("_", " "), "parameters": own},
    }
    for name, own in PARAMETERS.items()
]
CITIES = "Oslo Lima Cairo Perth Kyoto Bergen Dover Quebec Naples Accra".split()  # noqa: SIM905
ROOMS = "hall kitchen attic garage study cellar porch bedroom lounge office".split()  # noqa: SIM905
QUESTIONS = [
    question
    for i, (city, room) in enumerate(zip(CITIES, ROOMS, strict=True))
    for question in (
        ("get_weather", f"How warm is it in {city}, in {('Celsius', 'Fahrenheit')[i % 2]}?"),
        ("multiply", f"What is {137 + 59 * i} times {23 + 7 * i}?"),
        ("book_ferry", f"Book the ferry to {city} on {i + 3} May 2027, for {i + 2} of us."),
        ("send_email", f"Mail sales@example.com and {room}@example.com about the {city} trip."),
        ("set_lamp", f"Turn the lamp in the {room} {('on', 'off')[i % 2]}, please."),
    )
]


def verdict(call: object, wanted: str) -> Counter[str]:
    match call:
        case {"name": name, "arguments": str(text)}:  # a lenient parser would take these
            with suppress(ValueError, TypeError):
                mended = verdict({"name": name, "arguments": dict(json.loads(text))}, wanted)
                return Counter(as_string=mended["well_formed"], right_tool=mended["right_tool"])
        case {"name": str(name), "arguments": arguments} if name in PARAMETERS:
            checker = jsonschema.FormatChecker()
            validator = jsonschema.Draft202012Validator(PARAMETERS[name], format_checker=checker)
            if validator.is_valid(arguments):
                return Counter(well_formed=1, right_tool=name == wanted)
    return Counter()


def with_grammar(generator: inferry.Generator, chat: dict, choice: str, seed: int) -> object:
    options = {"tool_choice": choice, "parallel_tool_calls": False}
    answer = generator.chat(**chat, **options, seed=seed, max_tokens=200, temperature=0.7)
    return next(({"name": x.name, "arguments": x.arguments} for x in answer.tool_calls), None)


def without_grammar(generator: inferry.Generator, chat: dict, choice: str, seed: int) -> object:
    """From the same prompt. To require a call, the prompt ends with the tag that opens one."""
    model = capability_of(generator)
    begun = model.prompter.tools.format.triggers[0] if choice == "required" else ""
    text = model.render(Chat.read(chat).conversation()) + begun
    prompt = model.tokenizer.encode(text, add_specials=False)
    answer = generator.generate(prompt, seed=seed, max_tokens=200, temperature=0.7)
    found = re.search(r"<tool_call>(.*?)</tool_call>", begun + answer.text, re.DOTALL)
    try:
        call = json.loads(found[1] if found else "")
    except ValueError:
        return None
    return call[0] if call and isinstance(call, list) else call


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    print("| Model | tool_choice | Grammar | Well-formed | As a string | The right tool |")
    print("|---" * 6 + "|")
    for name in parser.parse_args().models:
        with inferry.Generator(name, precision="int8") as generator:
            for choice in ("auto", "required"):
                for label, ask in (("no", without_grammar), ("yes", with_grammar)):
                    total: Counter[str] = Counter()
                    for seed, (wanted, question) in enumerate(QUESTIONS):
                        chat = {"messages": [{"role": "user", "content": question}], "tools": TOOLS}
                        total += verdict(ask(generator, chat, choice, seed), wanted)
                    figures = total["well_formed"], total["as_string"], total["right_tool"]
                    print("", name, choice, label, *figures, "", sep=" | ", flush=True)


if __name__ == "__main__":
    main()
