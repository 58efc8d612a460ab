"""`inferry check` on a checkpoint."""

import pytest
import tiny
import transformers
from click.testing import CliRunner

import inferry
from inferry.cli import app
from inferry.tasks.loading import capability_of
from inferry.tools.forecast import forecast


def check(*arguments):
    return CliRunner().invoke(app, ["check", *map(str, arguments)], catch_exceptions=False).output


@pytest.mark.parametrize("precision", ["int4", "int8", "bf16", "fp32"])
def test_the_memory_is_close_to_what_a_load_takes(precision):
    expected = forecast(tiny.SMOLLM, trust_remote_code=False).weight_bytes[precision]
    with inferry.Generator(tiny.SMOLLM, precision=precision) as generator:
        assert capability_of(generator).describe()["weight_bytes"] == pytest.approx(
            expected, rel=0.1
        )


def test_a_config_is_enough(tmp_path):
    transformers.GptOssConfig(num_hidden_layers=24, num_local_experts=32).save_pretrained(tmp_path)
    tiny.edit_json(tmp_path / "config.json", quantization_config={"quant_method": "mxfp4"})
    printed = check(tmp_path)
    assert "gpt_oss model, to generate text" in printed
    assert "It runs on the engine" in printed
    assert "bf16    14.3 GB" in printed  # its files have 13.8 GB, with scales of one byte
    assert "24.6 MB for each 1,000 tokens" in printed


def test_the_slow_path_is_named(tmp_path):
    made = tiny.model("starcoder2")
    made.config.architectures = ["Starcoder2ForCausalLM"]
    made.config.save_pretrained(tmp_path)
    printed = check(tmp_path)
    assert "transformers, which is the slow path" in printed
    assert f"{4 * made.num_parameters() / 1e6:.3g} MB" in printed


def test_no_weights_are_fetched(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    assert "to tag text" in check("dslim/bert-base-NER")
    assert [file.name for file in tmp_path.glob("*/snapshots/*/*")] == ["config.json"]
