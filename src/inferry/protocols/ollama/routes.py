"""Ollama's routes, and what they tell of the models."""

import hashlib
import time
from functools import partial

from inferry.core.bodies import Json
from inferry.core.model import Model, Registry
from inferry.protocols.endpoints import Api, Endpoint
from inferry.protocols.http import Exchange, Route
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
from inferry.tasks.encoding import Work
from inferry.tasks.generation import TextGeneration
from inferry.tasks.text_task import TextTask

# Clients turn features on by Ollama's version. These routes follow this one.
_VERSION = "0.12.11"
_NEVER = "9999-12-31T00:00:00Z"


def api(models: Registry) -> Api:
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
            Route("GET", "/api/tags", partial(_list, models, {})),
            Route("GET", "/api/ps", partial(_list, models, {"expires_at": _NEVER, "size_vram": 0})),
            Route("GET", "/api/version", lambda x: x.respond_json({"version": _VERSION})),
        ],
        lambda models, name: models.find(name if name in models else name.removesuffix(":latest")),
    )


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
        abilities = ["completion"]
        if prompter := task.prompter:
            abilities += ["tools", "thinking"] if prompter.reasoning else ["tools"]
            template = prompter.template.source
    return {
        "modified_at": timestamp(model.created),
        "template": template,
        "details": _details(model, task),
        "model_info": facts,
        "capabilities": abilities,
    }


async def _list(models: Registry, extras: Json, exchange: Exchange) -> None:
    """Only those that these routes can run."""
    listed = [
        {
            "name": model.name,
            "model": model.name,
            "modified_at": timestamp(model.created),
            "size": model.describe().get("weight_bytes", 0),
            "digest": hashlib.sha256(model.name.encode(errors="replace")).hexdigest(),
            "details": _details(model, task),
            "context_length": task.context,
            **extras,
        }
        for model in models
        if (task := model.offer(TextGeneration) or model.offer(Embedding))
    ]
    await exchange.respond_json({"models": listed})


def _details(model: Model, task: TextTask) -> Json:
    facts = model.describe()
    return {
        "family": task.family,
        "families": [task.family],
        "quantization_level": facts.get("quantization", facts.get("precision", "")),
        **dict.fromkeys(["parent_model", "format", "parameter_size"], ""),
    }
