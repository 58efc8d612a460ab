"""Choosing the kernels that suit this CPU."""

import logging
import os
from functools import cache

import numpy as np

from inferry.core.errors import LoadError, quote
from inferry.engine import _native
from inferry.engine.executors.base import Floats
from inferry.engine.executors.native_pass import run_once
from inferry.engine.graph import Graph
from inferry.engine.stored import Stored
from inferry.engine.weights import Affine

log = logging.getLogger("inferry")

# The tests have run the present code of these only on a model of the CPU.
_UNPROVEN = ("amx", "neon")
_TOLERANCE = 0.05  # of the outputs' length: several times what rounding gives


def instruction_set() -> str:
    """The best one that this CPU has, unless INFERRY_ISA names another."""
    runnable = _native.instruction_sets()
    name = os.environ.get("INFERRY_ISA") or _best_of(*runnable)
    if name not in runnable:
        raise LoadError(f"INFERRY_ISA is {quote(name)}, but this CPU runs: {', '.join(runnable)}.")
    return name


@cache
def _best_of(best: str, *others: str) -> str:
    if best in _UNPROVEN and not agrees_with_portable(best):
        log.error("The %s kernels give wrong results here, so Inferry uses %s.", best, others[0])
        return _best_of(*others)
    if errno := _native.amx_refusal():
        log.warning(
            "This CPU has AMX, but the system refuses it to this process (%s), so Inferry uses %s, "
            "which is slower with prompts and batches. AMX needs Linux 5.16, and no thread with a "
            "small signal stack.",
            os.strerror(errno),
            best,
        )
    return best


def agrees_with_portable(isa: str) -> bool:
    """On a linear layer and attention, with few rows and many. It takes some milliseconds."""
    random = np.random.default_rng(0)

    def matrix(*shape: int) -> Stored:
        return Stored.of(random.standard_normal(shape, np.float32))

    model = Graph(context=40)
    x = model.linear(model.embed(matrix(model.context, 320)), Affine(matrix(192, 320)))
    queries, keys, values = x.split(64, 64, 64)
    model.attention(queries, keys, values, 64, scale=1e-4)

    def outputs(isa: str, precision: str) -> Floats:
        runs = [run_once(model, isa, 1, precision, _native.Width.bf16, n) for n in (1, 4, 40)]
        return np.concatenate(runs)

    for precision in ("bf16", "int8", "int4"):
        expected, actual = outputs("portable", precision), outputs(isa, precision)
        if not np.linalg.norm(actual - expected) < _TOLERANCE * np.linalg.norm(expected):
            return False
    return True
