"""Thirty seconds of sound, as Whisper's encoder takes them."""

from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from inferry.engine.executors.base import Floats

RATE = 16_000  # samples a second
WINDOW_SAMPLES = 30 * RATE
_FRAME, _HOP = 400, 160
_HANN = np.hanning(_FRAME + 1)[:-1]


def log_mel(samples: Floats, bins: int) -> Floats:
    """[3000, bins]. Silence fills out a shorter sound."""
    window = np.pad(samples, (0, WINDOW_SAMPLES - len(samples)))
    frames = sliding_window_view(np.pad(window, _FRAME // 2, "reflect"), _FRAME)[:-1:_HOP]
    spectra = np.fft.rfft(frames * _HANN)
    power = (spectra.real**2 + spectra.imag**2).astype(np.float32)
    # Not a matrix product, whose BLAS threads would go on spinning beside the engine's.
    mel = np.einsum("tf,bf->tb", power, _filters(bins))
    levels = np.log10(np.maximum(mel, 1e-10))
    scaled: Floats = (np.maximum(levels, levels.max() - 8) + 4) / 4
    return scaled


def encoder_rows(samples: Floats, bins: int) -> Floats:
    """Row i has the frames from 2i - 1 to 2i + 2."""
    frames = np.pad(log_mel(samples, bins), ((1, 1), (0, 0))).ravel()
    return np.ascontiguousarray(sliding_window_view(frames, 4 * bins)[:: 2 * bins])


@cache
def _filters(bins: int) -> Floats:
    """Triangles of equal area on Slaney's scale, which is linear below 1 kHz and then isn't."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(RATE / 2 / 1000) / step, bins + 2)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp(step * (mels - 15)))[:, None]
    low, peak, high = edges[:-2], edges[1:-1], edges[2:]
    hertz = np.fft.rfftfreq(_FRAME, 1 / RATE)
    heights = np.minimum((hertz - low) / (peak - low), (high - hertz) / (high - peak)).clip(0)
    filters: Floats = (heights * 2 / (high - low)).astype(np.float32)
    return filters
