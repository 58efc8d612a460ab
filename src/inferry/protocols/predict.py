"""`POST /predict/NAME`: one JSON item in, and one out."""

from inferry.batching.capability import ItemBatching
from inferry.core.manager import ModelManager
from inferry.protocols.instances import call_function
from inferry.protocols.json_documents import encode_result, read_json
from inferry.transport.asgi import Exchange
from inferry.transport.routing import Route


class PredictProtocol:
    def __init__(self, models: ModelManager) -> None:
        self._models = models
        self.routes = [Route("POST", "/predict/{name:path}", self._predict)]

    async def _predict(self, exchange: Exchange, name: str) -> None:
        name = self._models.find(name).name
        item = await read_json(exchange)
        async with self._models.lease(name, wait=exchange.unless_left) as model:
            result = await exchange.unless_left(
                call_function(name, model.require(ItemBatching), item)
            )
        await exchange.respond(200, encode_result(result, keeps_specials=False), "application/json")
