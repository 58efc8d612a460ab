"""EET's models of pictures. They take pixels that a processor has already resized and scaled."""

from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from inferry.compat._eet_model import EetModel, Source, pooled
from inferry.compat._eet_rows import TokenRows
from inferry.core.errors import ContextLengthError, InvalidRequestError, LoadError, quote
from inferry.engine.config import Config
from inferry.engine.direct import Encoder, Tokens
from inferry.engine.graph import Graph
from inferry.engine.models.clip import logit_terms
from inferry.engine.models.outputs import Output
from inferry.engine.recording import record
from inferry.engine.weights import Weights

if TYPE_CHECKING:
    from typing_extensions import Self


class ClassifierOutput(NamedTuple):
    logits: Tensor


class _PixelModel(EetModel):
    _output: ClassVar[Output | None] = None

    @classmethod
    def from_pretrained(
        cls,
        model_id_or_path: Source,
        max_batch: int,
        data_type: torch.dtype = torch.float32,
        device_id: int = 0,
        *,
        device: str | None = None,
    ) -> "Self":
        self = cls(model_id_or_path, max_batch, None, data_type, device_id, device)
        self._load()
        return self

    def _record(self, **choices: Any) -> Graph:
        config = self._checkpoint.config
        own = Config(config.get("vision_config", dict, dict(config.fields)), config.name)
        self._side = own.size("image_size", 224)
        return record(self._checkpoint, input_size=[self._side] * 2, **choices)

    def _load(self) -> None:
        self._encoder = Encoder(self._checkpoint.path, self._graph, self._settings)

    def _patches(self, pixels: object, mask: Tensor | None = None) -> list[Tokens]:
        shape = 3, self._side, self._side
        if not isinstance(pixels, Tensor) or pixels.shape[1:] != shape or not len(pixels):
            given = (
                f"the shape {list(pixels.shape)}" if isinstance(pixels, Tensor) else quote(pixels)
            )
            raise InvalidRequestError(
                f"pixel_values must be a tensor of [batch, 3, {shape[1]}, {shape[2]}], not {given}."
            )
        if mask is not None and not mask.all():
            raise InvalidRequestError("attention_mask can't hide any of a picture's patches.")
        self._check_batch("pixel_values", len(pixels))
        side, ids = self._graph.patch_side, [0] * self._graph.context
        rows = torch.nn.functional.unfold(pixels.detach().float().cpu(), side, stride=side).mT
        with_class_token = torch.nn.functional.pad(rows, (0, 0, 1, 0)).contiguous()
        return [Tokens(ids, inputs=each) for each in with_class_token.numpy()]

    def _row_of_each(self, encoder: Encoder, sequences: list[Tokens]) -> Tensor:
        size = max(1, encoder.step_tokens // max(len(each.ids) for each in sequences))
        with self._lock:
            steps = range(0, len(sequences), size)
            return torch.cat([torch.tensor(encoder.run(sequences[i : i + size])) for i in steps])


class EETViTModel(_PixelModel):
    _model_type = "vit"

    def __call__(
        self, pixel_values: Tensor, attention_mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Each token's state, and the pooler's output if the checkpoint has a pooler."""
        pictures = self._patches(pixel_values, attention_mask)
        with self._lock:
            states = self._encoder.states(pictures)
        sequence = torch.from_numpy(np.stack(states)).to(pixel_values.device, self._data_type)
        return sequence, pooled(states, self._pooler, sequence)

    def _record(self, **choices: Any) -> Graph:
        return super()._record(keeps_patches=True)

    def _load(self) -> None:
        super()._load()
        self._pooler = self._read_pooler()


class EETViTForImageClassification(_PixelModel):
    _model_type, _output = "vit", Output.CLASSES

    def __call__(
        self, pixel_values: Tensor, attention_mask: Tensor | None = None
    ) -> ClassifierOutput:
        logits = self._row_of_each(self._encoder, self._patches(pixel_values, attention_mask))
        return ClassifierOutput(logits.to(pixel_values.device, self._data_type))


class EETCLIPModel(_PixelModel):
    _model_type = "clip"

    @classmethod
    def from_pretrained(  # type: ignore[override]  # EET gave this one a signature of its own
        cls,
        model_id_or_path: Source,
        max_batch: int,
        data_type: torch.dtype = torch.float32,
        num_channels: int = 3,
        device_id: int = 0,
        *,
        device: str | None = None,
    ) -> "Self":
        if num_channels != 3:
            raise LoadError(f"num_channels must be 3, not {quote(num_channels)}.")
        return super().from_pretrained(
            model_id_or_path, max_batch, data_type, device_id, device=device
        )

    def __call__(
        self,
        input_ids: Tensor,
        pixel_values: Tensor,
        position_ids: None = None,
        token_type_ids: None = None,
        attention_mask: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The logits of each picture, and of each text. A text ends at its highest id."""
        if position_ids is not None or token_type_ids is not None:
            raise InvalidRequestError("CLIP takes neither position_ids nor token_type_ids here.")
        rows = TokenRows(input_ids, "input_ids", self._text_graph.table_size("token"))
        self._check_batch("input_ids", rows.batch)
        if rows.width > (context := self._text_graph.context):
            raise ContextLengthError(
                f"input_ids has {rows.width} tokens, and CLIP takes {context}."
            )
        rows.mask(attention_mask, "attention_mask")
        texts = [Tokens(ids[: ids.index(max(ids)) + 1]) for ids in rows.tokens()]
        of_texts, of_pictures = (
            torch.nn.functional.normalize(self._row_of_each(*each))
            for each in ((self._text, texts), (self._encoder, self._patches(pixel_values)))
        )
        logits = (self._scale * of_pictures @ of_texts.T).to(rows.device, self._data_type)
        return logits, logits.T

    def _load(self) -> None:
        super()._load()
        self._text_graph = self._record(tower="text")
        self._text = Encoder(self._checkpoint.path, self._text_graph, self._settings)
        self._scale, _ = logit_terms(self._checkpoint.config, Weights(self._checkpoint))
