"""Each kind of model at its capacity, and then at ten times that."""

import asyncio
import math
from random import Random
from time import monotonic

import numpy as np

from soak import health
from soak.ledger import Ledger, Verdict
from soak.models import Answers
from soak.server import Server
from soak.ways import Client, Way, open_channel

_CASES: list[tuple[str, str, Way]] = [
    ("generator", "HTTP", Client.complete),
    ("generator", "gRPC", Client.generate_over_grpc),
    ("embedder", "HTTP", Client.embed),
    ("onnx", "HTTP", Client.infer),
    ("onnx", "gRPC", Client.infer_over_grpc),
    ("python", "HTTP", Client.infer),
    ("function", "HTTP", Client.predict),
]
_TIMES = 10
_CLIENTS = 32  # enough to keep a model's batches full, and too few to fill its queue
# The clients take their share of the server's cores, and ten times as many requests take more.
_THROUGHPUT_KEPT = 0.6
_REFUSAL_SECONDS = 0.25  # at the 99th percentile


async def run(server: Server, answers: Answers, rng: Random, seconds: float) -> list[Verdict]:
    ledger, verdicts = Ledger(), []
    async with open_channel(server) as channel:
        for kind, protocol, way in _CASES:
            trial = _Trial(server, channel, answers, rng, ledger, f"calm_{kind}", way)
            verdicts.append(await trial.judge(f"{kind} over {protocol}, at {_TIMES}x", seconds))
    faults = [each for each in ledger.verdicts() if not each.passed]
    return verdicts + [each._replace(check=f"{each.check}, at {_TIMES}x") for each in faults]


class _Trial:
    def __init__(
        self,
        server: Server,
        channel: object,
        answers: Answers,
        rng: Random,
        ledger: Ledger,
        model: str,
        way: Way,
    ) -> None:
        self._server, self._ledger, self._model, self._way = server, ledger, model, way
        self._new_client = lambda: Client(server, channel, answers, rng, heavy=True)
        self._idle: list[Client] = []
        self._answered: list[float] = []  # when
        self._refused: list[float] = []  # after how long

    async def judge(self, check: str, seconds: float) -> Verdict:
        capacity = await self._saturate(seconds)
        with health.checking(self._server, "/v2/health/ready") as waits:
            rate = await self._flood(_TIMES * capacity, seconds)
        for client in self._idle:
            client.close()
        refusal = np.quantile(self._refused, 0.99) if self._refused else math.inf
        passed = (
            rate >= _THROUGHPUT_KEPT * capacity > 0
            and refusal < _REFUSAL_SECONDS
            and max(waits) < health.SECONDS
        )
        seen = (
            f"{rate:.0f} of {capacity:.0f} answers/s; {len(self._refused):,} refused, 99% within "
            f"{1e3 * refusal:.0f} ms; health within {1e3 * max(waits):.0f} ms"
        )
        return Verdict(check, passed, seen)

    async def _saturate(self, seconds: float) -> float:
        async def keep_asking() -> None:
            while monotonic() < end:
                await self._ask(monotonic())

        end = monotonic() + seconds
        await asyncio.gather(*(keep_asking() for _ in range(_CLIENTS)))
        return self._rate(end - seconds, end)

    async def _flood(self, rate: float, seconds: float) -> float:
        """A request is timed from when it was due, so a sender that falls behind hides nothing."""
        began, flying = monotonic(), set()
        for number in range(round(rate * seconds)):
            due = began + number / rate
            if due > monotonic() or number % 16 == 0:
                await asyncio.sleep(max(due - monotonic(), 0))
            flying.add(task := asyncio.create_task(self._ask(due)))
            task.add_done_callback(flying.discard)
        await asyncio.gather(*flying)
        return self._rate(began, began + seconds)

    async def _ask(self, due: float) -> None:
        client = self._idle.pop() if self._idle else self._new_client()
        request = self._way(client, self._model)
        outcome = await self._ledger.follow(self._model, request, refusals=True)
        self._idle.append(client)
        if outcome == "right":
            self._answered.append(monotonic())
        elif outcome == "refused":
            self._refused.append(monotonic() - due)

    def _rate(self, start: float, end: float) -> float:
        """Of answers, once the first fifth of the time has filled the queue."""
        start += (end - start) / 5
        return sum(start <= each < end for each in self._answered) / (end - start)
