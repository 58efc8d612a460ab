"""A server doesn't keep a large request's memory once for each thread that has handled one."""

import os
import platform

import pytest
from support import serving

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc's malloc")

THREADS, MEGABYTES = 8, 20
FUNCTION = f"""
from concurrent.futures import ThreadPoolExecutor

from inferry.core.machine import resident_bytes

threads = [ThreadPoolExecutor(1) for _ in range({THREADS})]

def use_memory():
    for _ in range(2):  # the first block is mapped apart, and raises the size at which that is done
        b"x" * ({MEGABYTES} * 10**6)

def megabytes_kept(items):
    before = resident_bytes()
    for thread in threads:
        thread.submit(use_memory).result()
    return [(resident_bytes() - before) / 1e6]
"""


def megabytes_kept(folder, **variables):
    (file := folder / "function.py").write_text(FUNCTION)
    env = {name: value for name, value in os.environ.items() if name != "MALLOC_ARENA_MAX"}
    env |= {"INFERRY_THREAD_BUDGET": "2", **variables}
    with serving(f"{file}:megabytes_kept", env=env) as served:
        return served.http.post("/predict/megabytes_kept", json=0).json()


def test_what_many_threads_have_freed_is_not_all_kept(tmp_path):
    assert megabytes_kept(tmp_path) < THREADS * MEGABYTES / 2


@pytest.mark.parametrize(
    "setting", [{"MALLOC_ARENA_MAX": "64"}, {"GLIBC_TUNABLES": "glibc.malloc.arena_max=64"}]
)
def test_a_users_own_limit_on_arenas_stands(tmp_path, setting):
    assert megabytes_kept(tmp_path, **setting) > THREADS * MEGABYTES * 3 / 4
