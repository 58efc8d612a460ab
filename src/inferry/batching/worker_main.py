"""A worker process. `process.py` starts it, with its parent's id as the argument."""

import ctypes
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress

from inferry.batching import target
from inferry.batching.channel import WORKER_CHANNEL, HangUpError
from inferry.batching.pickling import dumps
from inferry.batching.runner import LocalRunner

_PR_SET_PDEATHSIG = 1


def main(parent: int) -> None:
    os.closerange(max(WORKER_CHANNEL) + 1, 4096)  # a web server's listening socket, for one
    for descriptor in WORKER_CHANNEL:
        os.set_inheritable(descriptor, False)
    # A service manager may signal every process. The parent drains first, and then ends this one.
    signal.signal(signal.SIGTERM, lambda *_: None)
    _die_with(parent)

    name, sys.path[:], sys.argv[:], pickled = WORKER_CHANNEL.receive()

    def build() -> Callable[[list[object]], object]:
        with target.importing():
            factory = pickle.loads(pickled)
        model: Callable[[list[object]], object] = factory()
        return model

    runner = LocalRunner(name, build)
    _answer(runner.start)
    while True:
        _answer(lambda: runner.run(WORKER_CHANNEL.receive()))


def _answer(work: Callable[[], object]) -> None:
    try:
        try:
            value = work()
        finally:  # this process ends by SIGKILL, which flushes nothing
            for stream in (sys.stdout, sys.stderr):
                with suppress(Exception):
                    stream.flush()
        WORKER_CHANNEL.send((value, None))
    except HangUpError:
        os._exit(0)
    except Exception as error:
        pickled = b""
        with suppress(Exception):
            pickled = dumps(error)
        summary = f"{type(error).__name__}: {error}"
        WORKER_CHANNEL.send((None, (pickled, summary, traceback.format_exc())))


def _die_with(parent: int) -> None:
    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os.killpg(0, signal.SIGKILL)

    if sys.platform == "linux":  # the kernel does it, even if the model never lets go of the GIL
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    threading.Thread(target=watch, daemon=True).start()


if __name__ == "__main__":
    main(int(sys.argv[1]))
