"""Choosing kernels, and falling back from those that can't be used."""

import errno

import pytest

from inferry.engine import _native
from inferry.engine.executors import instruction_sets

BEST, *OTHERS = _native.instruction_sets()


@pytest.fixture(autouse=True)
def chosen_afresh():
    instruction_sets._best_of.cache_clear()
    yield
    instruction_sets._best_of.cache_clear()


@pytest.mark.parametrize("isa", _native.instruction_sets())
def test_each_passes_the_check_made_at_first_use(isa):
    assert instruction_sets.agrees_with_portable(isa)


@pytest.mark.parametrize("broken", ["bf16", "int8", "int4"])
def test_unproven_kernels_that_are_wrong_are_not_chosen(broken, monkeypatch, caplog):
    def run_once(model, isa, threads, precision, *rest):
        outputs = real(model, isa, threads, precision, *rest)
        outputs[:, 7] *= (isa, precision) != (BEST, broken)
        return outputs

    real = instruction_sets.run_once
    monkeypatch.setattr(instruction_sets, "run_once", run_once)
    monkeypatch.setattr(instruction_sets, "_UNPROVEN", [BEST])
    assert instruction_sets.instruction_set() == OTHERS[0]
    assert f"The {BEST} kernels give wrong results" in caplog.text


def test_a_refusal_of_amx_is_told_once(monkeypatch, caplog):
    monkeypatch.setattr(_native, "amx_refusal", lambda: errno.ENOSPC)
    assert [instruction_sets.instruction_set() for _ in range(2)] == [BEST, BEST]
    assert caplog.text.count("the system refuses it to this process (No space") == 1
