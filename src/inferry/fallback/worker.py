"""The worker's end: one model of transformers, which runs a sequence at a time."""

import copy
import inspect
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from inferry.engine.executors.base import Feed, Floats
from inferry.engine.executors.pytorch import DTYPES, open_device
from inferry.engine.executors.torch_layout import StepLayout
from inferry.engine.executors.torch_pass import Pass
from inferry.engine.executors.torch_run import Caches, Run
from inferry.engine.graph import Graph
from inferry.engine.image_processing import Pixels
from inferry.engine.models.outputs import Output
from inferry.engine.operations import Operation
from inferry.fallback.messages import Continuation, LoadRequest, ModelSizes, WholeModel
from inferry.fallback.pretrained import Pretrained

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")
_MOST_CACHES = 256

_Prefix = tuple[tuple[int, ...], tuple[int, ...]]  # a source, and tokens


class TransformersWorker:
    def open(self, request: LoadRequest) -> ModelSizes:
        self._request, self._pretrained = request, Pretrained(request)
        self._sizes = self._pretrained.sizes()
        return self._sizes

    def count_weights(self) -> int:
        return self._pretrained.count_weights()

    def load(
        self, operations: Sequence[Operation], precision: str, threads: int, device: str
    ) -> tuple[int, int]:
        """Returns the bytes of the weights, and those that are free on a GPU."""
        torch.set_num_threads(threads)
        torch.set_grad_enabled(False)
        self._device = open_device(device, precision)
        self._model = self._pretrained.load(DTYPES[precision]).to(self._device)
        self._processor: Any = self._request.reads_images and self._pretrained.image_processor()
        self._arguments = inspect.signature(self._model.forward).parameters
        self._caches: dict[_Prefix, dict[str, Any]] = {}  # arguments to go on with, stalest first
        graph = Graph(self._sizes.context)
        graph.operations += operations
        self._pass = _PassAround(self._encode_each, graph, self._device)
        free = torch.cuda.mem_get_info(self._device)[0] if self._device.type == "cuda" else 0
        return sum(each.nbytes for each in self._model.parameters()), free

    def encode(self, feeds: Sequence[Feed]) -> Floats:
        self._feeds = feeds
        output = self._pass.run(StepLayout.of(feeds).to(self._device), Caches(*torch.empty(3, 0)))
        return output.cpu().numpy()

    def classify(self, pictures: Sequence[Pixels]) -> Floats:
        rows = []
        for picture in pictures:
            inputs = self._processor(
                picture, input_data_format="channels_last", return_tensors="pt"
            )
            rows.append(self._call(**inputs.to(self._device, self._model.dtype))["logits"])
        return torch.cat(rows).float().cpu().numpy()

    def decode(self, continuations: Sequence[Continuation], most_tokens: int) -> Floats:
        rows = [torch.empty(0, self._sizes.width)]
        users = Counter((each.source, each.tokens[:-1]) for each in continuations)
        caches = {prefix: self._caches.pop(prefix, {}) for prefix in users}
        for each in continuations:
            users[prefix := (each.source, each.tokens[:-1])] -= 1
            cache = copy.deepcopy(caches[prefix]) if users[prefix] else caches[prefix]
            rows.append(self._continue(each, cache if each.wanted == 1 else {}).float().cpu())
        held = sum(len(source) + len(tokens) for source, tokens in self._caches)
        while held > most_tokens or len(self._caches) > max(_MOST_CACHES, 2 * len(continuations)):
            del self._caches[stalest := next(iter(self._caches))]
            held -= sum(map(len, stalest))
        return torch.cat(rows).numpy()

    def _continue(self, each: Continuation, cache: dict[str, Any]) -> Tensor:
        """With no cache, it starts from the first token."""
        ids = self._tensor(each.tokens[-1:] if cache else each.tokens)
        inputs = {"input_ids": ids}
        if each.source:
            inputs = {"input_ids": self._tensor(each.source), "decoder_input_ids": ids}
        output = self._call(**inputs, **cache, use_cache=True, logits_to_keep=each.wanted)
        if kept := {name: output[name] for name in _CACHE_NAMES if name in output}:
            if each.source:
                kept["encoder_outputs"] = (output["encoder_last_hidden_state"],)
            self._caches[each.source, each.tokens] = kept
        logits: Tensor = output["logits"][0, -each.wanted :, : self._sizes.width]
        return logits

    def _encode_each(self, _: Run) -> Tensor:
        return torch.cat([self._encode(feed).float() for feed in self._feeds])

    def _encode(self, feed: Feed) -> Tensor:
        ids = self._tensor(feed.tokens)
        types = {"token_type_ids": self._tensor(feed.types)} if feed.types else {}
        output = self._call(input_ids=ids, attention_mask=torch.ones_like(ids), **types)
        rows: Tensor = output[
            "last_hidden_state" if self._request.output is Output.STATES else "logits"
        ]
        if self._request.tokens:
            return rows[:, -1, list(self._request.tokens)]
        return rows if self._request.output is Output.CLASSES else rows[0]

    def _call(self, **arguments: Any) -> Any:
        if "logits_to_keep" not in self._arguments:
            arguments.pop("logits_to_keep", None)
        return self._model(**arguments, return_dict=True)

    def _tensor(self, ids: Sequence[int]) -> Tensor:
        return torch.tensor([ids], device=self._device)


class _PassAround(Pass):
    """Runs what a task has added after the model, such as pooling."""

    def __init__(self, whole: Callable[[Run], Tensor], graph: Graph, device: torch.device) -> None:
        self._whole = whole
        super().__init__(graph, device, torch.float32)

    def _compile(self, op: Operation) -> Callable[[Run], Tensor]:
        return self._whole if isinstance(op, WholeModel) else super()._compile(op)


model = TransformersWorker()
