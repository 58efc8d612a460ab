"""The frequencies of rotary position embeddings, with their fixed scalings."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from inferry.core.errors import LoadError
from inferry.engine.config import Config

_Array = NDArray[np.float64]
# Past the length that it was trained on, a dynamic or longrope scaling changes every frequency, and
# with that every cached key. So the context ends there.
_KINDS = {kind: kind for kind in ("default", "linear", "llama3", "yarn", "longrope", "ntk")}
_KINDS |= {"proportional": "proportional", "dynamic": "default", "su": "longrope"}


def plain_frequencies(width: int, base: float = 10000.0) -> _Array:
    return np.power(base, -np.arange(0, width, 2) / width, dtype=np.float64)


class RotarySettings(NamedTuple):
    frequencies: list[float]
    scale: float  # on their cosines and sines
    context: int


def read_layer_rotary(config: Config, width: int, kind: str, base: float) -> RotarySettings:
    """For a family whose layer types differ. `base` is what older checkpoints say or imply."""
    own = Config(config.get("rope_parameters", dict, {}), config.name).get(kind, dict, {})
    settings = {**own, **config.get("rope_scaling", dict, {})}
    fields = {
        **config.fields,
        "rope_theta": base,
        "rope_scaling": None,
        "rope_parameters": settings,
    }
    return read_rotary(Config(fields, config.name), width)


def read_rotary(config: Config, width: int, share: float | None = None) -> RotarySettings:
    """`share` is the part of each head that turns by default, in a family that lets that vary."""
    context = config.size("max_position_embeddings")
    # The settings lie in `rope_parameters` from transformers 5 on, and in several places before.
    nested = config.get("rope_scaling", dict, {}) or config.get("rope_parameters", dict, {})
    rope = Config({**config.fields, "rope_type": nested.get("type"), **nested})
    rope.expect(full_attention=None, mixed_b=None)
    kind = rope.choice("rope_type", _KINDS, "default")
    base = rope.positive("rope_theta", 10000.0)
    if kind == "proportional":  # the slowest pairs stand still
        frequencies = plain_frequencies(width, base) / rope.positive("factor", 1.0)
        frequencies[int(rope.positive("partial_rotary_factor", 1.0) * width // 2) :] = 0
        return RotarySettings(frequencies.tolist(), 1.0, context)
    if share is None:
        rope.expect(partial_rotary_factor=1.0)
    else:
        whole, width = width, int(width * rope.positive("partial_rotary_factor", share))
        if width % 2 or not 0 < width <= whole:
            raise LoadError(f"{config.name} rotates {width} of a head's {whole} values.")
    frequencies = plain_frequencies(width, base)
    if divisors := rope.get("divisors", list, []):  # how GGUF keeps Llama 3's scaling
        frequencies /= divisors
    if kind == "default":
        return RotarySettings(frequencies.tolist(), 1.0, context)

    # Each scaling slows the frequencies by a factor. They differ in how far they spare fast ones.
    trained = rope.size("original_max_position_embeddings", context)
    factor = rope.positive("factor", context / trained if kind in ("yarn", "longrope") else None)
    if kind == "longrope":
        return _short_rotary(rope, frequencies, factor, min(trained, context))
    if kind == "ntk":
        frequencies = plain_frequencies(width, base * factor) / factor ** (2 / width)
        return RotarySettings(frequencies.tolist(), 1.0, context)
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


def _short_rotary(rope: Config, frequencies: _Array, factor: float, trained: int) -> RotarySettings:
    divisors = rope.get("short_factor", list)
    if len(divisors) != len(frequencies) or not all(
        type(x) in (int, float) and x > 0 for x in divisors
    ):
        rope.refuse("short_factor", f"It must be {len(frequencies)} positive numbers.")
    implied = math.sqrt(1 + math.log(max(factor, 1), max(trained, 2)))
    scale = rope.positive("attention_factor", implied)
    return RotarySettings((frequencies / divisors).tolist(), scale, trained)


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
