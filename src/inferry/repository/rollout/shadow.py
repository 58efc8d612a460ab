"""A version that gets copies of requests once they are answered, and whose answers are compared.

Live requests never wait for it. Copies run only while no live request is queued, and those that
find no room to wait in are dropped.
"""

import asyncio
import logging
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from inferry.core import limits
from inferry.core.background import detached, in_pool
from inferry.core.inference import Answer, Request
from inferry.core.memory import ledger
from inferry.core.statistics import Histogram
from inferry.core.tensors import Array, Tensors, size_in_bytes, to_bytes
from inferry.repository.model import ConfiguredModel

log = logging.getLogger("inferry")

OUTCOMES = ("same", "different", "failed", "dropped")
_BOUNDS = (0.0, 1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 0.1, 0.5, 1.0)  # of the histogram of differences

_LOOK_SECONDS = 0.005


@dataclass
class ShadowCounts:
    """Each is by the shadow's version first."""

    outcomes: Counter[tuple[str, str]] = field(default_factory=Counter)
    differences: defaultdict[tuple[str, str], Histogram] = field(  # and then by the output
        default_factory=lambda: defaultdict(partial(Histogram, _BOUNDS))
    )


class _Copy(NamedTuple):
    model: ConfiguredModel  # the shadow, or another of its signatures
    request: Request
    live_outputs: Tensors
    size: int


class Shadow:
    def __init__(
        self,
        model: ConfiguredModel,
        live: Sequence[ConfiguredModel],
        tolerance: float,
        counts: ShadowCounts,
    ) -> None:
        self._model, self._live, self._tolerance, self._counts = model, live, tolerance, counts
        self._copies: deque[_Copy] = deque()  # those that run too
        self._bytes = 0
        self._worker: asyncio.Task[None] | None = None
        self._is_closed = self._has_failed = False
        for outcome in OUTCOMES:
            self._count(outcome, 0)

    def offer(self, live: ConfiguredModel, request: Request, answer: Answer) -> None:
        if answer.cancelled() or answer.exception():
            return
        outputs = dict(answer.result().outputs)
        is_full = self._is_closed or len(self._copies) >= limits.SHADOW_COPIES
        size = 0 if is_full else size_in_bytes(request.inputs) + size_in_bytes(outputs)
        if is_full or self._bytes + size > limits.SHADOW_BYTES:
            self._count("dropped")
            return
        model = self._model.other_signatures().get(live.signature_name or "", self._model)
        self._copies.append(_Copy(model, replace(request, timeout_us=0), outputs, size))
        self._bytes += size
        self._worker = self._worker or detached(self._work())

    def close(self) -> None:
        self._is_closed = True
        if self._worker:
            self._worker.cancel()
        self._count("dropped", len(self._copies))
        self._copies.clear()

    async def _work(self) -> None:
        while self._copies:
            while any(x.statistics.waiting for x in self._live) or ledger().is_full_of_requests:
                await asyncio.sleep(_LOOK_SECONDS)
            batch = [*self._copies][: self._model.max_batch_size or 1]
            answers = await asyncio.gather(*map(self._run, batch))
            for differences in await in_pool(partial(_compare, batch, answers)):
                self._bytes -= self._copies.popleft().size
                self._record(differences)
        self._worker = None

    async def _run(self, copy: _Copy) -> Tensors | None:
        try:
            answer = copy.model.submit(copy.request)
            return (await asyncio.wait_for(answer, limits.SHADOW_SECONDS)).outputs
        except Exception as error:
            if not self._has_failed:
                self._has_failed = True
                cause = str(error) or "It took too long."
                log.warning("The shadow of %r failed on a copy. %s", self._model.name, cause)
            return None

    def _record(self, differences: dict[str, float] | None) -> None:
        if differences is None:
            self._count("failed")
            return
        is_same = max(differences.values(), default=0) <= self._tolerance
        self._count("same" if is_same else "different")
        for output, value in differences.items():
            self._counts.differences[self._model.version, output].observe(value)

    def _count(self, outcome: str, count: int = 1) -> None:
        self._counts.outcomes[self._model.version, outcome] += count


def _compare(batch: list[_Copy], answers: list[Tensors | None]) -> list[dict[str, float] | None]:
    """For each copy that was answered, how far each output is from the live one."""

    def differences(live: Tensors, shadow: Tensors) -> dict[str, float]:
        return {x: difference(live[x], shadow[x]) if x in shadow else 1.0 for x in live}

    pairs = zip(batch, answers, strict=True)
    return [None if x is None else differences(copy.live_outputs, x) for copy, x in pairs]


def difference(live: Array, shadow: Array) -> float:
    """From 0 to 1. For floats, the largest gap as a share of the largest value in either.

    Integers and strings are classes or ids, so any change in them is 1, as is one of shape.
    """
    if live.shape != shadow.shape:
        return 1.0
    kinds = {live.dtype.kind, shadow.dtype.kind}
    if kinds & {*"OSUT"}:
        return float(to_bytes(live) != to_bytes(shadow))
    if kinds & {*"biu"}:
        return float(not np.array_equal(live, shadow))
    live, shadow = live.astype(np.float64), shadow.astype(np.float64)
    finite = np.isfinite(live) & np.isfinite(shadow)
    if not np.array_equal(live[~finite], shadow[~finite], equal_nan=True):
        return 1.0
    live, shadow = live[finite], shadow[finite]
    largest = max(np.abs(live).max(initial=0), np.abs(shadow).max(initial=0)) or 1
    return min(1.0, float(np.abs(live / largest - shadow / largest).max(initial=0)))
