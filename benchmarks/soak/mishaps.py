"""What is done to the rough models while they serve."""

import asyncio
import json
from contextlib import suppress
from random import Random

import psutil

from inferry.tools.bench.client import RefusedError
from soak.ledger import Ledger
from soak.models import IN_REPOSITORY, IN_WORKERS, RELOADABLE
from soak.rollouts import PLANS
from soak.server import PATIENCE, Server


async def kill(server: Server, ledger: Ledger, rng: Random) -> None:
    """One worker or several, and sometimes again while their successors start."""
    with ledger.excusing([f"rough_{kind}" for kind in IN_WORKERS], 500, 503):
        for _ in range(rng.randint(1, 2)):
            workers = server.rough_workers()
            for worker in rng.sample(workers, min(len(workers), rng.randint(1, 2))):
                with suppress(psutil.NoSuchProcess):
                    worker.kill()
                    ledger.note("kills")
            await asyncio.sleep(rng.uniform(0.1, 0.5))
        await asyncio.wait_for(_until_healthy(server), PATIENCE)


async def reload(server: Server, ledger: Ledger, rng: Random) -> None:
    """This excuses no error."""
    await server.load(f"rough_{rng.choice(RELOADABLE)}")
    ledger.note("reloads")


async def unload(server: Server, ledger: Ledger, rng: Random) -> None:
    name = f"rough_{rng.choice(IN_REPOSITORY)}"
    with ledger.excusing([name] + ["rough_ensemble"] * (name == "rough_python"), 404):
        await server.unload(name)
        await asyncio.sleep(rng.uniform(0, 0.3))
        await server.load(name)
    ledger.note("unloads")


async def rollout(server: Server, ledger: Ledger, rng: Random) -> None:
    """This excuses no error, and the new plan must hold as soon as it is loaded."""
    name, plan = "rough_rollout", rng.choice(PLANS)
    plan.write(server.root / name)
    await server.load(name, afresh=False)
    weighted = [version for version, weight in plan.weights.items() if weight]
    for route, allowed in (("generate", weighted), ("versions/stable/generate", [plan.stable])):
        answer = json.loads(await server.ask(f"/v2/models/{name}/{route}", b'{"x": [1, 2, 3, 4]}'))
        if int(answer["model_version"]) not in allowed:
            ledger.note("wrong", f"version {answer['model_version']} at {route}, under {plan}")
    ledger.note("rollouts")


async def _until_healthy(server: Server) -> None:
    while True:
        await asyncio.sleep(0.2)
        with suppress(RefusedError):
            await server.ask("/health")
            return


MISHAPS = (kill, rollout, reload, rollout, unload)
