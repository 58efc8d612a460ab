"""Runs a graph on the C++ kernels, in one call a step."""

from collections import Counter

from inferry.engine import _native, weight_cache
from inferry.engine.executors.base import ByGroup, Executor, Floats, Step
from inferry.engine.executors.calibration import measure_inputs
from inferry.engine.executors.formats import Formats, Kept
from inferry.engine.executors.instruction_sets import instruction_set
from inferry.engine.executors.native_pass import NativePass
from inferry.engine.executors.packing import Packer
from inferry.engine.graph import Graph


class NativeExecutor(Executor):
    is_batch_invariant = True

    def __init__(
        self,
        model: Graph,
        precision: str,
        cache_precision: str | None,
        threads: int,
        step_tokens: int,
    ) -> None:
        super().__init__(precision, threads, instruction_set())
        formats = Formats(model, precision)
        parts = [part for own in formats.parts.values() for part in own]
        kept = (
            x.weight.dtype for part in parts if isinstance(part.form, Kept) for x in part.layers
        )
        self._kept_types = ", ".join(name for name, _ in Counter(kept).most_common())
        packer = self._pack(model, formats)
        is_exact = precision == "fp32" or model.has_large_keys
        width = _native.Width[cache_precision or ("fp32" if is_exact else "bf16")]
        # A source can't be cut, so the last to enter a step may overrun it by a whole context.
        room = step_tokens + model.context
        self._encoder = model.encoder and NativePass(model.encoder, packer, width, room)
        self._main = NativePass(model, packer, width, step_tokens)
        self._passes = [each for each in (self._encoder, self._main) if each]
        self.weight_bytes = packer.memory.used_bytes
        self.memory().charge("scratch", sum(each.program.scratch_bytes for each in self._passes))
        self.page_bytes = ByGroup(*self._main.program.page_bytes)

    def _pack(self, model: Graph, formats: Formats) -> Packer:
        packer, file = Packer(self.isa, self.threads, formats), None
        if model.checkpoint and self.precision != "fp32":
            kinds = [(part.form, part.width) for own in formats.parts.values() for part in own]
            sample = (model.sample, model.context) if formats.needs_calibration else None
            facts = self.isa, self.precision, kinds, sample
            file = weight_cache.place(model.checkpoint, formats.count_bytes(), *facts)
        if file and file.exists():
            packer.allocate()
            if weight_cache.read(file, packer.contents(), self.threads):
                return packer
        packer.pack(
            measure_inputs(model, self.isa, self.threads) if formats.needs_calibration else {}
        )
        if file:
            weight_cache.write(file, packer.contents())
        return packer

    def describe(self) -> dict[str, str | int]:
        quantization = {"quantization": self._kept_types} if self._kept_types else {}
        return {**super().describe(), **quantization}

    def reserve_cache(self, pages: ByGroup) -> None:
        self._caches = list(map(_native.Cache, pages, self.page_bytes))
        for each in self._passes:
            each.program.finish(each.output, self._caches)

    def run(self, step: Step) -> Floats:
        for group, source, target in step.copies:
            self._caches[group].copy(source, target)
        if self._encoder and step.sources:
            self._encoder.program.run(step.sources)
        output = self._main.program.run(step.feeds)
        assert output is not None
        return output

    def close(self) -> None:
        for name in ("_encoder", "_main", "_passes", "_caches"):
            vars(self).pop(name, None)
