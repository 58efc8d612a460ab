"""One measurement of one batcher, in a process of its own, since the peers poll for ever.

batchers.py WORKLOAD LIBRARY SETTING
"""

import asyncio
import os
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor

CALLERS, SECONDS = 64, 1.5


def blocking(library: str, setting: float, model):
    """A function of one item, for threads. `setting` is the peer's wait, in milliseconds."""
    if library == "inferry":
        import inferry

        return inferry.batched(model, max_batch_size=CALLERS)
    if library == "batched":
        import batched

        return batched.dynamically(model, batch_size=CALLERS, timeout_ms=setting)
    from service_streamer import ThreadedStreamer

    streamer = ThreadedStreamer(model, batch_size=CALLERS, max_latency=setting / 1000)
    return lambda item: streamer.predict([item])[0]


def awaitable(library: str, setting: float, model):
    if library == "inferry":
        return blocking(library, setting, model).aio
    if library == "service-streamer":  # which has no way to be awaited but a thread pool
        call, pool = blocking(library, setting, model), ThreadPoolExecutor(CALLERS)
        return lambda item: asyncio.get_running_loop().run_in_executor(pool, call, item)
    import batched.aio

    async def on_the_loop(items):
        return model(items)

    function = on_the_loop if library == "batched-coroutine" else model
    return batched.aio.dynamically(function, batch_size=CALLERS, timeout_ms=setting)


def nothing(items):
    return items


def threads(library: str, setting: float) -> float:
    call = blocking(library, setting, nothing)

    def caller(_) -> int:
        count = 0
        while time.perf_counter() < start + SECONDS:
            assert call(count) == count
            count += 1
        return count

    start = time.perf_counter()
    with ThreadPoolExecutor(CALLERS) as pool:
        return sum(pool.map(caller, range(CALLERS))) / (time.perf_counter() - start)


async def tasks(library: str, setting: float) -> float:
    call = awaitable(library, setting, nothing)

    async def caller() -> int:
        count = 0
        while time.perf_counter() < start + SECONDS:
            assert await call(count) == count
            count += 1
        return count

    start = time.perf_counter()
    counts = await asyncio.gather(*(caller() for _ in range(CALLERS)))
    return sum(counts) / (time.perf_counter() - start)


def lone(library: str, setting: float) -> float:
    """Milliseconds for a call that finds the batcher at rest."""
    call, times = blocking(library, setting, nothing), []
    end = time.perf_counter() + SECONDS
    while time.perf_counter() < end:
        time.sleep(0.002)
        start = time.perf_counter()
        call(0)
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


async def tornado_server(library: str, setting: float) -> None:
    """Prints its port, and answers each request with the size of its batch."""
    from tornado import httpserver, netutil, web

    def model(items):
        time.sleep(0.01)
        return [len(items)] * len(items)

    call = awaitable(library, setting, model)

    class Handler(web.RequestHandler):
        async def get(self) -> None:
            self.write(f"{await call(0)};")

    sockets = netutil.bind_sockets(0, "127.0.0.1", backlog=256)
    httpserver.HTTPServer(web.Application([("/", Handler)])).add_sockets(sockets)
    print(sockets[0].getsockname()[1], flush=True)
    await asyncio.Event().wait()


if __name__ == "__main__":
    workload = {"threads": threads, "tasks": tasks, "lone": lone, "tornado": tornado_server}
    result = workload[sys.argv[1]](sys.argv[2], float(sys.argv[3]))
    print(asyncio.run(result) if asyncio.iscoroutine(result) else result, flush=True)
    os._exit(0)  # the peers' threads never end
