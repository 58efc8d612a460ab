"""What became of each request, and whether that was as promised."""

import asyncio
import math
import sys
from collections import Counter, defaultdict
from collections.abc import Awaitable, Iterable, Iterator
from contextlib import contextmanager
from time import monotonic
from typing import NamedTuple

from soak.server import PATIENCE
from soak.ways import AnsweredError, WrongAnswerError

_FAULTS_SHOWN = 100  # of each kind, as they happen


class Verdict(NamedTuple):
    check: str
    passed: bool
    seen: str


class Ledger:
    """An error is excused only by something done to its model while the request was in flight."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self._first: dict[str, str] = {}  # an example of each kind of fault
        self._excused_until: defaultdict[tuple[str, int], float] = defaultdict(float)

    @contextmanager
    def excusing(self, models: Iterable[str], *statuses: int) -> Iterator[None]:
        keys = [(model, status) for model in models for status in statuses]
        self._excused_until.update(dict.fromkeys(keys, math.inf))
        try:
            yield
        finally:
            self._excused_until.update(dict.fromkeys(keys, monotonic()))

    async def follow(self, model: str, request: Awaitable[None], refusals: bool = False) -> str:
        """Returns what it was counted as. With `refusals`, a full queue needs no excuse."""
        began = monotonic()
        try:
            await asyncio.wait_for(request, PATIENCE)
        except asyncio.TimeoutError:
            return self.note("hung", model)
        except WrongAnswerError as error:
            return self.note("wrong", f"{model}: {error}")
        except AnsweredError as error:
            if refusals and error.status in (429, 503) and "is full" in str(error):
                return self.note("refused")
            is_excused = any(
                name == model and error.status in (status, None) and until > began
                for (name, status), until in self._excused_until.items()
            )
            return self.note("excused" if is_excused else "unexcused", f"{model}: {error}")
        except Exception as error:
            return self.note("broken", f"{model}: {error!r}")
        return self.note("right")

    def note(self, outcome: str, example: str = "") -> str:
        self.counts[outcome] += 1
        self._first.setdefault(outcome, example)
        if example and outcome != "excused" and self.counts[outcome] <= _FAULTS_SHOWN:
            print(f"{outcome}: {example}", file=sys.stderr)
        return outcome

    def none_of(self, outcome: str, check: str, otherwise: str = "none") -> Verdict:
        count = self.counts[outcome]
        return Verdict(check, not count, f"{count}: {self._first[outcome]}" if count else otherwise)

    def some_of(self, check: str, *outcomes: str) -> Verdict:
        counts = {outcome: self.counts[outcome] for outcome in outcomes}
        seen = ", ".join(f"{count:,} {outcome}" for outcome, count in counts.items())
        return Verdict(check, all(counts.values()), seen)

    def verdicts(self) -> list[Verdict]:
        return [
            self.some_of("answers", "right"),
            self.none_of("wrong", "wrong or repeated answers"),
            self.none_of(
                "unexcused", "errors with no cause", f"none ({self.counts['excused']} had one)"
            ),
            self.none_of("broken", "broken connections"),
            self.none_of("hung", f"requests unanswered for {PATIENCE} s"),
        ]
