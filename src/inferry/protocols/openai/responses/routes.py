"""Creating, fetching and deleting responses."""

from functools import partial

from inferry.protocols.endpoints import Endpoint
from inferry.protocols.openai.responses.request import ResponseRequest
from inferry.protocols.openai.responses.store import ResponseStore
from inferry.protocols.openai.responses.translator import ResponseTranslator
from inferry.tasks.generation import TextGeneration
from inferry.transport.asgi import Exchange, Route

_PATH = "/v1/responses"


class Responses:
    def __init__(self) -> None:
        self._store = ResponseStore()
        self.endpoint = Endpoint(
            _PATH,
            "Respond to items, or continue an earlier response",
            ResponseRequest,
            TextGeneration,
            partial(ResponseTranslator, self._store),
            is_light=False,  # an id can stand for a long conversation
        )
        self.routes = [
            Route("GET", f"{_PATH}/", self._show),
            Route("DELETE", f"{_PATH}/", self._delete),
        ]

    async def _show(self, exchange: Exchange) -> None:
        await exchange.respond(200, self._store.response(_id_in(exchange)), "application/json")

    async def _delete(self, exchange: Exchange) -> None:
        self._store.remove(_id_in(exchange))
        await exchange.respond_json({"id": _id_in(exchange), "object": "response", "deleted": True})


def _id_in(exchange: Exchange) -> str:
    return exchange.path.removeprefix(f"{_PATH}/")
