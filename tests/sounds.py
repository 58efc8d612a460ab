"""Speech made with espeak-ng, and files that hold it."""

import io
import re
import subprocess
import wave
from difflib import SequenceMatcher
from functools import cache

import av
import numpy as np
from skips import need

WHISPER = "openai/whisper-tiny"
SENTENCE = "For most of its history the island had no regular service at all."


@cache
def speech(text=SENTENCE, voice="en-us"):
    """As floats at 16 kHz."""
    need("espeak-ng")
    content = subprocess.check_output(["espeak-ng", "-s", "140", "-v", voice, "--stdout", text])
    with wave.open(io.BytesIO(content)) as file:
        samples, rate = np.frombuffer(file.readframes(2**24), "<i2"), file.getframerate()
    count = len(samples) * 16_000 // rate
    return (np.fft.irfft(np.fft.rfft(samples), count) * 16_000 / rate / 2**15).astype(np.float32)


def encoded(samples, kind="wav", codec="pcm_s16le", rate=16_000, layout="mono"):
    frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
    frame.rate, frame.pts = 16_000, 0
    with av.open(content := io.BytesIO(), "w", kind) as container:
        stream = container.add_stream(codec, rate, layout=layout)
        for each in (frame, None):
            container.mux(stream.encode(each))
    return content.getvalue()


def likeness(first, second):
    """The share of their words that two texts have in common, in order."""
    words = (re.findall(r"\w+", each.lower()) for each in (first, second))
    return SequenceMatcher(None, *words, autojunk=False).ratio()
