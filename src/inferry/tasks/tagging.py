"""The spans that a token classifier finds in each text."""

from functools import partial
from itertools import islice

import numpy as np

from inferry.core import limits
from inferry.core.errors import ContextLengthError, InvalidRequestError
from inferry.engine.checkpoint import Checkpoint
from inferry.engine.direct import Tokens
from inferry.engine.executors.base import Floats
from inferry.engine.loading import Settings
from inferry.engine.models.outputs import Output
from inferry.fallback.graph import record
from inferry.tasks.encoding import EngineTask
from inferry.tasks.inputs import Inputs
from inferry.tasks.queueing import Work
from inferry.tasks.spans import Span, find_spans
from inferry.tasks.tokenizer import Offsets, check_ids


class Tagging(EngineTask):
    """A text that is too long runs in windows that overlap by a quarter."""

    action = "tag text"

    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        self.labels = checkpoint.config.labels()
        self._load(checkpoint, record(checkpoint, settings, Output.TAGS), settings)

    def tag(self, inputs: Inputs) -> Work[list[list[Span]]]:
        texts = [text for text in inputs.items if isinstance(text, str)]
        if len(texts) < len(inputs.items):
            raise InvalidRequestError(
                f"{inputs.name} must be texts, not pairs or token ids.", param=inputs.name
            )
        if (size := sum(map(len, texts))) > limits.TAGGED_CHARACTERS:
            raise ContextLengthError(
                f"{inputs.name} has {size} characters. The limit is {limits.TAGGED_CHARACTERS}.",
                param=inputs.name,
            )
        sequences, found = [], []
        for index, text in enumerate(texts):
            ids, offsets = self.tokenizer.encode_with_offsets(text)
            ids = check_ids(ids, self.vocabulary, inputs.name_of(index)) if ids else []
            windows = self._windows(len(ids))
            sequences += [
                self._reader.join([ids[x.start : x.stop]], self.context)[0] for x, _ in windows
            ]
            found.append((text, offsets, [counted for _, counted in windows]))
        return Work(sequences, [False] * len(texts), partial(self._spans, found))

    def _run(self, sequences: list[Tokens]) -> list[Floats]:
        return self._encoder.run_by_token(sequences)

    def _windows(self, length: int) -> list[tuple[range, slice]]:
        """The tokens of each, and which rows of its output count: those nearest its middle."""
        room = max(1, self._reader.room(1, self.context))
        margin, first = room // 8, self.tokenizer.frame(1).num_leading
        windows, done = [], 0
        while done < length:
            start = max(0, min(done - margin, length - room))
            end = length if start + room >= length else start + room - margin
            windows.append(
                (range(start, start + room), slice(first + done - start, first + end - start))
            )
            done = end
        return windows

    def _spans(
        self, found: list[tuple[str, Offsets, list[slice]]], outputs: list[Floats]
    ) -> list[list[Span]]:
        remaining, answers = iter(outputs), []
        for text, offsets, counted in found:
            parts = [
                rows[own]
                for own, rows in zip(counted, islice(remaining, len(counted)), strict=True)
            ]
            answers.append(
                find_spans(text, offsets, np.concatenate(parts), self.labels) if parts else []
            )
        return answers
