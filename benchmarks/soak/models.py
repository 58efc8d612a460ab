"""The models, and the right answers to what they will be asked.

Each is served twice. The rough copy is killed, reloaded and unloaded. The calm copy is left alone,
so it has no excuse for an error, and no fresh start hides what it leaks.
"""

import random
from pathlib import Path

import numpy as np
import onnx
import zoo

import inferry
from inferry.engine.hub import locate
from soak import rollouts, small_models

CHECKPOINTS = {
    "generator": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "embedder": "sentence-transformers/all-MiniLM-L6-v2",
}
_SMALL = ("vision", "classifier", "table")
IN_REPOSITORY = (*CHECKPOINTS, *_SMALL, "onnx", "python", "decoupled", "ensemble", "rollout")
ON_DEMAND = ("adapted", "transcriber")  # which need settings of their own
RELOADABLE = (*IN_REPOSITORY, *ON_DEMAND)
IN_WORKERS = ("python", "decoupled", "ensemble", "function")
PRECISION = "int8"
SAMPLING = {"max_tokens": 12, "temperature": 0, "ignore_eos": True}
WIDTH, BATCH, QUEUE = 256, 8, 64
_PROSE = Path(zoo.__file__).with_name("data") / "prose.txt"
_LAYERS, _CHOICES = 4, 48


class Answers:
    """The engine's are those of a request that runs alone, which batching must not change."""

    def __init__(self, folder: Path) -> None:
        """The small models are made in `folder`."""
        self.folder = folder
        words, rng = _PROSE.read_text().split(), random.Random(0)

        def passage(least: int, most: int) -> str:
            start = rng.randrange(len(words) - most)
            return " ".join(words[start : start + rng.randint(least, most)])

        with inferry.Generator(CHECKPOINTS["generator"], precision=PRECISION) as generator:
            prompts = [passage(3, 40) for _ in range(_CHOICES)]
            self.completions = [(p, generator.generate(p, **SAMPLING).text) for p in prompts]
        plain = small_models.plain_chats(CHECKPOINTS["generator"], prompts, PRECISION)
        self.chats = {"generator": plain}
        self.chats["vision"] = small_models.make_vision_chat(folder / "vision", prompts, PRECISION)
        self.chats["adapted"] = small_models.make_adapted(folder / "adapted", prompts, PRECISION)
        self.labels = small_models.make_classifier(folder / "classifier", PRECISION)
        self.records = small_models.make_table(folder / "table")
        self.transcripts = small_models.transcripts(PRECISION)
        with inferry.Embedder(CHECKPOINTS["embedder"], precision=PRECISION) as embedder:
            texts = [passage(10, 100) for _ in range(_CHOICES)]
            self.vectors = [(text, embedder.embed(text)) for text in texts]
        normal = np.random.default_rng(0).standard_normal
        self.weights = normal((WIDTH, WIDTH), np.float32) / WIDTH**0.5
        self.rows = [(x, self._through_onnx(x)) for x in normal((_CHOICES, WIDTH), np.float32)]

    def _through_onnx(self, x: np.ndarray) -> np.ndarray:
        hidden = x * self.weights
        for _ in range(_LAYERS):
            hidden = np.tanh(hidden @ self.weights)
        return hidden.sum(axis=0)


def write_repository(root: Path, answers: Answers) -> None:
    queue = f"dynamic_batching {{ default_queue_policy {{ max_queue_size: {QUEUE} }} }}"
    batched = f"max_batch_size: {BATCH} {queue}\n"
    two = "instance_group { kind: KIND_CPU count: 2 }"
    sources = {kind: locate(checkpoint, vet=bool) for kind, checkpoint in CHECKPOINTS.items()}
    sources |= {kind: answers.folder / kind for kind in _SMALL}
    for copy in ("calm", "rough"):
        for kind, source in sources.items():
            (folder := root / f"{copy}_{kind}").mkdir()
            (folder / "1").symlink_to(source)
            (folder / "config.pbtxt").touch()
        _write_onnx(zoo.folder(root, f"{copy}_onnx", batched) / "1", answers.weights)
        rollouts.write_model(root, f"{copy}_rollout", batched)
        zoo.python(root, f"{copy}_python", "scale", batched + zoo.XY + two, factor=2, seconds=0.04)
        zoo.python(root, f"{copy}_decoupled", "count", zoo.COUNT, pause=0.005)
        zoo.ensemble(
            root,
            f"{copy}_ensemble",
            f"max_batch_size: {BATCH}\n{zoo.XY}",
            zoo.step("calm_onnx", {"x": "x"}, {"y": "middle"}),
            zoo.step(f"{copy}_python", {"x": "middle"}, {"y": "y"}),
        )


def write_config(file: Path, answers: Answers) -> None:
    base = answers.folder / "adapted"
    lines = ["cache-tokens = 1024"]  # so that it fills in the warm-up, and sequences are paused
    for copy in ("calm", "rough"):
        lines += [f"[models.{copy}_adapted]", "on-demand = true"]
        lines += [f"lora = {small_models.adapters_of(f'{copy}_adapted', base)}"]
        lines += [
            f"[models.{copy}_transcriber]",
            "on-demand = true",
            "cache-tokens = 4096",
        ]  # for two windows
    file.write_text("\n".join(lines))


def _write_onnx(folder: Path, weights: np.ndarray) -> None:
    """A row in and a row out, with about a millisecond's work between."""
    layers = [f"m{i} = MatMul(h{i}, w) h{i + 1} = Tanh(m{i})" for i in range(_LAYERS)]
    text = f"""(float[N, {WIDTH}] x) => (float[N, {WIDTH}] y) <int64[1] axis = {{1}}> {{
        row = Unsqueeze(x, axis) h0 = Mul(row, w) {" ".join(layers)}
        y = ReduceSum<keepdims = 0>(h{_LAYERS}, axis) }}"""
    model = onnx.load(file := zoo.graph(folder / "model.onnx", text))
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    onnx.save(model, file)
