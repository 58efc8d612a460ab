"""What sentence-transformers adds to a checkpoint: pooling, dense layers and normalisation."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from inferry.core.errors import InvalidRequestError, LoadError, quote
from inferry.engine.checkpoint import Checkpoint, FolderCheckpoint
from inferry.engine.config import Config, read_json
from inferry.engine.gguf.checkpoint import GgufCheckpoint
from inferry.engine.graph import Graph
from inferry.engine.models.outputs import WAYS_ROUND
from inferry.engine.operations import Activation, Pooling
from inferry.engine.weights import Affine, Weights

# By the name in `pooling_mode`, and the end of the older flag's. Flags apply in this order.
_POOLINGS: dict[tuple[str, str], Pooling] = {
    ("cls", "cls_token"): "first",
    ("max", "max_tokens"): "max",
    ("mean", "mean_tokens"): "mean",
    ("mean_sqrt_len_tokens", "mean_sqrt_len_tokens"): "sum_over_root",
    ("weightedmean", "weightedmean_tokens"): "weighted_mean",
    ("lasttoken", "lasttoken"): "last",
}
_ACTIVATIONS: dict[str, Activation] = {
    "torch.nn.modules.activation.Tanh": "tanh",
    "torch.nn.modules.activation.ReLU": "relu",
    "torch.nn.modules.activation.GELU": "gelu",
    "torch.nn.modules.linear.Identity": "none",
}


@dataclass(frozen=True)
class SentenceConfig:
    """What is left to do around the graph."""

    normalizes: bool
    truncates: bool
    max_tokens: int | None
    prefix: str
    prompts: Mapping[str, str]  # other prefixes, by name
    lowers_case: bool
    dimensions: int  # how many of a vector's values are kept, unless a caller says otherwise
    pooling: Pooling

    def editor(self, prompt_name: str | None) -> Callable[[str], str]:
        """What is done to each text."""
        if prompt_name is not None and prompt_name not in self.prompts:
            known = ", ".join(self.prompts) or "none that Inferry can use"
            raise InvalidRequestError(
                f"prompt_name is {quote(prompt_name)}, and the model has {known}.",
                param="prompt_name",
            )
        prefix = self.prefix if prompt_name is None else self.prompts[prompt_name]
        return lambda text: (prefix + text).lower() if self.lowers_case else prefix + text


def add_modules(checkpoint: Checkpoint, graph: Graph) -> SentenceConfig:
    """Ends the graph with a row for each sequence. With no modules, that is the plain mean."""
    if isinstance(checkpoint, GgufCheckpoint):
        return _add_gguf_modules(checkpoint, graph)
    folder, modules = checkpoint.file("modules.json").parent, checkpoint.modules()
    kinds = [kind for kind, _ in modules]
    normalizes = kinds[-1:] == ["Normalize"]
    dense = modules[2 : len(modules) - normalizes]
    if modules and (kinds[:2] != ["Transformer", "Pooling"] or {*dict(dense)} - {"Dense"}):
        raise LoadError(
            f"{folder}/modules.json lists {quote(', '.join(kinds))}. Inferry implements a "
            f"Transformer, a Pooling, any Dense layers and a Normalize, in that order. {WAYS_ROUND}"
        )
    pooling = Config.read(modules[1][1] / "config.json") if modules else Config({})
    graph.pool(*(poolings := _poolings(pooling)))
    for _, path in dense:
        _add_dense(path, graph)

    file = folder / "config_sentence_transformers.json"
    settings = Config(read_json(file, optional=True), str(file))
    settings.expect(model_type="SentenceTransformer")
    dimensions = min(settings.size("truncate_dim", graph.output.width), graph.output.width)
    if prefix := default_prompt(settings):
        pooling.expect(include_prompt=True)
    file = folder / "sentence_bert_config.json"
    reading = Config(read_json(file, optional=True), str(file))
    max_tokens = reading.size("max_seq_length") if reading.fields.get("max_seq_length") else None
    lowers_case = reading.get("do_lower_case", bool, False)
    # Leaving a prompt's tokens out of the pooling isn't implemented.
    named = settings.get("prompts", dict, {}) if pooling.get("include_prompt", bool, True) else {}
    prompts = {name: text for name, text in named.items() if isinstance(text, str)}
    return SentenceConfig(
        normalizes, file.exists(), max_tokens, prefix, prompts, lowers_case, dimensions, poolings[0]
    )


def _add_gguf_modules(checkpoint: GgufCheckpoint, graph: Graph) -> SentenceConfig:
    """A file doesn't say whether to normalise. llama.cpp's server does."""
    graph.pool(pooling := checkpoint.pooling or "mean")
    for weight in checkpoint.dense_weights():
        graph.linear(graph.output, Affine(weight))
    return SentenceConfig(
        normalizes=True,
        truncates=False,
        max_tokens=None,
        prefix="",
        prompts={},
        lowers_case=False,
        dimensions=graph.output.width,
        pooling=pooling,
    )


def _poolings(config: Config) -> list[Pooling]:
    names = config.fields.get("pooling_mode")
    if names is None:
        flagged = _POOLINGS.items()
        chosen = [
            own for (_, flag), own in flagged if config.get(f"pooling_mode_{flag}", bool, False)
        ]
        return chosen or ["mean"]
    known = {name: own for (name, _), own in _POOLINGS.items()}
    names = names if names and isinstance(names, list) else [names]
    if not all(isinstance(name, str) and name in known for name in names):
        config.refuse("pooling_mode", f"It implements {', '.join(known)}.")
    return [known[name] for name in names]


def _add_dense(folder: Path, graph: Graph) -> None:
    config, weights = Config.read(folder / "config.json"), Weights(FolderCheckpoint(folder))
    config.expect(use_residual=False, module_input_name="sentence_embedding")
    activation = config.choice("activation_function", _ACTIVATIONS, next(iter(_ACTIVATIONS)))
    shape = config.size("out_features"), graph.output.width
    layer = weights.affine("linear", *shape, bias=config.get("bias", bool, True))
    graph.linear(graph.output, layer, activation=activation)
    weights.check_all_used()


def default_prompt(settings: Config) -> str:
    name = settings.get("default_prompt_name", str, "")
    return name and Config(settings.get("prompts", dict, {}), settings.name).get(name, str)
