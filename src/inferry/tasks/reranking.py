"""A cross-encoder's order for some documents."""

import math
from collections.abc import Iterator
from functools import partial
from numbers import Integral

from inferry.core.checks import check_number
from inferry.core.errors import InvalidRequestError, LoadError
from inferry.engine.checkpoint import Checkpoint
from inferry.engine.config import Config
from inferry.engine.direct import Tokens
from inferry.engine.executors.base import Floats
from inferry.engine.loading import Settings
from inferry.engine.models.outputs import Output
from inferry.engine.recording import output_of_class
from inferry.fallback.graph import record
from inferry.tasks.classification import Classification
from inferry.tasks.inputs import Inputs, Text, check_text
from inferry.tasks.pair_template import PairTemplate
from inferry.tasks.queueing import Work
from inferry.tasks.scores import Ranked, sigmoid
from inferry.tasks.tokenizer_files import read_tokenizer

# A query and a document together, their length uncut, and whether the document lost its end.
_Pairs = Iterator[tuple[Tokens, int, bool]]


class Reranking(Classification):
    """A model with one output, which says how well a document answers a query.

    That may be a language model's logit for "yes", less that for "no".
    """

    action = "rerank documents"

    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        self._template = PairTemplate.load(checkpoint)
        self._verdicts: list[int] = []
        if output_of_class(checkpoint) is Output.CLASSES:
            super().__init__(checkpoint, settings)
            return
        self._template = self._template or PairTemplate.usual_for(checkpoint)
        self.labels, self._score, self._verdicts = ["LABEL_0"], sigmoid, _verdicts(checkpoint)
        self._load(
            checkpoint, record(checkpoint, settings, Output.CLASSES, self._verdicts), settings
        )

    def rank(
        self,
        query: object,
        documents: Inputs,
        *,
        top_n: object = None,
        truncate: object = None,
        instruction: object = None,
        document_tokens: int | None = None,
        raw_scores: bool = False,
    ) -> Work[list[Ranked]]:
        """`document_tokens` cuts each document first, and allows the rest of the cutting."""
        limit = self._reader.limit_for(documents)
        truncate = self._truncates(truncate, document_tokens is not None)
        count = None if top_n is None else check_number("top_n", top_n, Integral, 1, math.inf)
        if documents.is_lone or any(isinstance(each, tuple) for each in documents.items):
            raise InvalidRequestError("documents must be a list of texts.", param="documents")
        query = check_text(query, "query")
        if self._template:
            pairs = self._template.fill(
                self._reader, instruction, query, documents, document_tokens
            )
        elif instruction is None:
            pairs = self._join(query, documents, document_tokens)
        else:
            raise InvalidRequestError("This model takes no instruction.", param="instruction")
        sequences, cuts = [], []
        for index, (sequence, length, is_cut) in enumerate(pairs):
            if length > limit and not truncate:
                raise documents.too_long(index, length, limit, " with the query")
            sequences.append(sequence)
            cuts.append(length > limit or is_cut)
        return Work(sequences, cuts, partial(_ranking, count, raw_scores))

    def _join(self, query: Text, documents: Inputs, document_tokens: int | None) -> _Pairs:
        reader = self._reader
        [[asked]] = reader.split(Inputs([query], "query", is_lone=True))
        for [document] in reader.split(documents):
            kept = document[:document_tokens]
            yield (
                *reader.join([asked, kept], reader.limit_for(documents)),
                len(kept) < len(document),
            )

    def _run(self, sequences: list[Tokens]) -> Floats:
        logits = self._encoder.run(sequences)
        return logits[:, :1] - logits[:, 1:] if len(self._verdicts) == 2 else logits


def _verdicts(checkpoint: Checkpoint) -> list[int]:
    """The token for "yes" and, if its logit counts, that for "no"."""
    vocabulary = checkpoint.config.text_part().size("vocab_size")
    if folder := dict(checkpoint.modules()).get("LogitScore"):
        module = Config.read(folder / "config.json")
        names = ["true_token_id", "false_token_id"][
            : 1 + (module.fields.get("false_token_id") is not None)
        ]
        return [module.token(name, vocabulary) for name in names]
    words = read_tokenizer(checkpoint).encode_all(["yes", "no"], add_specials=False)
    if any(len(tokens) != 1 or tokens[0] >= vocabulary for tokens in words):
        raise LoadError(f'{checkpoint.path} can\'t rerank: it has no tokens for "yes" and "no".')
    return [token for [token] in words]


def _ranking(count: int | None, raw_scores: bool, rows: list[Floats]) -> list[Ranked]:
    logits = [float(row[0]) for row in rows]
    order = sorted(range(len(rows)), key=lambda index: -logits[index])
    scores = logits if raw_scores else sigmoid(logits).tolist()
    return [Ranked(index, scores[index]) for index in order[:count]]
