"""Rewriting earlier turns into a shape that a template can take."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from inferry.core.conversation import Message
from inferry.core.errors import InvalidRequestError, quote
from inferry.tasks.chat.markup import CallFormat

# Given results in tags, small models tend to repeat the tags.
_RESULT = "The tool {name} returned: {text}\n"
_AFTER_RESULTS = "Now answer my request in plain words, or call another tool if you need more."


def check_calls(messages: Sequence[Message]) -> None:
    for call in (call for message in messages for call in message.calls):
        try:
            is_object = isinstance(call.arguments, dict)
        except (ValueError, RecursionError):
            is_object = False
        if not is_object:
            raise InvalidRequestError(
                f"In the messages, a call of {quote(call.name)} has the arguments "
                f"{quote(call.arguments_json)}, which are not a JSON object.",
                param="messages",
            )


def with_named_results(messages: list[Message]) -> list[Message]:
    names = {call.id: call.name for message in messages for call in message.calls if call.id}
    return [replace(each, name=each.name or names.get(each.call_id, "")) for each in messages]


def with_written_calls(message: Message, form: CallFormat) -> Message:
    if not message.calls:
        return message
    return replace(message, text=f"{message.text}\n{form.write(message.calls)}".lstrip(), calls=())


def with_text_as_reasoning(message: Message) -> Message:
    if not message.calls:
        return message
    return replace(message, text="", reasoning=_joined(message.reasoning, message.text))


def with_single_calls(messages: Sequence[Message]) -> Iterator[Message]:
    """Each call becomes a turn of its own, with its result right after it."""
    turns: list[tuple[Message, list[Message]]] = []
    for message in messages:
        if turns and message.role == "tool":
            turns[-1][1].append(message)
        else:
            turns.append((message, []))
    for message, results in turns:
        if len(message.calls) < 2:
            yield from (message, *results)
            continue
        places = {call.id: place for place, call in enumerate(message.calls) if call.id}
        placed: dict[int, list[Message]] = {}
        for place, result in enumerate(results):  # where there are no ids, their order pairs them
            place = places.get(result.call_id, min(place, len(message.calls) - 1))
            placed.setdefault(place, []).append(result)
        for place, call in enumerate(message.calls):
            yield replace(Message("assistant", "") if place else message, calls=[call])
            yield from placed.get(place, ())


def with_results_as_user(messages: Sequence[Message]) -> Iterator[Message]:
    """Many templates insist that roles alternate, so a user's next words join the results."""
    for is_user, run in groupby(messages, lambda each: each.role in ("user", "tool")):
        turns = list(run)
        if is_user and any(each.role == "tool" for each in turns):
            texts = (
                _RESULT.format(name=x.name, text=x.text) if x.role == "tool" else f"{x.text}\n"
                for x in turns
            )
            ending = _AFTER_RESULTS if turns[-1].role == "tool" else ""
            turns = [Message("user", ("".join(texts) + ending).removesuffix("\n"))]
        yield from turns


def with_one_system(messages: Sequence[Message]) -> list[Message]:
    rules = _joined(*(each.text for each in messages if each.role == "system"))
    others = [each for each in messages if each.role != "system"]
    return [Message("system", rules), *others] if len(others) < len(messages) else others


def with_instructions(messages: Sequence[Message], text: str) -> list[Message]:
    first, *rest = messages
    if first.role == "system":
        return [replace(first, text=_joined(first.text, text)), *rest]
    return [Message("system", text), *messages]


def without_system(messages: Sequence[Message]) -> list[Message]:
    """Its text leads the user's first turn instead."""
    system, *turns = messages
    first = turns.pop(0) if turns and turns[0].role == "user" else Message("user", "")
    return [replace(first, text=_joined(system.text, first.text)), *turns]


def _joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))
