"""EET's models: torch tensors in, hidden states out, and the cache kept inside.

from inferry.compat.eet import EETBartModel  # was: from eet import EETBartModel
"""

import warnings
from numbers import Integral
from typing import TYPE_CHECKING

from inferry.core.errors import missing_extra

try:
    import torch
    from torch import Tensor
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        str(missing_extra("EET's interface", "torch")), name="torch"
    ) from error

from inferry.compat._eet_model import EetModel, Source, pooled
from inferry.compat._eet_rows import TokenRows
from inferry.compat._eet_vision import EETCLIPModel, EETViTForImageClassification, EETViTModel
from inferry.core.checks import check_number
from inferry.core.errors import ContextLengthError, InvalidRequestError
from inferry.engine.direct import Encoder, Stepper, Tokens
from inferry.engine.models.outputs import Output

if TYPE_CHECKING:
    from typing_extensions import Self

__all__ = [
    "EETBartModel",
    "EETBertModel",
    "EETCLIPModel",
    "EETGPT2Model",
    "EETT5Model",
    "EETViTForImageClassification",
    "EETViTModel",
]


class EETBertModel(EetModel):
    _model_type, _output = "bert", Output.STATES

    @classmethod
    def from_pretrained(
        cls,
        model_id_or_path: Source,
        max_batch: int,
        data_type: torch.dtype = torch.float32,
        device_id: int = 0,
        *,
        full_seq_len: int | None = None,
        device: str | None = None,
    ) -> "Self":
        self = cls(model_id_or_path, max_batch, full_seq_len, data_type, device_id, device)
        self._load()
        return self

    def __call__(
        self,
        input_ids: Tensor,
        position_ids: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """Each token's state, and the pooler's output if the checkpoint has a pooler."""
        rows = self._rows(input_ids, "input_ids", self._full_seq_len)
        rows.mask(attention_mask, "attention_mask")
        rows.check_positions(position_ids, [0] * rows.batch)
        types = rows.types(token_type_ids, self._graph.table_size("type"))
        with self._lock:
            states = self._encoder.states(list(map(Tokens, rows.tokens(), types)))
        sequence = self._tensor(rows, states)
        return sequence, pooled(states, self._pooler, sequence)

    def _load(self) -> None:
        self._graph.context = self._full_seq_len
        self._encoder = Encoder(self._checkpoint.path, self._graph, self._settings)
        self._pooler = self._read_pooler()


class _Decoder(EetModel):
    """One instance decodes one batch at a time."""

    @classmethod
    def from_pretrained(
        cls,
        model_id_or_path: Source,
        max_batch: int,
        full_seq_len: int | None = None,
        data_type: torch.dtype = torch.float32,
        device_id: int = 0,
        *,
        device: str | None = None,
    ) -> "Self":
        """`full_seq_len` bounds the prompt and all the steps together, and a source by itself."""
        self = cls(model_id_or_path, max_batch, full_seq_len, data_type, device_id, device)
        self._load(self._full_seq_len, "full_seq_len")
        return self

    def _load(self, source_limit: int, its_name: str) -> None:
        self._source_limit = source_limit, its_name
        self._graph.remove_head()
        for graph in filter(None, (self._graph, self._graph.encoder)):
            graph.context = max(self._full_seq_len, source_limit)
        self._stepper = Stepper(self._checkpoint.path, self._graph, self._settings)
        self._num_columns = 0  # fed since the first pass began, padding included

    def _start(self, rows: TokenRows, sources: TokenRows | None, past_length: int) -> Tensor:
        if past_length:
            raise InvalidRequestError(
                f"self_past_key_values_length is {past_length}, but a first pass has no past."
            )
        if sources and sources.batch != rows.batch:
            raise InvalidRequestError(
                f"input_ids has a batch of {sources.batch}, and {rows.name} of {rows.batch}."
            )
        self._num_columns = rows.width
        states = self._stepper.start(rows.tokens(), sources.tokens() if sources else None)
        return self._tensor(rows, states)

    def _extend(
        self,
        rows: TokenRows,
        order: Tensor | None,
        past_length: int,
        positions: Tensor | None = None,
    ) -> Tensor:
        held, columns = self._stepper.rows, self._num_columns
        if not held:
            raise InvalidRequestError(
                "There is no batch to go on with. Start with first_pass=True."
            )
        if rows.batch != len(held):
            raise InvalidRequestError(
                f"{rows.name} has a batch of {rows.batch}, and the first pass had {len(held)}."
            )
        if past_length and past_length != columns:
            raise InvalidRequestError(
                f"self_past_key_values_length is {past_length}, but {columns} tokens have been fed."
            )
        if columns + rows.width > self._full_seq_len:
            raise ContextLengthError(
                f"This step would make {columns + rows.width} tokens, and the model was loaded "
                f"with full_seq_len = {self._full_seq_len}, for the prompt and the steps together."
            )
        parents = rows.order(order)
        rows.check_positions(positions, [len(held[parent].tokens) for parent in parents])
        if order is not None:
            self._stepper.reorder(parents)
        self._num_columns += rows.width
        return self._tensor(rows, self._stepper.extend(rows.tokens()))


class EETGPT2Model(_Decoder):
    _model_type = "gpt2"

    def __call__(
        self,
        input_ids: Tensor,
        encoder_out: None = None,
        first_pass: bool = True,
        position_ids: Tensor | None = None,
        token_type_ids: None = None,
        attention_mask: Tensor | None = None,
        reorder_state: Tensor | None = None,
        self_past_key_values_length: int = 0,
    ) -> Tensor:
        """The state of each token fed. The mask is read in the first pass only."""
        if encoder_out is not None or token_type_ids is not None:
            raise InvalidRequestError("GPT-2 takes neither encoder_out nor token_type_ids here.")
        rows = self._rows(input_ids, "input_ids", self._full_seq_len)
        with self._lock:
            if not first_pass:
                return self._extend(rows, reorder_state, self_past_key_values_length, position_ids)
            rows.mask(attention_mask, "attention_mask", may_pad_left=True)
            rows.check_positions(position_ids, [0] * rows.batch)
            return self._start(rows, None, self_past_key_values_length)


class _EncoderDecoder(_Decoder):
    def __call__(
        self,
        input_ids: Tensor | None = None,
        encoder_seq_length: Tensor | None = None,
        attention_mask: Tensor | None = None,
        decoder_input_ids: Tensor | None = None,
        *,
        decoder_attention_mask: Tensor | None = None,
        first_pass: bool = True,
        reorder_state: Tensor | None = None,
        self_past_key_values_length: int = 0,
    ) -> Tensor:
        """The decoder's state of each token fed. Only a first pass reads source and masks."""
        if decoder_input_ids is None:
            decoder_input_ids = self._shifted(input_ids, first_pass)
        rows = self._rows(decoder_input_ids, "decoder_input_ids", self._full_seq_len)
        with self._lock:
            if not first_pass:
                return self._extend(rows, reorder_state, self_past_key_values_length)
            rows.mask(decoder_attention_mask, "decoder_attention_mask", may_pad_left=True)
            sources = self._rows(input_ids, "input_ids", *self._source_limit)
            sources.mask(attention_mask, "attention_mask")
            sources.cut_to(encoder_seq_length, must_agree=attention_mask is not None)
            return self._start(rows, sources, self_past_key_values_length)

    def _shifted(self, input_ids: object, first_pass: bool) -> Tensor:
        """As in transformers, the decoder then reads the source, one token behind."""
        rows = self._rows(input_ids, "input_ids", self._full_seq_len)
        if not first_pass:
            warnings.warn(
                "Without decoder_input_ids, every step begins with the start token again.",
                stacklevel=3,
            )
        start = self._graph.start_token
        return torch.tensor([[start, *ids[:-1]] for ids in rows.tokens()], device=rows.device)


class EETBartModel(_EncoderDecoder):
    _model_type = "bart"


class EETT5Model(_EncoderDecoder):
    _model_type = "t5"

    @classmethod
    def from_pretrained(  # type: ignore[override]  # EET gave this one a signature of its own
        cls,
        model_id_or_path: Source,
        max_batch: int,
        max_prompt_seq_len: int | None = None,
        max_full_seq_len: int = 512,
        data_type: torch.dtype = torch.float32,
        device_id: int = 0,
        *,
        full_seq_len: int | None = None,
        device: str | None = None,
    ) -> "Self":
        """The two limits are the source's and the decoder's. `full_seq_len` sets both."""
        length = max_full_seq_len if full_seq_len is None else full_seq_len
        self = cls(model_id_or_path, max_batch, length, data_type, device_id, device)
        if max_prompt_seq_len is None and full_seq_len is not None:
            self._load(self._full_seq_len, "full_seq_len")
        else:
            name = "max_prompt_seq_len"
            limit = 512 if max_prompt_seq_len is None else max_prompt_seq_len
            self._load(check_number(name, limit, Integral, 1, 2**16), name)
        return self
