"""`inferry serve`."""

import json
import shlex
import urllib.parse
from functools import partial
from typing import Annotated

import typer

from inferry.cli.flags import Device, Precision, Threads, flag
from inferry.core.model import Model, Registry
from inferry.engine.loading import Settings


def serve(
    models: Annotated[
        list[str],
        typer.Argument(
            metavar="[NAME=]MODEL...", help="Hub names, folders, or functions as FILE.py:NAME."
        ),
    ],
    host: Annotated[str, flag("host", "The address to listen on.")] = "127.0.0.1",
    http_port: Annotated[int, flag("http-port", "0 takes a free port.", min=0, max=65535)] = 8000,
    precision: Precision = Settings.precision,
    threads: Threads = None,
    device: Device = Settings.device,
    cache_tokens: Annotated[
        int | None, flag("cache-tokens", "The size of each model's cache.", show_default="to suit")
    ] = None,
    max_batch_size: Annotated[
        int, flag("max-batch-size", "How many sequences may run together.")
    ] = Settings.max_batch_size,
    max_queue: Annotated[
        int, flag("max-queue", "How many more may wait, before a 429.")
    ] = Settings.max_queue,
    step_tokens: Annotated[
        int | None, flag("step-tokens", "The most tokens in a step.", show_default="256")
    ] = None,
    drain_seconds: Annotated[
        int, flag("drain-seconds", "How long requests may go on after SIGTERM.", min=0)
    ] = 30,
) -> None:
    """Serve language models to OpenAI clients, and batched functions as JSON."""
    # Imported here, so that the other commands start sooner.
    from inferry.server.process import Process, listen
    from inferry.server.sources import plan

    settings = Settings(
        precision, threads, device, cache_tokens, max_batch_size, max_queue, step_tokens
    )
    plans = [plan(argument, settings) for argument in models]
    listener = listen(host, http_port)
    address, port = listener.getsockname()[:2]
    url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
    process = Process(plans, listener, drain_seconds, on_ready=partial(_announce, url))
    print(f"Listening on {url}, and loading {', '.join(each.name for each in plans)}", flush=True)
    process.run_until_stopped()


def _announce(url: str, models: Registry) -> None:
    route, request = _example(next(iter(models)))
    curl = ["curl", url + route, "-H", "Content-Type: application/json", "-d", json.dumps(request)]
    lines = [f"{model.name}: {_summary(model)}" for model in models]
    print(*lines, f"Ready at {url}. Try:", f"  {shlex.join(curl)}", sep="\n", flush=True)


def _summary(model: Model) -> str:
    facts = model.describe()
    if "precision" not in facts:
        return ", ".join(f"{name} {value}" for name, value in facts.items())
    return (
        "{precision} on {instruction_set}, {threads} thread(s), "
        "context of {context_tokens} tokens, cache of {cache_tokens}"
    ).format_map(facts)


def _example(model: Model) -> tuple[str, object]:
    """A route, and what to send there."""
    from inferry.protocols.openai.routes import OpenAIProtocol

    predict = f"/predict/{urllib.parse.quote(model.name)}", "an item"
    return OpenAIProtocol.example(model) or predict
