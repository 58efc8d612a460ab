"""GPTQ, AWQ, compressed-tensors and FP8, packed here a word at a time as their tools describe."""

import numpy as np
import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file

import inferry
from inferry.engine import _native

IDS = tiny.token_ids(40)
SIZES = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 4}


def words(codes, bits, order=None):
    """Packs the last axis into int32, the first code in the lowest bits."""
    fields = codes.long().reshape(*codes.shape[:-1], -1, 32 // bits)
    fields = fields[..., order] if order else fields
    return (fields << bits * torch.arange(32 // bits)).sum(-1).int().contiguous()


def rounded(weight, bits, size, symmetric=False, shuffled=False):
    """Rounds the weight in place. Gives unsigned codes, scales, zeros and each input's group."""
    outputs, inputs = weight.shape
    size = inputs if size == -1 else size
    groups = (torch.randperm(inputs) if shuffled else torch.arange(inputs)) // size
    grouped = weight[:, groups.argsort()].reshape(outputs, -1, size)
    scales = (grouped.abs().amax(-1) / 2 ** (bits - 1)).half()
    zeros = 2 ** (bits - 1) + (0 if symmetric else 1) * torch.randint(-1, 2, scales.shape)
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clip(0, 2**bits - 1)
    weight[:] = (codes - zeros[:, groups]) * scales[:, groups].float()
    return codes, scales, zeros, groups.int()


def gptq(bits=4, size=32, form="gptq", **ways):
    def pack(weight):
        codes, scales, zeros, groups = rounded(weight, bits, size, **ways)
        return {
            "qweight": words(codes, bits).T,
            "qzeros": words(zeros.T - int(form == "gptq"), bits),
            "scales": scales.T,
            "g_idx": groups,
            "bias": torch.zeros(len(weight), dtype=torch.half),
        }

    return pack, {
        "quant_method": "gptq",
        "bits": bits,
        "group_size": size,
        "checkpoint_format": form,
    }


def awq():
    def pack(weight):
        codes, scales, zeros, _ = rounded(weight, 4, 64)
        order = [0, 2, 4, 6, 1, 3, 5, 7]
        packed = {"qweight": words(codes.T, 4, order), "qzeros": words(zeros.T, 4, order)}
        return packed | {"scales": scales.T}

    return pack, {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "gemm"}


def compressed(bits=4, size=32, **ways):
    def pack(weight):
        codes, scales, zeros, groups = rounded(weight, bits, size, **ways)
        parts = {"weight_packed": words(codes, bits), "weight_scale": scales}
        if not ways.get("symmetric"):
            parts["weight_zero_point"] = words(zeros.T, bits).T
        if ways.get("shuffled"):
            parts["weight_g_idx"] = groups
        return parts | {"weight_shape": torch.tensor(weight.shape)}

    return pack, {"quant_method": "compressed-tensors", "format": "pack-quantized"}


def compressed_bytes():
    def pack(weight):
        codes, scales, _, _ = rounded(weight, 8, -1, symmetric=True)
        return {
            "weight": (codes - 128).char(),
            "weight_scale": scales,
            "input_scale": torch.ones(1),
        }

    return pack, {"quant_method": "compressed-tensors", "format": "int-quantized"}


def fp8(name, block, **settings):
    def pack(weight):
        sizes = [size or whole for size, whole in zip(block, weight.shape, strict=True)]
        rows, columns = (
            torch.arange(n) // size for n, size in zip(weight.shape, sizes, strict=True)
        )
        scales = torch.empty(rows[-1] + 1, columns[-1] + 1).uniform_(0.002, 0.02)
        codes = (weight / scales[rows][:, columns]).to(torch.float8_e4m3fn)
        weight[:] = codes.float() * scales[rows][:, columns]
        return {"weight": codes, name: scales if any(block) else scales[0, 0]}

    return pack, {"quant_method": "fp8", **settings}


FORMS = {
    "gptq": gptq(symmetric=True),
    "gptq, act-order": gptq(shuffled=True),
    "gptq v2, groups of 16": gptq(size=16, form="gptq_v2"),
    "gptq, 2 bits": gptq(bits=2),
    "gptq, 8 bits by row": gptq(bits=8, size=-1),
    "awq": awq(),
    "compressed": compressed(symmetric=True),
    "compressed, zeros and act-order": compressed(shuffled=True),
    "compressed, 8 bits": compressed(bits=8, size=64),
    "compressed, bytes": compressed_bytes(),
    "fp8 by tensor": fp8("weight_scale", (0, 0)),
    "fp8 by row": fp8(
        "weight_scale", (1, 0), quant_method="compressed-tensors", format="float-quantized"
    ),
    "fp8 by block": fp8("weight_scale_inv", (128, 128), weight_block_size=[128, 128]),
}


@torch.no_grad()
def save(form, folder, kind="llama"):
    model = tiny.model(kind, **({"n_embd": 128, "n_head": 4} if kind == "gpt2" else SIZES))
    pack, described = FORMS[form]
    tensors = {}
    for name, parameter in model.named_parameters():
        if parameter.ndim == 2 and (".layers." in name or ".h." in name):
            parameter *= 0.6
            parts = pack(parameter.T if kind == "gpt2" else parameter)
            tensors |= {name.replace("weight", part): x.contiguous() for part, x in parts.items()}
        else:
            tensors[name] = parameter
    model.config.save_pretrained(folder)
    tiny.edit_json(folder / "config.json", quantization_config=described)
    save_file(tensors, folder / "model.safetensors")
    return model


@pytest.mark.parametrize(("form", "kind"), [*((x, "llama") for x in FORMS), ("gptq", "gpt2")])
def test_each_form_gives_its_own_weights_logits(form, kind, tmp_path, monkeypatch):
    expected = tiny.logits(save(form, tmp_path, kind), IDS)
    exact = inferry.Generator(tmp_path, precision="fp32").logits(IDS)
    np.testing.assert_allclose(exact, expected, atol=3e-4)
    for isa in _native.instruction_sets():
        monkeypatch.setenv("INFERRY_ISA", isa)
        assert tiny.mean_kl(expected, inferry.Generator(tmp_path).logits(IDS)) < 4e-3


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        ("scales", lambda x: x[:, :-1], "its scales is F16 of the shape"),
        ("qzeros", lambda x: x[:, :12], "it has 3 bits"),
        ("g_idx", lambda x: x + 1, "groups, scales and zeros don't match"),
        ("g_idx", lambda x: x.roll(1).clip(max=2).index_fill(0, torch.tensor(5), 1), "multiples"),
        ("qzeros", None, "it lacks qzeros"),
    ],
)
def test_a_layer_whose_parts_disagree_is_named(part, change, message, tmp_path):
    save("gptq", tmp_path)
    tensors = load_file(file := tmp_path / "model.safetensors")
    before = tensors.pop(name := f"model.layers.1.self_attn.o_proj.{part}")
    save_file(tensors | ({name: change(before).contiguous()} if change else {}), file)
    with pytest.raises(inferry.LoadError, match=f"layers.1.self_attn.o_proj': .*{message}"):
        inferry.Generator(tmp_path)


@pytest.mark.parametrize(
    ("described", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method = 'bitsandbytes'"),
        ({"quant_method": "awq", "version": "gemv"}, "version = 'gemv'"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "format = 'marlin'"),
        (FORMS["compressed"][1] | {"transform_config": {"a": 1}}, "transform_config"),
    ],
)
def test_another_kind_of_quantization_is_refused_by_name(described, message, tmp_path):
    save("awq", tmp_path)
    tiny.edit_json(tmp_path / "config.json", quantization_config=described)
    with pytest.raises(inferry.LoadError, match=message):
        inferry.Generator(tmp_path)
