"""What the console shows. Only its own page reads this, so any release may change its shape."""

from collections import Counter, defaultdict
from time import monotonic
from typing import Any

from inferry.batching.capability import ItemBatching
from inferry.core import limits
from inferry.core.inference import TensorModel
from inferry.core.manager import ModelManager
from inferry.core.model import Capability, Control, Listing, Model, State
from inferry.core.statistics import Duration
from inferry.tasks.classification import Classification
from inferry.tasks.embedding import Embedding
from inferry.tasks.generation import TextGeneration
from inferry.tasks.image_text import ImageTextEmbedding
from inferry.tasks.reranking import Reranking
from inferry.tasks.speech.recognition import SpeechRecognition
from inferry.tasks.tagging import Tagging
from inferry.tasks.vision import ImageClassification, ImageEmbedding
from inferry.tasks.zero_shot import ZeroShotTask

Json = dict[str, Any]

# A model is shown as the first of these that it is.
_TASKS: dict[type[Capability], str] = {
    TextGeneration: "complete",
    Embedding: "embed",
    Reranking: "rerank",
    ZeroShotTask: "zero-shot",
    Classification: "classify",
    Tagging: "tag",
    SpeechRecognition: "transcribe",
    ImageClassification: "classify-image",
    ImageTextEmbedding: "zero-shot-image",
    ImageEmbedding: "embed-image",
    ItemBatching: "function",
    TensorModel: "tensors",
}
# What each of the models' readings adds to. A step's rows are the tokens that it generates.
_TOTALS = {
    "sequences_waiting": "waiting",
    "items_waiting": "waiting",
    "steps_total": "batches",
    "batches_total": "batches",
    "generated_tokens_total": "rows",
    "items_completed_total": "rows",
}


async def snapshot(models: ModelManager, control: Control | None, text_requests: Duration) -> Json:
    listings = await control.index() if control else []
    cards = _cards(models, listings)
    for name, slot in models.slots.items():
        cards[name] |= {"loader": "demand", "can_unload": bool(slot.unload)}
    if control and control.takes_loads:
        for name in {each.name for each in listings} - models.slots.keys():
            cards[name] |= {"loader": "repository", "can_unload": True}
    memory = Counter[str]()
    for (name, use), count in models.charges().items():
        memory[use] += count
        if name in cards:
            facts = cards[name]["facts"]
            facts["memory_bytes"] = facts.get("memory_bytes", 0) + count
    return {
        "clock": monotonic(),
        "totals": _totals(models, text_requests),
        "models": [*cards.values()],
        "memory": {"budget": models.ledger.budget, "uses": memory},
    }


def _totals(models: ModelManager, text_requests: Duration) -> dict[str, float]:
    """The page makes rates of the differences between two of these."""
    totals: defaultdict[str, float] = defaultdict(float)
    totals.update(requests=text_requests.count, seconds=text_requests.seconds)
    for model in models.every_version():
        for capability in model.capabilities:
            for name, _, value in capability.readings():
                if name in _TOTALS:
                    totals[_TOTALS[name]] += value
        if tensors := model.offer(TensorModel):
            figures = tensors.statistics
            totals["requests"] += figures.requests["success"].count
            totals["seconds"] += figures.requests["success"].seconds
            if len(model.capabilities) == 1:  # or else the engine has told of these
                totals["waiting"] += figures.waiting
                totals["batches"] += figures.executions
                totals["rows"] += figures.rows
    return totals


def _cards(models: ModelManager, listings: list[Listing]) -> dict[str, Json]:
    cards = {model.name: _card(model, models.versions(model.name)) for model in models}
    # Only the repository knows of a folder that isn't loaded, or of a load that a client asked for.
    for name, version, state, reason in listings:
        unloaded = {**_card(Model(name), []), "state": State.UNLOADED}
        card = cards.setdefault(name, unloaded)
        if not version and (reason or state == State.LOADING.name):
            card["error"] = reason
            if name not in models:
                card["state"] = State.FAILED if reason else State.LOADING
    return cards


def _card(model: Model, versions: list[Model]) -> Json:
    task = next((name for kind, name in _TASKS.items() if model.offer(kind)), None)
    if (generation := model.offer(TextGeneration)) and generation.can_chat:
        task = "chat"
    facts: Json = {"backend": "python" if task == "function" else "inferry"} if task else {}
    card: Json = {"name": model.name, "state": model.state, "task": task, "error": model.failure}
    card["versions"] = [each.version for each in versions if each.capabilities]
    card["body_bytes"] = limits.AUDIO_BYTES if task == "transcribe" else limits.BODY_BYTES
    if task == "tensors":
        tensors = model.require(TensorModel)
        facts = {"backend": tensors.backend}
        facts["precision"] = "the model's own"
        card["streams"] = tensors.is_decoupled
        for role, specs in (("inputs", tensors.inputs), ("outputs", tensors.outputs)):
            card[role] = [spec._asdict() for spec in specs.values()]
    return {**card, "facts": facts | model.describe()}
