import json
import os
import shutil
import sys

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from tiny import edit_json

import inferry
from inferry.engine.tensor_files import read_tensors

IDS = tiny.token_ids(20)


@pytest.fixture
def folder(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "model")


def assert_matches(folder, model):
    actual = inferry.Generator(folder, precision="fp32").logits(IDS)
    np.testing.assert_allclose(actual, tiny.logits(model.float(), IDS), atol=2e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("form", ["shards", "bin", "old bin"])
def test_storage_formats(form, dtype, tmp_path):
    model = tiny.model("gpt2").to(dtype)
    if form == "shards":
        model.save_pretrained(tmp_path, max_shard_size="50KB")
        assert len(list(tmp_path.glob("*.safetensors"))) > 2
    else:
        model.config.save_pretrained(tmp_path)
        file = tmp_path / "pytorch_model.bin"
        torch.save(model.state_dict(), file, _use_new_zipfile_serialization=form == "bin")
    assert_matches(tmp_path, model)


def test_a_tied_embedding_saved_as_the_head(tmp_path):
    model = tiny.model(tie_word_embeddings=True)
    model.config.save_pretrained(tmp_path)
    tensors = {k: v for k, v in model.state_dict().items() if "embed_tokens" not in k}
    save_file(tensors, tmp_path / "model.safetensors")
    assert_matches(tmp_path, model)


def test_yarn_lengthens_the_context(folder):
    edit_json(folder / "config.json", rope_scaling={"type": "yarn", "factor": 4})
    assert "context_tokens=1024" in repr(inferry.Generator(folder))


def test_a_null_in_the_generation_config_erases_nothing(folder):
    edit_json(folder / "config.json", eos_token_id=[0, 5])
    edit_json(folder / "generation_config.json", eos_token_id=None)
    assert inferry.Generator(folder).generate(IDS, logit_bias={5: 100}).token_ids == [5]


def test_a_pickle_runs_no_code(folder):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(folder / "ran"),)

    (folder / "model.safetensors").unlink()
    torch.save({"weight": Trap()}, folder / "pytorch_model.bin")
    with pytest.raises(inferry.LoadError, match="runs no code"):
        inferry.Generator(folder)
    assert not (folder / "ran").exists()


def test_a_pickle_without_torch_names_the_extra(folder, monkeypatch):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(inferry.LoadError, match="`torch` extra"):
        inferry.Generator(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "jamba"}, "model_type = 'jamba'"),
        ({"architectures": ["LlamaForQuestionAnswering"]}, "ForQuestionAnswering"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"rope_parameters": {"rope_type": "axial"}}, "rope_type = 'axial'"),
        ({"rope_scaling": {"type": "longrope", "short_factor": [1]}}, "short_factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"is_causal": False}, "is_causal"),
        ({"hidden_act": "mish"}, "hidden_act = 'mish'"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "layer_types"),
        ({"hidden_size": "72"}, "hidden_size = '72'"),
        ({"hidden_size": None}, "lacks hidden_size"),
        ({"num_attention_heads": 0}, "num_attention_heads = 0"),
        ({"intermediate_size": 99}, r"gate_proj.weight has the shape \[100, 72\]"),
        ({"num_hidden_layers": 3}, "lacks layers.2"),
        ({"num_hidden_layers": 1}, "no place .* 'layers.1"),
    ],
)
def test_a_config_is_refused_by_name(folder, changes, message):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(inferry.LoadError, match=message):
        inferry.Generator(folder)


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("model.safetensors", lambda content: content[:-5], "cut off"),
        ("model.safetensors", lambda content: b"", "cut off"),
        ("model.safetensors", lambda content: b"version https://git-lfs.github.com/", "Git LFS"),
        ("model.safetensors", lambda content: content.replace(b"F32", b"I32"), "stored as I32"),
        ("config.json", lambda content: content[:30], "config.json is not valid JSON"),
        ("tokenizer.json", lambda content: content[:30], "Can't read the tokenizer"),
        ("generation_config.json", lambda content: b'{"top_p": 7}', "top_p must be"),
    ],
)
def test_a_damaged_file_is_named(folder, file, damage, message):
    (folder / file).write_bytes(damage((folder / file).read_bytes()))
    with pytest.raises(inferry.LoadError, match=message):
        inferry.Generator(folder)


NUMBERS = st.lists(st.integers(-4, 20), max_size=3)


@given(st.sampled_from(["F32", "BF16", "I8", 3]), NUMBERS, NUMBERS)
def test_any_safetensors_header_is_refused_or_readable(tmp_path_factory, dtype, shape, offsets):
    header = json.dumps({"x": {"dtype": dtype, "shape": shape, "data_offsets": offsets}}).encode()
    file = tmp_path_factory.getbasetemp() / "fuzzed.safetensors"
    file.write_bytes(len(header).to_bytes(8, "little") + header + bytes(16))
    try:
        tensor = read_tensors(file)["x"]
    except inferry.LoadError:
        return
    assert not tensor.is_float or tensor.read().shape == tuple(shape)


def test_a_shard_outside_the_folder_is_refused(folder):
    (folder / "model.safetensors").rename(folder.parent / "outside.safetensors")
    index = {"weight_map": {"x": "../outside.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(inferry.LoadError, match="isn't beside it"):
        inferry.Generator(folder)


@pytest.mark.parametrize(
    "setting",
    [{"precision": "fp16"}, {"threads": 0}, {"device": "tpu"}, {"cache_tokens": 2**28}],
)
def test_a_setting_is_refused_by_name(llama, setting):
    with pytest.raises(inferry.LoadError, match=next(iter(setting))):
        inferry.Generator(llama, **setting)


def test_other_refusals(llama, monkeypatch):
    with pytest.raises(inferry.LoadError, match="no folder"):
        inferry.Generator("./no/such/folder")
    with pytest.raises(inferry.LoadError, match="is a file"):
        inferry.Generator(llama / "config.json")
    monkeypatch.setenv("INFERRY_ISA", "mmx")
    with pytest.raises(inferry.LoadError, match=r"'mmx'.*portable"):
        inferry.Generator(llama)
    monkeypatch.setattr("inferry.core.memory.memory_budget", lambda: 150_000)
    with pytest.raises(inferry.LoadError, match="In int8 they need"):
        inferry.Generator(llama)


def test_the_checkpoint_suggests_defaults(folder, generator):
    edit_json(folder / "generation_config.json", top_k=1)
    suggesting = inferry.Generator(folder, precision="fp32")
    greedy = generator.generate(IDS, max_tokens=9, temperature=0).token_ids
    assert suggesting.generate(IDS, max_tokens=9).token_ids == greedy
    assert suggesting.generate(IDS, max_tokens=9, top_k=0, seed=0).token_ids != greedy


@pytest.mark.parametrize("precision", ["fp32", "bf16", "int8", "int4"])
def test_a_nan_fails_only_the_request_that_meets_it(folder, precision):
    tensors = load_file(folder / "model.safetensors")
    tensors["model.embed_tokens.weight"][0] = torch.nan
    save_file(tensors, folder / "model.safetensors")
    broken = inferry.Generator(folder, precision=precision, cache_tokens=32)
    before = broken.logits(IDS[:5])
    with pytest.raises(inferry.InferryError, match="NaN"):
        broken.generate([0] * 31)
    np.testing.assert_array_equal(broken.logits(IDS[:5]), before)
