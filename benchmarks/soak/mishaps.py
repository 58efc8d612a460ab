"""What is done to the rough models while they serve."""

import asyncio
from contextlib import suppress
from random import Random

import psutil

from inferry.tools.bench.client import RefusedError
from soak.ledger import Ledger
from soak.models import IN_REPOSITORY, IN_WORKERS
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
    await server.load(f"rough_{rng.choice(IN_REPOSITORY)}")
    ledger.note("reloads")


async def unload(server: Server, ledger: Ledger, rng: Random) -> None:
    name = f"rough_{rng.choice(IN_REPOSITORY)}"
    with ledger.excusing([name] + ["rough_ensemble"] * (name == "rough_python"), 404):
        await server.unload(name)
        await asyncio.sleep(rng.uniform(0, 0.3))
        await server.load(name)
    ledger.note("unloads")


async def _until_healthy(server: Server) -> None:
    while True:
        await asyncio.sleep(0.2)
        with suppress(RefusedError):
            await server.ask("/health")
            return


MISHAPS = (kill, reload, unload)
