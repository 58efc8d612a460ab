"""A worker process, which builds a model, and answers the batches that `process.py` sends."""

import os
import site
import sys
import sysconfig
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.spawn import import_main_path
from pathlib import Path
from typing import Any

from inferry.batching import target
from inferry.batching.channel import Channel
from inferry.batching.pickling import Codec
from inferry.batching.runner import LocalRunner
from inferry.core.process import flush_output, join_parent


def main() -> None:
    end, memory = join_parent()
    codec = Codec(is_parent=False)
    channel = Channel(end, memory, codec)
    name, sys.path[:], sys.argv[:], script, pickled = channel.receive()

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
    with suppress(BrokenPipeError):  # not even a failure can be sent, so the parent has gone
        _answer(start, channel)
        while True:
            _answer(lambda: runner.run(channel.receive()), channel)
    os._exit(0)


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


def _answer(work: Callable[[], object], channel: Channel) -> None:
    try:
        try:
            value = work()
        finally:
            flush_output()
        channel.send((value, None))
    except Exception as error:
        pickled = b""
        with suppress(Exception):
            pickled, _ = channel.codec.dumps(error)
        summary = f"{type(error).__name__}: {error}"
        where = f"in a worker process\n{traceback.format_exc()}"
        channel.send((None, (pickled, summary, where)))


if __name__ == "__main__":
    main()
