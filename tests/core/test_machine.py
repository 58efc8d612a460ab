import os
import resource

import pytest

from inferry.core import machine


@pytest.mark.parametrize(
    ("membership", "files", "threads", "memory"),
    [
        ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, 16, None),
        ("0::/", {"cpu.max": "50000 100000", "memory.max": "4096"}, 1, 4096),
        ("0::/a/b", {"a/cpu.max": "350000 100000", "a/b/cpu.max": "800000 100000"}, 3, None),
        ("3:cpu:/x", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 16, None),
        ("3:cpu:/x", {"cpu/cpu.cfs_quota_us": "400", "cpu/cpu.cfs_period_us": "100"}, 4, None),
        (
            "3:cpuacct,cpu:/",
            {"cpu,cpuacct/cpu.cfs_quota_us": "200", "cpu,cpuacct/cpu.cfs_period_us": "100"},
            2,
            None,
        ),
        ("1:name=a:/caf\udce9\n0::/", {"memory.max": "512"}, 16, 512),
        ("4:memory:/x", {"memory/x/memory.limit_in_bytes": "8192"}, 16, 8192),
    ],
)
def test_a_containers_limits(membership, files, threads, memory, tmp_path, monkeypatch):
    for name, content in {**files, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(os.fsencode(content + "\n"))
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    assert (machine.thread_budget(), machine.memory_budget()) == (threads, memory or physical)


@pytest.mark.parametrize("kind", [resource.RLIMIT_AS, resource.RLIMIT_DATA])
def test_a_resource_limit_bounds_the_memory(kind, monkeypatch):
    limits = {kind: (4096, 8192)}
    monkeypatch.setattr(resource, "getrlimit", lambda x: limits.get(x, [resource.RLIM_INFINITY]))
    assert machine.memory_budget() == 4096
