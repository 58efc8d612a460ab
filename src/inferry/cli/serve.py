"""`inferry serve`."""

import json
import shlex
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from inferry.cli.flags import Device, Precision, Threads, flag
from inferry.core.model import Registry
from inferry.engine.loading import Settings
from inferry.tasks.generation import TextGeneration


def serve(
    models: Annotated[
        list[str],
        typer.Argument(
            metavar="[NAME=]MODEL...", help="Names on the Hugging Face hub, or folders."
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
        int, flag("step-tokens", "The most tokens in a step.")
    ] = Settings.step_tokens,
    drain_seconds: Annotated[
        int, flag("drain-seconds", "How long requests may go on after SIGTERM.", min=0)
    ] = 30,
) -> None:
    """Serve models to OpenAI clients."""
    from inferry.server.process import Plan, Process, listen  # the other commands start sooner

    settings = Settings(
        precision, threads, device, cache_tokens, max_batch_size, max_queue, step_tokens
    )
    plans = [
        Plan(name, partial(TextGeneration, source, settings))
        for name, source in map(_named, models)
    ]
    listener = listen(host, http_port)
    address, port = listener.getsockname()[:2]
    url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
    process = Process(plans, listener, drain_seconds, on_ready=partial(_announce, url))
    print(f"Listening on {url}, and loading {', '.join(plan.name for plan in plans)}", flush=True)
    process.run_until_stopped()


def _named(argument: str) -> tuple[str, str]:
    """The name to serve a model under, and where to find it."""
    name, equals, source = argument.partition("=")
    if equals and name and not Path(argument).exists():
        return name, source
    folder = Path(argument).expanduser()
    return folder.resolve().name if folder.is_dir() else argument, argument


def _announce(url: str, models: Registry) -> None:
    lines = [
        "{name}: {precision} on {instruction_set}, {threads} thread(s), context of "
        "{context_tokens} tokens, cache of {cache_tokens}".format(name=each.name, **each.describe())
        for each in models
    ]
    first = next(iter(models))
    request: dict[str, object] = {"model": first.name, "max_tokens": 40}
    if first.require(TextGeneration).can_chat:
        route = "/v1/chat/completions"
        request["messages"] = [{"role": "user", "content": "What is a ferry?"}]
    else:
        route = "/v1/completions"
        request["prompt"] = "A ferry is"
    curl = ["curl", url + route, "-H", "Content-Type: application/json", "-d", json.dumps(request)]
    print(*lines, f"Ready at {url}. Try:", f"  {shlex.join(curl)}", sep="\n", flush=True)
