"""Ensembles: each step runs as soon as its inputs are there."""

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from time import monotonic
from typing import NamedTuple

from inferry.core.errors import InferryError, InvalidRequestError, quote
from inferry.core.inference import NO_MORE, Answer, Request, Response, TensorModel
from inferry.core.model import State
from inferry.core.records import RequestRecord
from inferry.core.registry import Registry
from inferry.core.statistics import Statistics
from inferry.core.tensors import Array, Tensors, TensorSpec
from inferry.repository.config import schema
from inferry.repository.config.report import Report
from inferry.repository.config.schema import Message
from inferry.repository.scheduling.call import TensorCall, TensorExecutor


class EnsembleStep(NamedTuple):
    """Its maps lead from the member's name for a tensor to the ensemble's."""

    model: str
    version: str
    inputs: Mapping[str, str]
    outputs: Mapping[str, str]

    def member(self, models: Registry) -> TensorModel:
        """Looked up each time, so that a member can be reloaded by itself."""
        return models.find(self.model, self.version).require(TensorModel)

    def request(self, member: TensorModel, tensors: Tensors, whole: Request) -> Request:
        inputs = {
            own: _fit_batch(tensors[name], member.input_named(own))
            for own, name in self.inputs.items()
            if name in tensors
        }
        return replace(whole, inputs=inputs, outputs=list(self.outputs))

    def results(self, response: Response) -> Tensors:
        if response.error:
            raise response.error
        return {self.outputs[own]: array for own, array in response.outputs.items()}


def read_steps(config: Message) -> list[EnsembleStep]:
    return [
        EnsembleStep(
            each.model_name,
            str(each.model_version) if each.model_version > 0 else "",
            dict(each.input_map),
            dict(each.output_map),
        )
        for each in config.ensemble_scheduling.step
    ]


class Ensemble(TensorExecutor):
    def __init__(self, config: Message, models: Registry, statistics: Statistics) -> None:
        self._steps, self._models, self._statistics = read_steps(config), models, statistics
        self._is_decoupled: bool = config.model_transaction_policy.decoupled
        self._is_asking = False

    @property
    def state(self) -> State:
        if self._is_asking:  # reloads have made it a member of itself
            return State.FAILED
        self._is_asking = True
        try:
            states = [step.member(self._models).state for step in self._steps]
        except InferryError:
            return State.FAILED
        finally:
            self._is_asking = False
        return next((state for state in states if state is not State.READY), State.READY)

    def members(self) -> list[TensorModel]:
        return [step.member(self._models) for step in self._steps]

    def labels_of(self, output: str) -> Sequence[str]:
        for step in self._steps:
            if own := next((own for own, name in step.outputs.items() if name == output), None):
                return step.member(self._models).labels_of(own)
        return ()

    def submit(self, call: TensorCall) -> None:
        call.follow(self._answer(call))

    async def stop(self) -> None:
        """Its members stop on their own."""

    async def _answer(self, call: TensorCall) -> Response:
        began = monotonic()
        absent = call.signature.inputs.keys() - call.inputs.keys()
        steps = self._steps_towards(set(call.outputs)) if call.request.outputs else self._steps
        response = await self._flow(call, dict(call.inputs), steps, absent)
        self._statistics.note_batch(1, call.rows, (0, monotonic() - began, 0))
        return response

    def _steps_towards(self, needed: set[str]) -> list[EnsembleStep]:
        while True:
            steps = [step for step in self._steps if needed.intersection(step.outputs.values())]
            more = {name for step in steps for name in step.inputs.values()}
            if more <= needed:
                return steps
            needed |= more

    async def _flow(
        self, call: TensorCall, tensors: Tensors, steps: list[EnsembleStep], absent: set[str]
    ) -> Response:
        """Runs all that can run once. Then the rest runs for each response of a decoupled step."""
        steps, fork = list(steps), None
        running: dict[Answer, EnsembleStep] = {}
        try:
            while True:
                known = tensors.keys() | absent
                for step in [step for step in steps if known.issuperset(step.inputs.values())]:
                    member = step.member(self._models)
                    if not (member.is_decoupled and self._is_decoupled):
                        request = step.request(member, tensors, call.request)
                        running[_submit(member, request, _step_record(call, member))] = step
                        steps.remove(step)
                    else:
                        fork = step
                if not running:
                    break
                done, _ = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
                for answer in done:
                    step = running.pop(answer)
                    if error := answer.exception():
                        raise error
                    tensors |= step.results(answer.result())
        finally:
            for answer in running:
                answer.cancel()
        if fork is None:
            return self._response(call, tensors)
        steps.remove(fork)
        member = fork.member(self._models)
        request, record = fork.request(member, tensors, call.request), _step_record(call, member)
        with _ending_on_error(record), record.run(member.stream, request) as responses:
            async for part in responses:
                if part is not NO_MORE:
                    response = await self._flow(call, tensors | fork.results(part), steps, absent)
                    if response.outputs:
                        call.emit(response._replace(is_last=False))
        record.end()
        return NO_MORE

    def _response(self, call: TensorCall, tensors: Tensors) -> Response:
        missing = [name for name in call.outputs if name not in tensors]
        if missing and not self._is_decoupled:
            raise InvalidRequestError(
                f"The ensemble's steps gave no {quote(missing[0])}: a member left out an output."
            )
        specs = call.signature.outputs
        names = [name for name in call.outputs if name in tensors]
        return Response({name: _fit_batch(tensors[name], specs[name]) for name in names})


def _step_record(call: TensorCall, member: TensorModel) -> RequestRecord:
    return (call.record or RequestRecord()).step(member.name, member.version)


def _submit(member: TensorModel, request: Request, record: RequestRecord) -> Answer:
    with _ending_on_error(record):
        answer = record.run(member.submit, request)
    answer.add_done_callback(partial(_end_step, record))
    return answer


def _end_step(record: RequestRecord, answer: Answer) -> None:
    if answer.cancelled():
        record.note_left()
    elif error := answer.exception() or answer.result().error:
        record.note_error(error)
    record.end()


@contextmanager
def _ending_on_error(record: RequestRecord) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        record.note_error(error)
        record.end()
        raise


def check_members(config: Message, models: Registry, report: Report) -> None:
    """Also makes the ensemble decoupled if a member is."""
    config.model_transaction_policy.SetInParent()
    tensors = {
        each.name: TensorSpec(
            each.name, schema.datatype(each), schema.batched(config, schema.model_dims(each))
        )
        for each in (*config.output, *config.input)
    }
    for index, step in enumerate(read_steps(config)):
        field, name = f"ensemble_scheduling.step[{index}]", quote(step.model)
        try:
            member = step.member(models)
        except InferryError as error:
            report.error(f"{field}.model_name", f"This step can't run. {error}")
            continue
        if member.is_decoupled:
            config.model_transaction_policy.decoupled = True
        for own, spec in member.inputs.items():
            if own not in step.inputs and not spec.optional:
                report.error(field, f"{name} also takes {quote(own)}. Add it to the input_map.")
        for role, mapping, specs in (
            ("input", step.inputs, member.inputs),
            ("output", step.outputs, member.outputs),
        ):
            for own, shared in mapping.items():
                if own not in specs:
                    report.error(
                        f"{field}.{role}_map",
                        f"{name} has no {role} {quote(own)}. As the key, write one of: "
                        f"{', '.join(specs)}.",
                    )
                elif not _agree(other := tensors.setdefault(shared, specs[own]), specs[own]):
                    report.error(
                        f"{field}.{role}_map",
                        f"{quote(shared)} is {other.datatype} {list(other.shape)} elsewhere, and "
                        f"{specs[own].datatype} {list(specs[own].shape)} in {name}. Make "
                        "them agree.",
                    )


def _agree(first: TensorSpec, second: TensorSpec) -> bool:
    short, long = sorted((first.shape, second.shape), key=len)
    if len(long) == len(short) + 1 and long[0] in (-1, 1):
        long = long[1:]
    return (
        first.datatype == second.datatype
        and len(long) == len(short)
        and all(-1 in pair or pair[0] == pair[1] for pair in zip(short, long, strict=True))
    )


def _fit_batch(array: Array, spec: TensorSpec) -> Array:
    """Between a model that batches and one that doesn't, a leading 1 comes or goes."""
    if array.ndim == len(spec.shape) - 1:
        return array[None]
    return array[0] if array.ndim == len(spec.shape) + 1 and len(array) == 1 else array
