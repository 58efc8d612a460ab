"""`inferry bench`."""

from __future__ import annotations

import re
import sys
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

import click

from inferry.cli.flags import PATH, flag
from inferry.core.errors import InferryError, InvalidRequestError, printable, quote

if TYPE_CHECKING:
    from inferry.tools.bench.load import Level

_MOST_CLIENTS = 4096
_BUSY_CLIENT = 0.9  # of a core


@click.command()
@click.argument("url", help="The server, as in http://127.0.0.1:8000.")
@click.option("--model", help="Needed if the server has several.")
@click.option("--concurrency", default="1,4,16,64", help="The numbers of clients to try.")
@click.option("--seconds", type=click.FloatRange(0.01, 3600), default=5, help="The time at each.")
@click.option("--protocol", type=click.Choice(["openai", "v2"]), help="If the model speaks both.")
@click.option("--shape", multiple=True, help="An input's whole shape, as NAME:1,3,224,224.")
@click.option("--prompt-words", type=click.IntRange(1, 1 << 17), default=32, help="In each text.")
@click.option("--max-tokens", type=click.IntRange(1), default=32, help="In each answer.")
@click.option(
    "--timeout", type=click.FloatRange(0.01), default=120, help="Seconds for one request."
)
@flag("--api-key", "Sent as a bearer token.")
@click.option("--json", type=PATH, help="Write the figures to this file.")
@click.option("--plot", type=PATH, help="Draw them in this .svg file.")
def bench(
    url: str,
    model: str | None,
    concurrency: str,
    seconds: float,
    protocol: str | None,
    shape: tuple[str, ...],
    prompt_words: int,
    max_tokens: int,
    timeout: float,
    api_key: str | None,
    json: Path | None,
    plot: Path | None,
) -> None:
    """Load a v2 or OpenAI server, and print its throughput and latency."""
    # Imported here, so that the other commands start sooner.
    import msgspec
    import uvloop

    from inferry.tools.bench.client import Address, ClientConnection
    from inferry.tools.bench.load import measure
    from inferry.tools.bench.plot import draw
    from inferry.tools.bench.workloads import Wishes, Workload, discover

    counts = _numbers(concurrency, "--concurrency", _MOST_CLIENTS)
    shapes = {
        name: tuple(_numbers(sizes, "--shape NAME:SIZES", 2**31))
        for name, _, sizes in (each.rpartition(":") for each in shape)
    }
    if plot and plot.suffix.lower() != ".svg":
        raise click.UsageError("The plot is SVG, so its name must end in .svg.")
    if lost := next((each for each in (json, plot) if each and not each.parent.is_dir()), None):
        raise click.UsageError(f"There is no folder {lost.parent}.")
    address = Address.parse(url, api_key)
    wishes = Wishes(model, protocol, shapes, prompt_words, max_tokens)

    async def find() -> Workload:
        with closing(ClientConnection(address, timeout)) as server:
            return await discover(server, wishes)

    workload = uvloop.run(find())
    title = f"{workload.model} at {workload.route}: {workload.description}"
    print(printable(title), flush=True)
    levels: list[Level] = []
    for count in counts:
        levels.append(uvloop.run(measure(address, workload, count, seconds, timeout)))
        _print(levels[-1], streams=workload.streams, is_first=len(levels) == 1)
    if not any(level.requests for level in levels):
        raise InferryError("Every request failed.")
    if json:
        facts = {"model": workload.model, "route": workload.route, "inputs": workload.description}
        report = msgspec.json.encode({"version": 1, "url": url, **facts, "levels": levels})
        _write(json, msgspec.json.format(report) + b"\n")
    if plot:
        _write(plot, draw(title, levels).encode())


def _numbers(text: str, name: str, greatest: int) -> list[int]:
    if re.fullmatch(r" *\d{1,10}( *, *\d{1,10})* *", text):
        numbers = list(map(int, text.split(",")))
        if all(1 <= number <= greatest for number in numbers):
            return numbers
    raise click.UsageError(
        f"{name} takes numbers from 1 to {greatest} with commas between, not {quote(text)}."
    )


def _print(level: Level, *, streams: bool, is_first: bool) -> None:
    cells: dict[str, float | None] = {"Requests/s": level.requests_per_second}
    cells |= {f"{name} ms": level.latency_ms.get(name) for name in ("p50", "p90", "p99")}
    if streams:
        cells["Tokens/s"] = level.tokens_per_second
        cells |= {f"TTFT {name}": level.first_token_ms.get(name) for name in ("p50", "p99")}
    if is_first:
        print("Clients", *(f"{name:>10}" for name in cells), " Errors")
    figures = ("-" if x is None else f"{x:,.{(x < 10) + (x < 1000)}f}" for x in cells.values())
    print(f"{level.concurrency:7}", *(f"{x:>10}" for x in figures), f"{level.errors:7}", flush=True)
    if level.first_error:
        print(printable(f"  The first error: {level.first_error}"), file=sys.stderr)
    if level.client_cpu > _BUSY_CLIENT:
        print("  The client used a whole core, so the server may be faster.", file=sys.stderr)


def _write(file: Path, content: bytes) -> None:
    try:
        file.write_bytes(content)
    except OSError as error:
        raise InvalidRequestError(f"Can't write {file}: {error.strerror}.") from None
