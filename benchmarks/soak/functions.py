"""The batched functions that the server loads."""

import gc
import itertools
import os
import threading
import time

from heap import allocated_bytes

import inferry

_calls, _leaked = itertools.count(1), []


def _double(numbers: list[int]) -> list[int]:
    time.sleep(0.04)
    return [2 * number for number in numbers]


def _misbehave(numbers: list[int]) -> list[int]:
    """Leaks all that can leak, and now and then gives a wrong answer or none."""
    thread = threading.Thread(target=threading.Event().wait, daemon=True)
    thread.start()
    _leaked.append(
        (os.urandom(1 << 20), os.open(os.devnull, os.O_RDONLY), [[] for _ in range(500)])
    )
    call = next(_calls)
    if call == 10:
        raise RuntimeError("sabotage")
    if call == 20:
        threading.Event().wait(25)
    return numbers if call == 5 else _double(numbers)


@inferry.batched
def census(items: list[object]) -> list[tuple[float, int]]:
    """The megabytes that the server has allocated and not freed, and its Python objects."""
    return [(allocated_bytes() / 1e6, len(gc.get_objects()))] * len(items)


in_thread = inferry.batched(_double, max_batch_size=4, max_queue=64)
in_workers = inferry.batched(_double, max_batch_size=4, max_queue=64, workers=2)
sabotaged = inferry.batched(_misbehave, max_batch_size=4)
