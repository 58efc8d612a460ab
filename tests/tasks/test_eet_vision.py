"""EET's classes for pictures, against transformers."""

import pictures
import pytest
import torch
import transformers

import inferry
from inferry.compat.eet import EETCLIPModel, EETViTForImageClassification, EETViTModel

PIXELS = torch.randn(3, 3, 35, 35, generator=torch.Generator().manual_seed(0))


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_vit_gives_each_state_and_the_pooled_one(tmp_path):
    pictures.save(tmp_path, "vit", "")
    (tmp_path / "preprocessor_config.json").unlink()
    expected = transformers.ViTModel.from_pretrained(tmp_path)(PIXELS)
    model = EETViTModel.from_pretrained(tmp_path, 3, torch.float32, device="cpu")
    assert_close(model(PIXELS), expected.to_tuple())
    with pytest.raises(inferry.InvalidRequestError, match=r"\[batch, 3, 35, 35\], not the shape"):
        model(PIXELS[0])
    with pytest.raises(inferry.InvalidRequestError, match="max_batch = 3"):
        model(PIXELS.repeat(2, 1, 1, 1))


def test_vit_classifies(tmp_path):
    pictures.save(tmp_path)
    expected = transformers.ViTForImageClassification.from_pretrained(tmp_path)(PIXELS)
    model = EETViTForImageClassification.from_pretrained(tmp_path, 3, device="cpu")
    assert_close(model(PIXELS).logits, expected.logits)


def test_clip_compares_each_picture_with_each_text(tmp_path):
    pictures.save_towers(tmp_path, "clip")
    reference = transformers.CLIPModel.from_pretrained(tmp_path)
    reference.text_model.eos_token_id = 60  # the highest, as in CLIP's own vocabulary
    ids = torch.tensor([[2, 9, 11, 60, 0], [2, 5, 7, 8, 60]])
    expected = reference(ids, PIXELS, (ids > 0).long())
    model = EETCLIPModel.from_pretrained(tmp_path, 3, torch.float32, device="cpu")
    actual = model(ids, PIXELS, attention_mask=(ids > 0).long())
    assert_close(actual, (expected.logits_per_image, expected.logits_per_text))
