"""Small models of pictures, of a table and with adapters, and the answers that they give."""

from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import pictures
import sounds
import tiny
import tree_models

import inferry
from inferry.engine.hub import find_checkpoint
from inferry.engine.loading import Settings
from inferry.tasks.calls import GenerationCall
from inferry.tasks.generation import TextGeneration

CHAT_TOKENS = 16  # the fewest that OpenAI's Responses take
_ADAPTERS = ("sql", "poems")
_PICTURES = [pictures.saved(pictures.picture(seed, (90, 20 + 9 * seed))) for seed in range(12)]


class Chat(NamedTuple):
    question: str
    answer: str
    picture: bytes | None = None
    suffix: str = ""  # of the model's name, for an adapter


def chat(model: TextGeneration, question: str, picture: bytes | None = None) -> Chat:
    content = [{"type": "image", "image": picture}, {"type": "text", "text": question}]
    messages = [{"role": "user", "content": content if picture else question}]
    call = GenerationCall.of_chat(model, messages, {"max_tokens": CHAT_TOKENS, "temperature": 0})
    with model.start(call.prompts, call.sampling) as job:
        return Chat(question, job.result()[0].text, picture)


def plain_chats(source: str, questions: list[str], precision: str) -> list[Chat]:
    with _loaded(source, Settings(precision)) as model:
        return [chat(model, question) for question in questions[:12]]


def make_vision_chat(folder: Path, questions: list[str], precision: str) -> list[Chat]:
    pictures.save_seeing(folder, "idefics3")
    with _loaded(folder, Settings(precision)) as model:
        return [chat(model, q[:80], x) for q, x in zip(questions, _PICTURES, strict=False)]


def make_adapted(folder: Path, questions: list[str], precision: str) -> list[Chat]:
    """The base is in `folder`, and each adapter in a folder inside it."""
    tiny.save(base := tiny.model(), folder)
    for name in _ADAPTERS:
        tiny.save_adapter(base, folder, folder / name, target_modules="all-linear")
    lora = {f"_{name}": str(folder / name) for name in _ADAPTERS}
    with _loaded(folder, Settings(precision, lora=lora)) as model:
        return [
            chat(each, question[:150])._replace(suffix=suffix)
            for suffix, each in {"": model, **model.adapted()}.items()
            for question in questions[:12]
        ]


def adapters_of(model: str, folder: Path) -> list[str]:
    """As `--lora` takes them."""
    return [f"{model}_{name}={folder / name}" for name in _ADAPTERS]


def make_classifier(folder: Path, precision: str) -> list[tuple[bytes, list[inferry.Label]]]:
    pictures.save(folder)
    with inferry.Classifier(folder, precision=precision) as classifier:
        return [(each, classifier.classify(each)) for each in _PICTURES]


def make_table(folder: Path) -> list[tuple[dict[str, object], list[float]]]:
    """Rows, and the probabilities that XGBoost itself gives them."""
    model = tree_models.boosted("xgboost").fit(tree_models.CATEGORICAL, tree_models.CHURNED)
    tree_models.save(model, folder / "model.ubj")
    probabilities = model.predict_proba(tree_models.CATEGORICAL).tolist()
    return list(zip(tree_models.records(tree_models.FRAME), probabilities, strict=True))


def transcripts(precision: str) -> list[tuple[bytes, str]]:
    files = [sounds.encoded(sounds.speech(x)) for x in ("Good morning.", "The boat is late.")]
    with inferry.Transcriber(sounds.WHISPER, precision=precision) as transcriber:
        return [(each, transcriber.transcribe(each, temperature=0).text) for each in files]


def _loaded(source: Path | str, settings: Settings) -> closing[TextGeneration]:
    """`inferry.Generator` takes no adapters."""
    return closing(TextGeneration(find_checkpoint(source), settings))
