"""What an answer must look like: the grammar that it is held to, and how it is read."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from inferry.core import limits
from inferry.core.conversation import Conversation, OutputFormat, Tool
from inferry.core.errors import InvalidRequestError, quote
from inferry.tasks.chat.grammars import Compiler, Grammar
from inferry.tasks.chat.lark import CallGrammar, text_grammar, typed_grammar
from inferry.tasks.chat.markup import NAME_CHARACTERS, Markup
from inferry.tasks.chat.prompting import Prompter
from inferry.tasks.chat.rules import GrammarSource
from inferry.tasks.chat.schemas import tool_error
from inferry.tasks.tokenizer import Tokenizer

_TOOL_NAME = re.compile(f"[{NAME_CHARACTERS}]{{1,128}}")


@dataclass(frozen=True)
class Form:
    opens_text: bool = False  # the answer is a text of its own, and not the rest of its prompt
    grammar: Grammar | None = None
    markup: Markup | None = None  # if there is more than text to find
    is_typed: bool = False  # its text must reach the caller as the grammar saw it
    spelled: Collection[int] = ()  # special tokens that count as text


class Forms:
    """Makes the forms of one model's answers."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int, prompter: Prompter | None) -> None:
        self._prompter = prompter
        markers = [prompter.tools.format.text, *(prompter.reasoning or ())] if prompter else []
        self._spelled = tokenizer.specials_in(" ".join(markers))
        ends = filter(tokenizer.has_token, prompter.tools.format.ends if prompter else ())
        self._ends = [tokenizer.encode(each, add_specials=False)[-1] for each in ends]
        self.compiler = Compiler(tokenizer, vocabulary, self._spelled)
        self._grammar_of = self.compiler.cache()

    def end_tokens(self, listed: Iterable[int]) -> frozenset[int]:
        """With the format's own, and without any that stand in mid-answer, as Harmony's <|end|>."""
        return frozenset(listed).difference(self._spelled).union(self._ends)

    def typed(self, wanted: OutputFormat) -> Form:
        grammar = self._grammar_of(((typed_grammar(Markup(), wanted),),))
        return Form(grammar=grammar, is_typed=True, spelled=self._spelled)

    def for_chat(self, conversation: Conversation, prompt: str) -> Form:
        wanted, must_call = conversation.format, conversation.tool_choice == "required"
        markup = self._reasoning(conversation, prompt)
        if wanted and conversation.continues and not markup.is_reasoning:
            raise InvalidRequestError(
                f"{wanted.param} is for a whole answer, so it can't go on from the assistant's "
                "last message. Leave out one of the two.",
                param=wanted.param,
            )
        markup = replace(
            markup,
            has_free_text=not wanted,
            continues=conversation.continues,
            has_channels=bool(self._prompter and self._prompter.has_channels),
        )
        tools = _callable_tools(conversation)
        sources: list[tuple[GrammarSource, ...]] = []
        if conversation.tools:
            assert self._prompter
            markup = replace(markup, calls=self._prompter.tools.format)
        if markup.calls and tools:
            calls = CallGrammar(markup.calls, tools)
            markup = replace(markup, tools=calls.parameters)
            parallel = conversation.parallel_calls
            sources.append((calls.source(markup, parallel=parallel, must_call=must_call),))
        if wanted and not must_call:
            # What begins like a call is read as one, so it must be held to the tool's schema.
            no_call = (text_grammar(markup),) if sources and not markup.has_channels else ()
            sources.append((typed_grammar(markup, wanted), *no_call))
        elif conversation.tools and not must_call:
            sources.append((text_grammar(markup),))
        has_markup = bool(markup.calls or markup.reasoning or markup.has_channels)
        keeps_tags = not conversation.separates_reasoning
        return Form(
            opens_text=not (sources or conversation.continues),
            grammar=self._grammar_of(tuple(sources)) if sources else None,
            markup=markup if has_markup else None,
            is_typed=wanted is not None,
            spelled=self._spelled if sources or has_markup or keeps_tags else (),
        )

    def _reasoning(self, conversation: Conversation, prompt: str) -> Markup:
        """The prompt may have opened it, or closed it already."""
        tags = self._prompter and self._prompter.reasoning
        ending = prompt[-64:].rstrip()
        if not tags or not conversation.separates_reasoning or ending.endswith(tags.closing):
            return Markup()
        is_open = ending.endswith(tags.opening)
        return Markup(tags, is_open) if is_open or not conversation.continues else Markup()


def _callable_tools(conversation: Conversation) -> Sequence[Tool]:
    if len(conversation.tools) > limits.TOOLS:
        raise InvalidRequestError(f"There are over {limits.TOOLS} tools.", param="tools")
    tools: dict[str, Tool] = {}
    for tool in conversation.tools:
        if not _TOOL_NAME.fullmatch(tool.name):
            raise tool_error(tool, "needs a name of up to 128 letters, digits and _ - . : /")
        if tools.setdefault(tool.name, tool) is not tool:
            raise tool_error(tool, "is in tools twice")
    allowed = [*tools] if conversation.allowed_tools is None else conversation.allowed_tools
    if unknown := [name for name in allowed if name not in tools]:
        raise InvalidRequestError(
            f"tool_choice names {quote(unknown[0])}, which is not among the tools.",
            param="tool_choice",
        )
    if conversation.tool_choice == "required" and not allowed:
        raise InvalidRequestError(
            "tool_choice asks for a call, but there are no tools.", param="tool_choice"
        )
    return [] if conversation.tool_choice == "none" else [tools[x] for x in dict.fromkeys(allowed)]
