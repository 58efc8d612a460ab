"""`POST /predict/NAME`: one JSON item in, and one out."""

from inferry.batching.capability import ItemBatching
from inferry.core.model import Registry
from inferry.protocols.http import Exchange, Route
from inferry.protocols.instances import call_function
from inferry.protocols.json_documents import encode_result


class PredictProtocol:
    def __init__(self, models: Registry) -> None:
        self._models = models
        self.routes = [Route("POST", "/predict/", self._predict)]

    async def _predict(self, exchange: Exchange) -> None:
        model = self._models.find(exchange.path.removeprefix("/predict/"))
        batching = model.require(ItemBatching)
        item = await exchange.read_json()
        result = await exchange.unless_left(call_function(model.name, batching, item))
        await exchange.respond(200, encode_result(result, keeps_specials=False), "application/json")
