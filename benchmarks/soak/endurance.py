"""The soak: rounds of load and mishaps, after each of which the server is measured at rest."""

import asyncio
import itertools
import sys
from contextlib import closing
from random import Random
from time import monotonic

from soak import footprint, health, leavers
from soak.footprint import Footprint
from soak.ledger import Ledger, Verdict
from soak.mishaps import MISHAPS
from soak.models import RELOADABLE, Answers
from soak.rollouts import FIRST_PLAN
from soak.server import Server
from soak.ways import WAYS, Client, open_channel

_CLIENTS, _LEAVERS = 3, 4  # the first for each kind of model
_FEWER_CLIENTS = {"transcriber": 1}  # whose encoder would take all the cores
_CANCELLED_SHARE = 0.1
_ROUND_SECONDS, _FEWEST_ROUNDS = 30, 4


class Soak:
    def __init__(self, server: Server, answers: Answers, rng: Random) -> None:
        self._server, self._answers, self._rng = server, answers, rng
        self._ledger, self._mishaps = Ledger(), itertools.cycle(MISHAPS)
        self._end = 0.0  # of the round

    async def run(self, seconds: float) -> list[Verdict]:
        rounds, ledger = max(_FEWEST_ROUNDS, round(seconds / _ROUND_SECONDS)), self._ledger
        await self._renew()
        began, footprints, waits = monotonic(), [], []
        for number in range(1, rounds + 1):
            self._end = max(began + seconds * number / rounds, monotonic() + 2)
            with health.checking(self._server, "/v2/health/live") as times:
                await self._round()
            waits += times
            await self._renew()
            footprints.append(now := await Footprint.of(self._server))
            print(
                f"{number}/{rounds}: {ledger.counts['right']:,} answers, {now.resident_mb:.0f} MB "
                f"({now.allocated_mb:.0f} allocated), "
                f"{now.threads} threads, {now.handles} handles, {now.objects:,} objects",
                file=sys.stderr,
            )
        copies = self._server.metric("inferry_shadow_requests_total", outcome="different")
        spans = self._server.collector.num_spans
        return [
            ledger.some_of("mishaps", "kills", "reloads", "unloads", "rollouts"),
            ledger.some_of("kinds of model", *WAYS),
            ledger.some_of("clients that left", *leavers.STAGES, "by cancelling"),
            *ledger.verdicts(),
            Verdict("shadow copies", copies > 0, f"{copies:,.0f} were compared"),
            Verdict("spans", spans > 0, f"{spans:,} reached the collector"),
            ledger.none_of("unrest", "work left over at rest"),
            Verdict("slowest health check", max(waits) < health.SECONDS, f"{max(waits):.2f} s"),
            *footprint.verdicts(footprints),
        ]

    async def _round(self) -> None:
        async with open_channel(self._server) as channel:
            kinds = [kind for kind in WAYS for _ in range(_FEWER_CLIENTS.get(kind, _CLIENTS))]
            clients = [self._ask(kind, channel) for kind in kinds]
            await asyncio.gather(*clients, *(self._leave() for _ in range(_LEAVERS)), self._upset())

    async def _renew(self) -> None:
        """Reloads the rough models, so that each measurement finds them in the same state."""
        FIRST_PLAN.write(self._server.root / "rough_rollout")
        await asyncio.gather(*(self._server.load(f"rough_{kind}") for kind in RELOADABLE))
        await asyncio.sleep(1.5)  # in which those that they replace are stopped
        if unrest := await self._server.comes_to_rest():
            self._ledger.note("unrest", unrest)

    async def _ask(self, kind: str, channel: object) -> None:
        rng = self._rng
        with closing(Client(self._server, channel, self._answers, rng)) as client:
            while monotonic() < self._end:
                model = f"{rng.choice(['calm', 'rough'])}_{kind}"
                request = self._ledger.follow(model, rng.choice(WAYS[kind])(client, model))
                patience = rng.uniform(0.002, 0.03) if rng.random() < _CANCELLED_SHARE else None
                try:
                    if await asyncio.wait_for(request, patience) == "right":
                        self._ledger.note(kind)
                except asyncio.TimeoutError:
                    self._ledger.note("by cancelling")

    async def _leave(self) -> None:
        while monotonic() < self._end:
            self._ledger.note(await leavers.leave(self._server, self._answers, self._rng))

    async def _upset(self) -> None:
        while monotonic() < self._end:
            mishap = next(self._mishaps)
            try:
                await mishap(self._server, self._ledger, self._rng)
            except Exception as error:
                self._ledger.note("broken", f"after a {mishap.__name__}: {error!r}")
            await asyncio.sleep(0.2)
