"""The judgements of `make soak`."""

import asyncio
import importlib
from pathlib import Path

import numpy as np
import pytest


@pytest.fixture
def soak(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    for name in ("endurance", "overload"):
        importlib.import_module(f"soak.{name}")
    return importlib.import_module("soak")


def test_a_slow_leak_is_told_from_a_warm_up_and_noise(soak):
    def is_flat(megabytes):
        footprints = [soak.footprint.Footprint(each, 50, 90, 100, 10**5) for each in megabytes]
        return all(verdict.passed for verdict in soak.footprint.verdicts(footprints))

    rounds = np.arange(20)
    for seed in range(20):
        level = 800 + 30 * np.minimum(rounds, 5) + np.random.default_rng(seed).normal(0, 6, 20)
        level[seed] += 100
        assert is_flat(level)
        assert not is_flat(level + 5 * rounds)


def test_only_a_mishap_to_its_own_model_excuses_an_error(soak):
    ledger = soak.ledger.Ledger()

    def outcome(model, status):
        async def fail():
            raise soak.ways.AnsweredError("no", status)

        return asyncio.run(ledger.follow(model, fail()))

    with ledger.excusing(["rough"], 404):
        during = [outcome("rough", 404), outcome("rough", 500), outcome("calm", 404)]
    assert [*during, outcome("rough", 404)] == ["excused", *["unexcused"] * 3]
    assert "errors with no cause" in [each.check for each in ledger.verdicts() if not each.passed]
