"""GPTQ, AWQ, compressed-tensors, FP8 and MXFP4, which keep one matrix as several tensors."""

import math
from collections.abc import Callable
from typing import Any, NoReturn

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from inferry.core.errors import LoadError, quote
from inferry.engine.config import Config
from inferry.engine.floats import widen
from inferry.engine.quantized import (
    MXFP4,
    CodedRows,
    Coding,
    Quantized,
    ScaleType,
    mxfp4_scales,
    split_bytes,
)
from inferry.engine.stored import SCALED_FP8, Stored

_Bytes = NDArray[np.uint8]

_SCALE_TYPES: dict[str, ScaleType] = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where each of a word's eight outputs lies
_FP8_VALUES = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)
# These say how to round activations and the cache, which the engine does more finely by itself.
_ACTIVATION_SCALES = (".input_scale", ".input_zero_point", ".k_scale", ".v_scale", ".kv_scale")
_COMPRESSED_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")


class _Layer:
    """The tensors of one linear layer. Each that is taken leaves the checkpoint's."""

    def __init__(self, tensors: dict[str, Stored], name: str) -> None:
        self._tensors, self.name = tensors, name

    def has(self, part: str, *dtypes: str) -> bool:
        tensor = self._tensors.get(f"{self.name}.{part}")
        return tensor is not None and (not dtypes or tensor.dtype in dtypes)

    def take(self, part: str, dtypes: tuple[str, ...], *shape: int | None) -> Stored:
        """A size of None may be any."""
        tensor = self._tensors.pop(f"{self.name}.{part}", None)
        if tensor is None:
            self.refuse(f"it lacks {part}")
        sizes = zip(shape, tensor.shape, strict=False)
        fits = len(shape) in (0, len(tensor.shape)) and all(a in (None, b) for a, b in sizes)
        if tensor.dtype not in dtypes or not fits or 0 in tensor.shape:
            self.refuse(f"its {part} is {tensor.dtype} of the shape {list(tensor.shape)}")
        return tensor

    def scales(self, part: str, *shape: int | None) -> Stored:
        return self.take(part, tuple(_SCALE_TYPES), *shape)

    def groups(self, part: str, inputs: int, count: int, size: int | None) -> NDArray[Any]:
        """Which of `count` groups each input is in."""
        if self.has(part):
            listed = self.take(part, ("I32", "I64"), inputs).read()
            if listed.max() >= 0:  # or else it was never filled in
                return listed.copy()
        return np.arange(inputs) // (size if size and size > 0 else math.ceil(inputs / count))

    def refuse(self, why: str) -> NoReturn:
        raise LoadError(f"Can't read the quantized layer {quote(self.name)}: {why}.")


def check_quantization(config: Config) -> Callable[[_Layer, Config], Stored | None] | None:
    """The reader of the checkpoint's quantized layers, if it has any."""
    if not (fields := config.get("quantization_config", dict, {})):
        return None
    settings = _settings(config)
    readers = {"gptq": _gptq, "awq": _awq, "compressed-tensors": _compressed, "fp8": _fp8}
    readers["mxfp4"] = _mxfp4
    reader = settings.choice("quant_method", readers)
    if reader is _gptq:
        settings.choice("checkpoint_format", {"gptq": 1, "gptq_v2": 2}, "gptq")
        settings.expect(is_marlin_format=False)
    elif reader is _awq:
        settings.expect(bits=4, zero_point=True)
        settings.choice("version", dict.fromkeys(("gemm", "GEMM")), "gemm")
    elif reader is _compressed:
        settings.choice("format", dict.fromkeys(_COMPRESSED_FORMATS))
        settings.expect(transform_config={})
        sparsity = Config(fields, settings.name).get("sparsity_config", dict, {})
        Config(sparsity, settings.name).expect(format="dense")
    return reader


def join_quantized(tensors: dict[str, Stored], config: Config) -> dict[str, Stored]:
    """Replaces the parts of each quantized layer by one `weight`."""
    if not (reader := check_quantization(config)):
        return tensors
    joined = {name: each for name, each in tensors.items() if not name.endswith(_ACTIVATION_SCALES)}
    for name in {name.rpartition(".")[0] for name in joined}:
        layer = _Layer(joined, name)
        is_packed = layer.has("qweight") or layer.has("weight_packed")
        if weight := reader(layer, _settings(config)):
            # GPT-2's layers are [inputs, outputs] as floats, and like any others once packed.
            is_turned = is_packed and config.fields.get("model_type") == "gpt2" and ".c_" in name
            joined[f"{name}.weight"] = weight.transposed() if is_turned else weight
    return joined


def _settings(config: Config) -> Config:
    return Config(config.get("quantization_config", dict), f"quantization_config of {config.name}")


def _unpacked(words: NDArray[Any], bits: int) -> _Bytes:
    """The codes of each row of 32-bit words, the lowest bits first."""
    return split_bytes(np.ascontiguousarray(words).view(np.uint8), bits)


def _gptq(layer: _Layer, settings: Config) -> Stored | None:
    if not layer.has("qweight"):
        return None
    words = layer.take("qweight", ("I32",), None, None)
    outputs = words.shape[1]
    scales = layer.scales("scales", None, outputs)
    zero_words = layer.take("qzeros", ("I32",), scales.shape[0], None).read().view(np.uint32)
    bits = 32 * zero_words.shape[1] // outputs  # which may differ from layer to layer
    if bits not in (2, 4, 8):
        layer.refuse(f"it has {bits} bits, and Inferry reads 2, 4 and 8")
    if settings.get("checkpoint_format", str, "gptq") == "gptq":  # which stores each zero less one
        zero_words = zero_words + np.uint32(0xFFFFFFFF // (2**bits - 1))
    inputs = words.shape[0] * 32 // bits
    groups = layer.groups("g_idx", inputs, scales.shape[0], settings.get("group_size", int, 0))

    def read_codes(begin: int, end: int) -> _Bytes:
        return _unpacked(words.read()[:, begin:end].T, bits)

    zeros = _unpacked(zero_words, bits).T
    return _grouped(layer, bits, read_codes, scales.transposed(), zeros, groups)


def _awq(layer: _Layer, settings: Config) -> Stored | None:
    if not layer.has("qweight"):
        return None
    words = layer.take("qweight", ("I32",), None, None)
    inputs, outputs = words.shape[0], 8 * words.shape[1]
    scales = layer.scales("scales", None, outputs)
    zero_words = layer.take("qzeros", ("I32",), scales.shape[0], outputs // 8)

    def by_output(words: NDArray[Any]) -> _Bytes:
        nibbles = _unpacked(words, 4).reshape(len(words), -1, 8)
        return nibbles[..., _AWQ_NIBBLES].reshape(len(words), -1).T

    def read_codes(begin: int, end: int) -> _Bytes:
        codes = by_output(words.read()[:, begin // 8 : math.ceil(end / 8)])
        return codes[begin % 8 :][: end - begin]

    groups = layer.groups("g_idx", inputs, scales.shape[0], settings.get("group_size", int, 0))
    return _grouped(layer, 4, read_codes, scales.transposed(), by_output(zero_words.read()), groups)


def _compressed(layer: _Layer, settings: Config) -> Stored | None:
    """Codes and zeros are signed. Packed ones are stored with half their range added."""
    if layer.has("weight_packed"):
        outputs, inputs = layer.take("weight_shape", ("I32", "I64"), 2).read().tolist()
        words = layer.take("weight_packed", ("I32",), outputs, None)
        bits = next((bits for bits in (2, 4, 8) if 32 * words.shape[1] == bits * inputs), 0)
        if not bits:
            layer.refuse(f"its {words.shape[1]} words don't hold {inputs} codes of 2, 4 or 8 bits")
    elif layer.has("weight", "I8"):
        words, bits = layer.take("weight", ("I8",), None, None), 8
        outputs, inputs = words.shape
    else:
        return _fp8(layer, settings)

    def read_codes(begin: int, end: int) -> _Bytes:
        codes = _unpacked(words.row_reader()(begin, end), bits)
        return codes ^ np.uint8(128) if words.dtype == "I8" else codes

    scales = layer.scales("weight_scale")
    if math.prod(scales.shape) == 1:
        scales = scales.derived(lambda scale: np.full((outputs, 1), scale.item()), outputs, 1)
    if len(scales.shape) != 2 or scales.shape[0] != outputs:
        layer.refuse(f"its weight_scale has the shape {list(scales.shape)}")
    count = scales.shape[1]
    zeros = np.full((outputs, count), 2 ** (bits - 1), np.uint8)
    if layer.has("weight_zero_point", "I32"):
        packed = layer.take("weight_zero_point", ("I32",), math.ceil(outputs * bits / 32), count)
        zeros = _unpacked(packed.read().T, bits).T[:outputs]
    elif layer.has("weight_zero_point"):
        zeros += layer.take("weight_zero_point", ("I8",), outputs, count).read().view(np.uint8)
    groups = layer.groups("weight_g_idx", inputs, count, None)
    return _grouped(layer, bits, read_codes, scales, zeros, groups)


def _grouped(
    layer: _Layer,
    bits: int,
    read_codes: Callable[[int, int], _Bytes],
    scales: Stored,
    zeros: _Bytes,
    groups: NDArray[Any],
) -> Stored:
    """weight = scale * (code - zero). Scales and zeros are [outputs, groups]."""
    order = np.argsort(groups, kind="stable")
    in_order = groups[order]
    sizes = (32,) if bits == 8 else (32, 16)
    fits = (
        size
        for size in sizes
        if len(groups) % 32 == 0 and (in_order[::size] == in_order[size - 1 :: size]).all()
    )
    if not (block := next(fits, 0)):
        layer.refuse("its inputs and its groups must come in multiples of 32")
    if zeros.shape != scales.shape or in_order[0] < 0 or in_order[-1] >= scales.shape[1]:
        layer.refuse("its groups, scales and zeros don't match")
    is_reordered, of_block = (groups != in_order).any(), in_order[::block]
    has_zeros = zeros.min() != zeros.max()
    coding = Coding(
        max(bits, 4),
        block,
        _SCALE_TYPES[scales.dtype],
        offsets="zeros" if has_zeros else "none",
        zero=0 if has_zeros else int(zeros.min()),
    )

    def read(begin: int, end: int) -> CodedRows:
        codes = read_codes(begin, end)
        return CodedRows(
            codes.take(order, axis=1) if is_reordered else np.ascontiguousarray(codes),
            scales.read()[begin:end].take(of_block, axis=1),
            zeros[begin:end].take(of_block, axis=1) if has_zeros else None,
        )

    quantized = Quantized(coding, read, tuple(order.tolist()) if is_reordered else ())
    return Stored.by_rows((len(zeros), len(groups)), f"int{bits}", quantized.dequantize, quantized)


def _fp8(layer: _Layer, settings: Config) -> Stored | None:
    """There is a scale for the whole, for each output, or for each block of both."""
    if not layer.has("weight", "F8_E4M3"):
        return None
    weight = layer.take("weight", ("F8_E4M3",), None, None)
    scales = layer.scales("weight_scale_inv" if layer.has("weight_scale_inv") else "weight_scale")
    counts = (*scales.shape, 1)[:2]
    stated = settings.get("weight_block_size", list, [128, 128])
    sizes = []
    for whole, count, usual in zip(weight.shape, counts, [*stated, 0, 0], strict=False):
        size = usual if type(usual) is int and usual > 0 else 1
        size = size if math.ceil(whole / size) == count else whole // count
        if len(scales.shape) > 2 or not size or math.ceil(whole / size) != count:
            layer.refuse(f"its scales have the shape {list(scales.shape)}")
        sizes.append(size)

    def read_rows(begin: int, end: int) -> NDArray[np.float32]:
        by_row = widen(scales.read()).reshape(counts)[np.arange(begin, end) // sizes[0]]
        rows: NDArray[np.float32] = _FP8_VALUES[weight.row_reader()(begin, end)]
        rows *= by_row.repeat(sizes[1], axis=1)[:, : weight.shape[1]]
        return rows

    return Stored.by_rows(weight.shape, SCALED_FP8, read_rows)


def _mxfp4(layer: _Layer, settings: Config) -> Stored | None:
    if not layer.has("blocks"):
        return None
    blocks = layer.take("blocks", ("U8",), None, None, MXFP4.block // 2)
    outputs, count, _ = blocks.shape
    exponents = layer.take("scales", ("U8",), outputs, count)

    def read(begin: int, end: int) -> CodedRows:
        codes = split_bytes(blocks.row_reader()(begin, end), 4).reshape(end - begin, -1)
        return CodedRows(codes, mxfp4_scales(exponents.row_reader()(begin, end)))

    quantized = Quantized(MXFP4, read)
    return Stored.by_rows((outputs, count * MXFP4.block), "MXFP4", quantized.dequantize, quantized)
