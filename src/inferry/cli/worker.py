"""`inferry worker`."""

import logging
import signal

import click

from inferry.core.paths import user_path


@click.command()
@click.argument("function", metavar="FILE.py:NAME", help="A batched function with a broker.")
def worker(function: str) -> None:
    """Run a batched function on the items that other processes send through Redis."""
    from inferry.batching.decorator import batcher_of
    from inferry.batching.redis.worker import BrokerWorker
    from inferry.batching.scripts import import_function
    from inferry.server.logs import start_logging

    file, _, name = function.rpartition(":")
    if not file.endswith(".py"):
        raise click.UsageError("Name a file and a function in it, as in app.py:predict.")
    taker = BrokerWorker(batcher_of(import_function(user_path(file), name)))
    start_logging((logging.INFO, logging.WARNING, logging.ERROR), None)
    taker.start()

    def drain(number: int, _: object) -> None:
        signal.signal(number, signal.SIG_DFL)  # a second one ends it at once
        taker.stop()

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, drain)
    print(f"Taking {taker.broker.items} from Redis at {taker.broker.address}", flush=True)
    taker.run()
