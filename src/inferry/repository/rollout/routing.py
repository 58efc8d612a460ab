"""Choosing the version for a request that names none, or names a label."""

import copy
import random
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

from inferry.core import limits
from inferry.core.inference import Answer, Request, Sink, TensorModel
from inferry.core.model import Model, Reading, State
from inferry.core.records import current_record
from inferry.core.registry import Registry
from inferry.repository.config.report import Report
from inferry.repository.model import ConfiguredModel
from inferry.repository.rollout.plan import Rollout
from inferry.repository.rollout.shadow import Shadow, ShadowCounts

# The version on which each sequence began, by the label that it asked for and its id.
Owners = OrderedDict[tuple[str, int | str], ConfiguredModel]


def route_versions(
    rollout: Rollout, versions: Sequence[Model], models: Registry, report: Report
) -> "VersionRouter | None":
    """A model that has had a router keeps one, since its sequences may be on any version."""
    previous = models.routings.get(versions[0].name)
    if isinstance(previous, VersionRouter):
        return VersionRouter(rollout, versions, report, previous)
    return VersionRouter(rollout, versions, report) if rollout != Rollout() else None


class VersionRouter:
    """It never changes. A new rollout gets a new router, which takes over the sequences."""

    def __init__(
        self,
        rollout: Rollout,
        versions: Sequence[Model],
        report: Report,
        previous: "VersionRouter | None" = None,
    ) -> None:
        numbered = {int(model.version): model for model in versions}
        self.shadow = None if rollout.shadow is None else numbered.pop(rollout.shadow, None)
        weights = rollout.weights or {max(numbered): 1}
        total = sum(weights.values())
        self.shares = {model: weights.get(n, 0) / total for n, model in numbered.items()}
        heaviest = max(reversed(self.shares), key=self.shares.__getitem__)
        self.labels = {"": heaviest} | {x: numbered[n] for x, n in rollout.labels.items()}
        self._drawn = [model for model, share in self.shares.items() if share]
        self._cumulative = list(accumulate(filter(None, self.shares.values())))
        self._tensors = [x for model in versions if (x := model.offer(ConfiguredModel))]
        self._owners: Owners = previous._owners if previous else OrderedDict()
        self.counts: ShadowCounts = previous.counts if previous else ShadowCounts()
        self._copies: Shadow | None = None
        if self.shadow:
            self._copies = self._follow(self.shadow, rollout.tolerance, report)
        drawn = (x for model in self._drawn if (x := model.offer(ConfiguredModel)))
        if len({frozenset(each.inputs.values()) for each in drawn}) > 1:
            report.note(
                "", "The versions with weights differ in their inputs. A request must suit all."
            )
        for model in self._tensors:  # an ensemble's cached answers may be of any of them
            model.forget_responses()

    def route(self, label: str) -> Model:
        chosen = self.labels[label]
        if not label:
            (chosen,) = random.choices(self._drawn, cum_weights=self._cumulative)
        view = copy.copy(chosen)
        view.capabilities = tuple(
            RoutedModel(each, self, label) if isinstance(each, ConfiguredModel) else each
            for each in chosen.capabilities
        )
        return view

    def close(self) -> None:
        if self._copies:
            self._copies.close()

    def owner(self, chosen: ConfiguredModel, label: str, request: Request) -> ConfiguredModel:
        """The version that a request of a sequence must go to, whichever was chosen for it."""
        key = label, request.sequence_id
        owner = self._owners.pop(key, None)
        if request.sequence_start:
            owner = chosen
        elif not (owner and self._may_have(owner, request)):
            # It began before there was a router, or has been forgotten.
            owner = next((x for x in (chosen, *self._tensors) if x.continues(request)), chosen)
        if not request.sequence_end:
            self._owners[key] = owner
            if len(self._owners) > limits.ROUTED_SEQUENCES:
                self._owners.popitem(last=False)
        return owner

    def copy_when_answered(self, model: ConfiguredModel, request: Request, answer: Answer) -> None:
        if self._copies:
            answer.add_done_callback(partial(self._copies.offer, model, request))

    def _may_have(self, model: ConfiguredModel, request: Request) -> bool:
        """An ensemble can't tell which sequences it has, since its members keep them."""
        return (
            model.continues(request) if model.description.has_sequences else model in self._tensors
        )

    def _follow(self, shadow: Model, tolerance: float, report: Report) -> Shadow | None:
        models = [each.offer(ConfiguredModel) for each in (shadow, *self.shares)]
        if len(comparable := [x for x in models if x and _is_comparable(x)]) == len(models):
            return Shadow(comparable[0], comparable[1:], tolerance, self.counts)
        report.note(
            "",
            f"The shadow, version {shadow.version}, gets no copies. Sequence models, decoupled "
            "models and models of the engine can't have one. Give it a small weight instead.",
        )
        return None


def _is_comparable(model: ConfiguredModel) -> bool:
    return not (model.is_decoupled or model.description.has_sequences or model.backend == "inferry")


class RoutedModel(TensorModel):
    """Stands for a version during one request. Once that is submitted, it is the one that answers.

    A protocol needs a model in order to read a request, and only then is its sequence known.
    """

    def __init__(self, target: ConfiguredModel, router: VersionRouter, label: str) -> None:
        self._target, self._router, self._label = target, router, label

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target, name)

    def submit(self, request: Request, sink: Sink | None = None) -> Answer:
        if request.sequence_id:  # never copied, since a copy may be dropped, and has state
            self._target = self._router.owner(self._target, self._label, request)
            if (record := current_record.get()) and record.model == self.name:
                record.version = self.version
            return self._target.submit(request, sink)
        answer = self._target.submit(request, sink)
        self._router.copy_when_answered(self._target, request, answer)
        return answer

    def other_signatures(self) -> Mapping[str, TensorModel]:
        others = self._target.other_signatures().items()
        return {name: RoutedModel(model, self._router, self._label) for name, model in others}

    @property
    def state(self) -> State:
        return self._target.state

    def describe(self) -> dict[str, str | int]:
        return self._target.describe()

    def readings(self) -> Iterable[Reading]:
        return self._target.readings()

    def config(self) -> dict[str, Any]:
        return self._target.config()

    def labels_of(self, output: str) -> Sequence[str]:
        return self._target.labels_of(output)

    def close(self) -> None:
        self._target.close()
