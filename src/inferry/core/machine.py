"""The machine, and how much of it this process may use, containers' limits included."""

import ctypes
import math
import os
import platform
import resource
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

THREAD_BUDGET = "INFERRY_THREAD_BUDGET"  # a variable, so that worker processes see it too

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def thread_budget() -> int:
    """The CPUs that the process may run on, or its CPU quota or share of a node if less."""
    affinity = getattr(os, "sched_getaffinity", None)
    budget = len(affinity(0)) if affinity else os.cpu_count() or 1
    if (share := os.environ.get(THREAD_BUDGET, "")).isdecimal():
        budget = min(budget, max(1, int(share)))
    for group in _cgroups("cpu"):
        quota = _numbers(group / "cpu.max") or [
            *_numbers(group / "cpu.cfs_quota_us"),
            *_numbers(group / "cpu.cfs_period_us"),
        ]
        if len(quota) == 2:
            # Rounded down: a process that outruns its quota is frozen for the rest of the period.
            budget = min(budget, max(1, math.floor(quota[0] / quota[1])))
    return budget


def memory_budget() -> int:
    """The bytes of memory that the machine has, or the process's limit if that is less."""
    budgets = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for group in _cgroups("memory"):
        budgets += _numbers(group / "memory.max") + _numbers(group / "memory.limit_in_bytes")
    for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            budgets.append(limit)
    return min(budgets)


def resident_bytes(process: int | str = "self") -> int:
    """What it and its workers hold, apart from files that can be read again. 0 without /proc."""
    folder = Path("/proc", str(process))
    pages = _numbers(folder / "statm") or [0, 0, 0]
    workers = []
    with suppress(OSError):  # it has ended
        workers = [pid for file in folder.glob("task/*/children") for pid in _numbers(file)]
    return (pages[1] - pages[2]) * os.sysconf("SC_PAGE_SIZE") + sum(map(resident_bytes, workers))


@cache
def gpu_count() -> int:
    """The NVIDIA GPUs that the process may use."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int()
    return 0 if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) else count.value


def processor() -> dict[str, str]:
    """The `name` and the `features` of the first CPU, as Linux gives them."""
    lines = _read(Path("/proc/cpuinfo")).partition("\n\n")[0].splitlines()
    facts = {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in lines)}
    return {
        "name": facts.get("model name") or facts.get("CPU part") or platform.machine(),
        "features": facts.get("flags") or facts.get("Features", ""),
    }


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of the process's control groups and their ancestors, in version 1 or 2."""
    for line in _read(_MEMBERSHIP).splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            # Joint controllers may be mounted in another order than they are listed in.
            for mount in {controllers, ",".join(sorted(controllers.split(",")))}:
                yield from (_CGROUPS / mount / part for part in (group, *group.parents))


def _numbers(file: Path) -> list[int]:
    """The numbers in a control file. "No limit" is spelled `max` or `-1`, and is left out."""
    return [int(word) for word in _read(file).split() if word.isdigit()]


def _read(file: Path) -> str:
    try:
        return os.fsdecode(file.read_bytes())  # a group's name need not be in the locale's encoding
    except OSError:
        return ""
