"""Finds out how large each linear layer's inputs are, by running a sample of text.

Each operation is built, run and dropped in turn, so no more than one layer is ever in memory.
"""

from dataclasses import replace

import numpy as np

from inferry.engine import _native
from inferry.engine import operations as ops
from inferry.engine.executors.base import Floats
from inferry.engine.executors.formats import Layer
from inferry.engine.executors.native_pass import run_once
from inferry.engine.executors.packing import mean_squares
from inferry.engine.floats import widen
from inferry.engine.graph import Graph
from inferry.engine.stored import Stored

_TOKENS_WITHOUT_TEXT = 256


def measure_inputs(model: Graph, isa: str, threads: int) -> dict[Layer, Floats]:
    """The mean square of each input. The first token counts too: its inputs can be huge."""
    passes = [each for each in (model.encoder, model) if each]
    vocabulary = min(filter(None, (each.table_size("token") for each in passes)), default=1)
    # With no tokenizer, the low ids are the best guess at common tokens.
    tokens = model.sample or [i * i % vocabulary for i in range(_TOKENS_WITHOUT_TEXT)]
    tokens = [token for token in tokens if token < vocabulary] or [0]
    trial = _Trial(isa, threads, tokens[: min(each.context for each in passes)])
    for each in passes:
        trial.run(each)
    return trial.inputs


class _Trial:
    def __init__(self, isa: str, threads: int, tokens: list[int]) -> None:
        self._isa, self._threads, self._tokens = isa, threads, tokens
        self._encoder_kv: list[tuple[Floats, Floats]] = []  # an encoder's keys and values
        self.inputs: dict[Layer, Floats] = {}

    def run(self, model: Graph) -> None:
        results: dict[int, Floats] = {}
        for op, spent in zip(model.operations, model.spent_results(), strict=True):
            operands = {
                name: results[x.result][:, x.offset : x.offset + x.width]
                for name, x in op.operands().items()
            }
            if isinstance(op, Layer):
                self.inputs[op] = mean_squares(operands["x"])
            if op is not model.operations[-1] or isinstance(op, ops.WriteKV):
                results[op.out.result] = self._result_of(op, operands)
            for result in spent:
                del results[result]

    def _result_of(self, op: ops.Operation, operands: dict[str, Floats]) -> Floats:
        count = len(self._tokens)
        match op:
            case ops.Input() if op.otherwise:
                return operands["otherwise"]
            case ops.Input():  # like patches of a picture: each has a shade, and some texture
                random = np.random.default_rng(0)
                patches = random.normal(
                    random.normal(0, 0.6, (count, 1)), 0.3, (count, op.out.width)
                )
                return patches.astype(np.float32)
            case ops.Embed():
                ids = {"token": self._tokens, "position": range(count), "type": [0] * count}[op.by]
                read_rows = op.table.row_reader()
                rows = widen(np.concatenate([read_rows(i, i + 1) for i in ids])) * op.scale
                return rows + operands["added"] if op.added else rows
            case ops.Select() | ops.Pool():  # every row is kept, as a sample of those that are
                return np.tile(operands["x"], op.out.width // op.x.width)
            case ops.WriteKV():
                self._encoder_kv.append((operands["keys"], operands["values"]))
                return operands["keys"]
            case ops.CrossAttention():  # the source is the same text, so it is as long
                keys, values = self._encoder_kv.pop(0)
                x = op.queries
                full = ops.Attention(op.out, x, x, x, op.head_width, op.scale, causal=False)
                return self._run_alone(full, {**operands, "keys": keys, "values": values})
            case _:
                return self._run_alone(op, operands)

    def _run_alone(self, op: ops.Operation, operands: dict[str, Floats]) -> Floats:
        """Token i of a small model has row i of each operand as its embedding."""
        count = len(self._tokens)
        model = Graph(context=count)
        embedded = {name: model.embed(Stored.of(rows)) for name, rows in operands.items()}
        out = ops.Value(len(embedded), op.out.width)
        model.operations.append(replace(op, out=out, **embedded))
        return run_once(model, self._isa, self._threads, "int8", _native.Width.fp32, count)
