"""Qwen3.5, with experts or without."""

from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from inferry.engine.gguf.families.base import Fields, FileTensor
from inferry.engine.gguf.families.llama import DENSE, EXPERTS, Decoder
from inferry.engine.gguf.tensors import as_matrix, less_one, swapped, take_columns, with_axis
from inferry.engine.stored import Stored


class _DeltaSizes(NamedTuple):
    key_heads: int
    key_width: int
    heads: int  # of values
    width: int

    @property
    def keys(self) -> int:
        return self.key_heads * self.key_width

    @property
    def values(self) -> int:
        return self.heads * self.width


class Qwen35(Decoder):
    model_type = "qwen3_5_text"
    names = DENSE | {
        "attn_qkv": "linear_attn.in_proj_qkv",
        "attn_gate": "linear_attn.in_proj_z",
        "ssm_alpha": "linear_attn.in_proj_a",
        "ssm_beta": "linear_attn.in_proj_b",
        "ssm_conv1d": "linear_attn.conv1d",
        "ssm_a": "linear_attn.A_log",
        "ssm_dt.bias": "linear_attn.dt_bias",
        "ssm_norm": "linear_attn.norm",
        "ssm_out": "linear_attn.out_proj",
    }
    rotates_partly = True

    def fields(self) -> Fields:
        return super().fields() | {
            "layer_types": ["linear_attention" if x else "full_attention" for x in self._recurs],
            "linear_num_key_heads": self._delta.key_heads,
            "linear_key_head_dim": self._delta.key_width,
            "linear_num_value_heads": self._delta.heads,
            "linear_value_head_dim": self._delta.width,
            "linear_conv_kernel_dim": self.settings.size("ssm.conv_kernel"),
        }

    def parts(self, entry: FileTensor) -> Mapping[str, int]:
        delta, layer = self._delta, entry.layer or 0
        if entry.module == "attn_qkv_gate":
            return {"attn_qkv": 2 * delta.keys + delta.values, "attn_gate": delta.values}
        if entry.module == "ssm_beta_alpha":
            return {"ssm_beta": delta.heads, "ssm_alpha": delta.heads}
        if entry.module == "attn_qkv" and not self._recurs[layer]:
            widths = self.projection_widths(layer)
            return widths | {"attn_q": 2 * widths["attn_q"]}  # each head has a gate
        return super().parts(entry)

    def restore(self, entry: FileTensor) -> Stored:
        module, width, keys = entry.module, self._delta.width, self._delta.keys
        if module in ("ssm_alpha", "ssm_beta", "ssm_dt"):
            return self._grouped(entry, 1)
        if module == "ssm_a":
            return self._grouped(entry, 1).derived(_log_of_negated)
        if module == "attn_gate":
            return self._grouped(entry, width)
        if module == "attn_qkv":
            return self._grouped(entry, width, after=2 * keys)
        if module == "ssm_conv1d":
            return with_axis(self._grouped(entry, width, after=2 * keys), 1)
        if module == "ssm_out":
            return self._grouped(entry, width, axis=1)
        if module == "ffn_gate_inp_shexp":
            return as_matrix(entry.tensor)
        is_offset = module.endswith("norm") and module != "ssm_norm"
        return less_one(entry.tensor) if is_offset else entry.tensor

    def _grouped(self, entry: FileTensor, width: int, *, after: int = 0, axis: int = 0) -> Stored:
        """Puts together the value heads that share a key head. In a file, key heads take turns."""
        key_heads, heads = self._delta.key_heads, self._delta.heads
        self.check_size(entry, after + heads * width, axis)
        if heads == key_heads:
            return entry.tensor
        order = np.r_[:after, after + swapped(heads // key_heads, key_heads, width)]
        return take_columns(entry.tensor, order) if axis else entry.tensor.take(order)

    @cached_property
    def _recurs(self) -> list[int]:
        if (key := "attention.recurrent_layers") in self.settings.fields:
            return self.by_layer(key)
        period = self.settings.size("full_attention_interval", 4)
        return [(i + 1) % period for i in range(self.layers)]

    @cached_property
    def _delta(self) -> _DeltaSizes:
        settings, heads = self.settings, self.settings.size("ssm.time_step_rank")
        return _DeltaSizes(
            key_heads=heads // settings.share(heads, "ssm.group_count"),
            key_width=settings.size("ssm.state_size"),
            heads=heads,
            width=settings.share(settings.size("ssm.inner_size"), "ssm.time_step_rank"),
        )


class Qwen35Moe(Qwen35):
    model_type = "qwen3_5_moe_text"
    names = (
        Qwen35.names
        | EXPERTS
        | {
            "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
            "ffn_gate_shexp": "mlp.shared_expert.gate_proj",
            "ffn_up_shexp": "mlp.shared_expert.up_proj",
            "ffn_down_shexp": "mlp.shared_expert.down_proj",
        }
    )

    def fields(self) -> Fields:
        shared = self.size("expert_shared_feed_forward_length", self.inner())
        return super().fields() | {"shared_expert_intermediate_size": shared}


def _log_of_negated(x: NDArray[np.float32]) -> NDArray[np.float32]:
    with np.errstate(divide="ignore", invalid="ignore"):  # a head that never decays has 0
        return np.log(-x)
