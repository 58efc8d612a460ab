"""Runs a graph with PyTorch, for CUDA. On a CPU it is a second opinion on the native kernels."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor

from inferry.core.errors import LoadError
from inferry.core.memory import Account, DeviceAccount
from inferry.engine._native import PAGE_TOKENS
from inferry.engine.executors.base import ByGroup, Executor, Feed, Floats, Step
from inferry.engine.executors.instruction_sets import instruction_set
from inferry.engine.executors.torch_layout import StepLayout
from inferry.engine.executors.torch_pass import Pass
from inferry.engine.executors.torch_run import Caches
from inferry.engine.graph import Graph

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_MAX_RECORDINGS = 128  # decode steps of further shapes run without a CUDA graph
# One step at a time in a process: nothing may wait for a device while a graph is captured.
_lock = threading.RLock()


class TorchExecutor(Executor):
    def __init__(self, model: Graph, precision: str, threads: int, device: str) -> None:
        super().__init__(precision, threads, instruction_set())  # tokens are drawn on the CPU
        self._device, self._dtype = open_device(device, precision), DTYPES[precision]
        self.device = str(self._device)
        with self._on_device():
            self._encoder = model.encoder and Pass(model.encoder, self._device, self._dtype)
            self._main = Pass(model, self._device, self._dtype)
        self.weight_bytes = sum(each.weight_bytes for each in (self._encoder, self._main) if each)
        full, window, state = self._main.cache_widths
        slot_bytes = PAGE_TOKENS * self._dtype.itemsize
        self.page_bytes = ByGroup(
            full * slot_bytes, window * slot_bytes, state * torch.float32.itemsize
        )
        # Which experts run is decided on the host, and a recurrent step can't be run twice.
        self._can_replay = any(self.page_bytes) and model.sparsity == 1 and not model.is_recurrent
        self._recordings: dict[object, tuple[StepLayout, Callable[[], Tensor]]] = {}
        if self._device.type == "cuda":  # recordings share their memory, and so must their stream
            self._pool = torch.cuda.graph_pool_handle()
            self._stream = torch.cuda.Stream(self._device)  # type: ignore[no-untyped-call]

    def describe(self) -> dict[str, str | int]:
        return {**super().describe(), "instruction_set": self.device}

    def memory(self) -> Account:
        if self._device.type == "cuda":
            return DeviceAccount(torch.cuda.mem_get_info(self._device)[0])
        return super().memory()

    def reserve_cache(self, pages: ByGroup) -> None:
        widths, empty = self._main.cache_widths, partial(torch.empty, device=self._device)
        with self._on_device():
            self._caches = Caches(
                empty((pages.full, PAGE_TOKENS, widths.full), dtype=self._dtype),
                empty((pages.window, PAGE_TOKENS, widths.window), dtype=self._dtype),
                empty((pages.state + 1, widths.state), dtype=torch.float32),
            )

    def run(self, step: Step) -> Floats:
        with self._on_device():
            for group, source, target in step.copies:
                self._caches[group][target] = self._caches[group][source]
            if self._encoder and step.sources:
                self._encoder.run(StepLayout.of(step.sources).to(self._device), self._caches)
            if self._can_replay and all(map(_is_decoding, step.feeds)):
                output = self._decode(step.feeds)
            else:
                output = self._main.run(StepLayout.of(step.feeds).to(self._device), self._caches)
            return output.float().cpu().numpy()

    def close(self) -> None:
        for name in ("_recordings", "_encoder", "_main", "_caches"):
            vars(self).pop(name, None)
        if self._device.type == "cuda":
            with _lock:
                torch.cuda.empty_cache()

    def _decode(self, feeds: Sequence[Feed]) -> Tensor:
        """A step of one token a sequence, padded to one of a few shapes that can be replayed."""
        layout = StepLayout.padded(feeds)
        if layout.shape in self._recordings:
            fixed, replay = self._recordings[layout.shape]
            fixed.fill_from(layout)
        else:
            fixed = layout.to(self._device)
            replay = partial(self._main.run, fixed, self._caches)
            if len(self._recordings) < _MAX_RECORDINGS:
                if self._device.type == "cuda":
                    replay = self._record(replay)
                self._recordings[layout.shape] = fixed, replay
        return replay()[: len(feeds)]

    def _record(self, run: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Captures a CUDA graph. The trial run does no harm: a step may be run twice."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            run()
        torch.cuda.current_stream().wait_stream(self._stream)
        recording = torch.cuda.CUDAGraph()
        # The program's own threads may be using the device meanwhile.
        with torch.cuda.graph(
            recording, self._pool, self._stream, capture_error_mode="thread_local"
        ):
            output = run()

        def replay() -> Tensor:
            recording.replay()
            return output

        return replay

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        current = torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext()
        try:
            with _lock, current, torch.no_grad():
                yield
        except torch.OutOfMemoryError as error:
            raise MemoryError(str(error)) from error


def _is_decoding(feed: Feed) -> bool:
    return len(feed.tokens) == feed.wanted == 1 and feed.inputs is None


def open_device(name: str, precision: str) -> torch.device:
    device = torch.device(name)
    if device.type != "cuda":
        return device
    count = torch.cuda.device_count()
    if not 0 <= (index := int(name.partition(":")[2] or 0)) < count:
        build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "the CPU only"
        raise LoadError(
            f"device is {name!r}, but PyTorch finds {count} GPU(s). It was built for {build}."
        )
    if precision == "bf16" and torch.cuda.get_device_capability(index) < (8, 0):
        raise LoadError(f"{torch.cuda.get_device_name(index)} has no bf16. Use precision fp16.")
    return torch.device("cuda", index)
