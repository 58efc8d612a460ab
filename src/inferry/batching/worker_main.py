"""A worker process. `process.py` starts it, with its parent's id as the argument."""

import os
import site
import sys
import sysconfig
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.spawn import import_main_path
from pathlib import Path
from typing import Any

from inferry.batching import target
from inferry.batching.channel import WORKER_CHANNEL, HangUpError
from inferry.batching.pickling import Codec
from inferry.batching.runner import LocalRunner
from inferry.core.child import die_with, flush_output


def main(parent: int) -> None:
    os.closerange(max(WORKER_CHANNEL) + 1, 4096)  # a web server's listening socket, for one
    for descriptor in WORKER_CHANNEL:
        os.set_inheritable(descriptor, False)
    os.register_at_fork(after_in_child=partial(_after_fork, os.getpid()))
    die_with(parent)

    codec = Codec(is_parent=False)
    name, sys.path[:], sys.argv[:], script, pickled = WORKER_CHANNEL.receive(codec)

    def build() -> Any:
        with target.importing():
            if script:
                codec.shares_main = True
                import_main_path(script)
            factory = codec.loads(pickled)
        return factory()

    def start() -> list[str]:
        runner.start()
        return _users_modules()

    runner = LocalRunner(name, build)
    _answer(start, codec)
    while True:
        _answer(lambda: runner.run(WORKER_CHANNEL.receive(codec)), codec)


def _users_modules() -> list[str]:
    """The files that have been imported, but for those of Python and of installed packages."""
    homes = (sysconfig.get_path("stdlib"), *site.getsitepackages(), Path(__file__).parents[1])
    installed = tuple(f"{home}/" for home in homes)
    files = (getattr(each, "__dict__", {}).get("__file__") for each in list(sys.modules.values()))
    return [
        file
        for file in files
        if isinstance(file, str) and file.endswith(".py") and not file.startswith(installed)
    ]


def _answer(work: Callable[[], object], codec: Codec) -> None:
    try:
        try:
            value = work()
        finally:
            flush_output()
        WORKER_CHANNEL.send((value, None), codec)
    except HangUpError:
        os._exit(0)
    except Exception as error:
        pickled = b""
        with suppress(Exception):
            pickled, _ = codec.dumps(error)
        summary = f"{type(error).__name__}: {error}"
        where = f"in a worker process\n{traceback.format_exc()}"
        WORKER_CHANNEL.send((None, (pickled, summary, where)), codec)


def _after_fork(worker: int) -> None:
    """A child of the model's has no hold on the shared memory."""
    if os.getppid() == worker:
        WORKER_CHANNEL.close()


if __name__ == "__main__":
    main(int(sys.argv[1]))
