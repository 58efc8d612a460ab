"""Classifying by labels that come with the request."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from numbers import Integral, Real

import numpy as np

from inferry.core import limits
from inferry.core.checks import check_number
from inferry.core.errors import ContextLengthError, InvalidRequestError, quote
from inferry.engine.checkpoint import Checkpoint
from inferry.engine.executors.base import Floats
from inferry.engine.loading import Settings
from inferry.tasks.classification import Classification
from inferry.tasks.encoding import QueuedTask, check_flag
from inferry.tasks.inputs import Inputs, check_text
from inferry.tasks.queueing import Work
from inferry.tasks.scores import Label, Scores, best_first, sigmoid, softmax

_HYPOTHESIS = "This example is {}."


@dataclass(frozen=True)
class Question:
    """A call's labels and options, checked."""

    labels: list[str]
    multi_label: bool | None
    limit: int  # on a sequence's tokens
    truncate: bool
    template: str | None


class ZeroShotTask(QueuedTask):
    action = "classify by labels of the caller's choosing"

    usual_length: int  # in tokens
    longest: int

    def choose(
        self,
        inputs: Inputs,
        labels: object,
        *,
        multi_label: object = None,
        threshold: object = None,
        max_length: object = None,
        truncate: object = None,
        hypothesis_template: object = None,
    ) -> Work[list[list[Label]]]:
        """Giving `max_length` asks for truncation, unless `truncate` is false."""
        floor = -math.inf if threshold is None else check_number("threshold", threshold, Real, 0, 1)
        limit = self.usual_length if max_length is None else max_length
        question = Question(
            check_labels(labels),
            None if multi_label is None else check_flag("multi_label", multi_label, False),
            check_number("max_length", limit, Integral, 1, self.longest),
            self._truncates(truncate, max_length is not None),
            check_template(hypothesis_template),
        )
        work = self._score_labels(inputs, question)
        return work.then(lambda scores: [best_first(question.labels, own, floor) for own in scores])

    @abstractmethod
    def _score_labels(self, inputs: Inputs, question: Question) -> Work[list[Scores]]:
        """For each input, the labels' scores in the order given."""


class Entailment(Classification, ZeroShotTask):
    """An NLI model, asked whether each text entails a sentence about each label."""

    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        super().__init__(checkpoint, settings)
        self.usual_length = self.longest = self._reader.limit
        names = [label.lower() for label in self.labels]
        self._yes = next(i for i, name in enumerate(names) if name.startswith("entail"))
        others = [i for i in range(len(names)) if i != self._yes]
        self._no = next((i for i in others if names[i].startswith("contra")), others[-1])

    @staticmethod
    def fits(labels: list[str]) -> bool:
        return len(labels) > 1 and any(label.lower().startswith("entail") for label in labels)

    def _score_labels(self, inputs: Inputs, question: Question) -> Work[list[Scores]]:
        reader, limit = self._reader, question.limit
        sentences = [
            (question.template or _HYPOTHESIS).replace("{}", each) for each in question.labels
        ]
        hypotheses = [ids for [ids] in reader.split(Inputs([*sentences], "labels", is_lone=False))]
        if (longest := max(map(len, hypotheses))) >= reader.room(2, limit):
            raise ContextLengthError(
                f"A label's sentence has {longest} tokens, which leaves no room for a text within "
                f"the limit of {limit}.",
                param="labels",
            )
        sequences, cuts = [], []
        for index, parts in enumerate(reader.split(_as_premises(inputs))):
            premise = list(chain(*parts))
            joined = [reader.join([premise, each], limit, _first_only) for each in hypotheses]
            length = max(length for _, length in joined)
            if length > limit and not question.truncate:
                raise inputs.too_long(index, length, limit, " with a label")
            sequences += [sequence for sequence, _ in joined]
            cuts.append(length > limit)
        # A lone label has no rival, so a softmax would always give it 1.
        apart = question.multi_label or len(hypotheses) == 1

        def finish(rows: list[Floats]) -> list[Scores]:
            logits = np.reshape(rows, (-1, len(hypotheses), len(self.labels)))
            yes, no = logits[..., self._yes], logits[..., self._no]
            return list(sigmoid(yes - no) if apart else map(softmax, yes))

        return Work(sequences, cuts, finish)


def _as_premises(inputs: Inputs) -> Inputs:
    """The hypothesis takes the second place of a pair, so two texts must share the first."""
    premises = [
        " ".join(filter(None, map(str, item)))
        if isinstance(item, tuple) and all(isinstance(half, str) for half in item)
        else item
        for item in inputs.items
    ]
    return inputs._replace(items=premises)


def _first_only(first: int, second: int, room: int) -> tuple[int, int]:
    return room - second, second


def check_labels(given: object) -> list[str]:
    is_list = isinstance(given, Sequence | np.ndarray) and not isinstance(given, str | bytes)
    labels = list(given) if is_list else []  # type: ignore[call-overload]
    if not 1 <= len(labels) <= limits.LABELS:
        raise InvalidRequestError(
            f"labels must be a list of 1 to {limits.LABELS} texts, not {quote(given)}.",
            param="labels",
        )
    seen: dict[str, None] = {}
    for index, label in enumerate(labels):
        name = f"labels[{index}]"
        if not isinstance(label, str):
            raise InvalidRequestError(f"{name} must be text, not {quote(label)}.", param="labels")
        check_text(label.strip(), name)
        if label in seen:
            raise InvalidRequestError(f"{name} repeats {quote(label)}.", param="labels")
        seen[str(label)] = None
    return list(seen)


def check_template(template: object) -> str | None:
    name, longest = "hypothesis_template", limits.TEMPLATE_CHARACTERS
    if template is None:
        return None
    if not isinstance(template, str) or template.count("{}") != 1 or len(template) > longest:
        raise InvalidRequestError(
            f"{name} must be a text of at most {longest} characters, with one {{}} where the label "
            f"goes, not {quote(template)}.",
            param=name,
        )
    return str(check_text(template, name))
