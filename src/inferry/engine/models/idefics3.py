"""Idefics3 and SmolVLM: a Llama, with SigLIP's tower for the tiles of pictures."""

from math import isqrt

from inferry.engine.config import Config
from inferry.engine.graph import Graph
from inferry.engine.image_processing import ImageProcessing
from inferry.engine.models import clip, llama
from inferry.engine.tiles import Vision
from inferry.engine.weights import Weights

_TOWER = {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}


def record(config: Config, weights: Weights) -> Graph:
    weights.ignore("vision_model.", "connector.")
    text = config.text_part()
    if text.get("model_type", str) not in ("llama", "mistral", "qwen2", "qwen3"):
        text.refuse("model_type")
    return llama.record(text, weights)


def record_vision(config: Config, weights: Weights, processing: ImageProcessing) -> Vision:
    own = Config(config.get("vision_config", dict, {}), config.name).with_defaults(**_TOWER)
    tower = clip.record_patch_states(own, weights.under("vision_model"), processing.size)
    across = config.share(isqrt(tower.context), "scale_factor", 2)

    g = Graph(context=across**2)
    x = g.input(tower.output.width * tower.context // g.context)
    hidden = config.text_part().size("hidden_size")
    projection = weights.affine("connector.modality_projection.proj", hidden, x.width)
    g.linear(x, projection, is_sensitive=True)
    return Vision(tower, lambda x: x.reshape(len(x), -1), g, processing, is_causal=True)
