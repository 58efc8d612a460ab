"""Recording a language model with the adapters that are to share its batches."""

import logging
from collections import Counter
from collections.abc import Mapping

from inferry.core import limits
from inferry.core.errors import LoadError, UnimplementedError, quote
from inferry.engine import operations as ops
from inferry.engine.adapters import Adapter
from inferry.engine.checkpoint import Checkpoint, FolderCheckpoint
from inferry.engine.graph import Graph
from inferry.engine.hub import find_adapter
from inferry.engine.models.outputs import Output
from inferry.engine.recording import record
from inferry.engine.stored import Stored
from inferry.engine.weights import Update, Weights
from inferry.tasks.chat.template import ChatTemplate

log = logging.getLogger("inferry")

_ALONE = "Serve its folder as a model of its own, which merges it into the base."


def record_adapted(checkpoint: Checkpoint, folders: Mapping[str, str]) -> Graph:
    """The adapters are numbered from 1, in their order."""
    if len(folders) > limits.ADAPTERS:
        raise LoadError(f"A model takes {limits.ADAPTERS} adapters, not {len(folders)}.")
    weights, adapters = Weights(checkpoint), list(map(find_adapter, folders.values()))
    for number, adapter in enumerate(adapters, 1):
        for name, layer in adapter.layers.items():
            if layer.magnitudes or layer.is_embedding:
                raise _refusal(adapter, "uses DoRA" if layer.magnitudes else f"changes {name}")
            update = Update(number, layer.down, layer.up)
            weights.updates[name] = *weights.updates.get(name, ()), update
        if _template_of(FolderCheckpoint(adapter.folder)) not in (None, _template_of(checkpoint)):
            log.warning(
                "The adapter %s has its own chat template, and gets the base's.", adapter.folder
            )
        if adapter.replaced:
            raise _refusal(adapter, f"replaces {quote(min(adapter.replaced))}")
    try:
        graph = record(checkpoint, Output.TOKENS, weights=weights)
    except UnimplementedError as lack:
        raise LoadError(f"{lack} Adapters need a model that the engine implements.") from None

    shapes = _adapted_shapes(graph)
    for adapter in adapters:
        for name, layer in adapter.layers.items():
            if weights.has(name) and layer.down not in shapes:
                raise _refusal(adapter, f"changes {name}")
            adapter.check_fit(name, shapes.get(layer.down))
    return graph


def _adapted_shapes(graph: Graph) -> dict[Stored, tuple[int, int]]:
    """Those of the layers that have an update, by its `down`. One that was split counts whole."""
    outputs, inputs = Counter[Stored](), {}
    for op in (*graph.operations, *(graph.encoder.operations if graph.encoder else ())):
        for layer in filter(None, (op.gate, *op.parts)) if isinstance(op, ops.Linear) else ():
            for update in layer.updates:
                outputs[update.down] += layer.weight.shape[0]
                inputs[update.down] = layer.weight.shape[1]
    return {down: (outputs[down], inputs[down]) for down in inputs}


def _template_of(checkpoint: Checkpoint) -> str | None:
    return template.source if (template := ChatTemplate.load(checkpoint, {})) else None


def _refusal(adapter: Adapter, fault: str) -> LoadError:
    return LoadError(f"The adapter {adapter.folder} {fault}, so it can't share a base. {_ALONE}")
