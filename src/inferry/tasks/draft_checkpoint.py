"""Opening the smaller model that `speculate` names, and checking that it suits the larger."""

from inferry.core.errors import InferryError, LoadError, quote
from inferry.engine.hub import find_checkpoint
from inferry.engine.loading import Recorded
from inferry.engine.models.outputs import Output
from inferry.engine.recording import record
from inferry.tasks.tokenizer import Tokenizer
from inferry.tasks.tokenizer_files import read_tokenizer


def record_draft(name: str, model: Recorded, tokenizer: Tokenizer) -> Recorded:
    """No weights are read yet."""
    try:
        checkpoint = find_checkpoint(name, Output.TOKENS)
        graph, own = record(checkpoint), read_tokenizer(checkpoint)
    except InferryError as error:
        raise LoadError(
            f"speculate is {quote(name)}, but must be lookup, off or a model that loads. {error}"
        ) from error
    if bool(graph.encoder) != bool(model.graph.encoder):
        raise LoadError(f"{name} can't draft for this model: only one of the two has an encoder.")
    if graph.is_recurrent:
        raise LoadError(
            f"{name} can't draft, since its recurrent layers can't take a wrong guess back. Set "
            "speculate to lookup."
        )
    if difference := _difference(tokenizer, own):
        raise LoadError(
            f"{name} can't draft for this model, since their tokenizers differ: {difference}. "
            "Take a smaller model of the same family, or set speculate to lookup."
        )
    return Recorded(checkpoint.path, graph)


def _difference(larger: Tokenizer, draft: Tokenizer) -> str | None:
    """Added tokens may differ, as they do between a base model and one that was tuned for chat."""
    ours, theirs = larger.token_names(), draft.token_names()
    if bool(ours) != bool(theirs):
        return "only one of the two has one"
    for token in sorted(ours.keys() & theirs.keys()):
        if ours[token] != theirs[token]:
            return f"token {token} is {quote(ours[token])} here, and {quote(theirs[token])} there"
    return None
