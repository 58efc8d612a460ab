"""Holding an answer to a grammar, with llguidance."""

import threading
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import chain

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from inferry.core.errors import InvalidRequestError

_LIMITS = LLParserLimits(verbose_errors=False)  # its own limits on work, for compiling and a token
# Its compiler follows a chain of rules or references by recursion, and would end the process on a
# usual stack. The longest chain that fits the limit on a grammar's size takes under half of this.
_STACK_BYTES = 1 << 29
_stack_size_lock = threading.Lock()


class _Pieces:
    """What llguidance asks of a tokenizer. Its end token is a spare one, after the model's."""

    is_tokenizer_wrapper = True
    bos_token_id = None

    def __init__(self, pieces: list[bytes], encode: Callable[[str], list[int]]) -> None:
        self._encode = encode
        self.eos_token_id = len(pieces)
        self.tokens = [piece or b"<[%d]>" % i for i, piece in enumerate([*pieces, b""])]
        self.special_token_ids = [i for i, piece in enumerate([*pieces, b""]) if not piece]

    def __call__(self, text: str) -> list[int]:
        return self._encode(text)


class Vocabulary:
    """A token whose piece is empty matches no grammar. Building one holds the GIL for a while."""

    def __init__(self, pieces: list[bytes], encode: Callable[[str], list[int]]) -> None:
        self._tokenizer = LLTokenizer(_Pieces(pieces, encode))  # type: ignore[arg-type]

    def compile(self, grammar: str) -> LLMatcher:
        """Other threads run meanwhile. Ask the result for its error."""
        with ThreadPoolExecutor(1, "inferry-compiler") as thread:
            with _stack_size_lock:
                usual = threading.stack_size(_STACK_BYTES)
                try:
                    compiled = thread.submit(self._compile, grammar)
                finally:
                    threading.stack_size(usual)
            return compiled.result()

    def _compile(self, grammar: str) -> LLMatcher:
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()  # which builds most of its lexer
        return matcher


class Constraint:
    """One answer's place in some alternatives. It must match every grammar of one of them.

    llguidance's lexer never backs up, so alternatives that begin alike need a grammar each.
    """

    def __init__(
        self, alternatives: Sequence[Sequence[LLMatcher]], end_tokens: Collection[int]
    ) -> None:
        self._alternatives = [[each.deep_copy() for each in own] for own in alternatives]
        self._end_tokens = end_tokens

    @property
    def is_complete(self) -> bool:
        """Whether the text matches, and nothing more can follow."""
        return all(own[0].is_stopped() and own[0].is_accepting() for own in self._alternatives)

    def accept(self, token: int) -> bool:
        """Moves on, if the token may come next. This takes microseconds, and a mask hundreds."""
        if token in self._end_tokens:
            return self._may_end()
        fitting = [own for own in self._alternatives if _consume(own, token)]
        self._check()
        self._alternatives = fitting or self._alternatives
        return bool(fitting)

    def fork(self) -> "Constraint":
        """A copy, to try guesses on."""
        return Constraint(self._alternatives, self._end_tokens)

    def accept_guess(self, token: int) -> bool:
        """A guess that runs into one of the grammar's limits is only a bad guess."""
        with suppress(InvalidRequestError):
            return self.accept(token)
        return False

    def forced_token(self) -> int | None:
        """How the tokenizer would begin the text that must come next. Ask only a `fork`."""
        matchers = [own[0] for own in self._alternatives]
        if not all(each.compute_ff_bytes() for each in matchers):  # which its tokens need
            return None
        [first, *others] = [each.compute_ff_tokens()[:1] for each in matchers]
        return first[0] if first and all(other == first for other in others) else None

    def mask(self) -> NDArray[np.bool_]:
        """Which tokens may come next."""
        masks = [
            np.all([np.frombuffer(each.compute_logit_bias(), np.uint8) for each in own], axis=0)
            for own in self._alternatives
        ]
        self._check()
        allowed: NDArray[np.bool_] = np.any(masks, axis=0)[:-1]
        allowed[list(self._end_tokens)] = self._may_end()
        if not allowed.any():
            raise InvalidRequestError("The model has no token with which the grammar can go on.")
        return allowed

    def _may_end(self) -> bool:
        return any(all(each.is_accepting() for each in own) for own in self._alternatives)

    def _check(self) -> None:
        for matcher in chain.from_iterable(self._alternatives):
            if matcher.is_error():
                cause = matcher.get_error().partition("\n")[0][:200]
                raise InvalidRequestError(f"The grammar can't be followed any further: {cause}.")


def _consume(matchers: Sequence[LLMatcher], token: int) -> bool:
    """All of them take the token, or none does."""
    fits = all(each.validate_tokens([token]) for each in matchers[1:])
    return fits and all(each.try_consume_tokens([token]) for each in matchers)
