"""Tensors that a config describes: those of warm-ups, and sequences' initial state."""

import asyncio
import math
from pathlib import Path

import numpy as np

from inferry.core.errors import InferryError, LoadError, quote
from inferry.core.inference import Request
from inferry.core.tensors import DTYPES, Array, Shape, Tensors, filled, from_bytes
from inferry.repository.config import schema
from inferry.repository.config.conversion import describe
from inferry.repository.config.report import Report
from inferry.repository.config.schema import Message
from inferry.repository.scheduling.call import Instance, TensorCall
from inferry.repository.signature import InputLayout, Signature


class Warmup:
    def __init__(self, config: Message, folder: Path, report: Report) -> None:
        self._signature = Signature(describe(config))
        self._samples: list[tuple[Message, Tensors]] = []
        for index, warmup in enumerate(config.model_warmup):
            inputs = {}
            for name, sample in warmup.inputs.items():
                shape, datatype = _one_row(config, sample.dims), schema.datatype(sample)
                if sample.input_data_file:
                    file = folder / "warmup" / sample.input_data_file
                    inputs[name] = _read(file, datatype, shape, f"model_warmup[{index}]", report)
                else:
                    inputs[name] = (_random if sample.random_data else filled)(shape, datatype)
            self._samples.append((warmup, inputs))

    async def __call__(self, instance: Instance) -> None:
        for warmup, inputs in self._samples:
            try:
                for _ in range(warmup.count or 1):
                    calls = [self._call(inputs) for _ in range(warmup.batch_size or 1)]
                    await instance.run(calls)
                    await asyncio.gather(*(call.answer for call in calls))
            except Exception as error:
                raise LoadError(f"The warm-up {quote(warmup.name)} failed: {error}") from error

    def _call(self, inputs: Tensors) -> TensorCall:
        # The others are controls and state. A reshaped input may be given in either shape.
        specs = self._signature.inputs
        own = {name: each for name, each in inputs.items() if name in specs}
        own = {name: each for name, each in own.items() if specs[name].fits(each.shape)}
        call = TensorCall(Request(own), self._signature, InputLayout(1, None, 0))
        call.inputs = inputs | call.inputs
        return call


def initial_state(config: Message, folder: Path, report: Report) -> Tensors:
    tensors = {}
    for index, state in enumerate(config.sequence_batching.state):
        initial = state.initial_state[0] if state.initial_state else state
        shape, datatype = _one_row(config, map(abs, initial.dims)), schema.datatype(state)
        if name := getattr(initial, "data_file", ""):
            file, field = folder / "initial_state" / name, f"sequence_batching.state[{index}]"
            tensors[state.input_name] = _read(file, datatype, shape, field, report)
        else:
            tensors[state.input_name] = filled(shape, datatype)
    return tensors


def _one_row(config: Message, dims: Message) -> Shape:
    return (1, *dims) if config.max_batch_size else tuple(dims)


def _random(shape: Shape, datatype: str) -> Array:
    """Numbers from 0 to 1, which as integers are in range for any table."""
    if datatype == "BYTES":
        return filled(shape, datatype)
    values = np.random.default_rng(0).random(shape)
    return (values.round() if DTYPES[datatype].kind in "biu" else values).astype(DTYPES[datatype])


def _read(file: Path, datatype: str, shape: Shape, field: str, report: Report) -> Array:
    size = None if datatype == "BYTES" else math.prod(shape) * DTYPES[datatype].itemsize
    try:
        return from_bytes(file.name, datatype, shape, file.read_bytes()[:size])
    except OSError as error:
        report.error(field, f"{file} can't be read: {error.strerror}. Put the raw bytes there.")
    except InferryError as error:
        report.error(field, f"{file} doesn't hold this tensor's raw bytes. {error}")
    return filled(shape, datatype)
