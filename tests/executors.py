"""Fixtures that choose an executor."""

import pytest
import torch

from inferry.engine import direct, loading, recording
from inferry.engine.executors.pytorch import TorchExecutor

NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@pytest.fixture(params=["native", "torch", pytest.param("cuda", marks=NO_GPU)])
def exact(request, torch_on_cpu):
    """Settings for float32 on each executor."""
    if request.param == "torch":
        torch_on_cpu()
    return {"precision": "fp32", "device": "cuda" if request.param == "cuda" else "cpu"}


@pytest.fixture
def torch_on_cpu(monkeypatch):
    """Once this is called, the models that load run on the torch executor."""

    def new_executor(graph, settings, step_tokens):
        return TorchExecutor(graph, settings.precision, 1, "cpu")

    def switch():
        for module in (loading, direct):
            monkeypatch.setattr(module, "new_executor", new_executor)

    return switch


@pytest.fixture(autouse=True)
def without_fallback(request, monkeypatch):
    """Or a test of the engine might compare transformers with itself."""
    if not request.node.get_closest_marker("fallback"):
        monkeypatch.setattr(recording, "find_spec", lambda name: None)
