"""The torch executor against the native one. The tests that take `exact` also run on it."""

import asyncio
import sys

import numpy as np
import pytest
import tiny
import torch

import inferry

UNRECORDED = ("gpt_oss", "qwen3_moe", "lfm2", "qwen3_5_moe_text")  # with experts, or recurrent
KINDS = {
    "llama": {},
    "mistral": {"sliding_window": 37},
    "qwen3": {"head_dim": 24, "attention_bias": True},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gptj": {"rotary_dim": 10},
    **{kind: {} for kind in ("gemma2", "gemma4_text", *UNRECORDED)},
    "bart": {"head": "ForSeq2SeqLM"},
    "t5": {"head": "ForSeq2SeqLM"},
}
HAS_GPU = torch.cuda.is_available()


def crowd(generator):
    """Prompts of many lengths, which come and go, share pages and are pre-empted."""
    stem = tiny.token_ids(70)
    options = {"temperature": 0, "logprobs": 0, "ignore_eos": True}

    async def all_at_once():
        calls = [
            generator.agenerate(stem[:length], max_tokens=10 + length // 2, **options)
            for length in (70, 1, 33, 64, 5, 69, 2)
        ]
        return await asyncio.gather(*calls)

    return np.array([each[:2] for answer in asyncio.run(all_at_once()) for each in answer.logprobs])


@pytest.mark.parametrize("kind", KINDS)
def test_a_crowd_gets_what_the_native_executor_gives(kind, torch_on_cpu, tmp_path):
    tiny.model(kind, **KINDS[kind]).save_pretrained(tmp_path)
    settings = {"precision": "fp32", "step_tokens": 40, "cache_tokens": 320}
    expected = crowd(inferry.Generator(tmp_path, **settings))
    if HAS_GPU:
        on_gpu = inferry.Generator(tmp_path, device="cuda", **settings)
        np.testing.assert_allclose(crowd(on_gpu), expected, atol=2e-4)
    torch_on_cpu()
    generator = inferry.Generator(tmp_path, **settings)
    np.testing.assert_allclose(crowd(generator), expected, atol=2e-4)
    recordings = len(generator._model._loaded.executor._recordings)
    assert recordings == 0 if kind in UNRECORDED else 1 < recordings < 30


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("kind", ["llama", "t5"])
@pytest.mark.parametrize("where", ["cpu", "cuda"])
def test_half_precision(kind, precision, where, torch_on_cpu, tmp_path):
    if where == "cpu":
        torch_on_cpu()
    elif not HAS_GPU:
        pytest.skip("there is no GPU")
    model = tiny.model(kind, **KINDS[kind])
    model.save_pretrained(tmp_path)
    ids, source = tiny.token_ids(90), tiny.token_ids(50, 1) if kind == "t5" else None
    generator = inferry.Generator(tmp_path, precision=precision, device="cuda")
    assert (
        0
        < tiny.mean_kl(tiny.logits(model, ids, source), generator.logits(ids, source=source))
        < 2e-3
    )


def test_attention_does_not_go_to_cudnn(llama, torch_on_cpu):
    torch_on_cpu()
    torch.backends.cuda.enable_cudnn_sdp(True)
    inferry.Generator(llama, precision="fp32")
    assert not torch.backends.cuda.cudnn_sdp_enabled()


def test_a_missing_gpu_or_library_is_named(llama, monkeypatch):
    with pytest.raises(inferry.LoadError, match=r"'cuda:99', but PyTorch finds \d+ GPU"):
        inferry.Generator(llama, device="cuda:99")
    with pytest.raises(inferry.LoadError, match="precision must be one of bf16, fp16, fp32"):
        inferry.Generator(llama, device="cuda", precision="int8")
    monkeypatch.setitem(sys.modules, "inferry.engine.executors.pytorch", None)
    with pytest.raises(inferry.LoadError, match="`torch` extra"):
        inferry.Generator(llama, device="cuda")
