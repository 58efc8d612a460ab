"""`POST /predict/NAME`: one JSON item in, and one out."""

import logging
from typing import Any

import msgspec

from inferry.batching.capability import ItemBatching
from inferry.core.errors import InferryError, ResultError
from inferry.core.model import Registry
from inferry.protocols.http import ClientLeftError, Exchange, Route

log = logging.getLogger("inferry")


class PredictProtocol:
    def __init__(self, models: Registry) -> None:
        self._models = models
        self.routes = [Route("POST", "/predict/", self._predict)]

    async def _predict(self, exchange: Exchange) -> None:
        model = self._models.find(exchange.path.removeprefix("/predict/"))
        function = model.require(ItemBatching).function
        item = await exchange.read_json()
        try:
            result = await exchange.unless_left(function.aio(item))
        except (ClientLeftError, InferryError):
            raise
        except Exception as error:
            log.exception("The model %r failed", model.name)
            raise InferryError(f"{type(error).__name__}: {error}") from error
        try:
            body = msgspec.json.encode(result, enc_hook=_plain)
        except (TypeError, ValueError, RecursionError) as error:
            raise ResultError(f"The model's result can't be written as JSON: {error}.") from error
        await exchange.respond(200, body, "application/json")


def _plain(value: Any) -> Any:
    """Arrays, tensors and their scalars, and pydantic's models."""
    convert = getattr(value, "tolist", None) or getattr(value, "model_dump", None)
    if convert is None:
        raise TypeError(f"it holds a value of type {type(value).__name__}")
    return convert()
