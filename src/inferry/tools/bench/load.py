"""A closed loop: each of so many clients sends its next request when it has its last answer."""

import asyncio
from array import array
from contextlib import closing
from time import perf_counter, process_time
from typing import Any

import msgspec
import numpy as np

from inferry.tools.bench.client import Address, ClientConnection, RefusedError, ResponseReader
from inferry.tools.bench.workloads import Workload

PERCENTILES = (50, 90, 99)
_PAUSE_SECONDS = 0.01  # after an error, which would otherwise be repeated without a break


class Level(msgspec.Struct):
    """What was measured at one concurrency. Only answers count towards the rates and times."""

    concurrency: int
    seconds: float
    requests: int
    errors: int
    first_error: str | None
    requests_per_second: float
    tokens_per_second: float | None  # by the server's own count
    latency_ms: dict[str, float]
    first_token_ms: dict[str, float]
    client_cpu: float  # as a share of one core


class _Tally:
    def __init__(self) -> None:
        self.latencies, self.first_tokens = array("d"), array("d")
        self.tokens = self.errors = 0
        self.first_error: str | None = None


async def measure(
    address: Address, workload: Workload, concurrency: int, seconds: float, timeout: float
) -> Level:
    """Every client first sends one request that isn't counted. All that begin in time finish."""
    servers = [ClientConnection(address, timeout) for _ in range(concurrency)]
    tally = _Tally()

    async def work(server: ClientConnection, deadline: float) -> None:
        with closing(server):
            await _ask(server, workload, tally)
            while perf_counter() < deadline:
                await _ask(server, workload, tally)

    await asyncio.gather(*(_ask(server, workload, _Tally()) for server in servers))
    began, spent = perf_counter(), process_time()
    await asyncio.gather(*(work(server, began + seconds) for server in servers))
    elapsed = perf_counter() - began
    return Level(
        concurrency,
        elapsed,
        len(tally.latencies),
        tally.errors,
        tally.first_error,
        len(tally.latencies) / elapsed,
        tally.tokens / elapsed or None,
        _percentiles(tally.latencies),
        _percentiles(tally.first_tokens),
        (process_time() - spent) / elapsed,
    )


async def _ask(server: ClientConnection, workload: Workload, tally: _Tally) -> None:
    request = workload.next_request()
    began = perf_counter()
    try:
        response = await server.send(request)
        ended = perf_counter()
        first, tokens = read_stream(response) if workload.streams else (None, 0)
    except RefusedError as error:
        tally.errors += 1
        tally.first_error = tally.first_error or str(error)
        await asyncio.sleep(_PAUSE_SECONDS)
        return
    tally.latencies.append(ended - began)
    tally.tokens += tokens
    if first is not None:
        tally.first_tokens.append(first - began)


def read_stream(response: ResponseReader) -> tuple[float | None, int]:
    """When the first text came, which an event that gives only the role isn't, and the tokens."""
    first, tokens, rest = None, 0, b""
    for arrived, piece in response.pieces:
        *lines, rest = (rest + piece).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and line[5:].strip() != b"[DONE]":
                has_text, count = _read_event(line[5:])
                first = arrived if first is None and has_text else first
                tokens = count or tokens
    return first, tokens


def _read_event(data: bytes) -> tuple[bool, int]:
    try:
        event: Any = msgspec.json.decode(data)
        if event.get("error"):
            raise RefusedError(f"A stream ended with the error {str(event['error'])[:500]}")
        parts = [choice.get("delta") or choice for choice in event.get("choices") or ()]
        fields = ("text", "content", "reasoning", "reasoning_content")
        has_text = any(part.get(name) for part in parts for name in fields)
        return has_text, int((event.get("usage") or {}).get("completion_tokens") or 0)
    except (ValueError, RecursionError, AttributeError, TypeError):
        raise RefusedError(f"A stream's event isn't OpenAI's: {data[:200]!r}") from None


def _percentiles(seconds: "array[float]") -> dict[str, float]:
    return {f"p{p}": 1e3 * float(np.percentile(seconds, p)) for p in PERCENTILES if seconds}
