"""All of OpenAI's routes."""

from functools import partial

from inferry.core.bodies import Json
from inferry.core.manager import ModelManager
from inferry.core.model import Model
from inferry.core.registry import Registry
from inferry.protocols.endpoints import Api
from inferry.protocols.openai import audio
from inferry.protocols.openai.chat import CHAT
from inferry.protocols.openai.completions import COMPLETIONS
from inferry.protocols.openai.encoders import ENDPOINTS
from inferry.protocols.openai.errors import error_json
from inferry.protocols.openai.responses.routes import Responses
from inferry.tasks.generation import TextGeneration
from inferry.tasks.speech.recognition import SpeechRecognition
from inferry.transport.asgi import Exchange
from inferry.transport.routing import Route


def api(models: ModelManager) -> Api:
    responses = Responses()
    return Api(
        "OpenAI",
        [CHAT, COMPLETIONS, responses.endpoint, *ENDPOINTS],
        error_json,
        [
            Route("GET", "/v1/models", partial(_list_models, models)),
            *responses.routes,
            *audio.routes(models),
        ],
    )


def example(model: Model) -> tuple[str, Json | None] | None:
    """A route that the model answers, and what to send there."""
    if model.offer(SpeechRecognition) or model.facts.get("action") == SpeechRecognition.action:
        return f"/v1/models/{model.name}", None  # there is no recording to send
    task = model.offer(TextGeneration)
    for endpoint in (*ENDPOINTS, CHAT if task and task.can_chat else COMPLETIONS):
        is_foreseen = not model.capabilities and model.facts.get("action") == endpoint.task.action
        if is_foreseen or model.offer(endpoint.task):
            return endpoint.path, {"model": model.name, **(endpoint.example or {})}
    return None


def model_card(model: Model) -> Json:
    card = {"id": model.name, "object": "model", "created": model.created, "owned_by": "inferry"}
    return {**card, "state": model.state, **model.describe()}


async def _list_models(models: Registry, exchange: Exchange) -> None:
    await exchange.respond_json({"object": "list", "data": list(map(model_card, models))})
