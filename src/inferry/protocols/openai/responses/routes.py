"""Creating, fetching and deleting responses."""

from functools import partial

from inferry.protocols.endpoints import Endpoint
from inferry.protocols.openai.responses.request import ResponseRequest
from inferry.protocols.openai.responses.store import ResponseStore
from inferry.protocols.openai.responses.translator import ResponseTranslator
from inferry.tasks.generation import TextGeneration
from inferry.transport.asgi import Exchange
from inferry.transport.routing import Route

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
            Route("GET", _PATH + "/{response_id:path}", self._show),
            Route("DELETE", _PATH + "/{response_id:path}", self._delete),
        ]

    async def _show(self, exchange: Exchange, response_id: str) -> None:
        await exchange.respond(200, self._store.response(response_id), "application/json")

    async def _delete(self, exchange: Exchange, response_id: str) -> None:
        self._store.remove(response_id)
        await exchange.respond_json({"id": response_id, "object": "response", "deleted": True})
