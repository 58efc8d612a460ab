"""From recordings as people have them to samples, a piece at a time."""

import io
import os
from collections.abc import Iterator
from itertools import chain
from typing import IO

import numpy as np

from inferry.core import limits
from inferry.core.errors import InvalidRequestError, missing_extra, quote
from inferry.core.paths import user_path
from inferry.engine.executors.base import Floats
from inferry.tasks.speech.spectrogram import RATE, WINDOW_SAMPLES

# FFmpeg also reads playlists, which would have it open whatever they name.
_ALLOWED = {"format_whitelist": "wav,w64,aiff,mp3,flac,ogg,aac,mp4,webm", "protocol_whitelist": ""}
_FORMATS = "WAV, AIFF, MP3, FLAC, Ogg, AAC, M4A, MP4, WebM or Matroska"
_TENTH = RATE // 10
_SILENCE = 1e-3  # of full scale
_STEADY = 1.25  # the loudest tenth of a second over the quietest, in a hiss or a hum


def samples_to_skip(samples: Floats) -> int:
    """How much of the start is only silence or a steady noise, and so is best kept from Whisper.

    There it would make up words, and often be sure of them. It also expects a window's first words
    within a second, and may drop those that come later.
    """
    if np.abs(samples).max() <= _SILENCE:
        return len(samples)
    if len(samples) < RATE:
        return 0
    tenths = samples[: len(samples) - len(samples) % _TENTH].reshape(-1, _TENTH)
    levels, is_heard = tenths.std(1), np.abs(tenths).max(1) > _SILENCE
    has_changed = np.maximum.accumulate(levels) > _STEADY * np.minimum.accumulate(levels)
    if not (may_be_speech := has_changed & np.logical_or.accumulate(is_heard)).any():
        return len(samples)
    pause = int(may_be_speech.argmax()) * _TENTH
    return pause - RATE // 2 if pause > RATE else 0


class Recording:
    """Holds one window of it, and little more. `name` is what errors call it."""

    def __init__(self, given: object, name: str) -> None:
        self._name = name
        self._pieces = self._read(given)
        self._held = np.empty(0, np.float32)
        self.position = 0  # of the window, in samples

    def window(self) -> Floats:
        """The next thirty seconds, or what is left."""
        pieces, count = [self._held], len(self._held)
        while count < WINDOW_SAMPLES and (piece := next(self._pieces, None)) is not None:
            pieces.append(np.nan_to_num(piece).clip(-2, 2))
            count += len(piece)
        self._check_length((self.position + count) / RATE)
        self._held = np.concatenate(pieces, dtype=np.float32)
        return self._held[:WINDOW_SAMPLES]

    def advance(self, samples: int) -> None:
        self._held, self.position = self._held[samples:], self.position + samples

    def _read(self, given: object) -> Iterator[Floats]:
        if isinstance(given, np.ndarray) and given.ndim == 1 and given.dtype.kind == "f":
            self._check_length(len(given) / RATE)
            yield from (given[i : i + RATE] for i in range(0, len(given), RATE))
        elif isinstance(given, bytes | bytearray):
            yield from self._decode(io.BytesIO(given))
        elif isinstance(given, str | os.PathLike):
            try:
                with user_path(given).open("rb") as stream:
                    yield from self._decode(stream)
            except OSError as error:
                raise self._refusal(f"can't be read: {error.strerror}") from None
        else:
            kinds = "a path, a file's bytes, or a flat array of floats at 16 kHz"
            raise self._refusal(f"must be {kinds}, not {quote(given)}")

    def _decode(self, stream: IO[bytes]) -> Iterator[Floats]:
        try:
            import av
        except ImportError as error:
            raise missing_extra("Reading a sound file", "audio") from error
        try:
            container = av.open(stream, "r", container_options=_ALLOWED, metadata_errors="ignore")
        except (av.FFmpegError, OSError, ValueError):
            raise self._refusal(f"is damaged, or isn't {_FORMATS}") from None
        with container:
            if not container.streams.audio:
                raise self._refusal("has no sound track")
            self._check_length((container.duration or 0) / av.time_base)
            resampler, count = av.AudioResampler("flt", "mono", RATE), 0
            try:
                for frame in chain(container.decode(audio=0), [None]):
                    for piece in resampler.resample(frame):
                        count += piece.samples
                        yield np.asarray(piece.to_ndarray()[0], np.float32)
            except (av.FFmpegError, ValueError) as error:
                cause = getattr(error, "strerror", error)
                raise self._refusal(f"is damaged at {count / RATE:.1f} s: {cause}") from None

    def _check_length(self, seconds: float) -> None:
        if seconds > limits.AUDIO_SECONDS:
            raise self._refusal(f"is longer than the limit of {limits.AUDIO_SECONDS} seconds")

    def _refusal(self, fault: str) -> InvalidRequestError:
        return InvalidRequestError(f"{self._name} {fault}.", param=self._name)
