"""Zero-shot classification with an exported UTC, on whichever backend reads the export."""

import logging
from pathlib import Path

from inferry.backends.identification import visible_files
from inferry.backends.runtime import Runtime
from inferry.core import limits
from inferry.core.errors import ContextLengthError, InvalidRequestError, LoadError, UnavailableError
from inferry.engine.config import read_json
from inferry.engine.executors.base import Floats
from inferry.engine.loading import Settings
from inferry.engine.tensor_files import WEIGHT_FILES
from inferry.tasks.encoding import stated_length
from inferry.tasks.inputs import Inputs, Reader
from inferry.tasks.queueing import Work
from inferry.tasks.scores import Scores, sigmoid, softmax
from inferry.tasks.tokenizer import Tokenizer
from inferry.tasks.tokenizer_files import read_word_pieces, word_piece_tokenizer
from inferry.tasks.utc_format import INPUTS, UtcFormat, UtcPrompt
from inferry.tasks.zero_shot import Question, ZeroShotTask

log = logging.getLogger("inferry")

_GRAPHS = ("*.onnx", "*.pdmodel", "model.json", "*.xml")  # in order of preference
_STEP_TOKENS = 2048


def find_export(folder: Path) -> Path | None:
    """The graph in a folder that has a vocabulary, and no weights for the engine."""
    if not (folder / "vocab.txt").is_file() or any((folder / x).exists() for x in WEIGHT_FILES):
        return None
    return next((file for pattern in _GRAPHS for file in visible_files(folder, pattern)), None)


def _read_vocabulary(folder: Path) -> tuple[Reader, UtcFormat]:
    """The tokenizer knows no special token, so one that a caller spells out stays plain text."""
    pieces = read_word_pieces(folder / "vocab.txt")
    settings = read_json(folder / "tokenizer_config.json", optional=True)
    added = read_json(folder / "added_tokens.json", optional=True)
    ids = {"[O-MASK]": max(pieces.values(), default=0) + 1, **added, **pieces}
    names = ("[CLS]", "[SEP]", "[PAD]", "[O-MASK]", "[UNK]")
    if missing := [name for name in names if type(ids.get(name)) is not int]:
        raise LoadError(f"{folder}/vocab.txt lacks {', '.join(missing)}.")
    cls, sep, pad, omask, _ = map(ids.__getitem__, names)
    size = max(omask, *pieces.values()) + 1
    reader = Reader(
        Tokenizer(word_piece_tokenizer(pieces, settings), {}), size, 2, limits.UTC_TOKENS
    )
    return reader, UtcFormat(cls, sep, pad, omask, stated_length(folder) or Utc.usual_length)


class Utc(ZeroShotTask):
    """All the labels and the text go through the model as one sequence."""

    usual_length, longest = 512, limits.UTC_TOKENS

    def __init__(self, graph: Path, settings: Settings, backend: str | None = None) -> None:
        self._reader, self._format = _read_vocabulary(graph.parent)
        self.tokenizer, self.vocabulary = self._reader.tokenizer, self._reader.vocabulary
        self.family, self.context = "utc", self.usual_length
        runtime = Runtime(graph, backend=backend, device=settings.device, threads=settings.threads)
        names = sorted(spec.name for spec in runtime.inputs if not spec.optional)
        if names != sorted(INPUTS):
            raise LoadError(
                f"{graph} takes {', '.join(names)}, so it is not UTC, which takes "
                f"{', '.join(INPUTS)}. To serve it as a model of tensors, name the file itself."
            )
        if settings.precision != Settings.precision:
            log.warning("%s runs as it was exported, not in %s.", graph, settings.precision)
        self._runtime: Runtime | None = runtime
        self._facts: dict[str, str | int] = {
            "backend": runtime.backend,
            "device": runtime.device,
            "context_tokens": self.usual_length,
        }
        # Prompts are padded, so only those within a factor of two in length go together.
        budget = settings.step_tokens or _STEP_TOKENS
        self._start_queue(self._run, settings, budget, key=lambda x: len(x.ids).bit_length())

    def describe(self) -> dict[str, str | int]:
        return self._facts

    def close(self) -> None:
        super().close()
        self._runtime = None  # which frees its memory, or ends its process

    def _run(self, prompts: list[UtcPrompt]) -> list[Floats]:
        if (runtime := self._runtime) is None:
            raise UnavailableError("The model has been closed.")
        logits = runtime.infer(self._format.batch(prompts))[runtime.outputs[0].name]
        return [row[: len(each.edges) - 1] for row, each in zip(logits, prompts, strict=True)]

    def _score_labels(self, inputs: Inputs, question: Question) -> Work[list[Scores]]:
        if question.template is not None:
            raise InvalidRequestError(
                "hypothesis_template is for NLI models. UTC reads the labels as they are.",
                param="hypothesis_template",
            )
        limit = question.limit
        named = Inputs([*question.labels], "labels", is_lone=False)
        labels = [ids for [ids] in self._reader.split(named)]
        if (overhead := self._format.overhead(labels)) > limit:
            raise ContextLengthError(
                f"The labels need {overhead} tokens, and max_length is {limit}.", param="labels"
            )
        prompts, cuts = [], []
        for index, parts in enumerate(self._reader.split(inputs)):
            a, b = parts if len(parts) == 2 else (parts[0], [])
            length = overhead + len(a) + len(b)
            if length > limit and not question.truncate:
                raise inputs.too_long(index, length, limit, " with the labels")
            prompts.append(self._format.prompt(labels, a, b, limit))
            cuts.append(length > limit)
        score = softmax if question.multi_label is False else sigmoid
        return Work(prompts, cuts, lambda rows: list(map(score, rows)))
