"""What the server does for a Python model: calls of other models, loading, logs and metrics."""

import logging
from itertools import starmap
from typing import Any

from inferry.core.errors import InvalidRequestError, UnknownModelError, kind_of, quote
from inferry.core.frames import Link
from inferry.core.inference import NO_MORE, Request, Response, TensorModel
from inferry.core.manager import ModelManager
from inferry.core.model import Control
from inferry.repository.python import wire
from inferry.repository.python.metrics import CustomMetrics
from inferry.repository.scheduling.call import as_answer

log = logging.getLogger("inferry")


class Services:
    def __init__(
        self, name: str, models: ModelManager, control: Control, metrics: CustomMetrics
    ) -> None:
        self._name, self._models, self._control, self._metrics = name, models, control, metrics
        self.sole_version: str | None = None  # its own, if it has only the one instance to call

    async def infer(self, call: wire.Infer, link: Link) -> None:
        sent = call.request
        try:
            async with self._models.lease(call.model, call.version, caller=self._name) as found:
                await self._infer(found.require(TensorModel), call, link)
        except Exception as error:
            link.send(_reply(sent.number, Response({}, error=as_answer(error, call.model))))

    async def _infer(self, model: TensorModel, call: wire.Infer, link: Link) -> None:
        sent = call.request
        if (model.name, model.version) == (self._name, self.sole_version):
            raise InvalidRequestError(
                f"The model {quote(model.name)} calls itself, and its only instance is the one "
                "that waits for the answer. Give it an instance_group with a higher count."
            )
        request = Request(
            wire.unpack(sent.inputs),
            sent.outputs,
            sent.id,
            sent.parameters,
            timeout_us=sent.timeout_us,
            sequence_id=sent.sequence_id,
            sequence_start=bool(sent.flags & wire.SEQUENCE_START),
            sequence_end=bool(sent.flags & wire.SEQUENCE_END),
        )
        if call.streams:
            with model.stream(request) as responses:
                async for response in responses:
                    link.send(_reply(sent.number, response))
        else:
            link.send(_reply(sent.number, await model.submit(request)))

    def do(self, ask: wire.Ask) -> None:
        """What needs no answer."""
        if ask.service == "log":
            level, text = ask.arguments
            log.log(level, "%s: %s", self._name, text)
        else:
            self._metrics.change(ask.service, *ask.arguments)

    async def answer(self, ask: wire.Ask, link: Link) -> None:
        try:
            response = Response({}, {"value": await self._provide(ask.service, *ask.arguments)})
        except Exception as error:
            response = Response({}, error=as_answer(error, self._name))
        link.send(_reply(ask.number, response))

    async def _provide(self, service: str, *arguments: Any) -> Any:
        match service:
            case "load":
                await self._control.load(*arguments)
            case "unload":
                await self._control.unload(arguments[0], dependents=arguments[1])
            case "is_ready":
                try:
                    return self._models.find(*arguments).state.takes_requests
                except UnknownModelError:
                    return False
            case "family":
                self._metrics.define(*arguments)
            case "metric":
                return self._metrics.create(*arguments)
            case "value":
                return self._metrics.value(*arguments)
        return None


def _reply(number: int, response: Response) -> wire.PackedReply:
    error = response.error
    return wire.PackedReply(
        number,
        None if response is NO_MORE else list(starmap(wire.pack, response.outputs.items())),
        dict(response.parameters),
        (str(error), kind_of(error)) if error else None,
        response.is_last,
    )
