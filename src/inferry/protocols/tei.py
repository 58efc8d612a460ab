"""The routes of Hugging Face's text-embeddings-inference (TEI)."""

from functools import partial
from importlib.metadata import version

from inferry.core import limits
from inferry.core.bodies import Json
from inferry.core.errors import InferryError
from inferry.core.registry import Registry
from inferry.protocols.endpoints import Api, Endpoint, model_named
from inferry.protocols.openai.encoders import rerank_at
from inferry.protocols.text_fields import EMPTY, ModelRequest, Texts, inputs_of, vector_json
from inferry.tasks.classification import Classification
from inferry.tasks.embedding import Embedding
from inferry.tasks.encoding import QueuedTask
from inferry.tasks.queueing import Work
from inferry.tasks.reranking import Reranking
from inferry.tasks.scores import Label, Ranked
from inferry.tasks.tagging import Tagging
from inferry.transport.asgi import Exchange
from inferry.transport.routing import Route

_ERRORS = {429: "Overloaded", 500: "Backend", 503: "Unhealthy"}
_POOLINGS = {"first": "cls", "last": "last_token"}


class TeiRequest(ModelRequest, kw_only=True):
    unsupported = {"truncation_direction": ("Right", "right"), "parameters": EMPTY}

    truncate: bool | None = None


class TeiEmbed(TeiRequest, kw_only=True):
    inputs: Texts
    normalize: bool = True
    prompt_name: str | None = None
    dimensions: int | None = None


class TeiPredict(TeiRequest, kw_only=True):
    inputs: str | list[str | list[str]]
    raw_scores: bool = False


class TeiRerank(TeiRequest, kw_only=True):
    query: str
    texts: list[str]
    raw_scores: bool = False
    return_text: bool = False
    top_n: int | None = None


def error_json(error: InferryError) -> Json:
    return {"error": str(error), "error_type": _ERRORS.get(error.status, "Validation")}


def api(models: Registry) -> Api:
    embed = partial(
        Endpoint, summary="Embed texts", request=TeiEmbed, task=Embedding, prepare=_embed
    )
    summary = "Classify texts"
    predict = partial(
        Endpoint, summary=summary, request=TeiPredict, task=Classification, prepare=_predict
    )
    rerank = partial(
        Endpoint, summary="Order texts", request=TeiRerank, task=Reranking, prepare=_rerank
    )
    return Api(
        "Text Embeddings Inference",
        [
            *(embed("/embed"), predict("/predict"), rerank("/rerank"), rerank_at("/rerank")),
            *(embed("/"), predict("/"), rerank("/")),
        ],
        error_json,
        [Route("GET", "/info", partial(_info, models))],
    )


def _embed(request: TeiEmbed, task: Embedding, _: str) -> Work[object]:
    options = request.given(["truncate", "prompt_name", "dimensions"])
    work = task.embed(inputs_of(request.inputs, "inputs"), normalize=request.normalize, **options)
    return work.then(lambda vectors: list(map(vector_json, vectors)))


def _predict(request: TeiPredict, task: Classification, _: str) -> Work[object]:
    """A list of one or two strings is a text or a pair. A batch is a list of such lists."""
    given: object = request.inputs
    if isinstance(request.inputs, list):
        items = [x[0] if isinstance(x, list) and len(x) == 1 else x for x in request.inputs]
        is_one = 1 <= len(items) <= 2 and all(isinstance(x, str) for x in request.inputs)
        given = (tuple(items) if len(items) == 2 else items[0]) if is_one else items
    inputs = inputs_of(given, "inputs")

    def listed(answers: list[list[Label]]) -> object:
        rows = [[each._asdict() for each in labels] for labels in answers]
        return rows[0] if inputs.is_lone else rows

    return task.classify(inputs, **request.given(["truncate", "raw_scores"])).then(listed)


def _rerank(request: TeiRerank, task: Reranking, _: str) -> Work[object]:
    def entry(ranked: Ranked) -> Json:
        text = {"text": request.texts[ranked.index]} if request.return_text else {}
        return {"index": ranked.index, "score": ranked.score, **text}

    options = request.given(["truncate", "raw_scores", "top_n"])
    work = task.rank(request.query, inputs_of(request.texts, "texts"), **options)
    return work.then(lambda ranking: list(map(entry, ranking)))


async def _info(models: Registry, exchange: Exchange) -> None:
    model = model_named(models, exchange.query.get("model"), QueuedTask)
    task = model.require(QueuedTask)
    settings = task.settings
    await exchange.respond_json(
        {
            "model_id": model.name,
            "served_model_name": model.name,
            "model_dtype": settings.precision,
            "model_type": _model_type(task),
            "max_concurrent_requests": settings.max_batch_size + settings.max_queue,
            "max_input_length": task.context,
            "max_batch_tokens": task.step_tokens,
            "max_batch_requests": settings.max_batch_size,
            "max_client_batch_size": limits.TEXTS,
            "auto_truncate": task.truncates or settings.truncate,
            "version": version("inferry"),
            **dict.fromkeys(["model_sha", "sha", "docker_label"]),
        }
    )


def _model_type(task: QueuedTask) -> Json:
    if isinstance(task, Embedding):
        return {"embedding": {"pooling": _POOLINGS.get(task.pooling, task.pooling)}}
    names = dict(enumerate(task.labels)) if isinstance(task, Classification | Tagging) else {}
    labels = {"id2label": names, "label2id": {name: index for index, name in names.items()}}
    return {"reranker" if isinstance(task, Reranking) else "classifier": labels}
