"""Runs a graph on the C++ kernels, in one call a step."""

import logging
import os
from functools import cache

from inferry.core.errors import LoadError, quote
from inferry.core.machine import memory_budget
from inferry.engine import _native, graph
from inferry.engine.executors.base import Executor, Floats, Step
from inferry.engine.executors.calibration import measure_inputs
from inferry.engine.executors.native_pass import NativePass
from inferry.engine.executors.packing import Packer, plan_parts

log = logging.getLogger("inferry")


def instruction_set() -> str:
    """The best one that this CPU has, unless INFERRY_ISA names another."""
    runnable = _native.instruction_sets()
    name = os.environ.get("INFERRY_ISA") or _best_of(*runnable)
    if name not in runnable:
        raise LoadError(f"INFERRY_ISA is {quote(name)}, but this CPU runs: {', '.join(runnable)}.")
    return name


@cache
def _best_of(best: str, *others: str) -> str:
    if errno := _native.amx_refusal():
        log.warning(
            "This CPU has AMX, but the system refuses it to this process (%s), so Inferry uses %s, "
            "which is slower with prompts and batches. AMX needs Linux 5.16, and no thread with a "
            "small signal stack.",
            os.strerror(errno),
            best,
        )
    return best


class NativeExecutor(Executor):
    def __init__(self, model: graph.Graph, precision: str, threads: int, step_tokens: int) -> None:
        super().__init__(precision, threads, instruction_set())
        plans = plan_parts(model, precision)
        forms = {part.form for parts in plans.values() for part in parts}
        needs_balance = forms & {_native.Format.int4, _native.Format.int6}
        inputs = measure_inputs(model, self.isa, self.threads) if needs_balance else {}
        packer = Packer(self.isa, self.threads, plans, inputs)
        width = _native.Width.fp32 if precision == "fp32" else _native.Width.bf16
        # A source can't be cut, so the last to enter a step may overrun it by a whole context.
        room = step_tokens + model.context
        self._encoder = model.encoder and NativePass(model.encoder, packer, width, room)
        self._main = NativePass(model, packer, width, step_tokens)
        self._passes = [each for each in (self._encoder, self._main) if each]
        self.weight_bytes = packer.memory.used_bytes
        self.page_bytes = self._main.program.page_bytes

    def spare_bytes(self) -> int:
        return memory_budget() - self.weight_bytes

    def reserve_cache(self, pages: int) -> None:
        self._cache = _native.Cache(pages, self.page_bytes)
        for each in self._passes:
            each.program.finish(each.output, self._cache)

    def run(self, step: Step) -> Floats:
        for pages in step.copies:
            self._cache.copy(*pages)
        if self._encoder and step.sources:
            self._encoder.program.run(step.sources)
        output = self._main.program.run(step.feeds)
        assert output is not None
        return output

    def close(self) -> None:
        for name in ("_encoder", "_main", "_passes", "_cache"):
            vars(self).pop(name, None)
