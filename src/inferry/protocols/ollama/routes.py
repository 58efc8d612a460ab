"""Ollama's routes, and what they tell of the models."""

import hashlib
import math
import time
from collections.abc import Iterator
from functools import partial

from inferry.core.bodies import Json
from inferry.core.errors import InvalidRequestError
from inferry.core.manager import ModelManager
from inferry.core.model import Model
from inferry.core.registry import Registry
from inferry.core.units import read_duration
from inferry.protocols.endpoints import Api, Endpoint
from inferry.protocols.ollama.requests import (
    OllamaChat,
    OllamaEmbed,
    OllamaGenerate,
    OllamaOldEmbed,
    OllamaShow,
)
from inferry.protocols.ollama.translators import chat, error_json, generate, nanoseconds, timestamp
from inferry.protocols.text_fields import inputs_of, vector_json
from inferry.tasks.embedding import Embedding
from inferry.tasks.generation import TextGeneration
from inferry.tasks.queueing import Work
from inferry.tasks.text_task import TextTask
from inferry.transport.asgi import Exchange
from inferry.transport.routing import Route

# Clients turn features on by Ollama's version. These routes follow this one.
_VERSION = "0.12.11"
_ACTIONS = (TextGeneration.action, Embedding.action)
_LONGEST_SECONDS = 1e10
_NEVER = "9999-12-31T00:00:00Z"


def api(models: ModelManager) -> Api:
    return Api(
        "Ollama",
        [
            Endpoint("/api/chat", "Reply to messages", OllamaChat, TextGeneration, chat),
            Endpoint(
                "/api/generate", "Reply to a prompt", OllamaGenerate, TextGeneration, generate
            ),
            Endpoint("/api/embed", "Embed texts", OllamaEmbed, Embedding, _embed),
            Endpoint("/api/embeddings", "Embed one text", OllamaOldEmbed, Embedding, _embed_one),
            Endpoint("/api/show", "Describe a model", OllamaShow, TextTask, partial(_show, models)),
        ],
        error_json,
        [
            Route("GET", "/api/tags", partial(_list, models)),
            Route("GET", "/api/ps", partial(_list_loaded, models)),
            Route("GET", "/api/version", lambda x: x.respond_json({"version": _VERSION})),
        ],
        lambda models, name: models.find(name if name in models else name.removesuffix(":latest")),
        _keep_alive,
    )


def _keep_alive(body: Json) -> float | None:
    try:
        return None if body.get("keep_alive") in (None, "") else read_duration(body["keep_alive"])
    except ValueError as error:
        raise InvalidRequestError(f"keep_alive: {error}", param="keep_alive") from None


def _embed(request: OllamaEmbed, task: Embedding, name: str) -> Work[Json] | Json:
    if not request.input:
        return {"model": name, "embeddings": []}
    began, inputs = time.monotonic(), inputs_of(request.input, "input")
    work = task.embed(
        inputs, dimensions=request.dimensions, truncate=request.truncate, normalize=True
    )
    return work.then(
        lambda vectors: {
            "model": name,
            "embeddings": list(map(vector_json, vectors)),
            "total_duration": nanoseconds(time.monotonic() - began),
            "load_duration": 0,
            "prompt_eval_count": work.num_tokens,
        }
    )


def _embed_one(request: OllamaOldEmbed, task: Embedding, _: str) -> Work[Json] | Json:
    if not request.prompt:
        return {"embedding": []}
    work = task.embed(inputs_of(request.prompt, "prompt"), truncate=True)
    return work.then(lambda vectors: {"embedding": vector_json(vectors[0])})


def _show(models: Registry, _: OllamaShow, task: TextTask, name: str) -> Json:
    model, family = models.find(name), task.family
    facts = {"general.architecture": family, f"{family}.context_length": task.context}
    abilities, template = [], ""
    if isinstance(task, Embedding):
        abilities, facts[f"{family}.embedding_length"] = ["embedding"], task.dimensions
    elif isinstance(task, TextGeneration):
        abilities = ["completion", "vision"] if task.reads_pictures else ["completion"]
        if prompter := task.prompter:
            abilities += ["tools", "thinking"] if prompter.reasoning else ["tools"]
            template = prompter.template.source
    return {
        "modified_at": timestamp(model.created),
        "template": template,
        "details": _details(model, task.family),
        "model_info": facts,
        "capabilities": abilities,
    }


async def _list(models: ModelManager, exchange: Exchange) -> None:
    """Only those that these routes can run."""
    unloaded = [x for x in models if not x.capabilities and x.facts.get("action") in _ACTIONS]
    listed = [
        _entry(model, str(model.facts["family"]), model.facts["file_bytes"]) for model in unloaded
    ]
    await exchange.respond_json({"models": [*dict(_loaded(models)).values(), *listed]})


async def _list_loaded(models: ModelManager, exchange: Exchange) -> None:
    def expiry(model: Model) -> str:
        slot = models.slot_named(model.name)
        left = slot.expiry - time.monotonic() if slot and slot.unload else math.inf
        return timestamp(time.time() + left) if left < _LONGEST_SECONDS else _NEVER

    listed = [{**entry, "expires_at": expiry(x), "size_vram": 0} for x, entry in _loaded(models)]
    await exchange.respond_json({"models": listed})


def _loaded(models: Registry) -> Iterator[tuple[Model, Json]]:
    for model in models:
        if task := model.offer(TextGeneration) or model.offer(Embedding):
            entry = _entry(model, task.family, model.describe().get("weight_bytes", 0))
            yield model, {**entry, "context_length": task.context}


def _entry(model: Model, family: str, size: object) -> Json:
    return {
        "name": model.name,
        "model": model.name,
        "modified_at": timestamp(model.created),
        "size": size,
        "digest": hashlib.sha256(model.name.encode(errors="replace")).hexdigest(),
        "details": _details(model, family),
    }


def _details(model: Model, family: str) -> Json:
    facts = model.describe()
    return {
        "family": family,
        "families": [family],
        "quantization_level": facts.get("quantization", facts.get("precision", "")),
        **dict.fromkeys(["parent_model", "format", "parameter_size"], ""),
    }
