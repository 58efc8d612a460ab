"""A model's compiled grammars."""

import logging
import re
import threading
from collections.abc import Callable, Collection
from functools import lru_cache, partial

from llguidance import LLMatcher

from inferry.core import limits
from inferry.core.errors import InvalidRequestError, quote
from inferry.core.throttle import Throttle
from inferry.engine.constraints import Constraint, Vocabulary
from inferry.tasks.chat.rules import GrammarSource
from inferry.tasks.tokenizer import Tokenizer

log = logging.getLogger("inferry")

Alternatives = tuple[tuple[GrammarSource, ...], ...]  # an answer must match all the sources of one

_ERROR = re.compile(
    r"(?:at (\d+)\(\d+\): )?(?:failed to compile JSON schema: )?(.*?)(\n +\d+ \|.*)?", re.S
)


class Grammar:
    """Its sources are compiled when first needed."""

    def __init__(
        self, compile_one: Callable[[GrammarSource], LLMatcher], alternatives: Alternatives
    ) -> None:
        self._compile_one, self._alternatives = compile_one, alternatives
        self._matchers: list[list[LLMatcher]] = []
        self._lock = threading.Lock()

    @property
    def is_compiled(self) -> bool:
        return bool(self._matchers)

    def compile(self) -> None:
        """This may take a second, and lets other threads run."""
        with self._lock:
            self._matchers = self._matchers or [
                list(map(self._compile_one, sources)) for sources in self._alternatives
            ]

    def constraint(self, end_tokens: Collection[int]) -> Constraint:
        self.compile()
        with self._lock:
            return Constraint(self._matchers, end_tokens)


class Compiler:
    """`spelled` are the special tokens that grammars take as text."""

    def __init__(self, tokenizer: Tokenizer, size: int, spelled: Collection[int]) -> None:
        self._tokenizer, self._size, self._spelled = tokenizer, size, spelled
        self._vocabulary: Vocabulary | None = None
        self._lock = threading.Lock()
        self._warnings = Throttle()

    def vocabulary(self) -> Vocabulary:
        with self._lock:
            if self._vocabulary is None:
                pieces = self._tokenizer.text_pieces(self._size, self._spelled)
                encode = partial(self._tokenizer.encode, add_specials=False)
                self._vocabulary = Vocabulary(pieces, encode)
            return self._vocabulary

    def cache(self) -> Callable[[Alternatives], Grammar]:
        """Gives the grammar of some sources, and keeps those that were asked for last."""
        return lru_cache(limits.GRAMMARS)(partial(Grammar, self._compile))

    def _compile(self, source: GrammarSource) -> LLMatcher:
        matcher = self.vocabulary().compile(source.text)
        if matcher.is_error():
            raise _refusal(source, matcher.get_error())
        passed_over = [*source.passed_over, *matcher.get_grammar_warnings()]
        if passed_over and self._warnings.allows():
            log.warning(
                "Calls are held to their tools' schemas, except for this: %s. A tool with "
                "strict = true is refused instead. This is said at most once a minute.",
                "; ".join(map(quote, passed_over[:8])),
            )
        return matcher


def _refusal(source: GrammarSource, error: str) -> InvalidRequestError:
    found = _ERROR.fullmatch(error)
    assert found
    owner = "".join(source.owners[int(found[1]) - 1 :][:1]) if found[1] else ""
    cause = " ".join(found[2].partition("<backtrace>")[0].split())
    cause = cause.replace("Unimplemented keys", "it has the keywords")
    cause = re.sub(r"regex parse error: (.{0,80}).*error:", r"in the pattern \1", cause)
    cause = cause.partition(". Enable 'coerce_one_of'")[0]
    subject = f"The schema of the tool {quote(owner)}" if owner else source.param
    return InvalidRequestError(f"{subject} can't be enforced: {cause[:400]}.", param=source.param)
