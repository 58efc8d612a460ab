"""A second load reads packed weights, and gives the same bits."""

import errno
import fcntl
import os
from concurrent.futures import ThreadPoolExecutor

import gguf_files
import numpy as np
import pytest
import tiny

import inferry
from inferry.engine import weight_cache
from inferry.engine.executors.packing import Packer

IDS = tiny.token_ids(40)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("INFERRY_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("INFERRY_WEIGHT_CACHE_SIZE", "1GB")
    monkeypatch.setattr(weight_cache, "_LEAST_BYTES", 0)
    return tmp_path / "cache/weights-1"


def logits(path, precision="int8"):
    return inferry.Generator(path, precision=precision).logits(IDS)


@pytest.mark.parametrize("precision", ["bf16", "int8", "int4"])
@pytest.mark.parametrize("kind", ["llama", "gpt_oss", "gguf"])
def test_a_second_load_packs_nothing(kind, precision, tmp_path, monkeypatch):
    if kind == "gguf":
        path = gguf_files.save(gguf_files.model(), tmp_path / "m.gguf", lambda name: "Q4_K")
    else:
        path = tiny.save(tiny.model(kind), tmp_path / "m")
    first = logits(path, precision)
    monkeypatch.delattr(Packer, "pack")
    np.testing.assert_array_equal(logits(path, precision), first)


def test_changed_weights_are_packed_again_even_with_their_old_time(tmp_path):
    made = tiny.model()
    file = tiny.save(made, tmp_path / "m") / "model.safetensors"
    first, status = logits(file.parent), file.stat()
    made.lm_head.weight.data *= 2
    file.write_bytes((tiny.save(made, tmp_path / "other") / file.name).read_bytes())
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    np.testing.assert_allclose(logits(file.parent), 2 * first, atol=1e-4)


def test_a_file_that_is_cut_off_is_replaced(llama, cache):
    first = logits(llama)
    [file] = cache.iterdir()
    whole = file.read_bytes()
    file.write_bytes(whole[:-1])
    np.testing.assert_array_equal(logits(llama), first)
    assert file.read_bytes() == whole


def test_a_full_disk_costs_only_a_warning(llama, cache, monkeypatch, caplog):
    def refuse(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", refuse)
    assert np.isfinite(logits(llama)).all()
    assert "aren't kept" in caplog.text
    assert not any(cache.iterdir())


def test_loads_at_once_leave_one_file_and_drop_only_abandoned_drafts(llama, cache):
    cache.mkdir(parents=True)
    (cache / "draft-abandoned").touch()
    with (cache / "draft-live").open("w") as live, ThreadPoolExecutor(3) as pool:
        fcntl.flock(live, fcntl.LOCK_EX)
        first, *others = pool.map(logits, [llama] * 3)
    np.testing.assert_array_equal(others, [first] * 2)
    assert {*cache.iterdir()} == {cache / "draft-live", *weight_cache.files_of(llama)}
    assert len(weight_cache.files_of(llama)) == 1


def test_the_file_used_longest_ago_goes_at_the_limit(tmp_path, cache, monkeypatch):
    a, b, c = (tiny.save(tiny.model(), tmp_path / name) for name in "abc")
    logits(a)
    size = next(cache.iterdir()).stat().st_size
    monkeypatch.setenv("INFERRY_WEIGHT_CACHE_SIZE", str(2 * size))
    for path in (b, a, c):
        logits(path)
    assert [len(weight_cache.files_of(path)) for path in (a, b, c)] == [1, 0, 1]
