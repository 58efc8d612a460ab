"""Image models against transformers, and pictures as people have them."""

import gc
import json
import random
import sys
import weakref

import numpy as np
import pictures
import pytest
import transformers
from pictures import picture, saved
from PIL import Image
from sklearn.datasets import load_sample_image
from support import wait_until

import inferry
from inferry.core import limits
from inferry.engine.direct import Encoder
from inferry.tools.forecast import forecast

PICTURES = [picture(0), picture(1, (40, 133)), picture(2, (9, 8))]
FAMILIES = [
    ("vit", {}),
    ("vit", {"qkv_bias": False}),
    ("dinov2", {}),
    ("dinov2", {"use_swiglu_ffn": True}),
]


def scores(answers, names):
    return np.array([[dict(labels)[name] for name in names] for labels in answers])


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(1, keepdims=True)


def cosines(first, second):
    return (first * second).sum(1) / np.linalg.norm(first, axis=1) / np.linalg.norm(second, axis=1)


@pytest.fixture(autouse=True)
def forgetful(monkeypatch):
    """Or a second answer would only be the first one again."""
    monkeypatch.setattr(limits, "IMAGE_RESULT_BYTES", 0)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    pictures.save(folder := tmp_path_factory.mktemp("dinov2"), "dinov2", "")
    return folder


@pytest.fixture(scope="module")
def embedder(folder):
    with inferry.Embedder(folder, precision="fp32") as embedder:
        yield embedder


@pytest.mark.parametrize(("kind", "settings"), FAMILIES)
def test_vectors_are_those_of_transformers(kind, settings, exact, tmp_path):
    expected = pictures.save(tmp_path, kind, "", **settings)(PICTURES)
    with inferry.Embedder(tmp_path, **exact) as embedder:
        np.testing.assert_allclose(embedder.embed(PICTURES), expected, atol=1e-4)
        np.testing.assert_allclose(
            embedder.embed(PICTURES[1], dimensions=5), expected[1, :5], atol=1e-4
        )


@pytest.mark.parametrize("kind", ["vit", "dinov2"])
def test_labels_are_those_of_transformers(kind, exact, tmp_path):
    expected = softmax(pictures.save(tmp_path, kind)(PICTURES))
    with inferry.Classifier(tmp_path, **exact) as classifier:
        answers = classifier.classify(PICTURES)
    np.testing.assert_allclose(scores(answers, ["ferry", "bird", "cloud"]), expected, atol=1e-4)


@pytest.mark.parametrize("kind", ["clip", "siglip"])
def test_pictures_and_texts_share_transformers_space(kind, exact, tmp_path):
    labels = ["the ferry", "a bird.", "fog [SEP] rain"]
    expected = pictures.save_towers(tmp_path, kind)(PICTURES, [f"a {each}" for each in labels])
    with inferry.Embedder(tmp_path, **exact) as embedder:
        vectors = embedder.embed(
            [x for pair in zip(PICTURES, labels, strict=True) for x in (pair[0], f"a {pair[1]}")]
        )
    np.testing.assert_allclose(vectors[::2], expected.image_embeds, atol=1e-5)
    np.testing.assert_allclose(vectors[1::2], expected.text_embeds, atol=1e-5)
    with inferry.ZeroShot(tmp_path, **exact) as chooser:
        answers = chooser.classify(PICTURES, labels, hypothesis_template="a {}")
        with pytest.raises(inferry.InvalidRequestError, match=r"labels\[1\] is too long"):
            chooser.classify(PICTURES, ["a", "b" * 60])
    logits = expected.logits_per_image
    wanted = logits.softmax(1) if kind == "clip" else logits.sigmoid()
    np.testing.assert_allclose(scores(answers, labels), wanted, atol=1e-4)


@pytest.mark.parametrize("kind", ["clip", "siglip"])
@pytest.mark.parametrize("precision", ["bf16", "int8", "int4"])
def test_both_towers_keep_their_bits_in_any_company(kind, precision, tmp_path):
    expected = pictures.save_towers(tmp_path, kind)(PICTURES, texts := ["the ferry", "a b c"])
    with inferry.Embedder(tmp_path, precision=precision) as embedder:
        together = embedder.embed([*PICTURES, *texts])
        np.testing.assert_array_equal(together, [embedder.embed(x) for x in (*PICTURES, *texts)])
    assert cosines(together, np.vstack([expected.image_embeds, expected.text_embeds])).min() > 0.95
    sizes = forecast(str(tmp_path), trust_remote_code=False).weight_bytes
    assert sizes["fp32"] == pytest.approx((tmp_path / "model.safetensors").stat().st_size, rel=0.1)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "int8", "int4"])
def test_a_vector_has_the_same_bits_in_any_company(precision, folder, embedder):
    with inferry.Embedder(folder, precision=precision) as rounded:
        together = rounded.embed(PICTURES)
        np.testing.assert_array_equal(together, [rounded.embed(each) for each in PICTURES])
    assert cosines(together, embedder.embed(PICTURES)).min() > 0.95


def test_real_weights_agree_with_transformers_on_photographs():
    name = "facebook/dinov2-small"
    photos = [Image.fromarray(load_sample_image(each)) for each in ("china.jpg", "flower.jpg")]
    model = transformers.AutoModel.from_pretrained(name)
    processor = transformers.BitImageProcessorPil.from_pretrained(name)
    expected = pictures.reference(model, processor, photos)
    for precision, least in {"fp32": 0.999999, "bf16": 0.9995, "int8": 0.997, "int4": 0.9}.items():
        with inferry.Embedder(name, precision=precision) as embedder:
            print(precision, cosine := cosines(embedder.embed(photos), expected).min())
        assert cosine > least


def test_a_picture_that_was_seen_before_does_not_run_again(folder, monkeypatch):
    monkeypatch.setattr(limits, "IMAGE_RESULT_BYTES", 10_000)
    counts, run = [], Encoder.run
    with inferry.Embedder(folder) as embedder:
        monkeypatch.setattr(Encoder, "run", lambda own, x: counts.append(len(x)) or run(own, x))
        first = embedder.embed([PICTURES[0], PICTURES[1], PICTURES[0]])
        second = embedder.embed([saved(PICTURES[1]), PICTURES[2]])
    assert counts == [2, 1]
    np.testing.assert_array_equal([first[0], first[1]], [first[2], second[0]])


@pytest.mark.fallback
def test_another_family_classifies_on_transformers(tmp_path):
    config = transformers.ResNetConfig(depths=[1, 1], hidden_sizes=[8, 16], num_labels=3)
    model = transformers.ResNetForImageClassification(config).eval()
    processor = transformers.ConvNextImageProcessorPil(size={"shortest_edge": 32})
    for part in (model, processor):
        part.save_pretrained(tmp_path)
    images = [*PICTURES, picture(3, (7, 3))]
    with inferry.Classifier(tmp_path, precision="fp32") as classifier:
        answers = classifier.classify(images)
        with pytest.raises(inferry.InvalidRequestError, match="too narrow"):
            classifier.classify(picture(0, (900, 2)))
    expected = softmax(pictures.reference(model, processor, images))
    np.testing.assert_allclose(scores(answers, config.label2id), expected, atol=1e-6)


def rotated(image):
    exif = Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    return saved(
        image.transpose(Image.Transpose.ROTATE_90), "JPEG", exif=exif, quality=100, subsampling=0
    )


def half_clear(image):
    """Black under its clear half, where the plain one is white."""
    pixels = np.array(image.convert("RGBA"))
    pixels[:, :45] = 0
    return saved(Image.fromarray(pixels))


def half_white(image):
    pixels = np.array(image)
    pixels[:, :45] = 255
    return Image.fromarray(pixels)


def grey(image):
    return image.convert("L").convert("RGB")


@pytest.mark.parametrize(
    ("write", "look"),
    [
        (rotated, None),
        (lambda x: saved(x.convert("CMYK"), "JPEG", quality=100), None),
        (lambda x: saved(x, "WEBP", lossless=True), None),
        (lambda x: saved(x, "TIFF"), None),
        (lambda x: saved(x, "BMP"), None),
        (lambda x: saved(x.convert("L"), "GIF"), grey),
        (lambda x: saved(Image.fromarray(np.array(x.convert("L"), np.uint16) * 257)), grey),
        (half_clear, half_white),
    ],
)
def test_a_file_counts_as_a_viewer_shows_it(write, look, embedder, tmp_path):
    (file := tmp_path / "a picture").write_bytes(write(PICTURES[0]))
    own, plain, other = embedder.embed([file, (look or Image.Image.copy)(PICTURES[0]), picture(5)])
    assert np.linalg.norm(own - plain) < 0.05 * np.linalg.norm(other - plain)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (lambda _: "photo.jpg", "give a pathlib.Path"),
        (lambda folder: folder / "none.jpg", "No such file"),
        (lambda _: b"", "none of the formats JPEG"),
        (lambda _: saved(PICTURES[0], "PPM"), "none of the formats JPEG"),
        (lambda _: saved(PICTURES[0])[:400], "truncated"),
        (lambda _: saved(Image.new("1", (8200, 8200))), "8200 by 8200 pixels"),
        (lambda _: saved(Image.new("1", (1, 40_000))), "too narrow"),
        (lambda _: bytes(2**26 + 1), "over the limit"),
    ],
)
def test_a_bad_picture_is_named_with_its_cause(given, cause, embedder, tmp_path):
    with pytest.raises(inferry.InvalidRequestError, match=rf"images\[1\] .*{cause}"):
        embedder.embed([PICTURES[0], given(tmp_path)])


def test_a_call_has_a_limit(embedder):
    with pytest.raises(inferry.InvalidRequestError, match="1025 images, and the limit is 1024"):
        embedder.embed([b""] * 1025)


def test_a_closed_model_is_freed(folder):
    with inferry.Embedder(folder) as embedder:
        embedder.embed(PICTURES)
    task = weakref.ref(embedder._model)
    del embedder

    def is_freed():
        gc.collect()
        return task() is None

    wait_until(is_freed)


@pytest.mark.filterwarnings("ignore")
def test_a_damaged_file_is_read_or_refused(embedder):
    chance, refused = random.Random(0), 0
    for kind in ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF"] * 25:
        content = bytearray(saved(PICTURES[2], kind))
        for _ in range(3):
            content[chance.randrange(len(content))] = chance.randrange(256)
        try:
            assert np.isfinite(embedder.embed(bytes(content))).all()
        except inferry.InvalidRequestError:
            refused += 1
    assert 20 < refused < 130


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"image_processor_type": "DeiTImageProcessor"}, "image_processor_type"),
        ({"do_center_crop": False}, "one height and width"),
        ({"crop_size": 10**6}, "sides from 1 to 4096"),
        ({"image_std": [1, 2]}, "three numbers"),
    ],
)
def test_a_processor_that_cannot_be_followed_is_refused(change, cause, tmp_path):
    pictures.save(tmp_path, "dinov2", "")
    file = tmp_path / "preprocessor_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(inferry.LoadError, match=cause):
        inferry.Embedder(tmp_path)


def test_without_pillow_the_extra_is_named(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "inferry.tasks.image_models", None)
    with pytest.raises(inferry.LoadError, match=r"inferry\[images\]"):
        inferry.Embedder(folder)


def test_a_forecast_tells_what_it_does(folder):
    assert forecast(str(folder), trust_remote_code=False).action == "embed images"
