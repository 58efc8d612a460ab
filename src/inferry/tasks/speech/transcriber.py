"""`inferry.Transcriber`, for Python programs."""

import os
from collections.abc import Iterator
from typing import Any

from numpy.typing import NDArray

from inferry.engine.hub import find_checkpoint
from inferry.engine.loading import Settings
from inferry.engine.models.outputs import Output
from inferry.tasks.handle import ModelHandle
from inferry.tasks.speech.audio import Recording
from inferry.tasks.speech.recognition import SpeechOptions, SpeechRecognition
from inferry.tasks.speech.transcript import Segment, Transcript

Audio = str | os.PathLike[str] | bytes | NDArray[Any]


class Transcriber(ModelHandle[SpeechRecognition]):
    """A Whisper model. Any number of threads may call it at once, and they are batched.

    Its settings are those of a `Generator`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        precision: str = Settings.precision,
        threads: int | None = None,
        device: str = Settings.device,
        cache_tokens: int | None = None,
        max_batch_size: int = Settings.max_batch_size,
        max_queue: int = Settings.max_queue,
    ) -> None:
        settings = Settings(precision, threads, device, cache_tokens, max_batch_size, max_queue)
        checkpoint = find_checkpoint(model, Output.SPEECH)
        super().__init__(os.fspath(model), SpeechRecognition(checkpoint, settings))

    def transcribe(self, audio: Audio, **options: Any) -> Transcript:
        """`audio` is a path, a file's bytes, or floats from -1 to 1 at 16 kHz.

        Args:
            language: A code such as "en". By default it is detected.
            task: "transcribe", or "translate" for English text of any speech.
            prompt: Words that might have come before, for their spelling and style.
            temperature: That of the first try at each window, from 0 to 1.
        """
        for _ in self._hear(audio, options, transcript := Transcript()):
            pass
        return transcript

    def stream(self, audio: Audio, **options: Any) -> Iterator[Segment]:
        """The same, with each window's segments as soon as it has been heard."""
        yield from self._hear(audio, options, Transcript())

    def _hear(self, audio: Audio, given: dict[str, Any], into: Transcript) -> Iterator[Segment]:
        options = SpeechOptions.from_arguments(given)
        return self._model.hear(Recording(audio, "audio"), options, into)
