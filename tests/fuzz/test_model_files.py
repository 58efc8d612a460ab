"""Spoiled adapters and processors load and give numbers, or are refused with a cause."""

import json
import shutil
from contextlib import closing, suppress

import hypothesis.strategies as st
import numpy as np
import pictures
import pytest
import tiny
from fuzz.noise import fuzzing, spoiled_json
from hypothesis import example, given
from safetensors.numpy import load_file, save_file

import inferry
from inferry.core.errors import InvalidRequestError, LoadError
from inferry.engine.hub import find_checkpoint
from inferry.engine.image_processing import ImageProcessing
from inferry.engine.loading import Settings
from inferry.tasks.generation import TextGeneration
from inferry.tasks.images import read_tiles

ADAPTER = {"peft_type": "LORA", "lora_alpha": 8, "use_rslora": False, "task_type": "SEQ_CLS"}
ADAPTER |= {"alpha_pattern": {"v_proj": 4}, "init_lora_weights": True, "target_parameters": None}
ADDED = ["score.weight", "model.embed_tokens.weight", "model.norm.weight", "lm_head.weight", "a"]
ADDED += ["model.layers.0.self_attn.q_proj.lora_magnitude_vector", "model.norm.lora_A.weight"]
shapes = st.lists(st.sampled_from([0, 1, 8, 24, 72]), max_size=3)


@pytest.fixture(scope="module")
def adapter(tmp_path_factory, llama):
    """It holds its base too, so that no spoiled name is looked for on the hub."""
    folder = shutil.copytree(llama, tmp_path_factory.mktemp("adapter") / "a")
    tiny.save_adapter(tiny.model(), llama, folder, target_modules=["q_proj", "v_proj"])
    return folder, load_file(folder / "adapter_model.safetensors")


def check_adapter(base, folder, config, tensors, is_merged):
    (folder / "adapter_config.json").write_bytes(config)
    save_file(tensors, folder / "adapter_model.safetensors")
    with suppress(LoadError):
        if is_merged:
            with inferry.Generator(folder, precision="fp32", cache_tokens=64) as generator:
                assert not np.isnan(generator.logits([1, 2])).any()
        else:
            settings = Settings(lora={"a": str(folder)}, cache_tokens=64)
            with closing(TextGeneration(find_checkpoint(base), settings)) as model:
                assert [*model.adapted()] == ["a"]


@fuzzing(40, share=0.2)
@given(spoiled_json(ADAPTER), st.booleans())
@example(json.dumps(ADAPTER | {"lora_alpha": 10**400}).encode(), False)
@example(json.dumps(ADAPTER | {"alpha_pattern": {"v_proj": np.nan}}).encode(), True)
@example(json.dumps(ADAPTER | {"alpha_pattern": {"a{9999999999}": 1}}).encode(), True)
@example(json.dumps(ADAPTER | {"alpha_pattern": {"(" * 5000: 1}}).encode(), True)
def test_an_adapters_config(llama, adapter, config, is_merged):
    check_adapter(llama, adapter[0], config, adapter[1], is_merged)


@fuzzing(40, share=0.2)
@given(st.booleans(), st.data())
def test_an_adapters_tensors(llama, adapter, is_merged, data):
    folder, tensors = adapter[0], dict(adapter[1])
    names = st.sampled_from([f"base_model.model.{each}" for each in ADDED]) | st.sampled_from(
        sorted(tensors)
    )
    for name in data.draw(st.lists(names, min_size=1, max_size=2)):
        if name in tensors and data.draw(st.booleans()):
            del tensors[name]
        else:
            tensors[name] = np.ones(data.draw(shapes), data.draw(st.sampled_from("fefi")))
    check_adapter(llama, folder, json.dumps(ADAPTER).encode(), tensors, is_merged)


CHANNELS = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "rescale_factor": 0.01, "resample": 1}
PROCESSORS = [
    {"image_processor_type": "Idefics3ImageProcessor", "do_image_splitting": True, **CHANNELS}
    | {"size": {"longest_edge": 72}, "max_image_size": {"longest_edge": 24}},
    {"image_processor_type": "CLIPImageProcessor", "size": {"shortest_edge": 30}, **CHANNELS}
    | {"do_center_crop": True, "crop_size": {"height": 24, "width": 20}},
    {"feature_extractor_type": "ViTFeatureExtractor", "size": 24, "do_normalize": False},
]
sides = st.sampled_from([1, 2, 23, 24, 25, 300])


@pytest.fixture(scope="module")
def folder(tmp_path_factory, llama):
    return shutil.copytree(llama, tmp_path_factory.mktemp("processor") / "a")


@fuzzing(150)
@given(st.sampled_from(PROCESSORS).flatmap(spoiled_json), st.tuples(sides, sides))
@example(json.dumps(PROCESSORS[0] | {"image_mean": [0, 0, np.nan]}).encode(), (1, 1))
@example(json.dumps(PROCESSORS[0] | {"image_mean": 10**400}).encode(), (1, 1))
@example(json.dumps(PROCESSORS[0] | {"image_std": 1e-40}).encode(), (1, 1))
def test_a_processors_config(folder, config, size):
    (folder / "preprocessor_config.json").write_bytes(config)
    with suppress(LoadError, InvalidRequestError):
        processing = ImageProcessing.of(find_checkpoint(folder))
        tiles, across = read_tiles(pictures.picture(size=size), "it", processing)
        assert (len(tiles) - 1) % across == 0
        assert {each.shape for each in tiles} == {(*processing.size[::-1], 3)}
        assert np.isfinite(processing.patches(tiles[-1], 1)).all()
