"""The frequencies of rotary position embeddings, with their fixed scalings."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from inferry.engine.config import Config

_Array = NDArray[np.float64]


def plain_frequencies(width: int, base: float = 10000.0) -> _Array:
    return np.power(base, -np.arange(0, width, 2) / width, dtype=np.float64)


class RotarySettings(NamedTuple):
    frequencies: list[float]
    scale: float  # on their cosines and sines
    context: int


def read_rotary(config: Config, width: int) -> RotarySettings:
    context = config.size("max_position_embeddings")
    # The settings lie in `rope_parameters` from transformers 5 on, and in several places before.
    nested = config.get("rope_scaling", dict, {}) or config.get("rope_parameters", dict, {})
    rope = Config({**config.fields, "rope_type": nested.get("type"), **nested})
    rope.expect(partial_rotary_factor=1.0, mrope_section=None, full_attention=None)
    # Dynamic and longrope scalings change with a sequence's length, so no key could be cached.
    kinds = {kind: kind for kind in ("default", "linear", "llama3", "yarn")}
    kind = rope.choice("rope_type", kinds, "default")
    base = rope.positive("rope_theta", 10000.0)
    frequencies = plain_frequencies(width, base)
    if divisors := rope.get("divisors", list, []):  # how GGUF keeps Llama 3's scaling
        frequencies /= divisors
    if kind == "default":
        return RotarySettings(frequencies.tolist(), 1.0, context)

    # Each scaling slows the frequencies by a factor. They differ in how far they spare fast ones.
    trained = rope.size("original_max_position_embeddings", context)
    factor = rope.positive("factor", context / trained if kind == "yarn" else None)
    spared, scale = np.zeros_like(frequencies), 1.0
    if kind == "llama3":
        turns = frequencies * trained / math.tau
        few, many = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
        spared = _ramp(turns, few, many)
    elif kind == "yarn":
        spared, scale = _yarn_spared(rope, width, base, trained), _yarn_scale(rope, factor)
        # Qwen's recipe for a long context adds the scaling, and leaves the stated length alone.
        context = max(context, int(min(factor * trained, 2**24)))
    frequencies *= spared + (1 - spared) / factor
    return RotarySettings(frequencies.tolist(), scale, context)


def _ramp(x: _Array, low: float, high: float) -> _Array:
    return np.clip((x - low) / ((high - low) or 0.001), 0, 1)


def _yarn_spared(rope: Config, width: int, base: float, trained: int) -> _Array:
    def pair_making(turns: float) -> float:
        return width / 2 * math.log(trained / (turns * math.tau), base)

    first = pair_making(rope.positive("beta_fast", 32.0))
    last = pair_making(rope.positive("beta_slow", 1.0))
    if rope.get("truncate", bool, True):
        first, last = math.floor(first), math.ceil(last)
    pairs = np.arange(width // 2, dtype=np.float64)
    return 1 - _ramp(pairs, max(first, 0), min(last, width - 1))


def _yarn_scale(rope: Config, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    above, below = rope.get("mscale", float, 0.0), rope.get("mscale_all_dim", float, 0.0)
    implied = (1 + growth * above) / (1 + growth * below) if above and below else 1 + growth
    return rope.positive("attention_factor", implied)
